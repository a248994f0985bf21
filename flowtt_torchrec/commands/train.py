"""`flowtt train`."""

import inspect
import logging
import warnings
from typing import Any

from flowtt_torchrec.dlrm.options import Options


def train(**flags: Any) -> None:
    """Train and test TorchRec's DLRM on a click log, alone or under TorchX or torchrun.

    Every flag may also be spelled with underscores, as in dlrm_main.py.
    """
    from flowtt_torchrec.dlrm.trainer import run

    # TorchRec's notes on its own future are nothing that a user of this command can act on.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch")
    for name in ("torchrec.distributed.planner", "torch.fx._symbolic_trace"):
        logging.getLogger(name).setLevel(logging.ERROR)
    run(Options(**flags))


# Typer reads the flags from these, so each is declared only once, in `Options`.
train.__signature__ = inspect.signature(Options)  # type: ignore[attr-defined]
train.__annotations__ = Options.__annotations__
