"""The job's own optimizer shrinks a row as fast as a dense one, and is found wherever it lives."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingBagCollection
from flowtt_torchrec.modules.in_backward import InBackwardUpdate
from flowtt_torchrec.ops.living import living
from tests.modules import test_hot_rows
from tests.modules.helpers import tt

DECAY = {"lr": 0.1, "weight_decay": 0.5}
DEPTHS = {"two": (4,), "three": (4, 4), "four": (4, 4, 4)}
OBSTACLES = {"the store": None, "PyTorch": "there is an obstacle"}
KEYS = [*DEPTHS, "dense"]


def collection(device="cpu"):
    tables = [tt(name, 1000, 16, [name], ranks) for name, ranks in DEPTHS.items()]
    tables.append(EmbeddingBagConfig(1000, 16, "dense", feature_names=["dense"]))
    return TTEmbeddingBagCollection(tables, device=torch.device(device))


def rows(bags, device="cpu"):
    ones = torch.ones(len(KEYS), dtype=torch.int64, device=device)
    pooled = bags(KeyedJaggedTensor(KEYS, ones, lengths=ones))
    values = pooled if torch.is_tensor(pooled) else pooled.values()
    return values.view(len(KEYS), -1)


def shares_left(bags, step, device="cpu", call=None):
    """Of each table's row, after three steps in which only a decay can move it."""
    with torch.no_grad():
        before = rows(bags, device).norm(dim=1)
    for _ in range(3):
        (rows(bags if call is None else call, device) * 0).sum().backward()
        step()
    with torch.no_grad():
        return (rows(bags, device).norm(dim=1) / before).tolist()


def each_has(share):
    return pytest.approx([share] * len(KEYS), rel=1e-5)


class OwnAdamW(optim.AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
        return super().step(closure)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (optim.AdamW, {}),
        (optim.AdamW, {"foreach": True}),
        (optim.AdamW, {"fused": True}),
        (optim.AdamW, {"lr": torch.tensor(0.1)}),
        (optim.SGD, {}),
        (optim.Adafactor, {}),
        (optim.Adam, {"decoupled_weight_decay": True}),
        (optim.RAdam, {"decoupled_weight_decay": True}),
        (OwnAdamW, {}),
    ],
)
def test_a_row_decays_as_fast_as_a_dense_one(kind, more):
    bags = collection()
    optimizer = kind(bags.parameters(), **DECAY | more)
    assert shares_left(bags, optimizer.step) == each_has(0.95**3)


class Lion(optim.Optimizer):
    """As another package would have it."""

    def __init__(self, parameters, lr, weight_decay, weight_decouple=True):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "weight_decouple": weight_decouple})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(parameter.grad.sign(), alpha=group["lr"])


class Wrapper(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self, closure=None):
        self.inner.param_groups = self.param_groups
        self.inner.step()


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Wrapper], ids=["alone", "wrapped"])
def test_it_does_so_under_the_class_of_another_package(wrap):
    bags = collection()
    assert shares_left(bags, lambda: None) == each_has(1)
    assert shares_left(bags, wrap(Lion(bags.parameters(), **DECAY)).step) == each_has(0.95**3)


def test_it_does_so_under_such_a_class_in_backward():
    bags = collection()
    apply_optimizer_in_backward(Lion, bags.parameters(), DECAY)
    assert shares_left(bags, lambda: None) == each_has(0.95**3)


def test_an_option_of_such_a_class_can_say_that_its_decay_is_not_decoupled():
    bags = collection()
    optimizer = Lion(bags.parameters(), **DECAY, weight_decouple=False)
    assert shares_left(bags, optimizer.step)[0] == pytest.approx(0.95**6)


def test_it_does_so_on_every_backend(device):
    bags = collection(device)
    assert shares_left(bags, optim.AdamW(bags.parameters(), **DECAY).step, device) == each_has(0.95**3)


def test_it_does_so_when_the_model_and_the_step_are_compiled():
    bags = collection()
    step = torch.compile(optim.AdamW(bags.parameters(), **DECAY).step, backend="eager")
    compiled = torch.compile(bags, backend="aot_eager", fullgraph=True)
    assert shares_left(bags, step, call=compiled) == each_has(0.95**3)


@pytest.mark.parametrize("change", ["another optimizer", "a replaced optimizer", "a new group", "a new decay"])
def test_a_later_change_holds_from_its_first_step(change):
    bags = collection()
    held = nn.Linear(2, 2) if change == "a new group" else bags
    optimizer = first = optim.AdamW(held.parameters(), 0.1, weight_decay=0.0)
    assert shares_left(bags, optimizer.step) == each_has(1)
    if change == "a new group":
        optimizer.add_param_group({"params": bags.parameters(), **DECAY})
    elif change == "a new decay":
        optimizer.param_groups[0].update(DECAY)
    else:
        optimizer = optim.AdamW(bags.parameters(), **DECAY)
    if change == "a replaced optimizer":
        del first
    assert shares_left(bags, optimizer.step) == each_has(0.95**3)


def test_the_job_keeps_its_groups_for_schedulers_and_state_dicts():
    bags = collection()
    optimizer = OwnAdamW(bags.parameters(), **DECAY)
    (group,) = optimizer.param_groups
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert shares_left(bags, lambda: (optimizer.step(), scheduler.step())) == each_has(0.95 * 0.975 * 0.9875)
    assert optimizer.param_groups[0] is group
    assert (group["weight_decay"], group["steps"]) == (0.5, 3)

    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    (saved,) = optimizer.state_dict()["param_groups"]
    assert (saved["weight_decay"], saved["params"]) == (0.5, list(range(10)))


def test_a_decay_that_adam_adds_to_the_gradient_is_left_as_it_is():
    bags = collection()
    copies = [nn.Parameter(parameter.detach().clone()) for parameter in bags.parameters()]
    optimizers = optim.Adam(bags.parameters(), **DECAY), optim.Adam(copies, **DECAY)
    rows(bags).sum().backward()
    for copy, parameter in zip(copies, bags.parameters(), strict=True):
        copy.grad = parameter.grad
    for optimizer in optimizers:
        optimizer.step()
    assert all(map(torch.equal, copies, bags.parameters()))


def test_an_optimizer_is_found_after_gc_freeze(freeze):
    bags = collection()
    optimizer = optim.AdamW(bags.parameters(), **DECAY)
    freeze()
    assert shares_left(bags, optimizer.step) == each_has(0.95**3)
    assert not any(each is bags for each in gc.get_objects())


def test_an_admitted_hot_row_gets_fresh_optimizer_state_after_gc_freeze(freeze):
    weights = []
    for freezes in False, True:
        bags = test_hot_rows.collection()
        optimizer = optim.Adagrad(bags.parameters(), 0.05)
        if freezes:
            freeze()
        for step in range(30):
            optimizer.zero_grad()
            bags(test_hot_rows.features(test_hot_rows.drifting(step))).values().sin().sum().backward()
            optimizer.step()
        weights.append(test_hot_rows.whole(bags))
    assert torch.equal(*weights)


def test_a_search_freezes_nothing_that_the_job_has_not():
    bags = collection()
    shares_left(bags, optim.AdamW(bags.parameters(), **DECAY).step)
    assert any(each is bags for each in living(TTEmbeddingBagCollection))


@pytest.mark.filterwarnings("ignore:there is an obstacle")
@pytest.mark.parametrize("stepped_by", ["the store", "PyTorch"])
def test_a_scheduler_sets_the_rows_decay_in_an_in_backward_optimizer_too(device, stepped_by):
    bags = collection(device)
    apply_optimizer_in_backward(optim.AdamW, bags.parameters(), {"lr": 0.01, "weight_decay": 0.1})
    groups = [parameter._in_backward_optimizers[0].param_groups[0] for parameter in bags.parameters()]
    with mock.patch.object(InBackwardUpdate, "_obstacle", return_value=OBSTACLES[stepped_by]):
        assert shares_left(bags, lambda: None, device) == each_has(0.999**3)
        for group in groups:
            assert group["weight_decay"] == 0.1
            group.update(DECAY)
        assert shares_left(bags, lambda: None, device) == each_has(0.95**3)
