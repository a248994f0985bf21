"""Runs `flowtt` in this process or as a job."""

import functools
import json
import os
import sys
from unittest import mock

from flowtt_torchrec.cli import main
from flowtt_torchrec.data.synthetic import synthetic_clicks
from tests.processes import ROOT, run_python, torchrun

# What `python -m flowtt_torchrec` runs.
FLOWTT = ROOT / "flowtt_torchrec" / "__main__.py"
# Two TT tables beside small dense ones.
SMALL = ["--num_embeddings_per_feature", ",".join(["3", "60000", "50", "200000"] + ["100"] * 22), "--tt-ranks", "8"]
BRIEF = [*SMALL, "--limit_train_batches", "4", "--limit_test_batches", "2", "--global-batch-size", "50"]
# They are the same in every run, and making them is a third of a brief one.
made_clicks = functools.cache(synthetic_clicks)


def train(output, *flags):
    """The metrics of a run; an error is a SystemExit that holds its message."""
    flowtt("train", "--output", output, *flags)
    return metrics(output)


def flowtt(*arguments):
    argv = ["flowtt", *map(str, arguments)]
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch.dict(os.environ),
        mock.patch("flowtt_torchrec.dlrm.setup.synthetic_clicks", lambda: made_clicks().copy()),
    ):
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise


def metrics(output):
    return json.loads((output / "metrics.json").read_text())


def job(ranks, script, *arguments):
    """Runs `script` in a process of its own, under torchrun if there are several ranks."""
    if ranks == 1:
        return run_python(script, *arguments)
    return torchrun(ranks, script, *arguments)
