"""Tables with an attached order, sharded."""

import functools

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed.planner import Topology

from flowtt_torchrec import get_default_sharders, load_checkpoint, save_checkpoint
from flowtt_torchrec.distributed.planner.cost_model import CostModel
from flowtt_torchrec.distributed.planner.costs import TableCost
from tests.distributed import models
from tests.distributed.models import Model, dense, tt
from tests.distributed.test_sharding_types import EVERY_TYPE


def tables(seed=0):
    order = torch.randperm(1001, generator=torch.Generator().manual_seed(seed))
    return [tt("item", 1001, ["item", "history"], tt_order=order), tt("recent", 1001, ["history"]), dense("tags", 41)]


@functools.cache
def trained_under_the_first_order():
    return models.train_unsharded(Model(tables()))


def train_with_each_ranks_own_order(device, kind):
    model = models.tag(Model(tables(seed=dist.get_rank())))
    sharded = models.shard(model, device, kind)
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    models.assert_same_weights(sharded, trained_under_the_first_order())


@pytest.mark.parametrize(("size", "kind"), EVERY_TYPE)
def test_every_sharding_type_trains_under_the_first_ranks_order(ranks, size, kind):
    ranks(size).run(train_with_each_ranks_own_order, kind)


def save(device, folder):
    save_checkpoint(folder, models.shard(models.tag(Model(tables())), device, "table_wise"))


def load_and_train(device, folder):
    model = models.tag(Model(tables(seed=9), device=torch.device("meta")))
    sharded = models.shard(model, device, "row_wise")
    load_checkpoint(folder, sharded, optimizer_state=False)
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    models.assert_same_weights(sharded, trained_under_the_first_order())


def test_a_checkpoint_brings_its_order_to_another_plan(gloo_ranks, tmp_path):
    gloo_ranks(2).run(save, tmp_path)
    gloo_ranks(4).run(load_and_train, tmp_path)
    with pytest.raises(ValueError, match="and a tt_order"):
        load_checkpoint(tmp_path, Model([tt("item", 1001, ["item", "history"]), *tables()[1:]]))


def test_planners_count_the_order():
    bags = Model(tables()).bags
    topology = Topology(2, "cuda")
    costs = [TableCost.of(name, bags, None, CostModel.load(), topology).core_bytes for name in ("item", "recent")]
    assert costs[0] - costs[1] == 4 * 1001
    (sharder,) = (each for each in get_default_sharders() if each.module_type is type(bags))
    proxies = sharder.shardable_parameters(bags)
    assert proxies["item"].nbytes - proxies["recent"].nbytes == pytest.approx(4 * 1001, abs=64)
