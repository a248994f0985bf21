"""What a TT table does when its managed-collision (ZCH) module evicts a slot, and where ZCH is refused."""

import copy

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import Topology
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from flowtt_torchrec import TTEmbeddingBagCollection, compress, decompress, get_default_sharders, make_planner
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.tt.rebuild import rebuild
from tests.distributed import models
from tests.distributed.test_2d_parallel import shard_2d
from tests.reference import assert_close

SLOTS = 64


def collisions(device="cpu", **options):
    """Its table has an order, so a slot is not its own row."""
    torch.manual_seed(0)
    tables = [models.dense("item", SLOTS)]
    module = MCHManagedCollisionModule(SLOTS, torch.device(device), LFU_EvictionPolicy(), 1, buckets=2)
    remapper = ManagedCollisionCollection({"item": module}, tables)
    inner = EmbeddingBagCollection(tables, device=torch.device(device))
    model = nn.Sequential(ManagedCollisionEmbeddingBagCollection(inner, remapper, return_remapped_features=True))
    model.tables = tables
    orders = {"item": torch.arange(SLOTS).roll(7)}
    return compress(model, min_rows=10, ratio=1.2, from_weights=False, orders=orders, **options)


def check_evictions(model, device):
    """All hot rows have large addends. Then new ids take some slots, whose rows must be the cores' alone."""

    def look_up(ids):
        features = KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids)).to(device)
        rows, slots = model(features)
        return rows["item"], slots["item"].values()

    (table,) = (module for module in model.modules() if isinstance(module, TTTable))
    _, old_slots = look_up(torch.arange(1000, 1000 + SLOTS - 1))
    hot_slots = old_slots[:: -(-SLOTS // table.hot_rows)]
    table.keep_rows(hot_slots, torch.full((len(hot_slots), 16), 100.0, device=device))
    rows, new_slots = look_up(torch.arange(2000, 2000 + SLOTS // 2).repeat(5))
    evicted = torch.isin(hot_slots, new_slots)
    assert evicted.any() and not evicted.all()
    of_cores = rebuild([core.detach() for core in table.cores], table.shape, table.order)
    assert_close(rows, of_cores[new_slots])
    kept = table.rebuild()[hot_slots[~evicted], : table.hot_width or 16]
    assert_close(kept, torch.full(kept.shape, 100.0), 0.01 if table.hot_width else 1e-5)
    assert table.hot.parts.is_sound(SLOTS)
    rows.sum().backward()


@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy], ids=["original", "copy"])
def test_an_evicted_slot_loses_its_hot_row(device, copied):
    check_evictions(copied(collisions(device, hot_share=0.7)), device)


@pytest.mark.parametrize("freezes", [False, True], ids=["at once", "after gc.freeze"])
def test_so_it_does_in_a_wrapper_that_the_job_has_built(device, freezes, freeze):
    tables = [models.tt("item", SLOTS, hot_rows=16)]
    module = MCHManagedCollisionModule(SLOTS, torch.device(device), LFU_EvictionPolicy(), 1)
    remapper = ManagedCollisionCollection({"item": module}, tables)
    inner = TTEmbeddingBagCollection(tables, device=torch.device(device))
    wrapper = ManagedCollisionEmbeddingBagCollection(inner, remapper, return_remapped_features=True)
    if freezes:
        freeze()
    check_evictions(wrapper, device)


def test_a_decompressed_model_keeps_nothing_of_this():
    assert not any(module._forward_hooks for module in decompress(collisions(hot_share=0.7)).modules())


def evict_sharded(device):
    model, sharders = collisions("meta", hot_share=0.7), get_default_sharders({"learning_rate": 0.1})
    plan = make_planner(Topology(1, device.type)).plan(model, sharders)
    check_evictions(DistributedModelParallel(model, device=device, plan=plan, sharders=sharders), device)


def test_an_evicted_slot_loses_its_hot_row_when_sharded(ranks):
    ranks(1).run(evict_sharded)


def in_two_groups(device):
    with pytest.raises(ValueError, match="table 'item' is a TT table under ZCH, which does not work with 2D"):
        shard_2d(collisions("meta"), device, "row_wise")


def test_zch_under_2d_parallelism_is_refused(gloo_ranks):
    gloo_ranks(4).run(in_two_groups)
