"""TorchRec's other ways to shard and to run a model."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.shard import shard_modules
from torchrec.distributed.types import ShardingEnv

from flowtt_torchrec import get_default_sharders, load_checkpoint, save_checkpoint
from tests.distributed import models
from tests.distributed.models import Model, mixed_tables

MIXED_PLAN = {"item": "table_wise", "user": "row_wise", "recent": "column_wise", "tiny": "data_parallel"}
MIXED_PLAN |= {"country": "table_wise", "tags": "table_wise"}


def look_up_in_stages(device):
    model = models.tag(Model(mixed_tables()))
    bags = models.shard(model, device, MIXED_PLAN).module.bags
    (batch,) = models.local_batches(model, [0])
    context = bags.create_context()
    features = bags.input_dist(context, batch.sparse).wait().wait()
    bags.prefetch(features)
    pooled = bags.output_dist(context, bags.compute(context, features)).wait()
    expected = Model(mixed_tables()).bags(batch.sparse)
    for key in model.keys:
        torch.testing.assert_close(pooled[key], expected[key])


def test_the_stages_that_pipelines_call_one_by_one(gloo_ranks):
    gloo_ranks(2).run(look_up_in_stages)


def evaluate(device, context):
    # FBGEMM has no CPU kernel under inference mode.
    tables = [table for table in mixed_tables() if table.name not in ("country", "tags")]
    model = models.tag(Model(tables))
    sharded, (batch,) = models.shard(model, device, MIXED_PLAN), models.local_batches(model, [0])
    with torch.inference_mode() if context == "inference" else torch.autocast("cpu"):
        pooled = sharded.module.bags(batch.sparse).wait()
    expected = Model(tables).bags(batch.sparse)
    for key in model.keys:
        torch.testing.assert_close(pooled[key], expected[key])
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    models.assert_same_weights(sharded, models.train_unsharded(Model(tables)))


@pytest.mark.parametrize("context", ["inference", "autocast"])
def test_a_first_call_in_another_mode_is_exact_and_training_follows(gloo_ranks, context):
    gloo_ranks(2).run(evaluate, context)


def shard_on_meta(device):
    meta = torch.device("meta")
    model, sharders = Model(mixed_tables(), device=meta), get_default_sharders()
    plan = models.make_plan(model, device, MIXED_PLAN, sharders)
    sharded = DistributedModelParallel(model, device=meta, plan=plan, sharders=sharders, init_data_parallel=False)
    assert all(core.is_meta for core in models.cores_of(sharded))
    sizes, expected = ({k: v.size() for k, v in each.state_dict().items()} for each in (sharded, Model(mixed_tables())))
    assert sizes == expected


def test_sharding_onto_the_meta_device_allocates_no_cores(gloo_ranks):
    gloo_ranks(2).run(shard_on_meta)


def shard_without_wrapper(device, folder):
    model, sharders = models.tag(Model(mixed_tables()), models.ADAGRAD), get_default_sharders()
    plan = models.make_plan(model, device, "table_wise", sharders)
    sharded = shard_modules(model, device=device, plan=plan, sharders=sharders)
    save_checkpoint(folder, sharded)
    load_checkpoint(folder, unsharded := models.tag(Model(mixed_tables(), seed=1), models.ADAGRAD))
    models.assert_same_weights(unsharded, Model(mixed_tables()), tolerance=0)


def test_shard_modules_keeps_weights_and_checkpoints(gloo_ranks, tmp_path):
    gloo_ranks(2).run(shard_without_wrapper, tmp_path)


def train_in_a_subgroup(device):
    group = dist.new_group([0, 1])
    model, sharders = models.tag(Model(mixed_tables())), get_default_sharders()
    plan = models.make_plan(model, device, MIXED_PLAN, sharders, world_size=2)
    if (rank := dist.get_rank()) < 2:
        sharded = DistributedModelParallel(model, ShardingEnv.from_process_group(group), device, plan, sharders)
        batches = [models.make_batch(model, step, [12, 12], rank) for step in range(models.STEPS)]
        models.train_pipelined(sharded, models.optimizer_of(sharded), batches)
        models.assert_same_weights(sharded, models.train_unsharded(Model(mixed_tables())))


def test_a_subgroup_trains_while_other_ranks_do_not(gloo_ranks):
    # TorchRec makes a group on the members alone, after which the ranks would number new groups differently.
    with contextlib.closing(gloo_ranks(4)) as pool:
        pool.run(train_in_a_subgroup)
