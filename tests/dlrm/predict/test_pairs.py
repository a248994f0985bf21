"""`flowtt predict` on users and items."""

import csv
import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

from flowtt_torchrec.data.interactions.pairs import Pairs
from flowtt_torchrec.data.interactions.reader import Interactions
from flowtt_torchrec.data.interactions.sequences import Sequences
from flowtt_torchrec.errors import InputError
from tests.communities import communities, write_log
from tests.dlrm.predict.scoring import assert_reproduces, predict, train_as_first_release
from tests.dlrm.runs import flowtt, train

FLAGS = ["--dataset", "amazon", "--min-rows", "1", "--tt-ratio", "4", "--global-batch-size", "512", "--epochs", "1"]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("data") / "log.csv", *communities()[:2])


@pytest.fixture(scope="module")
def alone(tmp_path_factory, log):
    """A run's metrics and its step folder. The data that it read and its prepared rows are gone."""
    folder = tmp_path_factory.mktemp("run")
    data = Path(shutil.copy(log, folder))
    metrics = train(folder, *FLAGS, "--history", 3, "--data", data)
    data.unlink()
    shutil.rmtree(folder / "prepared")
    moved = shutil.move(folder, tmp_path_factory.mktemp("moved") / "run")
    return metrics, next(moved.glob("checkpoints/step-*"))


def test_the_trainers_figures_are_reproduced_with_and_without_the_log(alone, log, tmp_path, cpu):
    assert_reproduces(*alone, tmp_path, cpu=cpu, batch_size=77)
    assert_reproduces(*alone, tmp_path, cpu=cpu, data=log)


def test_a_dense_validation_run_gives_its_validation_figures(log, tmp_path, cpu):
    metrics = train(tmp_path, *FLAGS, "--data", log, "--embedding", "dense", "--validate", "--limit-val-batches", 1)
    assert_reproduces(metrics, tmp_path, tmp_path, "validation", data=log, cpu=cpu)


def test_named_rows_score_as_in_the_test_and_unknown_names_get_no_probability(alone, tmp_path, cpu, capsys):
    tested = assert_reproduces(*alone, tmp_path, cpu=cpu)
    users, items, probabilities = (tested[name][-2::-50] for name in ("user", "item", "probability"))
    users, items = ["new", users[0], "new", *users], [items[0], "new", "new", *items]
    (tmp_path / "pairs.csv").write_text("item,user\n" + "".join(map("{},{}\n".format, items, users)))
    columns, scores = predict(alone[1], tmp_path, data=tmp_path / "pairs.csv", batch_size=2, cpu=cpu)
    assert (columns["user"], columns["item"], scores) == (users, items, None)
    assert columns["unknown"] == ["user", "item", "both"] + [None] * len(probabilities)
    assert columns["probability"] == pytest.approx([None] * 3 + probabilities, abs=1e-5)
    assert "3 of them have no probability" in capsys.readouterr().out


def test_a_history_is_the_latest_items_or_those_before_a_candidate_that_the_user_took():
    sequences = Sequences.of(Interactions(np.array([0, 0, 0, 0, 1]), np.array([3, 1, 0, 2, 4]), None, "ab", "vwxyz"))
    pairs = Pairs.of(np.array([0, 0, 0, 0, 1]), np.array([4, 2, 1, 3, 0]), sequences, history=2)
    histories = [sequences.items[end - length : end].tolist() for end, length in zip(*pairs[2:], strict=True)]
    assert histories == [[0, 2], [1, 0], [3], [], [4]]


def test_names_that_a_spreadsheet_would_run_stay_text(alone, tmp_path):
    names = ["=1+1", "+x", "-x", "@x", "'x", "-5", 'a,"b"', "é"]
    with (tmp_path / "pairs.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("user", "item"), *((name, "i1") for name in names)])
    flowtt("predict", "--checkpoint", alone[1], "--data", tmp_path / "pairs.csv", "--output", tmp_path / "a.tsv.gz")
    with gzip.open(tmp_path / "a.tsv.gz", "rt", encoding="utf-8") as file:
        written = [row["user"] for row in csv.DictReader(file, delimiter="\t")]
    assert written == ["'" + name for name in names[:5]] + names[5:]
    assert predict(alone[1], tmp_path, data=tmp_path / "pairs.csv")[0]["user"] == names


def test_the_test_rows_of_another_log_are_refused(alone, tmp_path):
    other = write_log(tmp_path / "other.csv", *communities(seed=1)[:2])
    with pytest.raises(InputError, match="is not the run's training log"):
        predict(alone[1], tmp_path, data=other, test_rows=True)


def test_a_damaged_vocabulary_is_an_error(alone, log, tmp_path):
    step = shutil.copytree(alone[1], tmp_path / "model")
    (step / "interactions" / "users.parquet").write_bytes(b"PAR1")
    for source in {"log": log}, {"cache": alone[1].parents[1] / "histories"}:
        with pytest.raises(InputError, match="interactions is damaged"):
            predict(step, tmp_path, data=log, **source)


def test_a_checkpoint_of_the_first_release_needs_its_prepared_folder_until_it_is_resumed(log, tmp_path):
    run, flags = tmp_path / "run", [*FLAGS, "--data", log]
    train(run, *flags, "--no-order", "--checkpoint-every", 0)  # leaves a prepared folder with other rows
    metrics = train_as_first_release(run, *flags)
    assert_reproduces(metrics, run, tmp_path)
    assert not (run / "histories").exists()
    cache = shutil.move(run / "prepared", tmp_path / "cache")
    assert_reproduces(metrics, run, tmp_path, cache=cache)
    with pytest.raises(InputError, match=r"does not hold the names.*--cache.*--resume"):
        predict(run, tmp_path, data=log)
    train(run, *flags, "--cache", cache, "--resume")
    assert_reproduces(metrics, run, tmp_path)


def test_a_step_holds_only_names_and_takes_its_histories_from_a_folder_or_from_the_log(log, tmp_path):
    run = tmp_path / "run"
    metrics = train(run, *FLAGS, "--data", log)
    assert sorted(path.name for path in run.glob("checkpoints/*/*/*")) == ["items.parquet", "users.parquet"]
    expected = predict(run, tmp_path, data=log)[0]
    histories = shutil.move(run / "histories", tmp_path / "elsewhere")
    shutil.rmtree(run / "prepared")
    with pytest.raises(InputError, match="histories folder as --cache, or its training log as --log"):
        predict(run, tmp_path, data=log)
    assert predict(run, tmp_path, data=log, cache=histories)[0] == expected
    assert predict(run, tmp_path, data=log, log=log)[0] == expected
    assert_reproduces(metrics, run, tmp_path, data=log)
    with pytest.raises(InputError, match="is not the run's training log"):
        predict(run, tmp_path, data=log, log=write_log(tmp_path / "other.csv", *communities(seed=1)[:2]))
    assert train(run, "--resume", "--epochs", 2)["steps"] == 2 * metrics["steps"]
    shutil.rmtree(run / "prepared")
    assert predict(run, tmp_path, data=log)[0]["user"] == expected["user"]


def test_a_runs_histories_are_those_of_its_checkpoint_and_replace_no_other_file(log, tmp_path):
    run, other = tmp_path / "run", write_log(tmp_path / "other.csv", *communities(seed=1)[:2])
    brief = [*FLAGS, "--limit-train-batches", 1, "--no-order"]
    (run / "histories").mkdir(parents=True)
    (run / "histories" / "users.parquet").write_text("mine")
    with pytest.raises(SystemExit, match=r"users\.parquet was not written by flowtt"):
        train(run, *brief, "--data", log)
    (run / "histories" / "users.parquet").rename(run / "histories" / "mine")

    train(run, *brief, "--data", log)
    metrics = train(run, *brief, "--data", other, "--overwrite")
    shutil.rmtree(run / "prepared")
    assert_reproduces(metrics, run, tmp_path)
    train(run, *brief, "--data", log, "--overwrite", "--checkpoint-every", 0)
    assert [path.name for path in run.glob("histories/*")] == ["mine"]


def test_a_run_that_kept_the_log_in_its_step_moves_it_out_with_its_next(tmp_path):
    released = Path(__file__).parents[2] / "released" / "92f4351"
    run = shutil.copytree(released / "amazon", tmp_path / "run")
    metrics = train(run, "--resume", "--data", released / "log.csv", "--epochs", 3)
    assert not list(run.glob("checkpoints/**/sequences.npz"))
    shutil.rmtree(run / "prepared")
    assert_reproduces(metrics, run, tmp_path)
