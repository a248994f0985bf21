"""Hot rows of 8 bits: their format, their lookup, their step and their upkeep, in PyTorch and in the kernels."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flowtt_torchrec.ops import packed, packed_upkeep, packed_weight, row_rules
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import plan, runtime
from flowtt_torchrec.ops.cuda.backend import CudaBackend
from flowtt_torchrec.ops.cuda.family import BITMAP, SORT, SPARSE
from flowtt_torchrec.ops.hot_torch import TorchHotRows
from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.ops.lookup import DEFAULT_WORKSPACE_BYTES, MIN_WORKSPACE_BYTES, Lookup
from flowtt_torchrec.ops.store import Store
from flowtt_torchrec.ops.table import Table, Tables, tt_tables
from flowtt_torchrec.tt.shape import TTShape
from tests.ops.cases import Case, draw_ids
from tests.ops.test_hot_rows import hot_rows_of
from tests.ops.test_kernel_paths import group_by, rounds_of_64_rows  # noqa: F401
from tests.ops.test_update import kernel_steps  # noqa: F401
from tests.reference import assert_close, doubles

SHAPES = [TTShape.choose(900, 16, 8), TTShape.choose(500, 16, 8), TTShape.choose(5400, 16, 8, (2, 3, 900))]
SLOTS, WIDTHS = [48, 0, 608], [8, 0, 16]


def empty(slots, width, device="cpu"):
    index = torch.zeros(packed.index_words(slots), dtype=torch.int64, device=device)
    return index, torch.zeros(slots, width, dtype=torch.int8, device=device)


@dataclasses.dataclass
class PackedCase(Case):
    """`hots` has each table's packed weight, and its rows as the reference's index lists them."""

    def tables(self):
        layout = self.lookup.layout
        hots = [(place, weight, weight.slots.index) for place, weight, _ in self.hots]
        codes = [(place, weight.slots.codes) for place, weight, _ in self.hots]
        return Tables(tt_tables(self.cores, self.orders, layout.depths, hots, codes), self.cores[0].device)

    def run(self):
        out = self.lookup(self.tables(), self.batch())
        return out[:, : self.lookup.layout.shapes[0].dim] if self.lookup.layout.sequences else out

    def expected(self, parameters, weights):
        dim = self.lookup.layout.shapes[0].dim
        padded = [torch.nn.functional.pad(each, (0, dim - each.shape[1])) for each in parameters if each.dim() == 2]
        return super().expected([*parameters[: len(self.cores)], *padded], weights)


def draw(device, shapes, slots, widths, *arguments, orders=(), **options):
    """Most hot rows are among those of the batch, and some slots are empty."""
    case = PackedCase.draw(device, shapes, *arguments, hot_rows=slots, hot_widths=widths, **options)
    case.orders = orders
    for place, rows in hot_rows_of(case, slots):
        weight = packed_weight.weight_of(*empty(slots[place], widths[place], device), torch.float32, True)
        own = packed_weight.rows_of(weight)
        own.fill(rows, 4 * torch.randn(len(rows), min(widths[place], shapes[place].dim), device=device), 1)
        case.hots += ((place, weight, torch.nn.functional.pad(own.index.keys, (1, 0))),)
    return case


@given(st.integers(1, 2**40), st.integers(0, 3))
def test_an_index_names_the_rows_that_it_was_given(rows, more):
    rows = rows % (40 * packed.MAX_TAG) + 1
    slots = packed.slot_range(rows)[: more + 1][-1]
    index, codes = empty(slots, 4)
    own = packed.Rows.of(codes, index)
    chosen = torch.cat([torch.tensor([0, rows - 1]), torch.randint(rows, (10,))]).unique()
    own.fill(chosen, torch.ones(len(chosen), 4), 1)
    assert sorted(own.index.held()[0].tolist()) == chosen.tolist()
    assert own.index.find(chosen)[0].tolist() == list(range(len(chosen)))
    assert own.index.is_sound(rows)
    assert rows == 1 or not own.index.is_sound(rows - 1)
    own.drop(torch.cat([chosen[1:], (chosen[1:] + 1).clamp(max=rows - 1)]))
    assert own.index.held()[0].tolist() == [0]


def test_ids_with_a_stride_of_the_buckets_spread_over_them():
    index = packed.Index.of(empty(1024, 4)[0])
    assert index.place_of(torch.arange(512) * 64)[0].bincount().max() <= packed.WAYS


@pytest.mark.parametrize("size", [1e-7, 0.03, 200])
def test_rounding_is_within_a_unit_and_has_no_bias(size):
    index, codes = empty(16, 8)
    rows = packed.Rows.of(codes, index)
    rows.fill(torch.arange(16), torch.zeros(16, 8), 1)
    values = size * (2 * torch.rand(16, 8) - 1)
    unit = (values.abs().amax(1, keepdim=True) / 127 * 1.13).clamp(min=1.1e-9)
    errors = []
    for _ in range(300):
        rows.write(values)
        errors.append((rows.values() - values) / unit)
    assert torch.stack(errors).abs().max() < 1
    assert torch.stack(errors).mean(0).abs().max() < 0.12


@pytest.mark.parametrize(("method", "sequences"), [(BITMAP, False), (SPARSE, True), (SORT, False)])
def test_output_and_gradients(device, monkeypatch, method, sequences):
    group_by(monkeypatch, method)
    draw(device, SHAPES, SLOTS, WIDTHS, size=60, longest=30, weighted=not sequences, sequences=sequences).check()


def test_orders_hashes_shared_tables_and_parts_of_the_columns(device):
    features = [Feature(0, 0, hashed=True), Feature(0, 1, True, hashed=True), Feature(1, 1, columns=range(4, 12))]
    orders = [torch.randperm(900).int().to(device) for _ in range(2)]
    draw(device, SHAPES[:1] * 2, [32, 16], [16, 8], features, orders=orders).check()


def test_an_odd_last_factor_and_several_passes(kernel_device):
    draw(kernel_device, [TTShape.choose(900, 75, (33, 3), q=(5, 5, 3))], [48], [68], longest=20).check()


@pytest.mark.usefixtures("rounds_of_64_rows")
@pytest.mark.parametrize("sequences", [False, True])
def test_more_rounds_than_are_described_at_once(kernel_device, monkeypatch, sequences):
    monkeypatch.setattr(plan, "ROW_WORDS_SHARE", 130 * 12 / DEFAULT_WORKSPACE_BYTES)
    case = draw(kernel_device, SHAPES, SLOTS, WIDTHS, size=40, longest=10, ids="uniform", sequences=sequences)
    case.check()
    check_steps(case, "adagrad")


def test_rows_beyond_31_bits(kernel_device):
    table = TTShape.choose(2**31 + 2**20, 16, 8)
    slots = packed.slot_range(table.rows)[0]
    check_steps(draw(kernel_device, [table], [slots], [4], size=2, longest=2, ids="equal"), "adagrad")


def test_a_row_with_very_many_lookups(kernel_device):
    draw(kernel_device, SHAPES[:1], [16], [16], size=700, longest=100, ids="equal").check()


@pytest.mark.parametrize("longest", [1, 6])
def test_without_grouping(kernel_device, longest):
    case = draw(kernel_device, SHAPES, SLOTS, WIDTHS, longest=longest)
    with torch.no_grad():
        assert_close(case.run(), case.expected(doubles(case.parameters), None))


RULES = {
    "sgd": (row_rules.RowSGD, {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.3}),
    "adagrad": (row_rules.RowAdagrad, {"lr": 0.5, "eps": 0.1, "lr_decay": 0.5, "maximize": True}),
    "adam": (
        row_rules.RowAdam,
        {"lr": 0.5, "eps": 0.1, "betas": (0.9, 0.8), "weight_decay": 0.1, "decoupled_weight_decay": True},
    ),
    "rmsprop": (row_rules.RowRMSprop, {"lr": 0.1, "eps": 0.1, "alpha": 0.9}),
    "adamax": (row_rules.RowAdamax, {"lr": 0.5, "eps": 0.1, "betas": (0.9, 0.8)}),
}


def exact_step(name, values, gradient, state, step):
    """The values and the state after step number `step`, for the options in RULES."""
    square = gradient.square().mean(1, keepdim=True)
    if name == "sgd":
        return values - 0.2 * (gradient + 0.3 * values), state
    if name == "adagrad":
        state = state + square
        return values + 0.5 / (1 + 0.5 * step) * gradient / (state.sqrt() + 0.1), state
    if name == "adam":
        state = 0.8 * state + 0.2 * square
        return 0.95 * values - 0.5 * gradient / ((state / (1 - 0.8 ** (step + 1))).sqrt() + 0.1), state
    if name == "rmsprop":
        state = 0.9 * state + 0.1 * square
        return values - 0.1 * gradient / (state.sqrt() + 0.1), state
    state = torch.maximum(0.8 * state, square.sqrt() + 0.1)
    return values - 0.5 * gradient / state, state


def check_steps(case, name, lookups=1):
    """Each row comes within a unit of the exact step, and nearly all to the very code that the hashes give."""
    kind, options = RULES[name]
    weights = [weight for _, weight, _ in case.hots]
    rule, still = kind(weights, **options), torch.optim.SGD(case.cores, 0)
    tables = case.tables()
    store = Store(case.lookup, lambda: tables, [[still]] * len(case.cores) + [[rule]] * len(weights))
    states = [torch.zeros(())] * len(weights)
    for step in range(2):
        exact = doubles(case.parameters)
        twins = [packed.Rows.of(each.slots.codes.cpu().clone(), each.slots.index.cpu().clone()) for each in weights]
        out = sum(store(case.batch()) for _ in range(lookups))[:, : 16 if case.lookup.layout.sequences else None]
        out.backward(grad := torch.randn_like(out))
        case.expected(exact, None).backward(lookups * grad.double())
        for k, (weight, twin, before) in enumerate(zip(weights, twins, exact[len(case.cores) :], strict=True)):
            used = before.grad.any(1, keepdim=True)
            wanted, states[k] = exact_step(name, before.detach(), before.grad, states[k], step)
            twin.round_into(torch.arange(len(weight)), wanted.float().cpu(), used[:, 0].cpu())
            assert used.any()
            assert ((weight - torch.where(used, wanted, before)).abs() <= wanted.abs().amax(1, True) / 110).all()
            assert (weight.slots.codes.cpu() != twin.codes).float().mean() < (0.02 if weight.is_cuda else 0.005)
            if kind.state_name:
                assert_close(rule.state[weight][kind.state_name], (states[k] * used)[:, 0], 1e-4)


@pytest.mark.parametrize("name", RULES)
def test_the_rules(device, kernel_steps, name):  # noqa: F811
    check_steps(draw(device, SHAPES, SLOTS, WIDTHS, size=40, longest=20), name)
    assert len(kernel_steps) == (2 if runtime.gpu_of(device) else 0)


@pytest.mark.parametrize("sequences", [False, True])
def test_several_lookups_make_one_step(device, kernel_steps, sequences):  # noqa: F811
    check_steps(draw(device, SHAPES, SLOTS, WIDTHS, size=40, longest=20, sequences=sequences), "adagrad", lookups=2)
    assert not kernel_steps


@pytest.mark.parametrize(
    "unable", ["can_step", "can_step_rows", None], ids=["flat gradient", "entries", "all in kernels"]
)
def test_wide_rows_over_several_rounds(kernel_device, monkeypatch, unable):
    if unable:
        monkeypatch.setattr(CudaBackend, unable, lambda *_: False)
    options = {"size": 100, "longest": 60, "ids": "uniform", "workspace_bytes": MIN_WORKSPACE_BYTES}
    case = draw(kernel_device, [TTShape.choose(30_000, 127, 8)], [912], [76], **options)
    if not unable:
        case.check()
    check_steps(case, "adagrad")


@pytest.mark.parametrize(("count", "steps"), [(300, 20), (2 * packed_upkeep.SAMPLE, 3)])
def test_the_kernels_come_to_the_same_index_as_pytorch_in_any_order(kernel_device, count, steps):
    features = [Feature(0, 0), Feature(0, 1), Feature(1, 1), Feature(2, 0, hashed=True)]
    lookup = Lookup(["a", "b", "c"], SHAPES, features, hot_rows=[48, 0, 112], hot_widths=[8, 0, 8])
    twin, order = TorchHotRows(lookup.layout), torch.randperm(900).int()

    def tables_on(device):
        tables = tt_tables([torch.zeros(0)] * 9, [order.to(device), None, None])
        for place in 0, 2:
            index, codes = empty(lookup.layout.hot_rows[place], 8, device)
            tables[place] = tables[place]._replace(hot_weight=codes, hot_index=index, hot_codes=codes)
        return Tables(tables, device)

    ours, theirs = tables_on(kernel_device), tables_on(torch.device("cpu"))
    for step in range(steps):
        ids = (draw_ids("skewed", 900, count + 50) + step // 10 * 7) % 905 - 2
        batch = Batch(ids, torch.tensor([0, 9, count, count, count + 50]), None, 2, (0, 1))
        lookup.hot_backend(kernel_device).upkeep(ours, batch.map(lambda part: part.to(kernel_device)), (0, 2))
        ids[:count] = ids[torch.randperm(count)]
        twin.upkeep(theirs, batch, (0, 2), None)
        for place in 0, 2:
            assert torch.equal(ours.each[place].hot_index.cpu(), theirs.each[place].hot_index), step
    index = packed.Index.of(theirs.each[0].hot_index)
    assert index.is_sound(900)
    assert index.tags.any()
    assert index.clock >= 3 * packed_upkeep.HALF_LIFE


def test_a_long_run_of_ids_has_only_its_share_in_the_window(kernel_device):
    """More would not fit the kernels' scratch memory."""
    lookup = Lookup(["t"], [TTShape.choose(2**24, 16, 8)], [Feature(0, 0)], hot_rows=[2**21], hot_widths=[4])
    ids = torch.arange(3 * packed_upkeep.SAMPLE)
    batch = Batch(ids, torch.tensor([0, len(ids)]), None, 1, (0,))
    for clock in range(3):
        index, codes = empty(2**21, 4)
        packed.Index.of(index).clock.fill_(clock)
        table = Table(hot_index=index.to(kernel_device, copy=True), hot_codes=codes.to(kernel_device))
        on_device = batch.map(lambda part: part.to(kernel_device))
        lookup.hot_backend(kernel_device).upkeep(Tables([table], kernel_device), on_device, (0,))
        packed_upkeep.upkeep(packed.Index.of(index), ids, len(ids))
        assert torch.equal(table.hot_index.cpu(), index)
        assert packed.Index.of(index).tags.count_nonzero() == pytest.approx(packed_upkeep.SAMPLE, rel=0.01)


@pytest.mark.parametrize(("size", "steps"), [(500, 150), (6000, 200)], ids=["all buckets", "a window"])
def test_the_hot_rows_become_the_most_frequent_of_late(size, steps):
    index = packed.Index.of(empty(256, 4)[0])
    ages = torch.zeros(256)
    for first in 0, 5000:
        for _ in range(steps):
            rows = torch.cat([torch.randint(first, first + 100, (size,)), torch.randint(10**4, 500_000, (3 * size,))])
            index.scales.fill_(1)
            packed_upkeep.upkeep(index, rows, len(rows))
            ages = (ages + 1) * index.scales.flatten()
        places, slots = index.find(torch.arange(first, first + 100))
        assert len(places) >= 95
        # Three times as many rare ids as frequent ones have not pushed them out again.
        assert ages[slots].median() > 30
