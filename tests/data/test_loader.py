import math

import numpy as np
import pytest
import torch

from flowtt_torchrec.data.criteo import ROW
from flowtt_torchrec.data.features import SparseFeatures, dense_features
from flowtt_torchrec.data.loader import Loader

FEATURES = SparseFeatures((1000,) * 26, (1,) * 26)


def numbered(count):
    rows = np.zeros(count, ROW)
    rows["sparse"] = np.arange(count)[:, None]
    return rows


def step_rows(step, world_size, **options):
    """The numbers and weights of the rows that count in a step, over all ranks."""
    loaders = [Loader(numbered(21), FEATURES, 10, rank, world_size, **options) for rank in range(world_size)]
    batches = [next(loader.batches(range(step, step + 1))) for loader in loaders]
    assert len({len(batch.labels) for batch in batches}) == 1
    numbers = torch.cat([batch.sparse["C1"].values() for batch in batches])
    weights = torch.cat([batch.weights for batch in batches]) / world_size
    return numbers[weights > 0].tolist(), weights[weights > 0].tolist()


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_a_step_has_the_same_rows_and_weights_on_any_number_of_ranks(world_size):
    assert step_rows(1, world_size) == (list(range(10, 20)), pytest.approx([0.1] * 10))
    assert step_rows(2, world_size) == ([20], pytest.approx([0.1]))
    assert step_rows(3, world_size)[0] == list(range(10))


def test_shuffling_visits_every_row_once_in_a_new_order_each_epoch():
    first, second = ([n for s in steps for n in step_rows(s, 2, shuffle_seed=1)[0]] for steps in ((0, 1, 2), (3, 4, 5)))
    assert sorted(first) == sorted(second) == list(range(21))
    assert first != second


@pytest.mark.parametrize(("options", "steps"), [({}, 3), ({"drop_last": True}, 2), ({"limit": 1}, 1)])
def test_an_epoch_ends_at_the_limit_or_the_last_batch(options, steps):
    assert len(Loader(numbered(21), FEATURES, 10, **options)) == steps


def test_negative_and_missing_counts_become_finite_inputs():
    rows = np.zeros(1, ROW)
    rows["dense"][0, :4] = [-3, np.nan, 0, 9]
    assert dense_features(torch.from_numpy(rows["dense"].copy()))[0, :4].tolist() == pytest.approx(
        [-math.log(4), -1, 0, math.log(10)]
    )


@pytest.mark.parametrize("pareto", [False, True])
def test_a_multi_hot_bag_starts_with_its_id_and_depends_on_it_alone(pareto):
    rows = numbered(200)
    rows["sparse"][100:] += 900
    batch = SparseFeatures((1000,) * 26, (1, 5, *[2] * 24), pareto)(rows)
    assert batch["C2"].lengths().tolist() == [5] * 200
    bags = batch["C2"].values().view(200, 5)
    assert bags[:100, 0].tolist() == list(range(100))
    assert torch.equal(bags[:100], bags[100:])
    assert 0 <= bags.min() <= bags.max() < 1000
    assert ((bags[:, 1:] < 100).float().mean() > 0.5) == pareto
