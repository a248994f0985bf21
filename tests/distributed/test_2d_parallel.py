"""Two sharding groups of two ranks each, under `DMPCollection`."""

import inspect

import pytest
import torch.distributed as dist
from torchrec.distributed import model_parallel

from flowtt_torchrec import get_default_sharders, load_checkpoint, save_checkpoint
from tests.distributed import models
from tests.distributed.models import ADAGRAD, Model


def collection_class(device):
    """An assertion is all that ties the stock class to GPUs, so on the CPU it is compiled without assertions."""
    if device.type == "cuda":
        return model_parallel.DMPCollection
    namespace = dict(vars(model_parallel))
    exec(compile(inspect.getsource(model_parallel.DMPCollection), "DMPCollection", "exec", optimize=1), namespace)
    return namespace["DMPCollection"]


def shard_2d(model, device, kinds, **options):
    sharders = get_default_sharders()
    plan = models.make_plan(model, device, kinds, sharders, world_size=2)

    class OnOneDevice(collection_class(device)):
        def _remap_sharding_plan(self, plan, **groups):
            super()._remap_sharding_plan(plan, **groups)
            models.on_device(plan, device)

    return OnOneDevice(model, device, plan, 4, 2, dist.group.WORLD, sharders=sharders, **options)


def train(device, kind, **options):
    model = models.tag(Model(models.mixed_tables()), ADAGRAD)
    sharded = shard_2d(model, device, kind, **options)
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model), sharded.sync)
    models.assert_same_weights(sharded, models.trained_reference(models.mixed_tables(), ADAGRAD))


@pytest.mark.parametrize("kind", models.TWO_RANK_TYPES)
def test_five_pipelined_steps_match_the_unsharded_model(ranks, kind):
    ranks(4).run(train, kind)


def test_groups_of_neighbouring_ranks(gloo_ranks):
    gloo_ranks(4).run(train, "table_wise", use_inter_host_allreduce=True)


def train_without_sync(device, folder):
    tables, kinds = [models.tt("item", 1001), models.tt("user", 333)], {"item": "table_wise", "user": "row_wise"}
    model = models.tag(Model(tables, seed=dist.get_rank()), ADAGRAD)
    sharded = shard_2d(model, device, kinds)
    save_checkpoint(folder, sharded)
    load_checkpoint(folder, reference := Model(tables))
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    models.assert_same_weights(sharded, models.train_unsharded(reference, ADAGRAD))


def test_tt_replicas_start_and_stay_equal_without_sync(ranks, tmp_path):
    ranks(4).run(train_without_sync, tmp_path)
