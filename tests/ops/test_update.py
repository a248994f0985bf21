"""The backward kernel steps the used slices as `torch.optim` steps whole cores."""

import pytest
import torch

from flowtt_torchrec.ops.cuda import plan
from flowtt_torchrec.ops.cuda.backend import CudaBackend
from flowtt_torchrec.ops.lookup import MIN_WORKSPACE_BYTES
from flowtt_torchrec.ops.member import DecoupledAdagrad
from flowtt_torchrec.ops.store import Store
from flowtt_torchrec.ops.table import Tables, tt_tables
from flowtt_torchrec.tt.shape import TTShape
from tests.ops.cases import Case
from tests.ops.test_kernel_paths import grouping, rounds_of_64_rows  # noqa: F401
from tests.reference import assert_close, doubles

SGD = (torch.optim.SGD, {"lr": 0.01, "maximize": True})
ADAGRAD = (torch.optim.Adagrad, {"lr": 0.1, "lr_decay": 0.5, "initial_accumulator_value": 10.0})
# Slices of one tile, of a few tiles by their groups or their rows, and of very many.
P = [(4, 40, 6), (100, 3, 2), (2, 3, 900), (700, 1, 3)]


@pytest.fixture
def kernel_steps(monkeypatch):
    """A list with an entry for each backward call that stepped the middle cores itself."""
    steps, real = [], CudaBackend.step_used_parts
    monkeypatch.setattr(CudaBackend, "step_used_parts", lambda *arguments: steps.append(1) or real(*arguments))
    return steps


def through_store(case, optimizers):
    """What looks up the batch of `case` in a store, which steps each parameter by its `optimizers`."""
    layout = case.lookup.layout
    tables = Tables(tt_tables(case.cores, case.orders, layout.depths, case.hots), case.cores[0].device)
    store = Store(case.lookup, lambda: tables, optimizers)
    batch = case.batch()
    return lambda: store(batch)[:, : layout.shapes[0].dim if layout.sequences else None]


def check_steps(case, choice, steps=2):
    for core in case.cores:
        core.data /= 4
    start, exact = doubles(case.parameters), doubles(case.parameters)
    for twin, core in zip(exact, case.parameters, strict=True):
        twin.requires_grad_(core.requires_grad)
    optimizer, reference = (choice[0](cores, **choice[1]) for cores in (case.parameters, exact))
    look_up = through_store(case, [[optimizer]] * len(exact))
    for _ in range(steps):
        out = look_up()
        out.backward(grad := torch.randn_like(out))
        reference.zero_grad()
        case.expected(exact, None).backward(grad.double())
        reference.step()
    for core, twin, first in zip(case.parameters, exact, start, strict=True):
        assert_close(core - first, twin - first, 1e-4)
        assert_close(core, twin)
        for name, value in reference.state[twin].items():
            # A square has twice the relative error of its gradient.
            assert_close(optimizer.state[core][name], value, 2e-5)


@pytest.mark.usefixtures("grouping")
@pytest.mark.parametrize("choice", [SGD, ADAGRAD], ids=["sgd", "adagrad"])
@pytest.mark.parametrize("shares", [False, True])
def test_short_and_long_slices(kernel_device, kernel_steps, monkeypatch, choice, shares):
    if not shares:
        monkeypatch.setattr(plan, "SHARED_SLICES_SHARE", 0)
    shapes = [TTShape.choose(p[0] * p[1] * p[2], 16, 8, p) for p in P]
    check_steps(Case.draw(kernel_device, shapes, size=150, longest=50, ids="uniform"), choice)
    assert len(kernel_steps) == 2


@pytest.mark.parametrize(("dim", "ranks"), [(17, (5, 3)), (128, 32), (1024, (9, 34))])
def test_other_shapes_over_several_rounds(kernel_device, kernel_steps, dim, ranks):
    shapes = [TTShape.choose(p[0] * p[1] * p[2], dim, ranks, p) for p in [(40, 20, 6), (3, 4, 90)]]
    options = {"ids": "uniform", "workspace_bytes": MIN_WORKSPACE_BYTES}
    check_steps(Case.draw(kernel_device, shapes, size=40, longest=8 if dim > 128 else 50, **options), ADAGRAD, 1)
    assert kernel_steps


@pytest.mark.usefixtures("rounds_of_64_rows")
@pytest.mark.parametrize("p", [(2, 2, 200), (64, 6, 2)], ids=["within a slice", "between slices"])
def test_rounds_that_end_within_a_slice_and_between_two(kernel_device, kernel_steps, p):
    case = Case.draw(kernel_device, [TTShape.choose(768, 16, 8, p)])
    case.ids, case.lengths = torch.arange(768).to(kernel_device), case.lengths.new_full((1, 96), 8)
    check_steps(case, ADAGRAD, 1)
    assert kernel_steps


@pytest.mark.usefixtures("rounds_of_64_rows")
def test_a_table_skips_all_its_rounds_if_only_the_last_has_a_gradient_that_is_not_finite(kernel_device, kernel_steps):
    case = Case.draw(kernel_device, [TTShape.choose(900, 16, 8)] * 2)
    case.ids, case.lengths = torch.arange(900).repeat(2).to(kernel_device), case.lengths.new_ones(2, 900)
    before = [core.detach().clone() for core in case.cores]
    out = through_store(case, [[torch.optim.SGD(case.cores, lr=0.1)]] * 6)()
    grad = torch.ones_like(out)
    grad[-1, 0] = torch.inf
    out.backward(grad)
    assert kernel_steps
    assert list(map(torch.equal, case.cores, before)) == [True] * 3 + [False] * 3


def test_an_output_far_larger_than_the_cores_takes_the_whole_gradient(kernel_device, kernel_steps, monkeypatch):
    monkeypatch.setattr("flowtt_torchrec.ops.cuda.backend.FLAT_GRADIENT_FIXED_FLOATS", 0)
    check_steps(Case.draw(kernel_device, [TTShape.choose(8, 16, 8)], size=400, longest=1), SGD)
    assert not kernel_steps


def test_frozen_cores_stay(kernel_device, kernel_steps):
    case = Case.draw(kernel_device, [TTShape.choose(900, 16, 8)] * 2)
    for index in 1, 3:
        case.cores[index].requires_grad_(False)
    check_steps(case, ADAGRAD)
    assert kernel_steps


@pytest.mark.parametrize("more", [{"weight_decay": 0.1}, {"momentum": 0.5}])
def test_a_rule_that_moves_unused_slices_takes_the_whole_gradient(kernel_device, kernel_steps, more):
    check_steps(Case.draw(kernel_device, [TTShape.choose(90_000, 16, 8)]), (SGD[0], SGD[1] | more))
    assert not kernel_steps


def test_a_decoupled_decay_has_a_kernel_under_adagrad(kernel_device, monkeypatch):
    steps, real = [], DecoupledAdagrad.step
    monkeypatch.setattr(DecoupledAdagrad, "step", lambda optimizer: steps.append(optimizer) or real(optimizer))
    case = Case.draw(kernel_device, [TTShape.choose(900, 16, 8)])
    check_steps(case, (DecoupledAdagrad, ADAGRAD[1] | {"weight_decay": 0.3}))
    assert len(set(steps)) == 1  # The reference's.


def test_a_batch_that_is_sorted_in_pieces_takes_the_whole_gradient(kernel_device, kernel_steps):
    shapes = [TTShape.choose(2**36, 16, 8, (2**16, 16, 2**16))]
    check_steps(Case.draw(kernel_device, shapes, size=200, longest=160, workspace_bytes=MIN_WORKSPACE_BYTES), SGD, 1)
    assert not kernel_steps


@pytest.mark.usefixtures("rounds_of_64_rows", "grouping")
@pytest.mark.parametrize(
    ("rows", "starts"),
    [
        ([40, 0, 40, 20, 40], [0, 40, 100, 140]),
        ([40, 40, 40], [0, 64, 120]),
        ([64, 0, 0, 1], [0, 64, 65]),
        ([30, 100, 30], [0, 64, 128, 160]),
        ([50, 100, 20], [0, 50, 114, 170]),
    ],
)
def test_a_round_ends_with_a_table_if_that_takes_no_further_round(kernel_device, rows, starts):
    case = Case.draw(kernel_device, [TTShape.choose(400, 32, 32)] * len(rows))
    case.ids = torch.cat([3 * torch.arange(count) for count in rows]).to(kernel_device)
    case.lengths = torch.tensor([[count // 2, 0, count - count // 2] for count in rows], device=kernel_device)
    case.check()
    (found,) = case.lookup.group(
        Tables(tt_tables(case.cores, (), case.lookup.layout.depths), kernel_device), case.batch()
    )
    first = found.plan.kept.offsets["round_starts"]
    assert found.memory[first : first + 4 * len(starts)].view(torch.int32).tolist() == starts
    check_steps(case, (torch.optim.Adagrad, {"lr": 0.01, "initial_accumulator_value": 1.0}))


@pytest.mark.gpu
def test_memory_follows_the_batch():
    case = Case.draw("cuda", [TTShape.choose(4 * 10**7, 64, 32)] * 20, size=16)
    look_up = through_store(case, [[torch.optim.Adagrad(case.cores)]] * len(case.cores))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    look_up().sum().backward()
    # The outer cores have a gradient and packed copies. The middle ones, which are 94% of the bytes, have neither.
    middle = sum(core.nbytes for core in case.cores[1::3])
    outer = sum(core.nbytes for core in case.cores) - middle
    assert torch.cuda.max_memory_allocated() - before < 3 * outer + 0.02 * middle
