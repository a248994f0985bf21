import pytest
import torch

from flowtt_torchrec.tt.shape import TTShape
from tests.ops.cases import Case
from tests.reference import assert_close


def case_on(device, **options):
    return Case.draw(device, [TTShape.choose(90, 32, 32)] * 2, **{"size": 5, **options})


@pytest.mark.parametrize("weighted", [False, True])
def test_operators_pass_opcheck(device, weighted):
    case = case_on(device, weighted=weighted)
    for core in case.cores:
        core.data /= 6
    orders = [torch.randperm(rows, dtype=torch.int32, device=device) for rows in ((90, 0) if weighted else ())]
    batch, rest = (case.ids, case.offsets), ([0, 1], orders, case.lookup.spec)
    torch.library.opcheck(torch.ops.flowtt.lookup, (case.cores, *batch, case.weights, 5, *rest))
    cores, weights = [core.detach() for core in case.cores], case.weights.detach() if weighted else None
    grad = torch.randn(5, 64, device=device)
    torch.library.opcheck(torch.ops.flowtt.lookup_backward, (grad, weighted, cores, *batch, weights, 5, *rest))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_says_that_it_is_slow_and_repeats_bit_for_bit(kernel_device):
    case = case_on(kernel_device, size=20_000 if kernel_device.type == "cuda" else 20, weighted=True)
    case.ids[3] = -1
    results = []
    with pytest.warns(RuntimeWarning, match="far slower") as warned:
        case.check()
        for _ in range(3):
            out = case.run()
            results.append([out, *torch.autograd.grad(out.square().sum(), [*case.cores, case.weights])])
    assert any("id -1" in str(warning.message) for warning in warned)
    assert all(torch.equal(*pair) for other in results[1:] for pair in zip(results[0], other, strict=True))


def test_changing_a_core_before_backward_is_an_error(device):
    case = case_on(device)
    out = case.run()
    with torch.no_grad():
        case.cores[1] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [(torch.Tensor.double, "must be float32"), (lambda core: core[1:].clone(), "must have the shape")],
)
def test_kernels_refuse_a_core_that_they_cannot_read(kernel_device, change, message):
    case = case_on(kernel_device)
    case.cores[4] = change(case.cores[4])
    with pytest.raises(RuntimeError, match=f"table 't1': core 1 {message}"):
        case.run()


@pytest.mark.gpu
def test_output_of_more_than_2_to_the_31_elements():
    size = 2**24 + 8
    case = Case.draw("cuda", [TTShape.choose(5000, 128, 32)], size=8, ids="uniform")
    expected = case.run()
    gradients = torch.autograd.grad(expected, case.cores, torch.ones_like(expected))
    case.lengths = torch.nn.functional.pad(case.lengths, (size - 8, 0))
    out = case.run()
    assert out.numel() > 2**31 and not out[:-8].any()
    assert_close(out[-8:], expected)
    for pair in zip(torch.autograd.grad(out, case.cores, out.detach().fill_(1)), gradients, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("old_is_kept", [True, False])
def test_replaced_core_is_noticed(kernel_device, old_is_kept):
    case = case_on(kernel_device)
    for _ in range(3):
        case.run()
    old = case.cores[4].data
    case.cores[4].data = torch.randn_like(old)
    if not old_is_kept:
        del old
    case.check()


@pytest.mark.parametrize("change", ["core", "order"])
def test_a_change_is_noticed_after_grouping_has_started(kernel_device, change):
    case = case_on(kernel_device)
    for _ in range(3):
        case.run()
    if change == "core":
        case.cores[4].data = torch.randn_like(case.cores[4])
    else:
        case.orders = (None, torch.randperm(90, dtype=torch.int32, device=kernel_device))
    case.check()
