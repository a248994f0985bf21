"""Jobs as other people write them: after `compress` each trains as it did, or stops with the line to change."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.shard import shard_modules
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.sharding_plan import get_default_sharders as stock_sharders
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.state_dict_transform import state_dict_gather
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

from flowtt_torchrec import (
    TTEmbeddingBagCollectionSharder,
    compress,
    get_default_sharders,
    load_checkpoint,
    save_checkpoint,
)
from tests.distributed import models
from tests.distributed.models import LR, Model, dense, tt

META = torch.device("meta")
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.2, "eps": 1e-2}


def tables():
    return [tt("item", 1001), dense("country", 50), tt("user", 333)]


def step(sharded, model, device, steps=2):
    for batch in models.local_batches(model, range(steps)):
        sharded(batch.to(device))[0].backward()


def stepped_by_adagrad(steps=2):
    reference = Model(tables())
    optimizer = torch.optim.Adagrad(reference.bags.parameters(), 0.2, eps=1e-2)
    for index in range(steps):
        optimizer.zero_grad()
        reference(models.make_batch(reference, index, [24]))[0].backward()
        optimizer.step()
    return reference


def train_with_sharders(device, way):
    own, model = EmbeddingBagCollectionSharder(fused_params=ADAGRAD), Model(tables())
    sharders = {
        "argument": get_default_sharders(fused_params=ADAGRAD),
        "own first": [own, TTEmbeddingBagCollectionSharder(own.fused_params)],
        "shard_modules": [own, TTEmbeddingBagCollectionSharder(own.fused_params)],
    }[way]
    plan = models.make_plan(model, device, "table_wise", sharders)
    shard = shard_modules if way == "shard_modules" else DistributedModelParallel
    sharded = shard(model, device=device, plan=plan, sharders=sharders)
    step(sharded, model, device)
    models.assert_same_weights(sharded, stepped_by_adagrad())


@pytest.mark.parametrize("way", ["argument", "own first", "shard_modules"])
def test_the_jobs_fused_params_train_tt_and_dense_tables(gloo_ranks, way):
    gloo_ranks(2).run(train_with_sharders, way)


def rely_on_the_stock_sharder(device, way, option):
    codecs = get_qcomm_codecs_registry(QCommsConfig(forward_precision=CommType.FP16), device=device)
    values = {"fused_params": ADAGRAD, "qcomm_codecs_registry": codecs, "sharded_module_order_overwrite": ["row_wise"]}
    own, model = EmbeddingBagCollectionSharder(**{option: values[option]}), Model(tables())
    sharders = [*get_default_sharders(), own] if way == "own last" else [own, TTEmbeddingBagCollectionSharder()]
    plan = models.make_plan(model, device, "table_wise", sharders)
    shard = shard_modules if way == "shard_modules" else DistributedModelParallel
    with pytest.raises(ValueError, match=rf"TTEmbeddingBagCollectionSharder\({option}=\.\.\.\)"):
        shard(model, device=device, plan=plan, sharders=sharders)
    sharders = [own, TTEmbeddingBagCollectionSharder(**{option: type(values[option])()})]
    step(shard(Model(tables()), device=device, plan=plan, sharders=sharders), model, device)


@pytest.mark.parametrize("option", ["fused_params", "qcomm_codecs_registry", "sharded_module_order_overwrite"])
@pytest.mark.parametrize("way", ["own last", "own first", "shard_modules"])
def test_an_option_that_only_the_stock_sharder_has_stops_the_job_with_the_fix(gloo_ranks, way, option):
    gloo_ranks(2).run(rely_on_the_stock_sharder, way, option)


def test_default_sharders_all_get_the_options():
    codecs = get_qcomm_codecs_registry(QCommsConfig(forward_precision=CommType.FP16), device=torch.device("cpu"))
    sharders = get_default_sharders(ADAGRAD, codecs)
    assert all(isinstance(ours, type(stock)) for ours, stock in zip(sharders[:-2], stock_sharders(), strict=True))
    for sharder in sharders:
        if not type(sharder).__name__.startswith(("Quant", "Fused")):
            assert (sharder.fused_params, sharder.qcomm_codecs_registry) == (ADAGRAD, codecs), sharder


def forget_the_sharder(device, way):
    model, ours = Model(tables(), device=META), get_default_sharders()
    with pytest.raises(ValueError, match=r"\['item', 'user'\].*sharders=flowtt_torchrec\.get_default_sharders\(\)"):
        if way == "stock plan":
            DistributedModelParallel(model, device=device, plan=ShardingPlan({}), sharders=ours)
        elif way == "own sharder":
            DistributedModelParallel(model, device=device, sharders=[EmbeddingBagCollectionSharder(ADAGRAD)])
        else:
            (shard_modules if way == "shard_modules" else DistributedModelParallel)(model, device=device)


@pytest.mark.parametrize("way", ["nothing", "stock plan", "own sharder", "shard_modules"])
def test_a_forgotten_sharder_stops_the_job_with_the_fix(gloo_ranks, way):
    gloo_ranks(2).run(forget_the_sharder, way)


def give_only_the_plan(device):
    model = Model(tables(), device=META)
    plan = models.make_plan(model, device, {}, get_default_sharders())
    with pytest.raises(KeyError, match="TTEmbeddingBagCollection"):
        DistributedModelParallel(model, device=device, plan=plan)


def test_a_plan_without_its_sharders_stops_the_job(gloo_ranks):
    gloo_ranks(2).run(give_only_the_plan)


def test_an_unsharded_collection_has_no_fused_optimizer():
    assert not hasattr(Model(tables()).bags, "fused_optimizer")


def train_under_plain_ddp(device):
    model = models.tag(Model(tables()).to(device))
    # Once any parameter has an in-backward optimizer, DDP no longer averages the gradients of those without one.
    models.apply_in_backward(torch.optim.SGD, model.head.parameters(), {"lr": LR})
    model(models.make_batch(model, 0, [4]).to(device))
    replicated = nn.parallel.DistributedDataParallel(model)
    for batch in models.local_batches(model):
        model.zero_grad()
        replicated(batch.to(device))[0].backward()
    models.assert_same_weights(model, models.train_unsharded(Model(tables())))


@pytest.mark.gpu
def test_plain_ddp_steps_the_cores_with_the_global_gradient(pools):
    pools(2, "cuda").run(train_under_plain_ddp)


def train_beside_a_frozen_rank(device):
    model, reference = models.tag(Model(tables())), Model(tables())
    for each in model, reference:
        each.bags.embedding_bags["user"].requires_grad_(False)
    sharder, places = TTEmbeddingBagCollectionSharder(), {t.name: table_wise(int(t.name == "user")) for t in tables()}
    plan = construct_module_sharding_plan(model.bags, places, sharder, 2, 2, device.type)
    plan = models.on_device(ShardingPlan({"bags": plan}), device)
    sharded = DistributedModelParallel(model, device=device, plan=plan, sharders=[sharder])
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    models.assert_same_weights(sharded, models.train_unsharded(reference))


def test_a_rank_with_only_a_frozen_table_does_not_hang_the_others(ranks):
    ranks(2).run(train_beside_a_frozen_rank)


def train_with_hooks(device):
    model, reference = models.tag(Model(tables())), Model(tables())
    sharded = models.shard(model, device, "table_wise")
    for core in *models.cores_of(sharded), *models.cores_of(reference):
        core.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model))
    models.assert_same_weights(sharded, models.train_unsharded(reference))


def test_hooks_see_and_change_the_gradient_of_sharded_cores(ranks):
    ranks(2).run(train_with_hooks)


def misuse(device):
    model = models.tag(Model(tables()[::2]))
    bags = models.shard(model, device, "data_parallel").module.bags
    (batch,) = models.local_batches(model, [0])
    with pytest.raises(RuntimeError, match=r"Call backward\(\) without inputs"):
        bags(batch.sparse).values().sum().backward(inputs=models.cores_of(bags))
    bags.load_state_dict(copy.deepcopy(bags.state_dict()), assign=True)
    with pytest.raises(RuntimeError, match="was replaced, so its optimizer no longer holds it"):
        bags(batch.sparse)


def test_what_would_leave_sharded_cores_untrained_is_refused(gloo_ranks):
    gloo_ranks(2).run(misuse)


def gather_with_order(device, kind):
    def ordered(order):
        return Model([tt("item", 1001, tt_order=order), *tables()[1:]], seed=int(order[0]))

    order = torch.arange(1001).roll(7)
    gathered, sharded = ordered(torch.arange(1001)), models.shard(models.tag(ordered(order)), device, kind)
    state_dict_gather(sharded.state_dict(), gathered.state_dict())
    if dist.get_rank() == 0:
        batch = models.make_batch(gathered, 0, [24])
        torch.testing.assert_close(gathered(batch), ordered(order)(batch))


@pytest.mark.parametrize("kind", ["table_wise", "row_wise"])
def test_state_dict_gather_carries_the_order(gloo_ranks, kind):
    gloo_ranks(2).run(gather_with_order, kind)


def output_keys(device):
    model = models.tag(Model([*tables(), dense("tags", 41)]))
    sharder = TTEmbeddingBagCollectionSharder()
    places = {"item": table_wise(1), "country": table_wise(0), "user": table_wise(0), "tags": table_wise(1)}
    plan = ShardingPlan({"bags": construct_module_sharding_plan(model.bags, places, sharder, 2, 2, "cpu")})
    bags = DistributedModelParallel(model, device=device, plan=plan, sharders=[sharder]).module.bags
    return bags(models.local_batches(model, [0])[0].sparse).keys(), len(bags._input_dists), len(bags._output_dists)


def test_tt_and_dense_tables_share_their_distributions_and_keep_the_released_key_order(gloo_ranks):
    assert gloo_ranks(2).run(output_keys) == [(["user", "item", "country", "tags"], 1, 1)] * 2


def test_fusing_the_optimizer_does_not_undo_the_swap():
    for model in Model(tables()), Model(tables()).bags:
        with pytest.raises(ValueError, match=r"table 'item'.*back into dense ones: use apply_optimizer_in_backward"):
            fuse_embedding_optimizer(model, torch.optim.SGD, {"lr": 0.1}, torch.device("cpu"))


def test_compress_names_the_large_tables_that_it_leaves():
    sequences = EmbeddingCollection([EmbeddingConfig(rows, 8, f"t{rows}") for rows in (10, 60_000)], device=META)
    model = nn.ModuleDict({"ec": sequences, "plain": nn.Embedding(70_000, 8, max_norm=1, device=META)})
    model["bags"] = EmbeddingBagCollection([dense("big", 60_000)], device=META)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        compress(model, max_bytes=10**6)
    assert [str(each.message).split("'")[1] for each in seen] == ["plain"]


def test_compress_refuses_a_tt_config_in_a_stock_collection():
    with pytest.raises(ValueError, match="'item' has a TT config, but is dense"):
        compress(EmbeddingBagCollection(tables()))


def test_a_checkpoint_loads_into_the_model_inside_what_was_saved(tmp_path):
    saved, inner = (models.tag(Model(tables(), seed=seed), models.ADAGRAD) for seed in (0, 1))
    saved(models.make_batch(saved, 0, [24]))[0].backward()
    save_checkpoint(tmp_path, saved)
    with pytest.raises(ValueError, match="pass prefix='bags'"):
        load_checkpoint(tmp_path, inner.bags)
    load_checkpoint(tmp_path, inner.bags, prefix="bags")
    inner.head = saved.head
    for each in saved, inner:
        each(models.make_batch(saved, 1, [24]))[0].backward()
    models.assert_same_weights(inner, saved, tolerance=0)


def test_loading_into_a_meta_model_says_what_to_do(tmp_path):
    save_checkpoint(tmp_path, Model(tables()))
    with pytest.raises(ValueError, match=r"is on the meta device.*to_empty.*collection alone"):
        load_checkpoint(tmp_path, Model(tables(), device=META))
