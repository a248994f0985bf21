"""`flowtt train --dataset amazon` and `movielens`."""

import shutil

import numpy as np
import pyarrow.parquet
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flowtt_torchrec.data.interactions.pairs import Pairs
from flowtt_torchrec.data.interactions.unused import UnusedColumns
from flowtt_torchrec.dlrm import recall
from flowtt_torchrec.dlrm.checkpoints import find_step
from flowtt_torchrec.dlrm.predict.trained import load_trained
from tests.communities import communities, write_log
from tests.dlrm.runs import flowtt, train

SMALL = ["--dataset", "amazon", "--min-rows", "1", "--tt-ratio", "12", "--global-batch-size", "512", "--epochs", "2"]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_log(tmp_path_factory.mktemp("data") / "log.csv", *communities(count=64)[:2])


def test_ordered_cores_learn_what_unordered_ones_cannot_and_curves_are_written(log, tmp_path):
    ordered = train(tmp_path, *SMALL, "--data", log)
    unordered = train(tmp_path / "unordered", *SMALL, "--data", log, "--no-order")
    assert ordered["test_auc"] > max(0.9, unordered["test_auc"] + 0.1)
    assert ordered["test_rows"] == 2 * 64 * 20
    assert ordered["dense_embedding_bytes"] >= 12 * ordered["embedding_bytes"]
    curves = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [point.value for point in curves.Scalars("test/auc")] == [pytest.approx(ordered["test_auc"])]
    assert curves.Scalars("train/loss")[-1].step == ordered["steps"]
    (items,) = tmp_path.glob("prepared/*/items.parquet")
    assert sorted(pyarrow.parquet.read_table(items)["row"].to_pylist()) == list(range(1024))


@pytest.mark.parametrize("tables", [["--tt-ratio", 12], ["--embedding", "dense", "--narrow-dim", 6]])
def test_recall_is_that_of_ranking_every_item_by_the_saved_model(log, tmp_path, monkeypatch, tables):
    monkeypatch.setattr(recall, "MOST_USERS", 60)
    flags = ["--dataset", "amazon", "--data", log, "--min-rows", 1, "--global-batch-size", 1024, "--epochs", 1]
    found = train(tmp_path, *flags, *tables, "--recall-at", 50)["test_recall@50"]
    trained = load_trained(find_step(tmp_path), tmp_path / "prepared")
    sequences, hits = trained.log.sequences, []
    items = np.arange(len(sequences.item_rows))
    priors = np.log1p(np.bincount(sequences.items[~sequences.held_out], minlength=len(items)))
    for user, wanted, end, length in zip(*recall._scored_users(sequences, 20), strict=True):
        pairs = Pairs(np.full_like(items, user), items, np.full_like(items, end), np.full_like(items, length))
        scores = trained.model.dlrm(*pairs.inputs(sequences)).detach()[:, 0].numpy() + priors
        others = np.setdiff1d(items, sequences.items[sequences.users == user])
        hits.append((scores[others] >= scores[wanted]).sum() < 50)
    assert 0 < found == np.mean(hits) < 1


def test_a_resumed_validation_run_ends_as_an_unbroken_one_and_never_tests(log, tmp_path):
    flags = ["--dataset", "movielens", "--data", log, "--validate", "--limit-train-batches", "2"]
    unbroken = train(tmp_path / "unbroken", *flags, "--epochs", "2")
    train(tmp_path, *flags, "--epochs", "1")
    resumed = train(tmp_path, *flags, "--epochs", "2", "--resume")
    assert resumed["validation_logloss"] == pytest.approx(unbroken["validation_logloss"], rel=1e-6)
    assert "test_auc" not in resumed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dataset", "amazon"], "needs --data"),
        (["--dataset", "amazon", "--data", "absent.csv"], "no such file"),
        (["--dataset", "amazon", "--test-fraction", "0.3"], "--test-fraction does not apply"),
        (["--dataset", "amazon", "--tt-ranks", "8", "--tt-ratio", "9"], "not both"),
        (["--hashed-rows", "5"], "need --embedding dense"),
        (["--embedding", "dense", "--narrow-dim", "17"], "above --embedding-dim 16"),
        (["--history", "5"], "--history does not apply to --dataset criteo"),
    ],
)
def test_unusable_flags_are_named(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        train(tmp_path, *flags)


def test_a_column_that_could_be_the_click_stops_a_new_run_but_no_stored_one(tmp_path, monkeypatch):
    rows = (f"{user},{user + step},{step % 2}\n" for user in range(20) for step in range(5))
    (tmp_path / "log.csv").write_text("user,item,bought\n" + "".join(rows))
    flags = ["--dataset", "amazon", "--data", tmp_path / "log.csv"]
    with pytest.raises(SystemExit, match="--columns click=bought"):
        train(tmp_path / "new", *flags)

    # Earlier releases trained on all rows of such a log.
    with monkeypatch.context() as earlier:
        earlier.setattr(UnusedColumns, "check_for_click", lambda self: None)
        first = train(tmp_path / "stored", *flags, "--epochs", 1)
    shutil.rmtree(tmp_path / "stored" / "prepared")
    assert train(tmp_path / "stored", *flags, "--epochs", 2, "--resume")["steps"] == 2 * first["steps"]
    flowtt("predict", "--checkpoint", tmp_path / "stored", "--test-rows", *flags[2:], "--output", tmp_path / "a.csv")
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 1 + first["test_rows"]


def test_a_log_without_histories_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="no user has the 3 different items"):
        train(tmp_path, "--dataset", "amazon", "--data", write_log(tmp_path / "log.csv", [0, 1, 1], [0, 0, 1]))


@pytest.fixture(scope="module")
def small_log(tmp_path_factory):
    """Four in five of a user's items are among 18 that 27 other users favour too."""
    random, users = np.random.default_rng(0), np.arange(5500).repeat(12)
    near = random.integers(18, size=len(users)) * 200 + users % 200
    items = np.where(random.random(len(users)) < 0.8, near, random.integers(3600, size=len(users)))
    return write_log(tmp_path_factory.mktemp("small") / "log.csv", users, items)


@pytest.mark.parametrize("seed", [3, 4])
def test_default_flags_learn_a_small_log_on_seeds_whose_mlp_starts_against_it(small_log, tmp_path, seed):
    flags = ["--dataset", "amazon", "--data", small_log, "--cache", small_log.with_name("cache"), "--seed", seed]
    assert train(tmp_path, *flags)["test_auc"] > 0.8
