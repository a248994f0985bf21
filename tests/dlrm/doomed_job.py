"""`flowtt train`, killed without warning or told to stop: `python doomed_job.py MOMENT train FLAGS`."""

import os
import signal
import sys
import time
from pathlib import Path

from flowtt_torchrec.cli import main
from flowtt_torchrec.distributed.checkpoint.folder import Folder
from flowtt_torchrec.dlrm import steps


def signalling(function, call, number):
    """`function`, but its `call`-th call first sends the signal `number` to this process."""
    calls = []

    def doomed(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), number)
        return function(*args, **kwargs)

    return doomed


def signalling_at_step(step, number):
    original = steps.rate_factor
    doomed = signalling(original, 1, number)
    return lambda options, at: (doomed if at == step else original)(options, at)


def waiting_at(gates):
    """Holds the job before each step whose number is the name of a file in `gates`, for as long as it is there."""
    original = steps.rate_factor

    def gated(options, step):
        while (gates / str(step)).exists():
            (gates / f"{step}-reached-{os.environ['RANK']}").touch()
            time.sleep(0.1)
        return original(options, step)

    return gated


if __name__ == "__main__":
    moment = sys.argv.pop(1)
    if moment == "step-6":
        steps.rate_factor = signalling_at_step(6, signal.SIGKILL)
    elif moment == "second-save":
        Folder.commit = signalling(Folder.commit, 2, signal.SIGKILL)
    elif moment == "second-rank-told-to-stop" and os.environ["RANK"] == "1":
        steps.rate_factor = signalling_at_step(6, signal.SIGTERM)
    elif moment == "gated":
        steps.rate_factor = waiting_at(Path(os.environ["GATES"]))
    main()
