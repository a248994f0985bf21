"""An order of 16 bits, sharded."""

import pytest
import torch
import torch.distributed as dist

from tests.distributed import models
from tests.distributed.models import Model, dense, tt


def tables(seed):
    order = torch.randperm(1001, generator=torch.Generator().manual_seed(seed))
    return [tt("item", 1001, ["item", "history"], tt_order=order, tt_order_bits=16), dense("tags", 41)]


def train_with_each_ranks_own_order(device, kind):
    model = models.tag(Model(tables(seed=dist.get_rank())))
    sharded = models.shard(model, device, kind)
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    models.assert_same_weights(sharded, models.train_unsharded(Model(tables(seed=0))))


@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "data_parallel"])
def test_sharded_tables_train_under_the_first_ranks_order(ranks, kind):
    ranks(2).run(train_with_each_ranks_own_order, kind)
