import functools

import numpy as np
import pytest
import torch

from flowtt_torchrec.data import feed
from flowtt_torchrec.data.criteo import KAGGLE_TABLE_ROWS
from flowtt_torchrec.data.features import SparseFeatures
from flowtt_torchrec.data.feed import raw_batches
from flowtt_torchrec.data.interactions.examples import ExampleLoader, Examples
from flowtt_torchrec.data.loader import Loader
from flowtt_torchrec.data.synthetic import synthetic_clicks
from tests.conftest import CUDA
from tests.data.interactions.test_examples import sequences

MULTI_HOT = (3, 1, 9, *[1, 2] * 11, 4)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("bag_sizes", "pareto"), [((1,) * 26, False), (MULTI_HOT, False), (MULTI_HOT, True)])
@pytest.mark.parametrize(("rank", "world_size", "seed"), [(0, 1, None), (2, 3, 5)])
def test_features_computed_on_the_device_are_the_loaders(device, bag_sizes, pareto, rank, world_size, seed):
    rows = synthetic_clicks(25)[4:]
    rows["dense"][:, :3] = [np.nan, -3, 0]
    # The bits of a signalling NaN, which a copy through float32 must keep.
    rows["sparse"][:, 2] = 0xFF800001
    features = SparseFeatures(KAGGLE_TABLE_ROWS, bag_sizes, pareto)
    loader = Loader(rows, features, 10, rank, world_size, shuffle_seed=seed)
    raw = raw_batches(loader, features, range(1, 9), pin_memory=device == "cuda")
    for batch, expected in zip(raw, loader.batches(range(1, 9)), strict=True):
        actual = batch.to(torch.device(device), non_blocking=True).to(torch.device("cpu"))
        torch.testing.assert_close(actual.dense, expected.dense)
        for part in ("values", "lengths", "length_per_key", "stride"):
            np.testing.assert_array_equal(getattr(actual.sparse, part)(), getattr(expected.sparse, part)(), strict=True)
        assert torch.equal(actual.labels, expected.labels)
        assert torch.equal(actual.weights, expected.weights)


@pytest.mark.parametrize(("block_ids", "sizes"), [(1, [1] * 6), (2 * 4 * 26, [2, 2, 1, 1]), (10**6, [5, 1])])
def test_blocks_hold_steps_of_one_size_within_the_limit(monkeypatch, block_ids, sizes):
    monkeypatch.setattr(feed, "BLOCK_IDS", block_ids)
    features = SparseFeatures(KAGGLE_TABLE_ROWS, (1,) * 26)
    batches = raw_batches(Loader(synthetic_clicks(22), features, 4), features, range(6), pin_memory=False)
    assert [len(batch.block.words) for batch in batches if batch.step == 0] == sizes


def log_loader(*arguments):
    random = np.random.default_rng(0)
    log = sequences(random.integers(12, size=90).tolist(), random.integers(200, size=90).tolist())
    return ExampleLoader(Examples(log, history=3, held_out=False), *arguments, seed=5)


def click_loader(*arguments):
    return Loader(synthetic_clicks(95), SparseFeatures(KAGGLE_TABLE_ROWS, MULTI_HOT), *arguments, shuffle_seed=5)


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("make", [log_loader, click_loader])
@pytest.mark.parametrize(("rank", "world_size"), [(0, 1), (2, 3)])
def test_batches_built_in_blocks_are_the_loaders(monkeypatch, device, make, rank, world_size):
    monkeypatch.setattr(feed, "BLOCK_STEPS", 4)
    loader = make(10, rank, world_size)
    steps = range(1, 2 * len(loader) + 3)
    pin = functools.partial(feed._pinned, torch.device("cuda", 0)) if device == "cuda" else torch.clone
    for actual, expected in zip(feed.built_batches(loader, steps, pin), loader.batches(steps), strict=True):
        for part in ("values", "lengths", "length_per_key", "stride"):
            np.testing.assert_array_equal(getattr(actual.sparse, part)(), getattr(expected.sparse, part)(), strict=True)
        for part in ("dense", "labels", "weights"):
            torch.testing.assert_close(getattr(actual, part), getattr(expected, part))
