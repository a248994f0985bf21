"""Lookups with a row for each id, against the float64 reference."""

import functools

import pytest
import torch

from flowtt_torchrec.ops.cuda import family
from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.ops.lookup import MIN_WORKSPACE_BYTES
from flowtt_torchrec.tt.shape import TTShape
from tests.ops.cases import Case
from tests.ops.test_kernel_paths import group_by, round_count, rounds_of_64_rows  # noqa: F401
from tests.ops.test_update import ADAGRAD, check_steps, kernel_steps  # noqa: F401

draw = functools.partial(Case.draw, sequences=True)


@pytest.fixture(params=[family.SPARSE, family.SORT])
def grouping(request, monkeypatch):
    group_by(monkeypatch, request.param)


def shape(rows, p=None):
    return TTShape.choose(rows, 128, 32, p)


@pytest.mark.parametrize(("dim", "ranks"), [(1, 3), (16, 8), (17, (5, 3)), (128, 32), (200, 16), (512, 32), (1536, 9)])
def test_shapes(device, dim, ranks):
    draw(device, [TTShape.choose(rows, dim, ranks) for rows in (10**9, 700)], size=8, longest=80).check()


@pytest.mark.parametrize("ids", ["skewed", "uniform", "equal"])
def test_shared_tables_row_shards_and_orders(device, grouping, ids):
    features = [Feature(0, 0), Feature(1, 1), Feature(0, 2, rows=range(1000, 3000)), Feature(1, 3, hashed=True)]
    case = draw(device, [shape(4000), shape(900)], features, ids=ids, longest=30)
    case.orders = (torch.randperm(4000, dtype=torch.int32, device=device), None)
    case.check()


def test_tables_whose_rows_are_padded_differently(device):
    draw(device, [TTShape.choose(900, 16, 8), TTShape.choose(900, 16, (5, 3), q=(2, 3, 3))]).check()


def test_more_rows_and_ids_than_the_workspace_holds(device):
    shapes = [shape(rows, (2, 2, rows // 4)) for rows in (300, 4800, 40, 600)]
    draw(device, shapes, size=100, longest=80, ids="uniform", workspace_bytes=MIN_WORKSPACE_BYTES).check()


def test_no_ids(device):
    draw(device, [shape(900)], longest=0).check()


def test_bad_ids_give_zeros_and_a_report(kernel_device, grouping):
    case = draw(kernel_device, [shape(900)] * 2)
    case.ids[0], case.ids[-1] = 900, -3
    case.check()
    with pytest.warns(RuntimeWarning, match="is out of range"):
        case.lookup.check_ids()


def test_overlapping_keys_are_reported(kernel_device, grouping):
    case = draw(kernel_device, [shape(900)] * 3)
    case.lengths[0, -1] += 100
    case.lengths[1, 0] -= 200
    case.lengths[2, 0] += 100
    case.run().sum().backward()
    with pytest.warns(RuntimeWarning, match="the batch is malformed"):
        case.lookup.check_ids()


def test_the_backward_kernel_steps_the_middle_cores(kernel_device, kernel_steps):  # noqa: F811
    check_steps(draw(kernel_device, [shape(5000, (50, 20, 5)), shape(900)], longest=60), ADAGRAD)
    assert len(kernel_steps) == 2


def test_a_step_takes_one_grouping(emulated):
    draw("cpu", [shape(900)] * 2).run().sum().backward()
    assert emulated.launched[emulated.launched.index("cut_work") + 1 :] == [
        *("pack_for_forward", "describe_tiles", "rebuild_rows", "copy_repeats"),
        *("pack_for_backward", "sum_row_gradients", "core_gradients", "finish_cores"),
    ]


@pytest.mark.usefixtures("rounds_of_64_rows", "round_count")
def test_rows_of_more_rounds_than_are_described_at_once(kernel_device, grouping):
    draw(kernel_device, [TTShape.choose(900, 32, 32)] * 2, size=20, longest=30, ids="uniform").check()
