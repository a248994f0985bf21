"""Runs `flowtt` in this process or as a job."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from flowtt_torchrec.cli import main

ROOT = Path(__file__).parents[2]
# Two TT tables beside small dense ones.
SMALL = ["--num_embeddings_per_feature", ",".join(["3", "60000", "50", "200000"] + ["100"] * 22), "--tt-ranks", "8"]
BRIEF = [*SMALL, "--limit_train_batches", "4", "--limit_test_batches", "2", "--global-batch-size", "50"]


def train(output, *flags):
    """The metrics of a run; an error is a SystemExit that holds its message."""
    flowtt("train", "--output", output, *flags)
    return metrics(output)


def flowtt(*arguments):
    argv = ["flowtt", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), mock.patch.dict(os.environ):
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise


def metrics(output):
    return json.loads((output / "metrics.json").read_text())


def job(ranks, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    command = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.run(command, env=job_environment(), capture_output=True, text=True, timeout=300)


def job_environment():
    return {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "OMP_NUM_THREADS": "1",
    }
