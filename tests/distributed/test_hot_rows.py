"""A sharded table with hot rows trains as the unsharded one does, resumes, and keeps its replicas equal."""

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed.planner import ParameterConstraints, Topology

from flowtt_torchrec import get_default_sharders, load_checkpoint, make_planner, save_checkpoint
from tests.distributed import models
from tests.distributed.models import ADAGRAD, SGD, Model, dense, tt

ADAM = (torch.optim.Adam, {"lr": 0.01, "eps": 1e-3})
KINDS = {"item": "table_wise", "country": "row_wise", "user": "table_wise", "recent": "data_parallel"}
INDEX = "bags.embedding_bags.item.hot.index"


def tables(hot_rows=8):
    item = tt("item", 101, ["item", "history"], hot_rows=hot_rows)
    return [item, dense("country", 50), tt("user", 333, hot_rows=5), tt("recent", 101, ["history"])]


def tagged(choice, seed=0):
    model = Model(tables(), seed=seed)
    for name, parameter in model.bags.named_parameters():
        kind, options = SGD if "country" in name else choice
        models.apply_in_backward(kind, [parameter], dict(options))
    return model


def unsharded(choice, steps):
    """Also returns how many rows were evicted."""
    model, evictions = tagged(choice), 0
    optimizer = torch.optim.SGD(model.head.parameters(), models.LR)
    for step in steps:
        before = model.state_dict()[INDEX][1:9].clone()
        optimizer.zero_grad()
        model(models.make_batch(model, step, [24]))[0].backward()
        optimizer.step()
        evictions += int(((model.state_dict()[INDEX][1:9] != before) & (before > 0)).sum())
    return model, evictions


cached_unsharded = models.computed_once(unsharded)


def assert_same_state(model, reference):
    models.assert_same_weights(model, reference)
    for _, part in models.local_parts(model.state_dict()[INDEX]):
        assert torch.equal(part.cpu()[:9], reference.state_dict()[INDEX][:9])


def train_and_resume(device, folder, choice):
    for seed, steps in enumerate((range(20), range(20, 40))):
        model = tagged(choice, seed)
        sharded = models.shard(model, device, KINDS)
        optimizer = models.optimizer_of(sharded)
        if seed:
            load_checkpoint(folder / "0", sharded, optimizer)
        with sharded._dmp_wrapped_module.no_sync():
            sharded.eval()(models.local_batches(model)[0].to(device))
        models.train_pipelined(sharded.train(), optimizer, models.local_batches(model, steps))
        save_checkpoint(folder / str(seed), sharded, optimizer)
    reference, evictions = cached_unsharded(choice, range(40))
    assert evictions >= 5
    assert_same_state(sharded, reference)


@pytest.mark.parametrize("choice", [SGD, ADAGRAD, ADAM], ids=["sgd", "adagrad", "adam"])
def test_a_resumed_sharded_run_equals_an_unsharded_one(ranks, tmp_path, choice):
    ranks(2).run(train_and_resume, tmp_path, choice)
    model = tagged(choice, seed=2)
    load_checkpoint(tmp_path / "1", model, torch.optim.SGD(model.head.parameters(), models.LR))
    assert_same_state(model, cached_unsharded(choice, range(40))[0])


def shard_trained_and_meta_models(device):
    model, _ = unsharded(SGD, range(12))
    assert_same_state(models.shard(model, device, KINDS), unsharded(SGD, range(12))[0])
    fresh = models.shard(models.tag(Model(tables(), device=torch.device("meta"))), device, KINDS)
    for key, value in fresh.state_dict().items():
        assert ".hot." not in key or not any(part.any() for _, part in models.local_parts(value))


def test_sharding_keeps_trained_hot_rows_and_empties_new_ones(gloo_ranks):
    gloo_ranks(2).run(shard_trained_and_meta_models)


def train_replicas(device, kind):
    model = tagged(SGD)
    wrapped = models.shard(model, device, KINDS | {"item": kind})
    optimizer = torch.optim.SGD(model.head.parameters(), models.LR)
    for batch in models.local_batches(model, range(10)):
        wrapped(batch)[0].backward()
        optimizer.step()
    rows = model.bags.embedding_bags["item"].hot
    assert rows.weight.any()
    return rows.index.tolist(), rows.weight.tolist()


@pytest.mark.parametrize("kind", ["data_parallel", "row_wise", "column_wise"])
def test_replicas_hold_the_same_hot_rows(gloo_ranks, kind):
    first, second = gloo_ranks(2).run(train_replicas, kind)
    assert first == second


def reduced_floats(device, hot_rows):
    model, sizes, real = models.tag(Model(tables(hot_rows))), [], dist.all_reduce
    sharded = models.shard(model, device, KINDS)
    dist.all_reduce = lambda tensor, **named: sizes.append(tensor.numel()) or real(tensor, **named)
    try:
        models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model, range(2)))
    finally:
        dist.all_reduce = real
    return sizes, sum(each.numel() for each in sharded._dmp_wrapped_module._module_parameters)


def test_communication_does_not_grow_with_the_hot_rows(gloo_ranks):
    assert gloo_ranks(2).run(reduced_floats, 4) == gloo_ranks(2).run(reduced_floats, 100)


def test_the_planner_counts_their_bytes():
    def plan(hot_rows, **constraint):
        model = models.tag(Model([tt("item", 10**7, hot_rows=hot_rows)], device=torch.device("meta")), *[ADAGRAD] * 2)
        constraints = {"item": ParameterConstraints(pooling_factors=[500], **constraint)}
        planner = make_planner(Topology(8, "cuda"), batch_size=8192, constraints=constraints, stats=[])
        kind = planner.plan(model, get_default_sharders()).plan["bags"]["item"].sharding_type
        return kind, planner._best_plan[0].shards[0].storage.hbm

    (_, size), (_, without) = (plan(hot_rows, sharding_types=["table_wise"]) for hot_rows in (10**6, 0))
    assert size - without == pytest.approx(10**6 * (2 * 16 * 4 + 13.25), rel=1e-3)
    assert plan(10**6, sharding_types=["data_parallel"])[1] > 10**6 * 3 * 16 * 4
