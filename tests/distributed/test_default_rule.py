"""A job that names no sparse optimizer: FBGEMM's default steps the cores, unless the job's own optimizer does."""

import gc

import pytest
import torch
from torch import optim
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

from flowtt_torchrec import get_default_sharders, load_checkpoint, save_checkpoint
from tests.distributed import models, test_sequences
from tests.distributed.models import ADAGRAD, Model, dense, tt

DEFAULT = (optim.SGD, {"lr": 0.01})


def build(sequences=False, hot_rows=0):
    if sequences:
        return test_sequences.SequenceModel([test_sequences.tt("item", 1001, ["item"])])
    return Model([tt("item", 1001, hot_rows=hot_rows), dense("country", 50), tt("user", 333)])


def shard(device, kind, **options):
    kinds = {"item": kind, "user": kind, "country": "table_wise"}
    return test_sequences.shard(build(**options), device, kinds, get_default_sharders())


def train(sharded, optimizers=(), steps=range(3)):
    for batch in models.local_batches(sharded.module, steps):
        sharded.zero_grad()
        sharded(batch.to(sharded.device))[0].backward()
        for optimizer in optimizers:
            optimizer.step()


def reference(outer=None, tables=DEFAULT, steps=range(3), **options):
    """`outer` steps the cores of the table "item", and `tables` everything else in the collection."""
    model = build(**options)
    item = item_cores(model) if outer else []
    rest = [parameter for parameter in model.bags.parameters() if not any(parameter is core for core in item)]
    models.apply_in_backward(tables[0], rest, tables[1])
    optimizers = [outer[0](item, **outer[1])] if outer else []
    for step in steps:
        model.zero_grad()
        model(models.make_batch(model, step, [24]))[0].backward()
        for optimizer in optimizers:
            optimizer.step()
    return model


def item_cores(model):
    return [parameter for name, parameter in model.named_parameters() if ".item.cores." in name]


def train_by_default(device, kind, **options):
    sharded = shard(device, kind, **options)
    train(sharded)
    assert all(core.grad is None for core in models.cores_of(sharded))
    models.assert_same_weights(sharded, reference(**options))


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize("kind", models.TWO_RANK_TYPES)
def test_tables_that_trained_before_the_swap_train_after_it(ranks, kind, sequences):
    ranks(2).run(train_by_default, kind, sequences=sequences)


def test_a_table_with_hot_rows_takes_the_default_too(gloo_ranks):
    gloo_ranks(2).run(train_by_default, "table_wise", hot_rows=500)


def schedule(device):
    sharded = shard(device, "table_wise")
    sharded.fused_optimizer.update_hyper_parameters({"lr": 0.3})
    train(sharded)
    models.assert_same_weights(sharded, reference(tables=(optim.SGD, {"lr": 0.3})))


def test_the_fused_optimizer_sets_the_default_rules_rate(gloo_ranks):
    gloo_ranks(2).run(schedule)


def train_by_own_optimizer(device, kind, when):
    sharded = shard(device, kind)
    if when == "after a call":
        with torch.no_grad():
            sharded(models.local_batches(sharded.module)[0].to(device))
    named = {name: parameter for name, parameter in sharded.named_parameters() if ".item.cores." in name}
    own = KeyedOptimizerWrapper(named, lambda cores: ADAGRAD[0](cores, **ADAGRAD[1]))
    if when == "before gc.freeze":
        gc.freeze()
    train(sharded, [CombinedOptimizer([sharded.fused_optimizer, own])])
    models.assert_same_weights(sharded, reference(ADAGRAD))


@pytest.mark.parametrize("when", ["at once", "after a call", "before gc.freeze"])
@pytest.mark.parametrize("kind", ["table_wise", "data_parallel"])
def test_the_jobs_own_optimizer_takes_the_cores_that_it_is_given(ranks, kind, when):
    ranks(2).run(train_by_own_optimizer, kind, when)


def inspect_cores(device, freezes):
    sharded = shard(device, "table_wise")
    assert all(core.is_leaf for core in models.cores_of(sharded))
    if freezes:
        gc.freeze()
    train(sharded)
    models.assert_same_weights(sharded, reference())


@pytest.mark.parametrize("freezes", [False, True], ids=["at once", "before gc.freeze"])
def test_looking_at_the_cores_does_not_stop_their_training(gloo_ranks, freezes):
    gloo_ranks(2).run(inspect_cores, freezes)


def resume(device, folder):
    first, second, serving = (shard(device, "table_wise") for _ in range(3))
    own = [ADAGRAD[0](item_cores(each), **ADAGRAD[1]) for each in (first, second)]
    train(first, own[:1], range(2))
    save_checkpoint(folder, first, own[0])
    load_checkpoint(folder, second, own[1])
    train(second, own[1:], [2])
    models.assert_same_weights(second, reference(ADAGRAD))
    load_checkpoint(folder, serving)
    models.assert_same_weights(serving, reference(ADAGRAD, steps=range(2)))


def test_a_checkpoint_loads_with_and_without_the_jobs_own_optimizer(gloo_ranks, tmp_path):
    gloo_ranks(2).run(resume, tmp_path)
