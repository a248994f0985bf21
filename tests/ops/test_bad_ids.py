import warnings

import pytest
import torch

from flowtt_torchrec.tt.shape import TTShape
from tests.ops.cases import Case
from tests.ops.test_kernel_paths import grouping  # noqa: F401

ROWS = 950  # p is (10, 10, 10), so this id lies in the padding
BAD_IDS = [-1, ROWS, 2**40, -(2**63)]


def with_bad_id(device, bad, **options):
    case = Case.draw(device, [TTShape.choose(ROWS, 32, 32)] * 2, weighted=True, **options)
    case.ids[-3] = bad
    return case


@pytest.mark.parametrize("bad", BAD_IDS)
def test_cpu_raises_naming_the_table_and_the_id(bad):
    with pytest.raises(IndexError, match=f"table 't1': id {bad} is out of range; valid ids are 0 to 949"):
        with_bad_id("cpu", bad).run()


@pytest.mark.usefixtures("grouping")
@pytest.mark.parametrize("bad", BAD_IDS)
def test_kernels_skip_it_and_warn_once(kernel_device, bad):
    case = with_bad_id(kernel_device, bad)
    case.check()
    with pytest.warns(RuntimeWarning, match=f"table 't1': id {bad} is out of range"):
        case.lookup.check_ids()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        case.lookup.check_ids()


def test_next_call_raises_on_request(kernel_device):
    case = with_bad_id(kernel_device, -1, on_bad_id="raise")
    case.run().cpu()
    with pytest.raises(IndexError, match="table 't1': id -1"):
        case.run()


def test_batch_of_only_bad_ids_touches_no_core(kernel_device):
    case = with_bad_id(kernel_device, -1)
    case.ids.fill_(ROWS)
    for core in case.cores:
        core.data.fill_(torch.nan)
    out = case.run()
    out.sum().backward()
    assert not out.any() and not any(core.grad.any() for core in case.cores)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda case: {"ids": case.ids.float()}, TypeError, "ids must be a 1-D int32 or int64 tensor"),
        (lambda case: {"ids": case.ids.to("meta")}, RuntimeError, "tables are on cpu, but the ids are on meta"),
        (lambda case: {"weights": case.weights[1:]}, ValueError, "ids but .* weights"),
        (lambda case: {"lengths": case.lengths[:1]}, ValueError, "48 bags need 49 offsets"),
        (lambda case: {"lengths": case.lengths + 1}, ValueError, "must add up to the number of its ids"),
    ],
)
def test_malformed_batch_is_refused(change, error, message):
    case = with_bad_id("cpu", 0)
    vars(case).update(change(case))
    with pytest.raises(error, match=message):
        case.run()
