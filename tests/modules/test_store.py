"""A store's step looks at no table, and still follows whatever a job changes between steps."""

import copy
import gc
import io
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as in_backward
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingCollection
from flowtt_torchrec.ops.cuda.buffers import Pointers
from tests.modules import test_sequences
from tests.modules.helpers import random_features, tt
from tests.modules.test_autograd import assert_same_cores, item_cores, loss, tables, twins

SGD = torch.optim.SGD, {"lr": 0.1}
ADAGRAD = torch.optim.Adagrad, {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.1}
ADAMW = torch.optim.AdamW, {"lr": 0.01, "eps": 1e-2, "weight_decay": 0.0}
RMSPROP = torch.optim.RMSprop, {"lr": 0.01, "eps": 1e-2, "momentum": 0.5}


def optimizers_of(module):
    return [parameter._in_backward_optimizers[0] for parameter in module.parameters()]


def count_calls(function):
    """Of Python's and of built-in functions."""
    events = []
    gc.disable()
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize("more", [{}, {"hot_rows": 4, "tt_order": torch.randperm(64)}], ids=["cores", "hot, ordered"])
@pytest.mark.parametrize("choice", [SGD, ADAGRAD, ADAMW], ids=lambda choice: choice[0].__name__)
def test_a_step_makes_as_many_calls_for_many_tables_as_for_two(emulated, monkeypatch, choice, more):
    point_to = Pointers.point_to

    def point_to_new_address(pointers, memory):
        """Whether the allocator gives back the same address, which saves calls, is chance."""
        pointers.start = 0
        point_to(pointers, memory)

    monkeypatch.setattr(Pointers, "point_to", point_to_new_address)

    def calls(count):
        names = [f"t{table}" for table in range(count)]
        bags = TTEmbeddingBagCollection([tt(name, 64, 16, [name], **more) for name in names])
        in_backward(choice[0], bags.parameters(), choice[1])
        ids = torch.randint(64, (2 * count,))
        features = KeyedJaggedTensor(names, ids, lengths=torch.ones_like(ids))

        def step():
            bags(features).values().sum().backward()
            with torch.no_grad():
                bags(features)
            # A hook elsewhere, as pipelines and checkpointing register them, is no news to the store.
            torch.ones((), requires_grad=True).register_hook(print)

        for _ in range(2):
            step()
        return count_calls(step)

    assert calls(30) == calls(2)


def step_both(device, fused, plain, step):
    features = random_features(device)
    loss(fused, features).backward()
    loss(plain, features).backward()
    step()


@pytest.mark.parametrize("held", ["from the start", "after a step", "by a scheduler"])
def test_a_new_learning_rate_is_followed_however_the_job_holds_its_groups(device, held):
    fused, plain, _ = twins(device, *ADAGRAD)
    reference = ADAGRAD[0](plain.parameters(), **ADAGRAD[1])
    groups = [each.param_groups[0] for each in optimizers_of(fused)] if held == "from the start" else []
    scheduled = [reference, *optimizers_of(fused)] if held == "by a scheduler" else []
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in scheduled]
    for rate in 0.3, 0.0, 0.2, 0.1:
        step_both(device, fused, plain, lambda: (reference.step(), reference.zero_grad()))
        if held == "after a step":
            groups = groups or [each.param_groups[0] for each in optimizers_of(fused)]
        for group in groups + reference.param_groups * bool(groups):
            group["lr"] = rate
        for scheduler in schedulers:
            scheduler.step()
    assert_same_cores(fused, plain)


def reload(optimizer):
    saved = io.BytesIO()
    torch.save(optimizer.state_dict(), saved)
    state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    state["param_groups"][0]["lr"] *= 2
    for own in state["state"].values():
        own["exp_avg"] *= 3
    optimizer.load_state_dict(state)


def replace_a_tensor(optimizer):
    for state in optimizer.state.values():
        state["exp_avg"] = 3 * state["exp_avg"]


OPTIMIZER_CHANGES = {
    "loaded": reload,
    "cleared": lambda optimizer: optimizer.state.clear(),
    "a tensor replaced": replace_a_tensor,
    "a decay": lambda optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
    "no kernel": lambda optimizer: optimizer.param_groups[0].update(lr=torch.tensor(0.03)),
}


@pytest.mark.parametrize("change", OPTIMIZER_CHANGES)
def test_a_change_to_the_optimizers_is_followed(device, change):
    fused, plain, _ = twins(device, *ADAMW)
    reference = ADAMW[0](plain.parameters(), **ADAMW[1])
    for step in range(4):
        step_both(device, fused, plain, lambda: (reference.step(), reference.zero_grad()))
        for optimizer in [reference, *optimizers_of(fused)] * (step == 1):
            OPTIMIZER_CHANGES[change](optimizer)
    assert_same_cores(fused, plain)


def replace_a_core(bags):
    bags.embedding_bags["item"].cores[1] = nn.Parameter(2 * item_cores(bags)[1].detach())


def replace_a_table(bags):
    bags.embedding_bags["item"] = copy.deepcopy(bags.embedding_bags["item"])
    item_cores(bags)[0].data *= 2


def assign(bags):
    state = {key: 2 * value for key, value in bags.state_dict().items() if "item.cores" in key}
    bags.load_state_dict(state, strict=False, assign=True)


@pytest.mark.parametrize("change", [replace_a_core, replace_a_table, assign])
def test_a_new_parameter_is_looked_up_and_gets_its_gradient(device, change):
    fused, plain, step = twins(device, *SGD)
    for _ in range(2):
        step_both(device, fused, plain, step)
        change(fused)
        change(plain)
    step_both(device, fused, plain, step)
    assert_same_cores(fused, plain)
    torch.testing.assert_close(item_cores(fused)[1].grad, item_cores(plain)[1].grad)


def test_functional_call_looks_up_the_given_cores(device):
    fused, plain, step = twins(device, *SGD)
    step_both(device, fused, plain, step)
    features = random_features(device)
    doubled = {name: 2 * core.detach() for name, core in plain.named_parameters()}
    found, wanted = (torch.func.functional_call(bags, doubled, (features,)).values() for bags in (fused, plain))
    torch.testing.assert_close(found, wanted)
    step_both(device, fused, plain, step)
    assert_same_cores(fused, plain)


def test_an_optimizer_that_comes_later_steps_too(device):
    fused = TTEmbeddingBagCollection(tables(), device=device)
    plain = copy.deepcopy(fused)
    references = []
    for name in "user", "item", "item":
        in_backward(SGD[0], fused.embedding_bags[name].parameters(), SGD[1])
        references.append(SGD[0](plain.embedding_bags[name].parameters(), **SGD[1]))
        step_both(device, fused, plain, lambda: [reference.step() for reference in references])
        fused.zero_grad()
        plain.zero_grad()
    assert_same_cores(fused, plain)


def test_once_its_hook_is_removed_a_core_is_stepped_in_the_backward_kernel_again(emulated):
    fused, plain, step = twins("cpu", *SGD)
    handle = item_cores(fused)[1].register_hook(lambda grad: grad)
    for has_hook in True, False:
        emulated.launched.clear()
        step_both("cpu", fused, plain, step)
        assert ("find_not_finite" in emulated.launched) == has_hook
        handle.remove()
    assert_same_cores(fused, plain)


def test_a_collection_that_cannot_have_a_store_says_so():
    fused, *_ = twins("cpu", *SGD)
    other = TTEmbeddingBagCollection(tables())
    other.embedding_bags["item"] = fused.embedding_bags["item"]
    fused(random_features("cpu"))
    with pytest.warns(UserWarning, match="shares its cores with another"):
        other(random_features("cpu"))


@pytest.mark.parametrize("how", [copy.deepcopy, lambda bags: pickle.loads(pickle.dumps(bags))], ids=["copy", "pickle"])
def test_a_copy_has_ordinary_parameters_of_its_own(device, how):
    fused, plain, step = twins(device, *ADAGRAD)
    step_both(device, fused, plain, step)
    copied, before = how(fused), copy.deepcopy(plain)
    assert {type(parameter) for parameter in copied.parameters()} == {nn.Parameter}
    step_both(device, fused, plain, step)
    loss(copied, random_features(device)).backward()
    assert_same_cores(fused, plain)
    assert_same_cores(copied, before)


def test_a_store_does_not_outlive_its_collection_and_leaves_no_hook_in_the_process():
    bags = TTEmbeddingBagCollection([tt("item", 300, 16, ["item"], hot_rows=4), *tables()[:1]])
    in_backward(SGD[0], bags.embedding_bags["user"].parameters(), SGD[1])
    optimizer = torch.optim.Adam(bags.embedding_bags["item"].parameters())
    loss(bags, random_features("cpu")).backward()
    optimizer.step()
    assert not _global_optimizer_pre_hooks and not _global_optimizer_post_hooks
    cores, collection = item_cores(bags), weakref.ref(bags)
    del bags
    assert collection() is None
    assert {type(core) for core in cores} == {nn.Parameter}


def everything(bags, name):
    """A copy of the table's state, and of that of its optimizers."""
    table = bags.embedding_bags[name]
    states = [list(optimizer.state.values()) for optimizer in optimizers_of(table)]
    return copy.deepcopy([table.state_dict(), states])


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("ranks", [8, [8]], ids=["three cores", "two cores"])
@pytest.mark.parametrize("choice", [SGD, ADAGRAD, ADAMW, RMSPROP], ids=lambda choice: choice[0].__name__)
def test_a_table_whose_gradient_is_not_finite_skips_the_step(device, choice, ranks, bad):
    configs = [tt("user", 500, 16, ["user"], hot_rows=8), tt("item", 300, 16, ["item"], ranks, hot_rows=8)]
    bags = TTEmbeddingBagCollection(configs, device=device)
    in_backward(choice[0], bags.parameters(), choice[1])
    for step in range(4):
        ids = torch.randint(20, (64,))
        pooled = bags(KeyedJaggedTensor(["user", "item"], ids, lengths=torch.ones_like(ids)).to(device))
        grad = torch.randn_like(pooled.values())
        grad[3, 20] = bad if step == 2 else 0
        item, user = everything(bags, "item"), everything(bags, "user")
        pooled.values().backward(grad)
        assert not torch.equal(everything(bags, "user")[0]["cores.1"], user[0]["cores.1"])
        if step == 2:
            torch.testing.assert_close(everything(bags, "item")[0], item[0], rtol=0, atol=0)
        if step == 2 and not (choice is RMSPROP and device.type == "cuda"):  # Its count of steps is on the host.
            torch.testing.assert_close(everything(bags, "item")[1], item[1], rtol=0, atol=0)
    assert not torch.equal(everything(bags, "item")[0]["cores.1"], item[0]["cores.1"])
    assert all(parameter.isfinite().all() for parameter in bags.parameters())


def test_a_sequence_table_skips_alone(device):
    rows = TTEmbeddingCollection([test_sequences.tt(name, 300, [name]) for name in "ab"], device=device)
    in_backward(SGD[0], rows.parameters(), SGD[1])
    before = copy.deepcopy(rows)
    ids = torch.arange(8)
    out = rows(KeyedJaggedTensor(["a", "b"], ids, lengths=torch.tensor([4, 4])).to(device))
    (torch.inf * out["a"].values().sum() + out["b"].values().sum()).backward()
    assert list(map(torch.equal, rows.parameters(), before.parameters())) == [True] * 3 + [False] * 3


@pytest.mark.parametrize("how", ["compiled", "shared", "regularizer"])
@pytest.mark.filterwarnings("ignore:.*shares its cores")
def test_no_other_way_lets_such_a_gradient_through(device, how):
    torch.compiler.reset()
    bags, before, _ = twins(device, *ADAMW)
    if how == "shared":
        bags = TTEmbeddingBagCollection([tt(name, 300, 16, [name]) for name in ("user", "item")], device=device)
        bags.embedding_bags["item"] = bags.embedding_bags["user"]
        before = copy.deepcopy(bags)
        in_backward(ADAMW[0], bags.parameters(), ADAMW[1])
    module = torch.compile(bags, fullgraph=True, backend="aot_eager") if how == "compiled" else bags
    value = loss(module, random_features(device))
    if how == "regularizer":
        value = value + sum(torch.inf * table.cores[0].sum() for table in bags.embedding_bags.values())
    else:
        value = value * torch.inf
    value.backward()
    assert all(map(torch.equal, bags.parameters(), before.parameters()))


def test_a_grad_scaler_sees_the_overflow_of_ordinary_parameters():
    bags = TTEmbeddingBagCollection(tables())
    before = copy.deepcopy(bags)
    optimizer, scaler = SGD[0](bags.parameters(), **SGD[1]), torch.amp.GradScaler("cpu", 2.0**40)
    scaler.scale(bags(random_features("cpu")).values().half().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**39
    assert all(map(torch.equal, bags.parameters(), before.parameters()))
