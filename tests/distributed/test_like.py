"""`compress(model, like=...)` with what sharded and replicated models save."""

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    DistanceLFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from flowtt_torchrec import compress, get_default_sharders, load_checkpoint, make_planner, save_checkpoint
from flowtt_torchrec.modules.config import stock_config
from tests.distributed.models import Model, dense, make_batch, shard, tag, tt

META = torch.device("meta")
KINDS = {"hot": "table_wise", "ordered": "row_wise", "plain": "data_parallel", "country": "row_wise"}


def tables():
    return [
        tt("hot", 300, hot_rows=8),
        tt("ordered", 200, tt_order=torch.arange(200).roll(3)),
        tt("plain", 100),
        dense("country", 50),
    ]


def stock_model():
    configs = list(map(stock_config, tables()))
    model = Model(configs, device=META, seed=1)
    model.bags = EmbeddingBagCollection(configs, device=META)
    return model


def reload_through_like(device, folder):
    saved = shard(tag(Model(tables(), device=META)), device, KINDS)
    batch = make_batch(saved.module, 0, [8, 8], torch.distributed.get_rank())
    saved(batch)[0].backward()
    save_checkpoint(folder, saved)
    state = saved.state_dict()
    for like in folder, state:
        loaded = shard(tag(compress(stock_model(), like=like)), device, KINDS)
        if like is state:
            loaded.load_state_dict(state)
        else:
            load_checkpoint(folder, loaded)
        with torch.no_grad():
            torch.testing.assert_close(loaded(batch)[1], saved(batch)[1])


def test_a_sharded_models_checkpoint_and_state_dict(gloo_ranks, tmp_path):
    gloo_ranks(2).run(reload_through_like, tmp_path)


def build_like_ddp(_device):
    saved = Model([tt("plain", 100, tt_ranks=3)])
    model = compress(
        Model([dense("plain", 100)], device=META), like=nn.parallel.DistributedDataParallel(saved).state_dict()
    )
    assert model.bags.embedding_bags["plain"].shape == saved.bags.embedding_bags["plain"].shape


def test_the_state_dict_of_ddp(gloo_ranks):
    gloo_ranks(2).run(build_like_ddp)


def reload_managed_collisions(device, folder):
    def build(**size):
        configs = [dense("item", 640)]
        slots = MCHManagedCollisionModule(640, META, DistanceLFU_EvictionPolicy(), 100, buckets=2)
        wrapper = ManagedCollisionEmbeddingBagCollection(
            EmbeddingBagCollection(configs, device=META), ManagedCollisionCollection({"item": slots}, configs)
        )
        model = compress(nn.Sequential(wrapper), **size)
        sharders = get_default_sharders()
        plan = make_planner().collective_plan(model, sharders, torch.distributed.group.WORLD)
        return DistributedModelParallel(model, device=device, plan=plan, sharders=sharders).eval()

    saved = build(min_rows=1, tt_ranks=3)
    save_checkpoint(folder, saved)
    loaded = build(like=folder)
    load_checkpoint(folder, loaded)
    features = KeyedJaggedTensor(["item"], torch.tensor([5, 10**9]), lengths=torch.tensor([1, 1]))
    with torch.no_grad():
        torch.testing.assert_close(loaded(features)[0].values(), saved(features)[0].values())


def test_a_table_behind_managed_collisions(gloo_ranks, tmp_path):
    gloo_ranks(2).run(reload_managed_collisions, tmp_path)


def refuse_other_tables(device, folder, other):
    saved = shard(tag(Model(tables(), device=META)), device, KINDS)
    save_checkpoint(folder, saved)
    configs = [other if config.name == other.name else config for config in tables()]
    model = shard(tag(Model(configs, device=META)), device, KINDS)
    with pytest.raises(ValueError) as refusal:
        load_checkpoint(folder, model)
    assert f"model = compress(model, like={str(folder)!r})" in str(refusal.value)
    with pytest.raises((ValueError, RuntimeError), match=r"model = compress\(model, like=state_dict\)"):
        model.load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    "other", [tt("hot", 300, hot_rows=9), dense("hot", 300), tt("country", 50)], ids=["hot rows", "dense", "cores"]
)
def test_a_sharded_model_of_other_tables_is_told_the_line(gloo_ranks, tmp_path, other):
    gloo_ranks(2).run(refuse_other_tables, tmp_path, other)
