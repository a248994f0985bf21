"""Scores with a run's checkpoint, and compares the result with the trainer's."""

from unittest import mock

import pyarrow.parquet
import pytest
from sklearn.metrics import roc_auc_score

from flowtt_torchrec import save_checkpoint
from flowtt_torchrec.dlrm import checkpoints
from flowtt_torchrec.dlrm.predict.run import PredictOptions, run
from tests.dlrm.runs import train


def predict(checkpoint, folder, **flags):
    """The output's columns, and the figures."""
    scores = run(PredictOptions(checkpoint, folder / "scores.parquet", **flags))
    return pyarrow.parquet.read_table(folder / "scores.parquet").to_pydict(), scores


def assert_reproduces(metrics, checkpoint, folder, part="test", **flags):
    columns, scores = predict(checkpoint, folder, test_rows=True, **flags)
    assert scores.rows == len(columns["label"]) == metrics[f"{part}_rows"]
    assert scores.logloss == pytest.approx(metrics[f"{part}_logloss"], abs=1e-5)
    # Rounding can swap two nearly equal scores.
    for auc in scores.auc, roc_auc_score(columns["label"], columns["probability"]):
        assert auc == pytest.approx(metrics[f"{part}_auc"], abs=5e-4)
    return columns


def train_as_first_release(output, *flags):
    """Its checkpoints hold the weights, the step and the settings, and nothing else."""

    def save(*arguments, extra, background):
        save_checkpoint(*arguments, extra={key: extra[key] for key in ("step", "settings")})

    with (
        mock.patch.object(checkpoints, "save_checkpoint", save),
        mock.patch.object(checkpoints.Checkpoints, "_add_log"),
    ):
        return train(output, *flags)
