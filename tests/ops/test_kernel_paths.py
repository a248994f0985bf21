"""The ways in which the kernels cut up a batch."""

import math

import pytest
import torch

from flowtt_torchrec.ops.batch import hashed_ids
from flowtt_torchrec.ops.cuda import backend, family, runtime, tiling
from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.ops.lookup import MIN_WORKSPACE_BYTES
from flowtt_torchrec.tt.shape import TTShape
from tests.ops.cases import Case
from tests.reference import assert_close, doubles


def group_by(monkeypatch, method):
    monkeypatch.setattr(family.Family, "method", lambda *_: method)


@pytest.fixture(params=[family.BITMAP, family.SPARSE, family.SORT])
def grouping(request, monkeypatch):
    group_by(monkeypatch, request.param)
    return request.param


def shape(rows, p=None):
    return TTShape.choose(rows, 32, 32, p)


@pytest.mark.parametrize("ids", ["skewed", "uniform", "equal"])
def test_both_groupings_with_shared_keys(kernel_device, grouping, ids):
    features = [Feature(0, 0), Feature(1, 0, mean=True), Feature(0, 2), Feature(1, 2)]
    Case.draw(kernel_device, [shape(4000), shape(900)], features, ids=ids, weighted=True).check()


def test_slices_with_many_groups_and_groups_with_many_rows(kernel_device, grouping):
    shapes = [shape(600, (300, 1, 2)), shape(6000, (2, 1, 3000))]
    Case.draw(kernel_device, shapes, size=300, longest=30, ids="uniform").check()


@pytest.mark.parametrize(
    ("q", "ranks", "sequences"),
    [((2, 4, 4), 32, False), ((4, 8, 4), (8, 19), False), ((3, 3, 4), (5, 3), False), ((4, 4, 4), 16, True)],
)
def test_short_groups_long_ones_and_the_few_rows_that_end_a_long_one(kernel_device, q, ranks, sequences):
    lengths = [1] * 24 + [1, 2, 3, 1] * 8 + [3] * 8 + [9, 1, 1, 1] * 4
    ids = [2 * d1 * 300 + 7 * d3 for d1, length in enumerate(lengths) for d3 in range(length)]
    ids += range(300, 300 + tiling.DIGIT_ROWS + 1)
    table = TTShape.choose(48_000, math.prod(q), ranks, (80, 2, 300), q)
    case = Case.draw(kernel_device, [table], sequences=sequences)
    case.ids = torch.tensor(ids, device=kernel_device)
    case.lengths = torch.ones_like(case.ids)[None]
    case.check()


def test_a_very_long_slice_of_a_bitmap_is_grouped_in_pieces(kernel_device):
    case = Case.draw(kernel_device, [shape(10**6, (2000, 1, 500)), shape(900)], size=100, longest=30)
    case.check()
    if kernel_device.type == "cpu":
        assert runtime.gpu_of(kernel_device).launched[3:5] == ["rank_slices", "cut_slices"]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_any_id_is_hashed_to_the_same_row_on_every_path(device, grouping, dtype):
    features = [Feature(0, 0, hashed=True), Feature(1, 1), Feature(1, 0, mean=True, hashed=True)]
    case = Case.draw(device, [shape(10**6 + 3), shape(900)], features, longest=1, weighted=True)
    raw, limits = int(case.lengths[0].sum()), torch.iinfo(dtype)
    case.ids = case.ids.to(dtype)
    case.ids[:raw] = torch.randint(limits.min, limits.max, (raw,), dtype=dtype)
    case.ids[:4] = torch.tensor([limits.min, limits.max, -1, 0])
    case.orders = (None, torch.randperm(900, dtype=torch.int32, device=device))
    case.check()
    with torch.no_grad():
        assert_close(case.run(), case.expected(doubles(case.cores), case.weights))
    case.lookup.check_ids()


def test_the_hash_is_splitmix64():
    assert hashed_ids(torch.tensor([0]), 2**40).item() == 0xE220A8397B1DCDAF // 2 % 2**40


def test_bags_longer_than_a_window(kernel_device, grouping):
    Case.draw(kernel_device, [shape(60), shape(60)], size=3, longest=6000, weighted=True).check()


def test_more_rows_than_the_workspace_holds(kernel_device, grouping):
    """The row buffer takes 1,024 rows of 512 bytes, and a sort 14,563 keys."""
    shapes = [TTShape.choose(rows, 128, 32, (2, 2, rows // 4)) for rows in (300, 2400, 40, 600)]
    options = {"ids": "uniform", "weighted": True, "workspace_bytes": MIN_WORKSPACE_BYTES}
    Case.draw(kernel_device, shapes, size=100, longest=80, **options).check()


@pytest.mark.parametrize("rows", [1023, 1024, 1025])
def test_rows_that_end_at_the_edge_of_a_round(kernel_device, grouping, rows):
    shapes = [TTShape.choose(1025, 128, 32, (2, 1, 513))] * 2
    case = Case.draw(kernel_device, shapes, workspace_bytes=MIN_WORKSPACE_BYTES)
    case.ids = torch.arange(rows, device=kernel_device)
    case.lengths = torch.tensor([[rows - 1, 1], [0, 0]], device=kernel_device)
    case.check()


def test_batches_of_nearly_one_size_share_a_plan(kernel_device, grouping, monkeypatch):
    plans, plan = [], backend.Plan
    monkeypatch.setattr(backend, "Plan", lambda *arguments: plans.append(1) or plan(*arguments))
    case = Case.draw(kernel_device, [shape(4000)], [Feature(0, 0), Feature(0, 0, mean=True)])
    for lookups in 1025, 1088, 1050:
        case.ids = torch.randint(4000, (lookups,), device=kernel_device)
        case.lengths = case.lengths.new_tensor([[lookups - 9, 9]])
        case.check()
    assert len(plans) == 1


def test_a_planned_span_may_lie_beyond_the_ids(kernel_device, monkeypatch):
    group_by(monkeypatch, family.SORT)
    monkeypatch.setattr(family, "MAX_SORT_KEYS", 1024)
    case = Case.draw(kernel_device, [shape(60)])
    case.ids = torch.randint(60, (2**15 + 1,), device=kernel_device)
    case.lengths = case.lengths.new_tensor([[2**14, 2**14, 1]])
    case.check()


def test_more_bitmaps_than_the_workspace_holds(emulated):
    case = Case.draw("cpu", [shape(900_000, (30, 2, 15000))] * 3, size=8, workspace_bytes=MIN_WORKSPACE_BYTES)
    case.check()
    assert emulated.launched.count("forward") == emulated.launched.count("backward") == 3


def test_all_tables_take_one_launch_sequence_and_backward_reuses_it(emulated):
    case = Case.draw("cpu", [shape(rows) for rows in range(10, 110, 10)], size=4, weighted=True)
    case.weights = case.weights.detach()
    case.run().sum().backward()
    assert emulated.launched == ["mark_rows", "count_slices", "schedule", "rank_slices", "forward", "backward"]


def test_offsets_beyond_the_ids_read_nothing(kernel_device, grouping):
    case = Case.draw(kernel_device, [shape(900)])
    expected = case.run()
    case.lengths[0, -1] += 10_000
    assert torch.equal(case.run(), expected)
    with pytest.warns(RuntimeWarning, match="the batch is malformed"):
        case.lookup.check_ids()


@pytest.mark.parametrize("weighted", [False, True])
def test_one_hot_inference_skips_grouping(kernel_device, weighted):
    shapes = [shape(900), TTShape.choose(2**40, 17, (5, 37), (2**16, 2**8, 2**16))]
    features = [Feature(0, 0, True), Feature(1, 1), Feature(0, 1, rows=range(50, 800), columns=range(3, 20))]
    case = Case.draw(kernel_device, shapes, features, size=9, longest=1, weighted=weighted)
    case.lengths[0, :2] = torch.tensor([int(case.lengths[0, :2].sum()), 0])
    case.ids[-1] = -7
    with torch.no_grad():
        assert_close(case.run(), case.expected(doubles(case.cores), case.weights))
    with pytest.warns(RuntimeWarning, match="is out of range"):
        case.lookup.check_ids()
    if kernel_device.type == "cpu":
        assert runtime.gpu_of(kernel_device).launched == ["one_hot"] * 2


def test_order_renames_the_rows_of_its_table(device, grouping):
    features = [Feature(0, 0), Feature(1, 1), Feature(1, 0, rows=range(200, 700))]
    case = Case.draw(device, [shape(900)] * 2, features, longest=1, weighted=True)
    for _ in range(2):
        case.orders = (None, torch.randperm(900, dtype=torch.int32, device=device))
        case.check()
        with torch.no_grad():
            assert_close(case.run(), case.expected(doubles(case.cores), case.weights))


def test_kernels_refuse_an_order_that_they_cannot_read(kernel_device):
    case = Case.draw(kernel_device, [shape(900)] * 2)
    case.orders = (None, torch.randperm(899, dtype=torch.int32, device=kernel_device))
    with pytest.raises(ValueError, match="table 't1': an order must be 900 contiguous int32"):
        case.run()
