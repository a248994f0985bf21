"""Hot rows in the lookup, in the backward kernel's step, and in the upkeep."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flowtt_torchrec.ops import hot
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda.family import BITMAP, SORT, SPARSE
from flowtt_torchrec.ops.hot_torch import TorchHotRows
from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.ops.lookup import MIN_WORKSPACE_BYTES, Lookup
from flowtt_torchrec.ops.table import Tables, tt_tables
from flowtt_torchrec.tt.shape import TTShape
from tests.ops.cases import Case, draw_ids
from tests.ops.test_kernel_paths import group_by
from tests.ops.test_update import ADAGRAD, SGD, check_steps, kernel_steps  # noqa: F401
from tests.reference import assert_close, doubles, hashed

# Short groups, no hot rows, and groups that span several cells and chunks.
SHAPES = [TTShape.choose(900, 16, 8), TTShape.choose(500, 16, 8), TTShape.choose(5400, 16, 8, (2, 3, 900))]
SLOTS = [37, 0, 600]


def empty(slots, dim, device="cpu"):
    return torch.zeros(slots, dim, device=device), torch.zeros(hot.index_words(slots), dtype=torch.int64, device=device)


def hot_rows_of(case, slots):
    """Yield the place of each table with hot rows, and every other row that the batch uses. A slot stays empty."""
    layout = case.lookup.layout
    for place in layout.hot_place:
        feature = layout.features[layout.features_of[place][0]]
        ids = case.ids.split(case.lengths.sum(1).tolist())[feature.key]
        ids = hashed(ids, layout.shapes[place].rows) if feature.hashed else ids
        rows = case.orders[place][ids].long() if case.orders else ids
        yield place, rows.unique()[::2][: slots[place] - 1]


def draw(device, shapes, slots, *arguments, orders=(), **options):
    """Most hot rows are among those of the batch, and some slots are empty."""
    case = Case.draw(device, shapes, *arguments, hot_rows=slots, **options)
    case.orders = orders
    for place, rows in hot_rows_of(case, slots):
        weight, index = empty(slots[place], shapes[place].dim, device)
        hot.fill(weight, hot.Index.of(index, slots[place]), rows, 4 * torch.randn_like(weight[: len(rows)]))
        hot.Index.of(index, slots[place]).flags.zero_()
        case.hots += ((place, weight.requires_grad_(), index),)
    return case


@pytest.mark.parametrize(("method", "sequences"), [(BITMAP, False), *itertools.product((SPARSE, SORT), (False, True))])
def test_output_and_gradients(device, monkeypatch, method, sequences):
    group_by(monkeypatch, method)
    draw(
        device, SHAPES, SLOTS, size=100, longest=60, ids="uniform", weighted=not sequences, sequences=sequences
    ).check()


@pytest.mark.parametrize("sequences", [False, True])
def test_several_rounds_of_rows_that_are_no_multiple_of_four(device, sequences):
    shapes, options = [TTShape.choose(30_000, 127, 8)], {"workspace_bytes": MIN_WORKSPACE_BYTES, "sequences": sequences}
    draw(device, shapes, [900], size=100, longest=60, ids="uniform", **options).check()


@pytest.mark.parametrize("ranks", [(8,), (8, 8), (4, 8, 4)])
def test_orders_hashes_shared_tables_and_other_depths(device, ranks):
    features = [Feature(0, 0, hashed=True), Feature(0, 1, True, hashed=True), Feature(1, 1)]
    orders = [torch.randperm(900).int().to(device) for _ in range(2)]
    draw(device, [TTShape.choose(900, 16, ranks)] * 2, [20, 5], features, orders=orders).check()


def test_the_words_around_the_keys_are_not_taken_for_keys(device):
    case = draw(device, SHAPES[:1], [20], size=100, longest=10)
    index = hot.Index.of(case.hots[0][2], 20)
    cold = sorted(set(case.ids.tolist()) - set(index.held()[0].tolist()))
    index.clock.fill_(cold[0] + 1)
    index.counts[:2] = torch.tensor([cold[1] + 1, 0])
    case.check()


@pytest.mark.parametrize("longest", [1, 6])
def test_without_grouping(kernel_device, longest):
    case = draw(kernel_device, [TTShape.choose(900, 14, 8, None, (2, 2, 4)), *SHAPES[1:]], SLOTS, longest=longest)
    with torch.no_grad():
        assert_close(case.run(), case.expected(doubles(case.parameters), None))


@pytest.mark.parametrize("choice", [SGD, ADAGRAD], ids=["sgd", "adagrad"])
@pytest.mark.parametrize("sequences", [False, True])
def test_the_backward_kernel_steps_the_used_hot_rows(kernel_device, kernel_steps, choice, sequences):  # noqa: F811
    check_steps(draw(kernel_device, SHAPES, SLOTS, size=60, longest=20, sequences=sequences), choice)
    assert len(kernel_steps) == 2


@pytest.mark.parametrize("frozen", [(0,), (0, 1)])
def test_frozen_hot_rows_stay(kernel_device, frozen):
    case = draw(kernel_device, SHAPES, SLOTS)
    for place in frozen:
        case.hots[place][1].requires_grad_(False)
    check_steps(case, ADAGRAD)


@pytest.mark.parametrize(("count", "steps"), [(300, 25), (hot.SAMPLE + 999, 2)])
def test_the_kernels_come_to_the_same_index_as_pytorch(kernel_device, count, steps):
    features = [Feature(0, 0), Feature(0, 1), Feature(1, 1), Feature(2, 0, hashed=True)]
    lookup = Lookup(["a", "b", "c"], SHAPES, features, hot_rows=[37, 0, 100])
    twin, order = TorchHotRows(lookup.layout), torch.randperm(900).int()

    def tables_on(device):
        cores = [torch.zeros(shape, device=device) for shape in lookup.layout.core_shapes]
        hots = [(place, *empty(lookup.layout.hot_rows[place], 16, device)) for place in (0, 2)]
        return Tables(tt_tables(cores, [order.to(device), None, None], hots=hots), device)

    ours, theirs = tables_on(kernel_device), tables_on(torch.device("cpu"))
    for step in range(steps):
        ids = (draw_ids("skewed", 900, count + 50) + step // 10 * 7) % 905 - 2
        batch = Batch(ids, torch.tensor([0, 9, count, count, count + 50]), None, 2, (0, 1))
        for table in (*ours.each[::2], *theirs.each[::2]):
            table.hot_weight.add_(1)
        lookup.hot_backend(kernel_device).upkeep(ours, batch.map(lambda part: part.to(kernel_device)), (0, 2))
        twin.upkeep(theirs, batch, (0, 2), None)
        for found, wanted in zip(ours.tensors, theirs.tensors, strict=True):
            assert torch.equal(found.cpu(), wanted), step
    index = hot.Index.of(theirs.each[0].hot_index, 37)
    assert index.is_sound(900)
    assert index.clock > hot.HALF_LIFE * 37


@given(st.integers(1, 200), st.floats(0, 1))
def test_any_rows_fit_as_many_slots(slots, share):
    weight, stored = empty(slots, 1)
    index, rows = hot.Index.of(stored, slots), torch.randperm(1000)[: round(slots * share)]
    hot.fill(weight, index, rows, rows[:, None].float())
    places, found = index.find(torch.arange(1000))
    assert places.tolist() == weight[found, 0].tolist() == sorted(rows.tolist())
    hot.upkeep(weight, index, torch.arange(1000), torch.arange(1000))
    assert index.is_sound(1000)


def test_the_hot_rows_become_the_most_frequent_of_late():
    weight, stored = empty(256, 1)
    index = hot.Index.of(stored, 256)
    for first in 0, 5000:
        for _ in range(150):
            rows = torch.cat([torch.randint(first, first + 100, (500,)), torch.randint(10**4, 10**9, (1500,))])
            hot.upkeep(weight, index, rows, torch.arange(2000))
            weight += 1
        places, slots = index.find(torch.arange(first, first + 100))
        assert len(places) == 100
        # Three times as many rare ids as frequent ones have not pushed any out again.
        assert weight[slots].median() > 30
        assert weight[slots].min() > 3
