"""Sharded sequence tables, raw ids, growth and TorchRec's wrappers, beside the unsharded model."""

import dataclasses

import pytest
import torch
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingCollection, EmbeddingConfig, JaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.planner import Topology
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from flowtt_torchrec import (
    TTEmbeddingCollection,
    TTEmbeddingCollectionSharder,
    compress,
    get_default_sharders,
    grow,
    load_checkpoint,
    make_planner,
    save_checkpoint,
)
from tests.distributed import models
from tests.distributed.models import ADAGRAD, TWO_RANK_TYPES, Model
from tests.modules.test_sequences import tt
from tests.reference import assert_close, pool, rows_of


def dense(name, rows, features=None, **more):
    return EmbeddingConfig(
        rows, 16, name, feature_names=features or [name], weight_init_min=-1, weight_init_max=1, **more
    )


def mixed_tables():
    order = torch.randperm(333, generator=torch.Generator().manual_seed(0))
    return [
        tt("item", 1001, ["item", "history"]),
        dense("country", 50),
        tt("user", 333, ["user"], tt_order=order),
        tt("recent", 1001, ["history"], tt_ranks=(4, 8, 8)),
        tt("tiny", 3, ["tiny"], data_type=DataType.FP16),
    ]


@torch.fx.wrap
def summed(out, keys):
    """Each sample's rows, weighted by their place in it and by their id if the output has those."""
    blocks = []
    for part in map(out.__getitem__, keys):
        bags = torch.repeat_interleave(part.lengths().long())
        places = torch.arange(len(bags), device=bags.device) - part.offsets()[bags]
        factors = 1 + places + (0 if part.weights_or_none() is None else part.weights() % 3)
        rows = part.values().tanh() / factors[:, None]
        blocks.append(rows.new_zeros(len(part.lengths()), 16).index_add(0, bags, rows))
    return torch.cat(blocks, dim=1)


class SequenceModel(Model):
    def __init__(self, tables, need_indices=False, device=None):
        super().__init__([models.dense(table.name, 1, table.feature_names) for table in tables])
        self.bags, self.tables = TTEmbeddingCollection(tables, device, need_indices), tables

    def forward(self, batch):
        logits = self.head(summed(self.bags(batch.sparse), self.keys)).squeeze(1)
        losses = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="none")
        return (losses * batch.share).sum(), logits.detach()


def shard(model, device, kinds, sharders=None):
    sharders = sharders or get_default_sharders()
    plan = models.make_plan(model, device, kinds, sharders)
    return DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)


def step_through(sharded, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        sharded(batch.to(sharded.device))[0].backward()
        optimizer.step()


def train(device, kinds, tables, need_indices=False, dedup=False, sizes=None):
    model = models.tag(SequenceModel(tables, need_indices), ADAGRAD)
    sharded = shard(model, device, kinds, [TTEmbeddingCollectionSharder(use_index_dedup=dedup)])
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model, sizes=sizes))
    models.assert_same_weights(sharded, models.train_unsharded(SequenceModel(tables, need_indices), ADAGRAD))


@pytest.mark.parametrize("kind", TWO_RANK_TYPES)
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "indices, dedup, uneven"])
def test_each_sharding_type(ranks, kind, plain):
    ranks(2).run(train, kind, mixed_tables(), *(() if plain else (True, True, [7, 17])))


def test_types_mix_and_ranks_may_have_no_shard(ranks):
    kinds = dict(zip(("item", "country", "user", "recent", "tiny"), ["table_wise", *TWO_RANK_TYPES], strict=True))
    ranks(4).run(train, kinds, mixed_tables())


def with_raw_ids(model):
    """The batches of `model` get ids from the whole of int64 for its hashed tables."""
    model.tables = [
        dataclasses.replace(t, num_embeddings=40, tt_order=None) if "raw" in t.name else t for t in model.tables
    ]

    def spread(_, inputs):
        features = inputs[0].to_dict()
        values = [part.values() * (0x5851F42D4C957F2D if "raw" in key else 1) for key, part in features.items()]
        return type(inputs[0])(list(features), torch.cat(values), lengths=inputs[0].lengths())

    return model, spread


def train_on_raw_ids(device, kind, sequences):
    def build():
        if sequences:
            return SequenceModel([tt("raw", 1001, ["raw"], tt_hash_ids=True), dense("country", 50)], need_indices=True)
        return Model([models.tt("raw", 1001, tt_hash_ids=True, pooling=PoolingType.MEAN), models.dense("country", 50)])

    (model, spread), (reference, _) = with_raw_ids(build()), with_raw_ids(build())
    sharders = [*get_default_sharders(), EmbeddingCollectionSharder(use_index_dedup=True)]
    sharded = shard(models.tag(model), device, kind, sharders)
    optimizer = models.optimizer_of(sharded)
    for each in model, reference:
        each.bags.register_forward_pre_hook(spread)
    step_through(sharded, optimizer, models.local_batches(model))
    model.bags.check_ids()
    models.assert_same_weights(sharded, models.train_unsharded(reference))


@pytest.mark.parametrize("kind", TWO_RANK_TYPES)
@pytest.mark.parametrize("sequences", [False, True])
def test_raw_ids_reach_the_same_rows(ranks, kind, sequences):
    ranks(2).run(train_on_raw_ids, kind, sequences)


@pytest.mark.parametrize("kind", models.TWO_HOST_TYPES)
def test_raw_ids_on_two_hosts(gloo_ranks, kind):
    gloo_ranks(4).run(train_on_raw_ids, kind, False)


def resume(device, folder, before, after, grows):
    def build(kind, size=None, on=None):
        model = SequenceModel(mixed_tables(), device=on)
        model = grow(model, {"item": size, "user": size}) if size else model
        sharded = shard(models.tag(model, ADAGRAD, (torch.optim.Adagrad, {"lr": 0.1, "eps": 0.1})), device, kind)
        return sharded, models.optimizer_of(sharded, (torch.optim.Adagrad, {"lr": 0.1, "eps": 0.1}))

    first, second = build(before), build(after, 9000 if grows else None, torch.device("meta"))
    step_through(*first, models.local_batches(first[0].module))
    save_checkpoint(folder, *first)
    load_checkpoint(folder, *second, allow_growth=grows)
    batches = models.local_batches(first[0].module, range(5, 8))
    for pair in first, second:
        step_through(*pair, batches[:2])
    assert_close(*(sharded(batches[2].to(device))[1] for sharded, _ in (second, first)))


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize(("before", "after"), [("row_wise", "table_wise"), ("table_wise", "data_parallel")])
def test_a_checkpoint_resumes_under_another_plan(gloo_ranks, tmp_path, before, after, grows):
    gloo_ranks(2).run(resume, tmp_path, before, after, grows)


def test_the_planner_places_a_billion_rows_by_their_cores():
    model = SequenceModel([tt("item", 10**9, ["item"]), dense("country", 50)], device=torch.device("meta"))
    planner = make_planner(Topology(8, "cuda", hbm_cap=2**31), batch_size=64)
    assert set(planner.plan(model, get_default_sharders()).plan["bags"]) == {"item", "country"}
    assert max(load.bytes for load in planner.rank_loads) < 2**29


class Collisions(nn.Module):
    """A stock ZCH model. It sees about 200 raw ids for each table of 128 slots, and evicts every other step."""

    def __init__(self, sequences):
        super().__init__()
        torch.manual_seed(0)
        if sequences:
            tables = [dense("item", 128), dense("country", 64)]
            inner, wrapper = EmbeddingCollection(tables, torch.device("meta")), ManagedCollisionEmbeddingCollection
        else:
            tables = [models.dense("item", 128, pooling=PoolingType.MEAN), models.dense("country", 64)]
            inner = EmbeddingBagCollection(tables, device=torch.device("meta"))
            wrapper = ManagedCollisionEmbeddingBagCollection
        modules = {
            table.name: MCHManagedCollisionModule(
                table.num_embeddings, torch.device("meta"), LFU_EvictionPolicy(), 2, buckets=2
            )
            for table in tables
        }
        self.bags, self.head = wrapper(inner, ManagedCollisionCollection(modules, tables), True), nn.Linear(32, 1)
        self.tables = [dataclasses.replace(table, num_embeddings=200) for table in tables]
        self.sequences, self.weighted = sequences, False

    def forward(self, batch):
        out, slots = self.bags(batch.sparse)
        values = summed(out, ["item", "country"]) if self.sequences else torch.cat([out["item"], out["country"]], 1)
        return (self.head(values).squeeze(1) - batch.labels).square().mean(), values.detach(), slots


def compressed(model):
    return compress(model, min_rows=100, tt_ranks=8, sequences=True)


def collide(device, folder, sequences):
    def build():
        sharded = shard(models.tag(compressed(Collisions(sequences)), ADAGRAD), device, "row_wise")
        return sharded, models.optimizer_of(sharded)

    def run(sharded, optimizer, steps):
        for batch in models.local_batches(sharded.module, steps):
            batch.sparse.values().mul_(2**55 + 1)
            optimizer.zero_grad()
            loss, values, slots = sharded(batch.to(device))
            loss.backward()
            optimizer.step()
        return values, slots.wait()["item"]

    first, second = build(), build()
    cores = models.cores_of(first[0])
    start = [core.clone() for core in cores]
    run(*first, range(8))
    assert len(cores) == 3 and not any(map(torch.equal, start, cores))
    save_checkpoint(folder, *first)
    load_checkpoint(folder, *second)
    for sharded, _ in first, second:
        sharded.eval()
    start = [core.clone() for core in cores]
    (values, slots), (resumed, resumed_slots) = run(*first, [8]), run(*second, [8])
    assert torch.equal(slots.values(), resumed_slots.values())
    assert_close(resumed, values)
    for sharded, optimizer in first, second:
        run(sharded.train(), optimizer, [9])
    for pair in zip(models.cores_of(second[0]), cores, strict=True):
        assert_close(*pair)
    rows = rows_of(start, slots.values())
    if sequences:
        expected = summed({"item": JaggedTensor(rows, lengths=slots.lengths())}, ["item"])
    assert_close(values[:, :16], expected if sequences else pool(rows, slots.lengths(), mean=True))


@pytest.mark.parametrize("sequences", [False, True])
def test_a_zch_model_trains_saves_and_resumes(ranks, tmp_path, sequences):
    ranks(2).run(collide, tmp_path, sequences)


def forget_inner_sharder(device):
    model, stock = compressed(Collisions(True)), [ManagedCollisionEmbeddingCollectionSharder()]
    plan = models.make_plan(model, device, "row_wise", get_default_sharders())
    for given in None, plan:
        with pytest.raises((ValueError, AssertionError)):
            DistributedModelParallel(model, device=device, plan=given, sharders=stock)


def test_a_stock_sharder_inside_a_wrapper_stops_the_job(gloo_ranks):
    gloo_ranks(1).run(forget_inner_sharder)


def weigh_positions(device):
    def build():
        model = Model(tables := [models.dense("item", 1001), models.dense("country", 50)])
        weights = PositionWeightedModuleCollection({table.name: 3 for table in tables})
        model.bags = FeatureProcessedEmbeddingBagCollection(EmbeddingBagCollection(tables, True), weights)
        return compress(model, min_rows=100, tt_ranks=8, from_weights=False)

    sharded = shard(build(), device, "table_wise", get_default_sharders({"learning_rate": models.LR}))
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(sharded.module))
    assert len(models.cores_of(sharded)) == 3
    models.assert_same_weights(sharded, models.train_unsharded(build()))


def test_compress_and_the_default_sharders_take_feature_processors(gloo_ranks):
    gloo_ranks(2).run(weigh_positions)
