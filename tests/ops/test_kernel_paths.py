"""The ways in which the kernels cut up a batch."""

import math

import pytest
import torch

from flowtt_torchrec.ops.batch import hashed_ids
from flowtt_torchrec.ops.cuda import backend, family, pipeline, plan, runtime, stages, wave
from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.ops.lookup import DEFAULT_WORKSPACE_BYTES, MIN_WORKSPACE_BYTES
from flowtt_torchrec.tt.shape import TTShape
from tests.ops.cases import Case
from tests.reference import assert_close, doubles


def group_by(monkeypatch, method):
    monkeypatch.setattr(family.Family, "method", lambda *_: method)


@pytest.fixture(params=[family.BITMAP, family.SPARSE, family.SORT])
def grouping(request, monkeypatch):
    group_by(monkeypatch, request.param)
    return request.param


def plans_of(case):
    (used,) = case.lookup.backends.values()
    return plan.plan_batch(used.families, case.batch())[0]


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
    ids += range(300, 300 + 257)
    table = TTShape.choose(48_000, math.prod(q), ranks, (80, 2, 300), q)
    case = Case.draw(kernel_device, [table], sequences=sequences)
    case.ids = torch.tensor(ids, device=kernel_device)
    case.lengths = torch.ones_like(case.ids)[None]
    case.check()


def test_a_very_long_slice_of_a_bitmap_is_grouped_in_pieces(kernel_device):
    case = Case.draw(kernel_device, [shape(10**6, (2000, 1, 500)), shape(900)], size=100, longest=30)
    case.check()
    assert plans_of(case)[0].pieces > 1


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
    Case.draw(kernel_device, [shape(60), shape(60)], size=3, longest=12000, weighted=True).check()


@pytest.fixture(params=["noticed", "unknown"])
def round_count(request, monkeypatch):
    """Whether the host learns how many rounds a batch needs before it has launched all that it could need."""
    if request.param == "unknown":
        monkeypatch.setattr(pipeline.Notice, "read", lambda _: None)


@pytest.mark.usefixtures("round_count")
def test_more_rows_than_the_workspace_holds(kernel_device, grouping):
    shapes = [TTShape.choose(rows, 128, 32, (2, 2, rows // 4)) for rows in (300, 2400, 40, 600)]
    options = {"ids": "uniform", "weighted": True, "workspace_bytes": MIN_WORKSPACE_BYTES}
    case = Case.draw(kernel_device, shapes, size=100, longest=80, **options)
    case.check()
    assert plans_of(case)[0].rounds > 1


@pytest.fixture
def rounds_of_64_rows(monkeypatch):
    """Two of them are described at a time."""
    monkeypatch.setattr(plan, "MAX_ROUND_ROWS", 64)
    monkeypatch.setattr(plan, "ROW_WORDS_SHARE", 128 * 8 / DEFAULT_WORKSPACE_BYTES)


@pytest.mark.usefixtures("rounds_of_64_rows", "round_count")
@pytest.mark.parametrize("rows", [63, 64, 65, 128, 129, 300])
@pytest.mark.parametrize("p", [(2, 1, 200), (200, 2, 1)], ids=["within a group", "between tiles"])
def test_rows_that_end_at_the_edge_of_a_round(kernel_device, grouping, rows, p):
    case = Case.draw(kernel_device, [shape(400, p)] * 4)
    case.ids = torch.cat([torch.arange(rows), torch.arange(rows % 2)]).to(kernel_device)
    case.lengths = torch.tensor([[0, 0], [rows - 1, 1], [0, 0], [0, rows % 2]], device=kernel_device)
    case.check()
    assert plans_of(case)[0].round_rows <= 64


@pytest.mark.usefixtures("rounds_of_64_rows")
def test_rounds_that_the_batch_turns_out_not_to_need_are_not_launched(emulated):
    case = Case.draw("cpu", [shape(900)], size=100, longest=20, ids="equal")
    case.check()
    assert plans_of(case)[0].rounds > 10
    assert emulated.launched.count("rebuild_rows") == emulated.launched.count("core_gradients") == 1


@pytest.mark.parametrize("sequences", [False, True])
def test_runs_of_light_tiles_beside_tiles_that_outweigh_several_runs(kernel_device, monkeypatch, sequences):
    monkeypatch.setattr(stages, "RUNS_PER_PROCESSOR", 1 if kernel_device.type == "cuda" else 20)
    monkeypatch.setattr(plan, "MAX_ROUND_ROWS", 1200)
    case = Case.draw(kernel_device, [shape(900 * 400, (30, 400, 30))], sequences=sequences)
    one_row_a_slice = 30 * torch.arange(400)
    first_slice = (12_000 * torch.arange(30)[:, None] + torch.arange(30)).flatten()
    case.ids = torch.cat([one_row_a_slice, first_slice, first_slice + 30 * 200]).to(kernel_device)
    case.lengths = torch.ones_like(case.ids)[None]
    case.check()


def test_without_room_for_a_list_of_slots(kernel_device, monkeypatch):
    monkeypatch.setattr(plan, "SLOTS_SHARE", 0)
    case = Case.draw(kernel_device, [shape(4000), shape(900)], weighted=True)
    case.check()
    assert not plans_of(case)[0].lists_slots


def test_the_quick_quotient_is_exact_below_2_to_the_31():
    for divisor in range(1, 2**16 + 1):
        multiplier, shift = wave._exact_divisor(divisor)
        # The error grows with the number, and shows first just below a multiple of the divisor.
        worst = 2**31 // divisor * divisor - 1
        assert multiplier < 2**32
        assert [number * multiplier >> shift for number in (divisor, worst)] == [1, worst // divisor]


def test_batches_of_nearly_one_size_share_a_plan(kernel_device, grouping, monkeypatch):
    plans = []
    monkeypatch.setattr(backend, "plan_batch", lambda *arguments: plans.append(1) or plan.plan_batch(*arguments))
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
    case = Case.draw("cpu", [shape(1_500_000, (50, 2, 15000))] * 3, size=8, workspace_bytes=MIN_WORKSPACE_BYTES)
    case.check()
    assert emulated.launched.count("rebuild_rows") == emulated.launched.count("core_gradients") == 3


def test_all_tables_take_one_launch_sequence_and_backward_reuses_it(emulated):
    case = Case.draw("cpu", [shape(rows) for rows in range(10, 110, 10)], size=4, weighted=True)
    case.weights = case.weights.detach()
    case.run().sum().backward()
    assert emulated.launched == [
        *("mark_rows", "count_slices", "schedule", "rank_slices", "cut_work"),
        *("pack_for_forward", "describe_tiles", "rebuild_rows", "pool_scaled"),
        *("pack_for_backward", "sum_row_gradients", "core_gradients", "finish_cores"),
    ]


def test_many_tables_are_grouped_before_they_are_listed_unless_they_have_orders(kernel_device):
    case = Case.draw(kernel_device, [shape(60)] * backend.SLOWLY_LISTED_TABLES, size=3)
    case.check()
    case.orders = [torch.randperm(60, dtype=torch.int32, device=kernel_device)] * backend.SLOWLY_LISTED_TABLES
    case.check()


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
