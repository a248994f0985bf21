"""An interrupted run ends with the weights of an uninterrupted one."""

import shutil
import signal
import socket
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from flowtt_torchrec import load_checkpoint
from flowtt_torchrec.dlrm import checkpoints, steps
from flowtt_torchrec.dlrm.model import build_model
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.dlrm.run_folder import read_latest
from flowtt_torchrec.locks import locked
from tests.data.logs import fields, text
from tests.dlrm.doomed_job import signalling, signalling_at_step
from tests.dlrm.runs import FLOWTT, SMALL, job, metrics, train
from tests.processes import start_python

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


def weights(output, step=10):
    model = build_model(Options(num_embeddings_per_feature=SMALL[1], tt_ranks=SMALL[3]))
    model.collection.to_empty(device="cpu")
    load_checkpoint(output / "checkpoints" / f"step-{step}", model, optimizer_state=False)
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
    result = job(2, FLOWTT, "train", "--output", killed, *FLAGS, "--resume")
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


def stop(output, *flags, number=signal.SIGTERM):
    """Runs until a signal that comes in step 2."""
    with mock.patch.object(steps, "rate_factor", signalling_at_step(2, number)), pytest.raises(SystemExit) as stopped:
        train(output, *FLAGS, *flags)
    assert stopped.value.code == 128 + number
    assert not (output / "metrics.json").exists()


@pytest.fixture(params=[signal.SIGTERM, signal.SIGINT])
def number(request):
    """A shell starts its background jobs with SIGINT ignored, and the trainer would leave it so."""
    before = signal.signal(request.param, signal.default_int_handler)
    yield request.param
    signal.signal(request.param, before)


def test_a_signal_saves_and_stops_and_the_stored_settings_resume(tmp_path, uninterrupted, capsys, number):
    stop(tmp_path, number=number)
    assert saved(tmp_path) == ["step-1"] and "after step 1, which is saved" in capsys.readouterr().err
    train(tmp_path, "--resume", "--limit-test-batches", 3, "--checkpoint-every", 2, "--background-saves")
    assert_same_run(tmp_path, uninterrupted)
    assert saved(tmp_path) == ["step-10"]


def test_a_signal_during_a_validation_saves_too(tmp_path, monkeypatch):
    monkeypatch.setattr(steps.Stepper, "evaluate", signalling(steps.Stepper.evaluate, 1, signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path, *FLAGS, "--validation-freq-within-epoch", 3)
    assert saved(tmp_path) == ["step-3"]


def test_a_signal_to_one_rank_saves_on_all_in_the_middle_of_a_stretch(killed, uninterrupted):
    """The ranks are told only their number and their count, as in a pod each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    command = [Path(__file__).with_name("doomed_job.py"), "second-rank-told-to-stop", "train"]
    command += ["--output", killed, "--resume", "--epochs", "999", "--checkpoint-every", "1000"]
    log = killed.with_name("log")
    ranks = [start_python(command, log, log, meeting | {"RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [143, 143], log.read_text()
    finally:
        for rank in ranks:
            rank.kill()
    assert saved(killed) in (["step-6"], ["step-7"])
    train(killed, *FLAGS, "--resume")
    assert_same_run(killed, uninterrupted)


@pytest.mark.parametrize(
    ("job_id", "restarts", "flags", "resumes"),
    [
        ("7", "1", ["--overwrite"], True),
        ("7", "1", [], True),
        ("8", "1", ["--overwrite"], False),
        ("7", "0", ["--overwrite"], False),
    ],
)
def test_a_requeued_job_resumes_its_own_checkpoint(tmp_path, monkeypatch, capsys, job_id, restarts, flags, resumes):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    stop(tmp_path, *flags, "--limit-train-batches", 1)
    monkeypatch.setenv("SLURM_JOB_ID", job_id)
    monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
    train(tmp_path, *FLAGS, *flags, "--limit-train-batches", 1)
    assert ("Resuming after step 1" in capsys.readouterr().out) == resumes


def test_only_what_the_trainer_wrote_is_deleted(tmp_path):
    stop(tmp_path)
    folder = tmp_path / "checkpoints"
    shutil.copytree(folder / "step-1", folder / "step-2")
    theirs = [folder / name for name in ("step-1000/model.pt", "step-4/.metadata", "step-10/model.pt", "step-1/notes")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("theirs")
    train(tmp_path, *FLAGS, "--overwrite")
    assert all(list(path.parent.iterdir()) == [path] and path.read_text() == "theirs" for path in theirs)
    assert saved(tmp_path) == ["step-1", "step-10", "step-10.1", "step-1000", "step-2", "step-4"]
    assert len(list((folder / "step-2").iterdir())) == 2
    assert train(tmp_path, *FLAGS, "--resume")["samples_per_second"] is None


@pytest.mark.parametrize("name", ["metrics.json", "checkpoints/latest.json", "checkpoints/written.json"])
def test_another_programs_record_is_not_replaced(tmp_path, name):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / name).write_text('{"format_version": 1, "loss": 3}')
    with pytest.raises(SystemExit, match=f"{name}.*not written by flowtt"):
        train(tmp_path, *FLAGS, "--overwrite")
    assert "loss" in (tmp_path / name).read_text()


def test_a_second_job_on_one_output_is_refused(uninterrupted):
    with locked(uninterrupted / ".flowtt-owner"), pytest.raises(SystemExit, match="another job is using"):
        train(uninterrupted, *FLAGS, "--overwrite")
    assert saved(uninterrupted) == ["step-10"]


def test_a_failed_run_leaves_no_result_of_the_one_that_it_overwrote(tmp_path, uninterrupted):
    shutil.copytree(uninterrupted, tmp_path / "run")
    with pytest.raises(SystemExit, match="diverged"):
        train(tmp_path / "run", *FLAGS, "--overwrite", "--sgd", "--learning-rate", "1e30")
    assert not (tmp_path / "run" / "metrics.json").exists()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e38], ids=["nan", "inf", "finite but overflowing"])
@pytest.mark.parametrize("stopped", [False, True], ids=["at a save", "at a signal"])
def test_a_step_that_diverges_does_not_replace_the_last_good_checkpoint(tmp_path, monkeypatch, value, stopped):
    """The loss of that step is still finite."""
    original = steps.Stepper.train

    def diverging(self, loader, stretch):
        loss, done = original(self, loader, stretch)
        if done == (6 if stopped else 8):
            for weight in self.model.module.dlrm.over_arch.parameters():
                weight.data.fill_(value)
            self.stop.agreed = signal.SIGTERM * stopped
        return loss, done

    monkeypatch.setattr(steps.Stepper, "train", diverging)
    with pytest.raises(SystemExit, match=r"diverged in step [68], which is not saved"):
        train(tmp_path, *FLAGS, "--background-saves")
    assert saved(tmp_path) == ["step-4"]
    assert all(weight.isfinite().all() for weight in weights(tmp_path, 4).values())


def test_a_value_that_is_not_finite_is_not_saved_though_no_batch_shows_it(tmp_path, monkeypatch):
    original = steps.Stepper.train

    def diverging(self, loader, stretch):
        loss, done = original(self, loader, stretch)
        if done == 8:
            self.optimizer.state[next(self.model.module.dlrm.over_arch.parameters())]["sum"][0] = float("inf")
        return loss, done

    monkeypatch.setattr(steps.Stepper, "train", diverging)
    with pytest.raises(SystemExit, match="diverged in step 8"):
        train(tmp_path, *FLAGS)
    assert saved(tmp_path) == ["step-4"]


@pytest.mark.parametrize("release", ["this", "92f4351"])
def test_a_whole_checkpoint_that_latest_json_does_not_name_is_kept_and_resumed(killed, uninterrupted, capsys, release):
    (killed / "checkpoints" / "latest.json").unlink()
    if release != "this":
        (killed / "checkpoints" / "written.json").write_text('{"format_version": 1, "folders": ["step-4"]}')
    with pytest.raises(SystemExit, match="pass --resume, --overwrite"):
        train(killed, *FLAGS)
    train(killed, *FLAGS, "--resume")
    assert "Resuming after step 4" in capsys.readouterr().out
    assert_same_run(killed, uninterrupted)


def test_a_job_that_fails_between_a_save_and_its_record_resumes_from_that_save(killed, uninterrupted, capsys):
    original = checkpoints.write_record

    def write_record(path, version, record):
        if record.get("step") == 8:
            raise OSError("the disk is full")
        original(path, version, record)

    with mock.patch.object(checkpoints, "write_record", write_record), pytest.raises(SystemExit, match="disk is full"):
        train(killed, *FLAGS, "--resume")
    assert read_latest(killed / "checkpoints")["folder"] == "step-8"
    train(killed, *FLAGS, "--resume")
    assert "Resuming after step 8" in capsys.readouterr().out
    assert_same_run(killed, uninterrupted)


def test_a_restarted_job_waits_for_its_earlier_ranks_to_leave(killed, uninterrupted, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    lock = locked(killed / ".flowtt-owner")
    lock.__enter__()
    threading.Timer(1, lock.__exit__, [None] * 3).start()
    train(killed, *FLAGS)
    assert_same_run(killed, uninterrupted)


def test_a_damaged_checkpoint_is_refused_and_kept(tmp_path, uninterrupted):
    (file,) = shutil.copytree(uninterrupted, tmp_path / "run").glob("checkpoints/step-10/*.distcp")
    content = file.read_bytes()
    file.write_bytes(content[:-20_000] + bytes(byte ^ 1 for byte in content[-20_000:-15_904]) + content[-15_904:])
    with pytest.raises(SystemExit, match=r"\.distcp cannot be read: .* is damaged"):
        train(tmp_path / "run", *FLAGS, "--resume", "--epochs", 3)
    assert file.exists() and (tmp_path / "run" / "metrics.json").exists()


def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="--output takes a path"):
        train("memory://bucket/run")
    assert not list(tmp_path.iterdir())
