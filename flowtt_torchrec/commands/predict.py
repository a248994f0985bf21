"""`flowtt predict`."""

import inspect
import logging
from typing import Any

from flowtt_torchrec.dlrm.predict.options import PredictOptions


def predict(**flags: Any) -> None:
    """Score a file, labelled or not, with a checkpoint of flowtt train from any number of ranks."""
    from flowtt_torchrec.dlrm.predict.run import run

    # A note on TorchRec's use of PyTorch, which a user of this command cannot act on.
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
    run(PredictOptions(**flags))


# Typer reads the flags from these, so each is declared only once, in `PredictOptions`.
predict.__signature__ = inspect.signature(PredictOptions)  # type: ignore[attr-defined]
predict.__annotations__ = PredictOptions.__annotations__
