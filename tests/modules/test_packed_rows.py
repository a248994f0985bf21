"""Hot rows of 8 bits in an unsharded collection: their optimizers, their memory, their state, and conversions."""

import copy
import io
import weakref

import pytest
import torch
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward as apply_in_backward
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from flowtt_torchrec import (
    TTEmbedding,
    TTEmbeddingBagCollection,
    compress,
    decompress,
    grow,
    load_checkpoint,
    portable,
    save_checkpoint,
    timing,
)
from flowtt_torchrec.modules.config import table_bytes
from tests.modules.helpers import tt
from tests.modules.test_hot_rows import INDEX, ROWS, WEIGHT, drifting, features, whole
from tests.reference import assert_close
from tests.serving.helpers import assert_same_output, in_forms

SLOTS = 32
# Between two runs that sum in another order, the rounding of a few values may go the other way.
FLIPS = 3e-3


def collection(device="cpu", rows=ROWS, seed=0, **more):
    torch.manual_seed(seed)
    fields = {"hot_rows": SLOTS, "hot_bits": 8, **more}
    return TTEmbeddingBagCollection([tt("t", rows, 16, ["f"], **fields)], device=device)


def hot_of(model):
    return model.embedding_bags["t"].hot


def train(model, optimizer=None, steps=range(12), penalty=0):
    for step in steps:
        loss = model(features(drifting(step), model.device)).values().sin().sum()
        (loss + penalty * hot_of(model).weight.square().sum() if penalty else loss).backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
    return model


def fused(model, kind=torch.optim.SGD, **options):
    apply_in_backward(kind, model.parameters(), {"lr": 0.002, **options})
    return model


def trained(device="cpu", **more):
    model = train(fused(collection(device, **more)))
    assert hot_of(model).weight.abs().max() > 0.01
    return model.eval()


def assert_same_state(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_state_has_one_byte_for_a_value_and_five_for_a_slot():
    model = trained()
    state = model.state_dict()
    assert (state[WEIGHT].dtype, state[WEIGHT].shape) == (torch.int8, (SLOTS, 8))
    assert state[INDEX].nbytes == 32 + 5 * SLOTS
    held = sum(value.nbytes for key, value in state.items() if not key.endswith("definition"))
    assert held == table_bytes(model.embedding_bag_configs()[0])


@pytest.mark.parametrize("foreach", [False, True])
def test_the_jobs_own_sgd_equals_the_fused_one(device, foreach):
    model = collection(device)
    train(model, torch.optim.SGD(model.parameters(), 0.002, foreach=foreach), range(30))
    assert_close(whole(model), whole(train(fused(collection(device)), steps=range(30))), FLIPS)
    assert hot_of(model).parts.held()[0].max() > 100


@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.Adagrad, {}), (torch.optim.AdamW, {"fused": True}), (torch.optim.Adadelta, {"lr": 1})],
)
def test_the_jobs_own_optimizer_steps_them_within_the_rounding(kind, options):
    model, options = collection(), {"lr": 0.05, **options}
    optimizer = kind(model.parameters(), **options)
    train(model, optimizer, range(2))
    hot_of(model).eval()
    model(features(drifting(2))).values().sum().backward()
    weight = hot_of(model).weight
    twin = weight.clone().detach().requires_grad_()
    twin.grad = weight.grad.clone()
    reference = kind([twin], **options)
    reference.state[twin] = copy.deepcopy(optimizer.state[weight])
    before = twin.detach().clone()
    optimizer.step()
    reference.step()
    assert (twin != before).any()
    assert ((weight - twin).abs() <= twin.abs().amax(1, True) / 50).all()


@pytest.mark.parametrize(
    "kind",
    [torch.optim.Adagrad, torchrec.optim.RowWiseAdagrad, torchrec.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop],
)
def test_an_adaptive_rule_keeps_one_float_for_each_row(kind):
    model = train(fused(collection(), kind), steps=range(3))
    weight = hot_of(model).weight
    (optimizer,) = weight._in_backward_optimizers
    assert sorted(value.numel() for value in optimizer.state[weight].values()) == [1, SLOTS]
    assert weight.any()


def test_an_optimizer_without_a_row_rule_takes_its_own_step(device):
    """It needs a dense gradient for the present slots, as the job's own does beside a regularizer."""
    model = collection(device)
    train(model, torch.optim.Adadelta(model.parameters(), lr=1), penalty=1e-20)
    assert_close(whole(train(fused(collection(device), torch.optim.Adadelta, lr=1))), whole(model), FLIPS)


@pytest.mark.parametrize("how", ["optimizer", "closure", "in place", "assigning"])
def test_an_admitted_row_gets_the_gradient_of_all_lookups_of_its_step(device, how):
    def loss_of(model, step):
        model.zero_grad()
        parts = drifting(step).chunk(2)
        loss = sum(model(features(ids, device)).values().sin().sum() for ids in parts)
        loss.backward()
        return loss

    model, wanted = collection(device, hot_rows=16), fused(collection(device, hot_rows=16))
    optimizer = torch.optim.SGD(model.parameters(), 0.002) if how in ("optimizer", "closure") else None
    for step in range(0, 60, 3):
        loss_of(wanted, step)
        assert (hot_of(wanted).held()[1] != 0).any(1).all()
        if how == "closure":
            optimizer.step(lambda step=step: loss_of(model, step))
            continue
        assert hot_of(model).weight.isfinite().all() and hot_of(model).weight.sum().requires_grad
        loss_of(model, step)
        if optimizer:
            optimizer.step()
        for parameter in () if optimizer else model.parameters():
            if how == "in place":
                parameter.data.add_(parameter.grad, alpha=-0.002)
            else:
                parameter.data = parameter.data - 0.002 * parameter.grad
    assert hot_of(wanted).held()[0].max() > 200
    assert torch.equal(hot_of(model).parts.tags, hot_of(wanted).parts.tags)
    assert_close(hot_of(model).weight, hot_of(wanted).weight, 0.01)


@pytest.mark.parametrize("how", ["no step", "rate of 0", "overflow", "overflow in a fused optimizer"])
def test_rows_stay_as_they_are_without_a_step(how):
    model = collection()
    optimizer = torch.optim.SGD(model.parameters(), 0.002, fused="fused" in how)
    train(model, optimizer, range(30))
    rows, addends = hot_of(model).held()
    optimizer.param_groups[0]["lr"] *= how != "rate of 0"
    scaler = torch.amp.GradScaler("cpu", enabled="overflow" in how)
    for step in range(40, 46):
        optimizer.zero_grad()
        loss = model(features(drifting(step))).values().sum()
        scaler.scale(loss * (torch.inf if "overflow" in how else 1)).backward()
        if how != "no step":
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(hot_of(model).held(), (rows, addends), rtol=0, atol=0)


def test_accumulated_gradients_reach_only_their_own_rows():
    model = collection(hot_rows=16).requires_grad_(False)
    optimizer = torch.optim.SGD([hot_of(model).weight.requires_grad_()], 1)
    for step in range(40):
        ids = drifting(3 * (step // 2))
        (model(features(ids)).values() * (ids[:, None] % 2 * 2 - 1)).sum().backward()
        if step % 20 == 19:
            optimizer.step()
            optimizer.zero_grad()
    rows, addends = hot_of(model).held()
    assert rows.max() > 200
    assert torch.equal(addends[:, 0] < 0, rows % 2 == 1)


def test_a_regularizer_joins_the_step(device):
    model = collection(device)
    train(model, torch.optim.SGD(model.parameters(), 0.002), penalty=50)
    assert_close(whole(train(fused(collection(device)), penalty=50)), whole(model), FLIPS)
    assert hot_of(model).weight.norm() < 0.9 * hot_of(trained(device)).weight.norm()


class LargestTensor(TorchDispatchMode):
    """The most bytes that an operator has allocated or gone over."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_indexing = any(word in function.__name__ for word in ("index_put", "detach", "lift_fresh"))
        if isinstance(result, torch.Tensor) and not function.is_view and not is_indexing:
            self.size = max(self.size, result.nbytes)
        return result


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam])
def test_a_fused_step_touches_nothing_of_the_slots_size(device, kind):
    slots = 2**22
    model = collection(device, rows=slots, hot_rows=slots, ranks=8)
    with LargestTensor() as setup:
        train(fused(model, kind), steps=range(1))
    with LargestTensor() as steps:
        train(model, steps=range(1, 3))
    assert setup.size <= 4 * slots
    assert steps.size < slots / 2


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_gradient_that_is_not_finite_changes_nothing(device, kind):
    model = train(fused(collection(device), kind))
    before = copy.deepcopy(model.state_dict())
    (
        model(features(drifting(11), device)).values() * torch.tensor([1] * 15 + [torch.nan], device=device)
    ).sum().backward()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_scheduler_changes_the_rate(device):
    model = train(fused(collection(device), torch.optim.Adagrad))
    before = copy.deepcopy(model.state_dict()[WEIGHT])
    for rate, moves in (1e-30, False), (0.1, True):
        hot_of(model).weight._in_backward_optimizers[0].param_groups[0]["lr"] = rate
        train(model, steps=[11])
        assert ((model.state_dict()[WEIGHT] - before).abs().max() > 20) == moves


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_resumed_run_equals_an_uninterrupted_one_bit_for_bit(tmp_path, in_backward):
    def start(seed):
        model = collection(seed=seed)
        if in_backward:
            return fused(model, torch.optim.Adam), None
        return model, torch.optim.Adam(model.parameters(), 0.01)

    (model, optimizer), (resumed, later) = start(0), start(1)
    train(model, optimizer)
    save_checkpoint(tmp_path / "c", model, *filter(None, [optimizer]))
    load_checkpoint(tmp_path / "c", resumed, *filter(None, [later]))
    train(model, optimizer, range(12, 30))
    train(resumed, later, range(12, 30))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_state_survives_copies_pickles_conversions_and_the_meta_device():
    model, file = trained(tt_order=torch.randperm(ROWS), hot_width=12), io.BytesIO()
    torch.save(model, file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    copies += [copy.deepcopy(model).double().float(), copy.deepcopy(model).share_memory()]
    assert hot_of(copies[-1]).codes.is_shared()
    for assign in False, True:
        stock = EmbeddingBagCollection([EmbeddingBagConfig(ROWS, 16, "t", feature_names=["f"])], device="meta")
        copies.append(compress(stock, like=model.state_dict()))
        (copies[-1] if assign else copies[-1].to_empty(device="cpu")).load_state_dict(model.state_dict(), assign=assign)
    for each in copies:
        assert hot_of(each).weight.untyped_storage().nbytes() == 4
        assert torch.equal(hot_of(each).weight, hot_of(model).weight)
    grown = grow(copy.deepcopy(model), {"t": 9 * ROWS})
    wanted = whole(model)
    for each in *copies, grown, portable(grown), decompress(copy.deepcopy(copies[0])):
        assert_close(whole(each), wanted, 1e-6)
    model.reset_parameters()
    assert not model.state_dict()[INDEX].any()
    assert not model.state_dict()[WEIGHT].any()


def test_a_plain_embedding_has_them_in_its_weight():
    table = TTEmbedding(ROWS, 14, tt_ranks=8, hot_rows=SLOTS, hot_bits=8)
    optimizer = torch.optim.SGD(table.parameters(), 0.002)
    for step in range(3):
        optimizer.zero_grad()
        (table(drifting(step)) @ table.weight.T).logsumexp(1).sum().backward()
        optimizer.step()
    assert table.hot.weight.any()
    assert_close(table.weight, table(torch.arange(ROWS)))
    assert_close(table.rebuild(), table.weight)


@pytest.mark.parametrize("decay", [0, 0.5])
def test_a_moving_average_follows_each_row(decay):
    model = fused(collection())
    average, wanted = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay)), None
    for step in range(24):
        average.update_parameters(train(model, steps=[step]))
        rows, addends = hot_of(model).held()
        now = torch.zeros(ROWS, 8).index_add(0, rows, addends)
        wanted = now if wanted is None else wanted.lerp(now, 1 - decay)
        wanted = torch.zeros(ROWS, 8).index_add(0, rows, wanted[rows])
    rows, addends = hot_of(average.module).held()
    assert_close(torch.zeros(ROWS, 8).index_add(0, rows, addends), wanted, 0.02 if decay else 0)


def test_writes_reach_the_rows_or_are_refused():
    weight = hot_of(trained()).weight
    before = weight.clone()
    weight.data.mul_(2)
    assert_close(weight, 2 * before, 0.01)
    weight.data = torch.zeros_like(before)
    assert not weight.any()
    with pytest.raises(RuntimeError, match="cannot be changed through a view"):
        weight.data[0].fill_(1)


def test_other_values_in_the_weights_place_are_refused():
    model, batch = copy.deepcopy(trained()), features(torch.arange(ROWS))
    wanted = whole(model)
    detached = {name: parameter.detach() for name, parameter in model.named_parameters()}
    assert torch.equal(torch.func.functional_call(model, detached, (batch,)).values(), wanted)
    with pytest.raises(RuntimeError, match="a lookup reads only their codes"):
        torch.func.functional_call(model, detached | {WEIGHT: 2 * detached[WEIGHT]}, (batch,))
    assert torch.equal(whole(model), wanted)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_trained_model_frees_its_rows_and_their_state(device, in_backward):
    model = fused(collection(device), torch.optim.Adagrad) if in_backward else collection(device)
    optimizer = None if in_backward else torch.optim.Adagrad(model.parameters())
    train(model, optimizer, range(2))
    weight = hot_of(model).weight
    state = (optimizer or weight._in_backward_optimizers[0]).state[weight]["sum"]
    tensors = [*hot_of(model).stored_tensors().values(), state, model.embedding_bags["t"].cores[1]]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del model, optimizer, weight, state, tensors
    timing.release_memory()
    assert [storage() is None for storage in storages] == [True] * 4


def test_a_state_that_does_not_fit_is_refused():
    state = copy.deepcopy(trained().state_dict())
    for more in {"hot_bits": 32}, {"hot_width": 16}, {"hot_rows": 16}:
        with pytest.raises(ValueError, match=r"saved with .* hot_rows=32 .* hot_bits=8, hot_width=8, but"):
            collection(**more).load_state_dict(state)
    with pytest.raises(ValueError, match=r"hot\.weight .* cannot be averaged"):
        collection().load_state_dict(state | {WEIGHT: state[WEIGHT].float()})
    state[INDEX][0] = 1000
    with pytest.raises(ValueError, match=r"hot\.index is damaged"):
        collection().load_state_dict(state)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hot_rows": 20}, "multiple of 16 from 16 to 304, got 20"),
        ({"rows": 10**6}, "multiple of 16 from 496 to"),
        ({"hot_bits": 4}, "hot_bits must be 8 or 32"),
        ({"hot_width": 6}, "multiple of 4 from 4 to 16, got 6"),
        ({"hot_width": 8, "hot_bits": 32}, "hot_width needs hot_bits=8"),
    ],
)
def test_an_impossible_form_is_refused(fields, message):
    with pytest.raises(ValueError, match=f"table 't': .*{message}"):
        collection(**fields)


@pytest.mark.parametrize("form", ["tt", "cached", "dense"])
def test_every_frozen_form_has_the_hot_rows(device, form):
    model = trained(tt_order=torch.randperm(ROWS))
    frozen = in_forms(model, device, [form], cached=torch.arange(0, ROWS, 2).numpy(), keys=["f"])
    file = io.BytesIO()
    torch.save(frozen, file)
    for each in frozen, torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_same_output(each, model, features(torch.arange(ROWS)), device)


class Net(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor):
        return self.tables(torchrec.KeyedJaggedTensor(["f"], ids, lengths=lengths)).values()


@pytest.mark.parametrize("how", ["compile", "script", "trace", "export"])
@pytest.mark.parametrize("make", [train, lambda model: copy.deepcopy(model)], ids=["fused", "plain"])
def test_graphs_have_the_hot_rows(how, make):
    net, inputs, file = Net(make(trained())).eval(), (torch.arange(ROWS), torch.ones(ROWS).long()), io.BytesIO()
    wanted = net(*inputs)
    if how == "compile":
        torch.compiler.reset()
        graph = torch.compile(net, backend="aot_eager", fullgraph=True)
    elif how == "export":
        torch.export.save(torch.export.export(net, inputs), file)
        graph = torch.export.load(io.BytesIO(file.getvalue())).module()
    else:
        torch.jit.save(torch.jit.script(net) if how == "script" else torch.jit.trace(net, inputs), file)
        graph = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_close(graph(*inputs), wanted)


def test_aot_inductor_has_them_in_8_bits(tmp_path):
    slots = 2**18
    model = train(fused(collection(rows=slots, hot_rows=slots)), steps=range(2))
    net, inputs = Net(model).eval(), (torch.arange(24), torch.ones(24).long())
    program = torch.export.export(net, inputs)
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    assert_close(torch._inductor.aoti_load_package(package)(*inputs), net(*inputs))
    assert (tmp_path / "model.pt2").stat().st_size < 32 * slots


def test_a_compiled_model_and_optimizer_train_alike():
    eager, model = collection(), collection()
    train(eager, torch.optim.SGD(eager.parameters(), 0.01), range(4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(torch.compile(model, backend="aot_eager"), optimizer, range(4))
    assert_same_state(model, eager)
