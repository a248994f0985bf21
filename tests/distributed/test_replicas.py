"""Every rank's weights come with their own order and hot index, under each way to put a model on several ranks."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

from flowtt_torchrec import TTEmbeddingBagCollectionSharder
from tests.distributed import models
from tests.modules.test_copies import ROWS, Net, draw, error, train, whole
from tests.reference import assert_close


class Checkpointed(Net):
    def forward(self, ids):
        one = torch.ones((), requires_grad=True)
        return checkpoint(lambda by: by * Net.forward(self, ids), one, use_reentrant=True)


def train_replicas(_device):
    net = train(DistributedDataParallel(Checkpointed(hot_rows=64)), 4, first=100 * dist.get_rank())
    assert net.module.tables.embedding_bags["t"].hot.weight.any()
    return whole(net.module).tolist()


def test_replicas_under_activation_checkpointing_hold_the_same_hot_rows(gloo_ranks):
    first, second = gloo_ranks(2).run(train_replicas)
    assert first == second


def train_under_fsdp(_device):
    net = fully_shard(Net(hot_rows=64), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(RuntimeError, match=r"fp32 hot rows .* do not train under FSDP"):
        train(net, 2, first=100 * dist.get_rank())


def test_fp32_hot_rows_are_refused_under_fsdp(gloo_ranks):
    gloo_ranks(2).run(train_under_fsdp)


def of_rank(rank):
    order = torch.randperm(ROWS, generator=torch.Generator().manual_seed(rank))
    return train(Net(rank, tt_order=order, hot_rows=32), 10, era=rank)


def wrap_the_ranks_own_models(device, how):
    net = of_rank(dist.get_rank())
    if how == "DDP":
        wrapped = DistributedDataParallel(net.eval())
    else:
        sharder = TTEmbeddingBagCollectionSharder({"learning_rate": 0.1})
        plan = construct_module_sharding_plan(net.tables, {"t": table_wise(rank=1)}, sharder, 2, 2, "cpu")
        wrapped = DistributedModelParallel(net, device=device, plan=ShardingPlan({"tables": plan}), sharders=[sharder])
    assert_close(whole(wrapped), whole(of_rank(0)))


@pytest.mark.parametrize("how", ["DDP", "table-wise"])
def test_all_ranks_get_the_first_ranks_whole_table(gloo_ranks, how):
    gloo_ranks(2).run(wrap_the_ranks_own_models, how)


def step_under_ddp(device):
    net = Net(device=device)
    reference = copy.deepcopy(net)
    optimizer = torch.optim.SGD(reference.parameters(), 0.5)
    models.apply_in_backward(torch.optim.SGD, net.parameters(), {"lr": 0.5})
    error(net, draw(9)).backward()
    train(reference, 1, optimizer=optimizer, first=9)
    wrapped = DistributedDataParallel(net)
    for step in range(3):
        overflows = step == 1 and dist.get_rank() == 1
        with models.streams_for_ddp(device):
            loss = error(wrapped, draw(2 * step + dist.get_rank())) * (torch.inf if overflows else 1)
            loss.backward()
        if step != 1:
            optimizer.zero_grad()
            error(reference, torch.cat([draw(2 * step), draw(2 * step + 1)])).backward()
            optimizer.step()
    assert_close(whole(net), whole(reference))


def test_ddp_takes_over_the_steps_of_a_store_and_skips_an_overflow(ranks):
    ranks(2).run(step_under_ddp)


def overflow_under_a_grad_scaler(device, kind):
    model = models.tag(models.Model([models.tt("item", 1001)]), models.ADAGRAD)
    sharded = models.shard(model, device, kind)
    scaler = torch.amp.GradScaler(device.type, 2.0**40 if dist.get_rank() else 1.0)
    pooled = sharded.module.bags(models.local_batches(model)[0].to(device).sparse).values()
    scaler.scale(pooled.half().sum().float()).backward()
    models.assert_same_weights(sharded, models.Model([models.tt("item", 1001)]), tolerance=0)


@pytest.mark.parametrize("kind", models.TWO_RANK_TYPES)
def test_an_overflow_on_one_rank_makes_every_rank_skip(ranks, kind):
    ranks(2).run(overflow_under_a_grad_scaler, kind)


def train_a_copy(device):
    model = models.tag(models.Model([models.tt("item", 101, hot_rows=4)]), models.ADAGRAD)
    bags = models.shard(model, device, "table_wise").module.bags
    features = models.local_batches(model)[0].sparse
    bags(features).values().sum().backward()
    (lookup,) = bags._lookups
    copied = copy.deepcopy(lookup, {id(dist.group.WORLD): dist.group.WORLD})
    before = lookup(features).detach()
    copied(features).sum().backward()
    assert torch.equal(lookup(features), before)
    lookup(features).sum().backward()
    assert not torch.equal(lookup(features), before)
    assert_close(copied(features), lookup(features))


def test_a_copy_of_a_sharded_lookup_trains_by_itself(gloo_ranks):
    gloo_ranks(1).run(train_a_copy)
