"""The sum of each unique row's gradient, through tasks, buckets, windows and stretches."""

import pytest
import torch

from flowtt_torchrec.ops.cuda import plan
from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.ops.lookup import MIN_WORKSPACE_BYTES
from flowtt_torchrec.tt.shape import TTShape
from tests.ops import test_hot_rows
from tests.ops.cases import Case
from tests.ops.test_kernel_paths import grouping, plans_of  # noqa: F401
from tests.ops.test_update import ADAGRAD, check_steps
from tests.reference import assert_close, doubles

SHAPES = [TTShape.choose(rows, 128, 32, (3, 2, rows // 6)) for rows in (300, 6000, 90_000)]
SUMS = [Feature(0, 0), Feature(1, 1), Feature(1, 0), Feature(2, 2)]


@pytest.mark.usefixtures("grouping")
@pytest.mark.parametrize("ids", ["skewed", "uniform", "equal"])
def test_shared_tables_and_keys_over_several_rounds(kernel_device, ids):
    Case.draw(kernel_device, SHAPES, SUMS, size=70, longest=40, ids=ids, workspace_bytes=MIN_WORKSPACE_BYTES).check()


@pytest.mark.parametrize(("q", "ranks"), [((4, 4, 4), (5, 3)), ((4, 6, 3), (9, 34)), ((8, 8, 8), (16, 16))])
def test_other_shapes_and_a_bag_longer_than_a_window(kernel_device, q, ranks):
    case = Case.draw(kernel_device, [TTShape.choose(9000, q[0] * q[1] * q[2], ranks, (4, 3, 750), q)])
    case.ids, case.lengths = torch.randint(9000, (2203,)).to(kernel_device), case.lengths.new_tensor([[3, 0, 2200]])
    case.check()


@pytest.mark.parametrize(
    ("other", "weighted"),
    [(Feature(1, 1), True), (Feature(1, 1, mean=True), False), (Feature(1, 1, columns=range(32, 96)), False)],
    ids=["weights", "mean", "columns"],
)
def test_bags_whose_gradient_is_not_that_of_their_rows(kernel_device, other, weighted):
    Case.draw(kernel_device, SHAPES, [Feature(1, 0), other], ids="uniform", weighted=weighted).check()


def test_steps_with_hot_rows(kernel_device):
    check_steps(test_hot_rows.draw(kernel_device, SHAPES, [40, 40, 40], SUMS), ADAGRAD)


@pytest.mark.parametrize("view", [lambda wide: wide[:, 8:520], lambda wide: wide[:1, :512].expand(24, -1)])
def test_the_gradient_may_be_a_view(kernel_device, view):
    case, grad = Case.draw(kernel_device, SHAPES, SUMS), view(torch.randn(24, 600, device=kernel_device))
    exact = doubles(case.cores)
    wanted = torch.autograd.grad(case.expected(exact, None), exact, grad.double())
    for pair in zip(torch.autograd.grad(case.run(), case.cores, grad), wanted, strict=True):
        assert_close(*pair)


@pytest.mark.usefixtures("grouping")
def test_rows_that_wrong_offsets_leave_out_get_no_gradient(kernel_device):
    case = Case.draw(kernel_device, SHAPES[1:2])
    case.ids, case.lengths = torch.arange(6, device=kernel_device), case.lengths.new_tensor([[5, -2, 3]])
    assert not any(each.any() for each in torch.autograd.grad(case.run().sum(), case.cores))
    with pytest.warns(RuntimeWarning, match="malformed"):
        case.lookup.check_ids()


@pytest.mark.parametrize("room", [1 / 4, 1 / 2**12], ids=["one stretch", "several"])
@pytest.mark.parametrize("weighted", [False, True])
def test_buckets_of_several_windows_beside_nearly_empty_ones(kernel_device, monkeypatch, room, weighted):
    monkeypatch.setattr(plan, "ENTRIES_SHARE", room)
    monkeypatch.setattr(plan, "SUM_WINDOW_FLOATS", 32 * 1000)
    shapes = [TTShape.choose(600, 32, 32, (3, 2, 100))] * 2
    case = Case.draw(kernel_device, shapes, [Feature(0, 0), Feature(1, 1)], size=400, longest=50, weighted=weighted)
    case.check()
    (used,) = plans_of(case)
    assert (used.bucket_sizes.stretch_tasks < used.backward_tasks) == (room < 1 / 4)


@pytest.mark.parametrize("used", [(1100, 1000), (60, 2100)], ids=["keys wrap around", "too many for one table"])
def test_more_buckets_in_a_round_than_keys(kernel_device, monkeypatch, used):
    monkeypatch.setattr(plan, "MIN_BUCKET_FLOATS", 1)
    monkeypatch.setattr(plan, "SUM_WINDOW_FLOATS", 2 * 128)
    case = Case.draw(kernel_device, SHAPES[1:2] * 2, [Feature(0, 0), Feature(1, 1)])
    case.ids = torch.cat([torch.randperm(count) for count in used]).to(kernel_device)
    case.lengths = case.lengths.new_tensor([[count - 30, 30] for count in used])
    case.check()
    assert plans_of(case)[0].round_rows > plan.MAX_KEYS


def test_long_runs_of_empty_bags(kernel_device):
    case = Case.draw(kernel_device, [TTShape.choose(600, 32, 32)], [Feature(0, 0)])
    case.lengths = case.lengths.new_zeros(1, 80_000)
    case.lengths[0, [3, 40_000, -1]] = 2
    case.ids = torch.arange(6, device=kernel_device)
    case.check()
