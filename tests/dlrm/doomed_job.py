"""`flowtt train`, killed without warning: `python doomed_job.py MOMENT train FLAGS`."""

import os
import signal
import sys

from torch.distributed.checkpoint import FileSystemWriter

from flowtt_torchrec.cli import main
from flowtt_torchrec.dlrm import steps


def kill_at_call(owner, name, number):
    original, calls = getattr(owner, name), []

    def doomed(*args, **kwargs):
        calls.append(None)
        if len(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, name, doomed)


if __name__ == "__main__":
    moments = {"step-6": (steps, "rate_factor", 6), "second-save": (FileSystemWriter, "finish", 2)}
    kill_at_call(*moments[sys.argv.pop(1)])
    main()
