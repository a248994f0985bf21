"""An interrupted run ends with the weights of an uninterrupted one."""

import shutil
from pathlib import Path

import pytest
import torch

from flowtt_torchrec import load_checkpoint
from flowtt_torchrec.dlrm.model import build_model
from flowtt_torchrec.dlrm.options import Options
from tests.data.logs import fields, text
from tests.dlrm.runs import SMALL, job, metrics, train

# Two shuffled epochs of five steps. Batches of 51 rows do not divide between two ranks.
FLAGS = [
    *SMALL,
    *("--epochs", "2", "--limit-train-batches", "5", "--shuffle-training-set", "--global-batch-size", "51"),
    *("--limit-test-batches", "3", "--checkpoint-every", "4", "--lr-warmup-steps", "7"),
    # Adagrad divides by the gradient's size, which can turn the rounding of a near-zero one into a whole step.
    *("--eps", "1e-4"),
]


def kill(moment, output, ranks=1):
    script = Path(__file__).with_name("doomed_job.py")
    result = job(ranks, script, moment, "train", "--output", output, *FLAGS, "--resume")
    assert result.returncode == -9 or "SIGKILL" in result.stderr, result.stderr
    assert not (output / "metrics.json").exists()


def weights(output):
    model = build_model(Options(num_embeddings_per_feature=SMALL[1], tt_ranks=SMALL[3]))
    model.collection.to_empty(device="cpu")
    load_checkpoint(output / "checkpoints" / "step-10", model, optimizer_state=False)
    return model.state_dict()


def assert_same_run(output, expected):
    torch.testing.assert_close(weights(output), weights(expected), atol=1e-5, rtol=0)
    assert metrics(output)["test_logloss"] == pytest.approx(metrics(expected)["test_logloss"], abs=1e-5)
    assert metrics(output)["test_rows"] == 153


def saved(output):
    return sorted(path.name for path in (output / "checkpoints").glob("step-*"))


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    output = tmp_path_factory.mktemp("uninterrupted")
    train(output, *FLAGS)
    return output


@pytest.fixture(scope="module")
def killed_in_step_6(tmp_path_factory):
    output = tmp_path_factory.mktemp("killed")
    kill("step-6", output)
    return output


@pytest.fixture
def killed(killed_in_step_6, tmp_path):
    return shutil.copytree(killed_in_step_6, tmp_path / "run")


def test_a_job_killed_during_training_resumes(killed, uninterrupted, capsys):
    train(killed, *FLAGS, "--resume")
    assert "Resuming after step 4" in capsys.readouterr().out
    assert_same_run(killed, uninterrupted)


def test_a_job_resumes_on_more_ranks(killed, uninterrupted):
    result = job(2, "-m", "flowtt_torchrec", "train", "--output", killed, *FLAGS, "--resume")
    assert "Resuming after step 4" in result.stdout, result.stderr
    assert metrics(killed)["world_size"] == 2
    assert_same_run(killed, uninterrupted)


def test_two_ranks_killed_during_a_save_resume_on_one_from_the_save_before(killed, uninterrupted, capsys):
    kill("second-save", killed, ranks=2)
    assert saved(killed) == ["step-10", "step-8"]
    train(killed, *FLAGS, "--resume")
    assert "Resuming after step 8" in capsys.readouterr().out
    assert_same_run(killed, uninterrupted)
    assert saved(killed) == ["step-10"]


def test_a_finished_run_goes_on_for_more_epochs(tmp_path, uninterrupted):
    train(tmp_path, *FLAGS, "--epochs", 1, "--resume")
    train(tmp_path, *FLAGS, "--resume")
    assert_same_run(tmp_path, uninterrupted)


def test_resuming_a_finished_run_only_tests_it(tmp_path, uninterrupted):
    shutil.copytree(uninterrupted / "checkpoints", tmp_path / "checkpoints")
    assert train(tmp_path, *FLAGS, "--resume")["samples_per_second"] is None
    assert_same_run(tmp_path, uninterrupted)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "pass --resume, --overwrite or another --output"),
        ("--resume --tt-ranks 4", "--tt-ranks was 8 and is now 4"),
        ("--resume --global-batch-size 64", "--global-batch-size was 51 and is now 64"),
        ("--resume --epochs 1", "past the end"),
        ("--resume --data log.tsv --cache rows", "--data was 50000 rows .* is now 99 rows"),
        ("--overwrite --data absent.tsv", "no such file"),
    ],
)
def test_a_refused_run_keeps_the_checkpoint(tmp_path, monkeypatch, uninterrupted, flags, message):
    monkeypatch.chdir(tmp_path)
    Path("log.tsv").write_text(text(fields(99)))
    with pytest.raises(SystemExit, match=message):
        train(uninterrupted, *FLAGS, *flags.split())
    assert saved(uninterrupted) == ["step-10"]


def test_overwrite_starts_again(tmp_path, uninterrupted):
    train(tmp_path, *FLAGS, "--seed", 1)
    train(tmp_path, *FLAGS, "--overwrite")
    assert_same_run(tmp_path, uninterrupted)
