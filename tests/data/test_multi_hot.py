"""MLPerf's arrays are read with their own bags."""

import numpy as np
import pytest
import torch

from flowtt_torchrec.data import npy
from flowtt_torchrec.data.criteo import MLPERF_BAG_SIZES, MLPERF_ROWS, stored_bag_sizes
from flowtt_torchrec.data.feed import raw_batches
from flowtt_torchrec.data.loader import Loader
from flowtt_torchrec.data.prepare import prepare
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.dlrm.splits import click_features, with_stored_bags
from flowtt_torchrec.errors import InputError
from tests.dlrm.predict.scoring import assert_reproduces, predict
from tests.dlrm.runs import BRIEF, train


def write_day(folder, day, rows=10, sizes=MLPERF_BAG_SIZES, save=np.savez):
    """Returns each feature's bags."""
    random = np.random.default_rng(day)
    bags = [
        random.integers(most, size=(rows, size), dtype=np.int32) for most, size in zip(MLPERF_ROWS, sizes, strict=True)
    ]
    folder.mkdir(exist_ok=True)
    np.save(folder / f"day_{day}_dense.npy", np.log(np.arange(rows)[:, None] * np.arange(13) + 3, dtype=np.float32))
    np.save(folder / f"day_{day}_labels.npy", np.arange(rows, dtype=np.int32)[:, None] % 2)
    save(folder / f"day_{day}_sparse_multi_hot.npz", **{str(number): ids for number, ids in enumerate(bags)})
    return bags


def test_the_model_gets_the_files_bags_after_an_interruption_and_through_either_feed(tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "BLOCK_ROWS", 4)
    days = [write_day(tmp_path / "days", 2), write_day(tmp_path / "days", 10, save=np.savez_compressed)]

    def interrupt(rows):
        if rows > 10:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(tmp_path / "days", tmp_path / "rows", interrupt)
    rows = prepare(tmp_path / "days", tmp_path / "rows")
    features = click_features(with_stored_bags(Options(), stored_bag_sizes(rows)))
    loader = Loader(rows, features, 20)
    fed = next(raw_batches(loader, features, range(1), pin_memory=False)).to(torch.device("cpu"))
    for batch in next(loader.batches(range(1))), fed:
        assert batch.labels.tolist() == [0, 1] * 10
        torch.testing.assert_close(batch.dense[3], torch.log1p(3 * torch.arange(13.0)))
        for number, size in enumerate(MLPERF_BAG_SIZES):
            feature = batch.sparse[f"C{number + 1}"]
            assert feature.lengths().tolist() == [size] * 20
            assert feature.values().tolist() == np.concatenate([day[number] for day in days]).ravel().tolist()


def test_a_run_trains_resumes_and_scores_only_such_bags(tmp_path):
    data = tmp_path / "days"
    write_day(data, 0, rows=300)
    metrics = train(tmp_path / "run", *BRIEF, "--data", data)
    assert_reproduces(metrics, tmp_path / "run", tmp_path, data=data / "day_0_sparse_multi_hot.npz")
    assert train(tmp_path / "run", "--resume", "--epochs", 2)["steps"] == 8
    np.save(data / "day_0_sparse.npy", np.zeros((300, 26), np.int32))
    with pytest.raises(InputError, match="was trained on arrays with bags of 3,2,1"):
        predict(tmp_path / "run", tmp_path, data=data / "day_0_sparse.npy")
    with pytest.raises(InputError, match="look like the same rows twice"):
        prepare(data, tmp_path / "rows")
    with pytest.raises(InputError, match="has its own bags"):
        with_stored_bags(Options(multi_hot_sizes=",".join("2" * 26)), MLPERF_BAG_SIZES)


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (np.full((10, 3), -1), "row 1: an id of C1 must be"),
        (np.zeros((9, 3), int), "differ in their numbers of rows"),
        (np.zeros((10, 4), int), "bags have other sizes"),
        (np.zeros((10, 3)), "expected integers"),
        (np.full((10, 3), None), "expected integers"),
        (np.zeros((3, 10), int).T, "column by column"),
    ],
)
def test_unusable_bags_are_reported(tmp_path, first, message):
    write_day(tmp_path / "days", 0)
    write_day(tmp_path / "days", 1, save=lambda path, **arrays: np.savez(path, **arrays | {"0": first}))
    with pytest.raises(InputError, match=f"day_1_sparse_multi_hot.npz.*{message}"):
        prepare(tmp_path / "days", tmp_path / "rows")


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data[:200] + b"\x01\0\0\0" * 2 + data[208:]])
def test_a_damaged_archive_is_reported(tmp_path, damage):
    write_day(tmp_path, 0)
    path = tmp_path / "day_0_sparse_multi_hot.npz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="damaged or cut short"):
        prepare(path, tmp_path / "rows")
