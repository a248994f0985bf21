"""`flowtt predict`."""

from typing import Any

from typer import Context

from flowtt_torchrec.commands.train import hush_torchrec, take_flags
from flowtt_torchrec.dlrm.predict.options import PredictOptions


def predict(context: Context, **flags: Any) -> None:
    """Score a file, labelled or not, with a checkpoint of flowtt train from any number of ranks."""
    from flowtt_torchrec.dlrm.predict.run import run

    hush_torchrec()
    run(PredictOptions(**flags))


take_flags(predict, PredictOptions)
