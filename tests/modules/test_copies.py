"""Hot indexes and orders travel with their weights, and two models share nothing that can change."""

import copy
import io
import multiprocessing
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as in_backward
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torchrec import KeyedJaggedTensor

from flowtt_torchrec import (
    TTEmbeddingBagCollection,
    TTEmbeddingBagConfig,
    decompress,
    grow,
    portable,
    prepare_for_inference,
)
from tests.reference import addends_of, assert_close

ROWS = 2000
EVERY = torch.arange(ROWS)
TARGET = torch.randn(ROWS, 16, generator=torch.Generator().manual_seed(5))
ORDER = torch.randperm(ROWS, generator=torch.Generator().manual_seed(6))


class Net(nn.Module):
    def __init__(self, seed=0, device="cpu", on_bad_id="warn", **fields):
        super().__init__()
        torch.manual_seed(seed)
        config = TTEmbeddingBagConfig(ROWS, 16, "t", feature_names=["f"], **{"tt_ranks": 8, **fields})
        self.tables = TTEmbeddingBagCollection([config], device=torch.device(device), on_bad_id=on_bad_id)

    @property
    def table(self):
        return self.tables.embedding_bags["t"]

    def forward(self, ids):
        return self.tables(KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids))).values()


def draw(step, era=0):
    """48 ids are in use in each era."""
    return (torch.randint(48, (256,), generator=torch.Generator().manual_seed(step)) + 48 * era) * 7 % ROWS


def error(net, ids):
    device = next(net.parameters()).device
    return (net(ids.to(device)) - TARGET[ids].to(device)).square().mean()


def train(net, steps, era=0, optimizer=None, after=lambda: None, first=0):
    optimizer = optimizer or torch.optim.Adagrad(net.parameters(), 0.3)
    for step in range(first, first + steps):
        optimizer.zero_grad()
        error(net, draw(step, era)).backward()
        optimizer.step()
        after()
    return net


@torch.no_grad()
def whole(net):
    return net(EVERY.to(next(net.parameters()).device))


def addends(net):
    """What the hot rows add to each of the cores' rows."""
    return addends_of(net.table.hot.weight.detach().cpu(), net.table.hot.index.cpu(), EVERY)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_ema_of_a_model_with_hot_rows_is_as_good_as_the_model(use_buffers):
    net = Net(hot_rows=128, tt_ranks=4)
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=use_buffers)
    train(net, 100, after=lambda: ema.update_parameters(net))
    assert error(net.eval(), draw(0)) < 0.01
    assert error(ema.eval(), draw(0)) < 0.01


DECAY = 0.75


def averaged_model(**how):
    def start(net):
        ema = AveragedModel(net, **how)
        ema.update_parameters(net)
        return ema.module, lambda: ema.update_parameters(net)

    return start


def by_hand(update):
    def start(net):
        ema = copy.deepcopy(net)
        return ema, torch.no_grad()(lambda: update(ema, net))

    return start


def over_data(ema, net):
    for average, new in zip(ema.parameters(), net.parameters(), strict=True):
        average.data.mul_(DECAY).add_(new.data, alpha=1 - DECAY)


def by_assignment(ema, net):
    for average, new in zip(ema.parameters(), net.parameters(), strict=True):
        average.data = (1 - DECAY) * new.data + DECAY * average.data


def over_all_entries(ema, net):
    for average, new in zip(ema.state_dict().values(), net.state_dict().values(), strict=True):
        average.copy_(DECAY * average + (1 - DECAY) * new)


def over_floats(ema, net):
    state = ema.state_dict()
    for key, new in net.state_dict().items():
        if new.is_floating_point():
            state[key] = torch.stack([state[key]] * 3 + [new]).mean(0)
    ema.load_state_dict(state)


AVERAGES = {
    "foreach": averaged_model(multi_avg_fn=get_ema_multi_avg_fn(DECAY)),
    "one by one": averaged_model(avg_fn=get_ema_avg_fn(DECAY), use_buffers=True),
    "data": by_hand(over_data),
    "assignment": by_hand(by_assignment),
    "all entries": by_hand(over_all_entries),
    "floats": by_hand(over_floats),
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("how", AVERAGES)
def test_an_average_blends_each_hot_row_with_its_own_past(device, how, fused):
    net = Net(device=device, hot_rows=32, tt_order=ORDER)
    ema, update = AVERAGES[how](net)
    optimizer = torch.optim.SGD(net.parameters(), 1.0)
    if fused:
        in_backward(torch.optim.SGD, net.parameters(), {"lr": 1.0})
    wanted, evictions = addends(net), 0
    for step in range(36):
        train(net, 1, era=step // 12, optimizer=optimizer, first=step)
        update()
        is_hot = torch.isin(EVERY, net.table.hot.parts.held()[0].cpu())
        evictions += int(wanted[~is_hot].any(1).sum())
        wanted = (DECAY * wanted + (1 - DECAY) * addends(net)) * is_hot[:, None]
    assert evictions > 3
    assert_close(addends(ema), wanted)
    assert torch.equal(ema.table.order, net.table.order)


def test_an_average_of_two_models_has_the_hot_rows_of_the_longer_trained():
    nets = [train(Net(hot_rows=64), steps, first=100 * steps) for steps in (40, 30)]
    first, second = (net.state_dict() for net in nets)
    soup = Net(hot_rows=64)
    soup.load_state_dict({key: (first[key] + second[key]) / 2 for key in first})
    is_hot = torch.isin(EVERY, nets[0].table.hot.parts.held()[0])
    assert_close(addends(soup), (addends(nets[0]) + addends(nets[1])) / 2 * is_hot[:, None])


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(("fields", "key"), [({"hot_rows": 64}, "hot.index"), ({"tt_order": ORDER}, "order")])
def test_an_average_of_integers_is_refused_and_damages_nothing(fields, key):
    net = train(Net(**fields), 30)
    other = train(Net(**{name: value.flip(0) if key == "order" else value for name, value in fields.items()}), 20, 1)
    key = f"tables.embedding_bags.t.{key}"
    own, theirs = net.state_dict(), other.state_dict()
    before = own[key].clone()
    with pytest.raises(ValueError, match=f"{key} .* cannot be averaged"):
        own[key] += theirs[key]
    with pytest.raises(ValueError, match=f"{key} .* cannot be averaged"):
        own[key].copy_((own[key] + theirs[key]) / 2)
    with pytest.raises(ValueError, match=key):
        own[key].copy_((own[key] + theirs[key]) // 2)
    with pytest.raises(ValueError, match=f"{key} .* cannot be averaged"):
        net.load_state_dict({name: (value + stored(theirs)[name]) / 2 for name, value in stored(own).items()})
    assert torch.equal(net.state_dict()[key], before)


def test_a_copy_of_a_state_dict_keeps_its_moment_and_is_saved_as_ordinary_tensors():
    net = train(Net(hot_rows=32, tt_order=ORDER), 20)
    wanted = whole(net)
    copies = [copy.deepcopy(net.state_dict()), {key: value.clone() for key, value in net.state_dict().items()}]
    copies += [stored(copies[0])]
    assert {type(value) for value in copies[-1].values()} == {torch.Tensor}
    for state in copies:
        train(net, 20, era=1).load_state_dict(state)
        assert torch.equal(whole(net), wanted)


@pytest.mark.parametrize("fused", [False, True])
def test_a_process_that_trains_a_shared_model_shares_its_hot_rows(fused):
    def trained(net):
        if fused:
            in_backward(torch.optim.Adagrad, net.parameters(), {"lr": 0.3})
        return train(net, 30)

    def work():
        # A forked process would wait for ever for the OpenMP threads of its parent.
        torch.set_num_threads(1)
        trained(net)

    net = Net(hot_rows=64, tt_order=ORDER).share_memory()
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert_close(whole(net), whole(trained(Net(hot_rows=64, tt_order=ORDER))))


@pytest.mark.parametrize("how", ["left out of the optimizer", "learning rate 0", "learning rate 0 in backward"])
def test_a_table_that_nothing_steps_keeps_its_rows(device, how):
    net, head = train(Net(device=device, hot_rows=16), 20), nn.Linear(16, 16, device=device)
    groups = [{"params": head.parameters()}]
    if how == "learning rate 0":
        groups.append({"params": net.parameters(), "lr": 0.0})
    if how == "learning rate 0 in backward":
        in_backward(torch.optim.SGD, net.parameters(), {"lr": 0.0})
    before = copy.deepcopy(net.state_dict())
    train(nn.Sequential(net, head), 20, era=1, optimizer=torch.optim.SGD(groups, 0.01))
    torch.testing.assert_close(whole(net), whole(loaded(before, device)), rtol=0, atol=0)
    assert torch.equal(net.table.hot.parts.keys, loaded(before, device).table.hot.parts.keys)


def loaded(state, device):
    net = Net(device=device, hot_rows=16)
    net.load_state_dict(state)
    return net


@pytest.mark.parametrize("how", ["by hand", "through data", "by a new optimizer each time"])
def test_hot_rows_train_under_any_kind_of_step(how):
    net = Net(hot_rows=16)
    for step in range(10):
        net.zero_grad()
        error(net, draw(step)).backward()
        for parameter in net.parameters():
            if how == "by hand":
                with torch.no_grad():
                    parameter -= 0.5 * parameter.grad
            elif how == "through data":
                parameter.data = parameter.data - 0.5 * parameter.grad
            else:
                torch.optim.SGD([parameter], 0.5).step()
    twin = Net(hot_rows=16)
    train(twin, 10, optimizer=torch.optim.SGD(twin.parameters(), 0.5))
    assert twin.table.hot.weight.any()
    assert_close(net(EVERY), whole(twin))


@pytest.mark.parametrize(("reentrant", "lookups"), [(False, 2), (True, 1), (True, 2)])
def test_activation_checkpointing_changes_no_gradient(reentrant, lookups):
    def zipf(seed, shift):
        return torch.from_numpy((np.random.default_rng(seed).zipf(1.1, 4096) + shift) * 7 % ROWS)

    base = train(Net(hot_rows=32), 40)
    found = []
    for checkpoints in False, True:
        net, one, loss = copy.deepcopy(base), torch.ones((), requires_grad=True), 0

        def block(by, ids, net=net):
            return (net(ids) * by).tanh()

        for ids in [zipf(1, 0), zipf(2, 100)][:lookups]:
            out = checkpoint(block, one, ids, use_reentrant=reentrant) if checkpoints else block(one, ids)
            loss = loss + (out - TARGET[ids]).square().mean()
        loss.backward()
        found.append([parameter.grad for parameter in net.parameters()])
    for pair in zip(*found, strict=True):
        assert_close(*pair)


def test_a_later_backward_uses_the_hot_rows_of_its_forward(device):
    fused = train(Net(device=device, hot_rows=16), 20)
    plain = copy.deepcopy(fused)
    in_backward(torch.optim.SGD, fused.parameters(), {"lr": 1.0})
    late = error(fused, draw(0))
    error(plain, draw(0)).backward()
    wanted = copy.deepcopy(train(fused, 5, era=1))
    is_evicted = wanted.table.hot.parts.keys != plain.table.hot.parts.keys
    assert 0 < is_evicted.sum() < 16
    plain.table.hot.weight.grad[is_evicted] = 0
    late.backward()
    for found, before, twin in zip(fused.parameters(), wanted.parameters(), plain.parameters(), strict=True):
        is_kept = fused.table.hot.parts.keys == wanted.table.hot.parts.keys if found.dim() == 2 else ...
        assert_close(found[is_kept], (before - twin.grad)[is_kept])


@pytest.mark.parametrize("fields", [{"tt_order": ORDER}, {"tt_hash_ids": True}], ids=["ordered", "hashed"])
def test_dropped_hot_rows_leave_the_cores_rows_and_no_other_row_changes(device, fields):
    net = train(Net(device=device, hot_rows=64, **fields), 30)
    cold = copy.deepcopy(net)
    cold.table.hot.reset_parameters()
    before, dropped = whole(net), 7 * torch.arange(24)
    net.table.drop_hot_rows(dropped)
    assert not torch.allclose(before[dropped], whole(cold)[dropped])
    assert_close(whole(net)[dropped], whole(cold)[dropped])
    kept = 7 * torch.arange(24, 48)
    assert_close(whole(net)[kept], before[kept])


@pytest.mark.parametrize("how", ["foreach", "fused", "compiled"])
def test_every_implementation_of_an_optimizer_trains_the_same_hot_rows(how):
    nets = Net(hot_rows=16), Net(hot_rows=16)
    for net, options in zip(nets, ({}, {"foreach" if how == "compiled" else how: True}), strict=True):
        optimizer = torch.optim.AdamW(net.parameters(), 0.02, eps=1e-3, **options)
        if options and how == "compiled":
            optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
        train(train(net, 20, optimizer=optimizer), 10, era=1, optimizer=optimizer)
    assert_close(*map(whole, nets), 1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_a_grad_scaler_skips_admits_no_row(fused):
    net, scaler = Net(hot_rows=16), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(net.parameters(), fused=fused)
    for factor, counted in (torch.inf, 0), (1, 256):
        optimizer.zero_grad()
        scaler.scale(factor * error(net, draw(0))).backward()
        scaler.step(optimizer)
        scaler.update()
        assert net.table.hot.parts.clock == counted


@pytest.mark.parametrize("setting", ["swap", "overwrite"])
def test_conversions_that_replace_parameters_keep_the_hot_rows(setting):
    switch = getattr(torch.__future__, f"set_{setting}_module_params_on_conversion")
    state = train(Net(hot_rows=16), 10).state_dict()
    net = Net(hot_rows=16)
    switch(True)
    try:
        net.load_state_dict(state)
        net.float().double().float()
    finally:
        switch(False)
    assert_close(whole(train(net, 10, era=1)), whole(train(loaded(state, "cpu"), 10, era=1)))


@pytest.mark.parametrize("form", ["portable", "decompressed", "frozen"])
def test_what_is_made_from_a_fused_model_stays_as_it_was_made(form):
    net = Net(hot_rows=32, tt_order=ORDER)
    in_backward(torch.optim.Adagrad, net.parameters(), {"lr": 0.3})
    wanted = whole(train(net, 10))
    if form == "frozen":
        made = prepare_for_inference(net, [draw(0)], gpu_bytes=1e9, device="cpu")
    else:
        made = portable(net) if form == "portable" else decompress(copy.deepcopy(net))
    train(net, 10, era=1)
    assert_close(made(EVERY), wanted)


@pytest.mark.parametrize("fused", [False, True])
def test_a_whole_training_step_may_be_compiled(fused):
    torch.compiler.reset()
    nets = [Net(hot_rows=16, tt_order=ORDER) for _ in range(2)]
    for net in nets:
        optimizer = torch.optim.SGD(net.parameters(), 0.5)
        if fused:
            in_backward(torch.optim.SGD, net.parameters(), {"lr": 0.5})

        def step(ids, net=net, optimizer=optimizer):
            optimizer.zero_grad()
            (error(net, ids) + 1e-3 * net.table.cores[0].square().sum()).backward()
            optimizer.step()

        run = torch.compile(step, backend="eager") if net is nets[1] else step
        for number in range(4):
            run(draw(number))
    assert nets[1].table.hot.weight.any()
    assert_close(*map(whole, nets))


def test_a_grown_table_trains_on_with_adafactor():
    net = Net()
    optimizer = torch.optim.Adafactor(net.parameters())
    before = error(train(net, 2, optimizer=optimizer), draw(0))
    assert error(train(grow(net, {"t": 3 * ROWS}, optimizer), 5, optimizer=optimizer), draw(0)) < before


@pytest.mark.parametrize("ranks", [[4, 4], [4, 4, 4]], ids=["three cores", "four cores"])
def test_two_traced_models_in_two_threads_keep_their_own_weights(request, device, ranks):
    if request.node.callspec.params["device"] == "emulated":
        gpu, stream = request.getfixturevalue("emulated"), threading.Lock()
        launch = gpu.launch

        def in_turn(*arguments):
            with stream:
                launch(*arguments)

        gpu.launch = in_turn
    ids = EVERY[:64].to(device)
    nets = [Net(seed, device, tt_ranks=ranks).eval().requires_grad_(False) for seed in (0, 1)]
    wanted = [net(ids) for net in nets]
    graphs = [torch.jit.trace(net, ids) for net in nets]
    right = [0, 0]

    def serve(k):
        for _ in range(100):
            right[k] += torch.allclose(graphs[k](ids), wanted[k], atol=1e-6)

    threads = [threading.Thread(target=serve, args=(k,)) for k in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert right == [100, 100]


def test_a_second_graph_may_run_between_the_launches_of_the_first(emulated):
    """A real launch lets go of the interpreter's lock, which is where the second thread comes in here."""
    ids = EVERY[:4]
    first, second = (torch.jit.trace(Net(seed).requires_grad_(False), ids) for seed in (0, 1))
    wanted, launch = first(ids), emulated.launch
    other = threading.Thread(target=second, args=(ids,))

    def launch_after_the_other_thread(*arguments):
        if other.ident is None:
            other.start()
            other.join(3)
        launch(*arguments)

    emulated.launch = launch_after_the_other_thread
    found = first(ids)
    other.join()
    assert torch.equal(found, wanted)


def test_a_graph_reports_its_bad_ids_to_its_own_model(kernel_device):
    nets = [Net(seed, kernel_device, "raise").requires_grad_(False) for seed in (0, 1)]
    ids = EVERY[:4].to(kernel_device)
    graphs = [torch.jit.trace(net, ids) for net in nets]
    graphs[0](ids - 1)
    nets[1].tables.check_ids()
    graphs[1](ids)
    with pytest.raises(IndexError, match="id -1"):
        nets[0].tables.check_ids()


@pytest.mark.parametrize("form", ["script", "export", "compile"])
def test_a_fused_model_with_hot_rows_makes_a_graph_and_trains_on(form):
    torch.compiler.reset()
    net = Net(hot_rows=32, tt_order=ORDER)
    in_backward(torch.optim.Adagrad, net.parameters(), {"lr": 0.3})
    before = error(train(net, 10).eval(), draw(0))
    if form == "script":
        graph = torch.jit.script(torch.jit.trace(net, EVERY))
    elif form == "export":
        file = io.BytesIO()
        torch.export.save(torch.export.export(net, (EVERY,)), file)
        graph = torch.export.load(io.BytesIO(file.getvalue())).module()
    else:
        graph = torch.compile(net, fullgraph=True, backend="aot_eager")
    assert_close(whole(graph), whole(net))
    for trained in net, copy.deepcopy(net):
        assert error(train(trained.train(), 10), draw(0)) < before
