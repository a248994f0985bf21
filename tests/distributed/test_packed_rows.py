"""Hot rows of 8 bits under every plan and wrapper: all ranks hold the same, and train as one unsharded model does."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

from flowtt_torchrec import (
    TrainPipelineGraphed,
    TTEmbeddingBagCollection,
    TTEmbeddingCollection,
    TTEmbeddingCollectionSharder,
    TTEmbeddingConfig,
    compress,
    get_default_sharders,
    load_checkpoint,
    make_planner,
    save_checkpoint,
)
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops.batch import hashed_ids
from flowtt_torchrec.ops.entries import PADDING, Entries
from flowtt_torchrec.ops.peers import Peers
from tests.distributed import graphed_jobs, models
from tests.distributed.models import ADAGRAD, SGD, Model, dense, tt
from tests.distributed.test_2d_parallel import shard_2d
from tests.reference import assert_close

ADAM = (torch.optim.Adam, {"lr": 0.01, "eps": 1e-3})
STEPS = 16


def build(choice, seed=0, with_dense=True):
    """`choice` updates the tables in backward, unless it is None."""
    item = tt("item", 101, ["item", "history"], hot_rows=16, hot_bits=8, hot_width=12)
    user = tt("user", 333, hot_rows=32, hot_bits=8, pooling=models.PoolingType.MEAN)
    model = Model([item, *[dense("country", 50)] * with_dense, user, tt("recent", 101, ["history"])], seed=seed)
    for name, parameter in model.bags.named_parameters():
        if choice:
            kind, options = SGD if "country" in name else choice
            models.apply_in_backward(kind, [parameter], dict(options))
    return model


def train(model, steps, batch_of, optimizer=None):
    untagged = [each for each in model.parameters() if not hasattr(each, "_in_backward_optimizers")]
    optimizer = optimizer or torch.optim.SGD(untagged, models.LR)
    for step in steps:
        optimizer.zero_grad()
        model(batch_of(step))[0].backward()
        optimizer.step()
    return model


@models.computed_once
def unsharded(choice, steps=range(STEPS), **options):
    model = build(choice, **options)
    return train(model, steps, lambda step: models.make_batch(model, step, [24]))


def assert_same_state(model, reference):
    """The codes and the index are the very same. A GPU sums less exactly, so there a few roundings may differ."""
    state = {key.removeprefix("module."): value for key, value in model.state_dict().items()}
    for key, whole in reference.state_dict().items():
        value = state[key].full_tensor() if hasattr(state[key], "full_tensor") else state[key]
        parts = [([0], value.whole())] if hasattr(value, "whole") else models.local_parts(value)
        for _, part in parts if "country" not in key else ():
            if not part.is_cuda:
                torch.testing.assert_close(part, whole, rtol=1e-4, atol=1e-5, msg=lambda text, key=key: key + text)
            elif part.is_floating_point():
                assert_close(part, whole, 1e-3)
            else:
                assert (part.cpu().view(torch.int8) != whole.view(torch.int8)).float().mean() < 0.1, key
    assert all(value.any() for key, value in reference.state_dict().items() if key.endswith("hot.weight"))


def train_and_resume(device, folder, choice, first, second):
    for seed, (kind, steps) in enumerate([(first, range(STEPS // 2)), (second, range(STEPS // 2, STEPS))]):
        model = build(choice, seed)
        sharded = models.shard(
            model, device, dict.fromkeys(["item", "user", "recent"], kind) | {"country": "data_parallel"}
        )
        optimizer = models.optimizer_of(sharded)
        if seed:
            load_checkpoint(folder / "0", sharded, optimizer)
        models.train_pipelined(sharded, optimizer, models.local_batches(model, steps))
        save_checkpoint(folder / str(seed), sharded, optimizer)
    assert_same_state(sharded, unsharded(choice))


@pytest.mark.parametrize(
    ("choice", "first", "second"),
    [
        (SGD, "row_wise", "table_wise"),
        (ADAGRAD, "table_wise", "data_parallel"),
        (ADAGRAD, "column_wise", "row_wise"),
        (ADAM, "data_parallel", "column_wise"),
        (None, "table_wise", "row_wise"),
        (None, "data_parallel", "table_wise"),
    ],
)
def test_a_run_resumed_under_another_plan_equals_an_unsharded_one(ranks, tmp_path, choice, first, second):
    ranks(2).run(train_and_resume, tmp_path, choice, first, second)


class Sequences(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        fields = {"tt_ranks": 8, "hot_rows": 16, "hot_bits": 8, "hot_width": 12, "tt_order": torch.randperm(101)}
        self.tables = [TTEmbeddingConfig(101, 16, "item", feature_names=["item"], **fields)]
        self.rows = TTEmbeddingCollection(self.tables)
        models.apply_in_backward(ADAGRAD[0], self.parameters(), dict(ADAGRAD[1]))
        self.weighted = False

    def forward(self, batch):
        return ((self.rows(batch.sparse)["item"].values() - 1).square().sum() * batch.share,)


def train_sequences(device, kind):
    model, reference = Sequences(), Sequences()
    sharded = models.shard(model, device, kind, TTEmbeddingCollectionSharder())
    for step in range(8):
        sharded.module(models.local_batches(model, [step])[0].to(device))[0].backward()
        reference(models.make_batch(model, step, [24]))[0].backward()
    assert_same_state(sharded, reference)


@pytest.mark.parametrize("kind", ["row_wise", "column_wise", "data_parallel"])
def test_sequences_with_an_order_equal_an_unsharded_run(ranks, kind):
    ranks(2).run(train_sequences, kind)


def train_in_graphs(device, choice):
    kind = "table_wise" if dist.get_world_size() == 1 else "data_parallel"
    kinds = dict.fromkeys(["item", "user", "recent"], kind)
    model = build(choice, with_dense=False)
    with graphed_jobs.graphs_on(device):
        run = graphed_jobs.start(TrainPipelineGraphed, device, model, kinds)
        run.take(run.batches(range(STEPS), 24 // dist.get_world_size()))
    assert run.pipeline.replays >= STEPS // 2, run.pipeline.reason
    assert_same_state(run.sharded, unsharded(choice, with_dense=False))


@pytest.mark.parametrize("device", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("size", "choice"), [(1, ADAM), (2, ADAGRAD)])
def test_a_step_can_be_replayed_as_a_graph(pools, device, size, choice):
    pools(size, device).run(train_in_graphs, choice)


def train_replicas(device, how, choice):
    model = build(choice).to(device)
    if how == "FSDP":
        wrapped = fully_shard(model, mesh=init_device_mesh(device.type, (2,)))
    else:
        # Once DDP runs in-backward optimizers, the other parameters get the average gradient only as a view of it.
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=choice is not None)
    train(wrapped, range(STEPS), lambda step: models.local_batches(model, [step], [10, 14])[0].to(device))
    assert_same_state(wrapped, unsharded(choice))
    before = copy.deepcopy(wrapped.state_dict())
    train(wrapped, [0], lambda step: models.local_batches(model, [step])[0].to(device)).load_state_dict(before)
    train(wrapped, [STEPS], lambda step: models.local_batches(model, [step])[0].to(device))
    assert_same_state(wrapped, unsharded(choice, range(STEPS + 1)))


@pytest.mark.parametrize("how", ["DDP", "FSDP"])
def test_replicas_of_an_unsharded_model_equal_it(ranks, how):
    ranks(2).run(train_replicas, how, None)


def train_with_optimizers_in_ddp(device):
    with models.streams_for_ddp(device):
        train_replicas(device, "DDP", SGD)


def test_so_they_do_when_ddp_runs_the_in_backward_optimizers(ranks):
    ranks(2).run(train_with_optimizers_in_ddp)


def train_in_two_dimensions(device, kind):
    model = build(ADAGRAD)
    sharded = shard_2d(model, device, dict.fromkeys(["item", "user", "recent"], kind) | {"country": "data_parallel"})
    models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model, range(STEPS)))
    assert_same_state(sharded, unsharded(ADAGRAD))


@pytest.mark.parametrize("kind", ["table_wise", "row_wise"])
def test_2d_parallelism_equals_an_unsharded_run(gloo_ranks, kind):
    gloo_ranks(4).run(train_in_two_dimensions, kind)


def evict_on_each_rank(device):
    tables = [tt("item", 64, hot_rows=64, hot_bits=8, hot_width=16)]
    module = MCHManagedCollisionModule(64, device, LFU_EvictionPolicy(), 1, buckets=2)
    remapper = ManagedCollisionCollection({"item": module}, tables)
    inner = TTEmbeddingBagCollection(tables, device=torch.device("meta"))
    model = torch.nn.Sequential(ManagedCollisionEmbeddingBagCollection(inner, remapper, return_remapped_features=True))
    sharders = get_default_sharders({"learning_rate": 0.1})
    plan = make_planner(Topology(2, device.type)).plan(model, sharders)
    sharded = DistributedModelParallel(model, device=device, plan=plan, sharders=sharders)
    (table,) = {each for each in sharded.modules() if isinstance(each, TTTable)}

    def slots_of(ids):
        ids = hashed_ids(ids, 2**62) * 2  # The ranks share the range of int64.
        return sharded(KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids)))[1]["item"].values()

    slots_of(torch.arange(1000, 1100))
    table.keep_rows(torch.arange(64), torch.ones(64, 16))
    taken = set(slots_of(torch.arange(2000, 2021).repeat(5)).tolist())
    assert min(taken) < 32 < max(taken)
    assert set(table.hot.held()[0].tolist()) == set(range(64)) - taken


def test_a_slot_that_one_rank_evicts_loses_its_hot_row_on_all(gloo_ranks):
    gloo_ranks(2).run(evict_on_each_rank)


def sent_bytes(device, hot_rows):
    model = models.tag(Model([tt("item", 10**5, hot_rows=hot_rows, hot_bits=8)]), ADAGRAD, ADAGRAD)
    sharded = models.shard(model, device, "data_parallel")
    sizes, real = [], {name: getattr(dist, name) for name in ("all_reduce", "all_gather_into_tensor", "broadcast")}
    for name, function in real.items():
        setattr(dist, name, lambda *args, own=function, **named: sizes.append(args[0].nbytes) or own(*args, **named))
    try:
        models.train_pipelined(sharded, models.optimizer_of(sharded), models.local_batches(model, range(2)))
    finally:
        vars(dist).update(real)
    assert len(sizes) > 4
    return sizes


def test_the_exchange_does_not_grow_with_the_slots(gloo_ranks):
    assert gloo_ranks(2).run(sent_bytes, 64) == gloo_ranks(2).run(sent_bytes, 64_000)


def own_entries(rank, count):
    numbers = torch.arange(count)
    return Entries(numbers + (rank + 1) * 2**50, numbers.int(), numbers + 0.5, torch.ones(count, 3))


def all_entries(device, counts):
    own = own_entries(dist.get_rank(), counts[dist.get_rank()])
    return [part.tolist() for part in own.of_all(Peers(dist.group.WORLD, divisor=2))]


@pytest.mark.parametrize("counts", [(0, 0), (0, 1), (1, 1), (5, 3)])
def test_every_rank_gets_the_entries_of_all(gloo_ranks, counts):
    size = max(counts)
    keys, sources, scales, gradient = [], [], [], []
    for rank, count in enumerate(counts):
        own = own_entries(rank, count)
        missing = size - count
        keys += own.keys.tolist() + [PADDING] * missing
        sources += (own.sources + rank * size).tolist() + [0] * missing
        scales += (own.scales / 2).tolist() + [0] * missing
        gradient += own.gradient.tolist() + [[0] * 3] * missing
    assert gloo_ranks(2).run(all_entries, counts) == [[keys, sources, scales, gradient]] * 2


def planned(planner, hot_rows=10**6, bits=8):
    tables = [tt("item", 10**7, hot_rows=hot_rows, hot_bits=bits), dense("country", 10**9)]
    model = models.tag(Model(tables, device=torch.device("meta")), ADAGRAD, ADAGRAD)
    return planner.plan(model, get_default_sharders()).plan["bags"]


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), ("cuda", 8)])
def test_torchrecs_planner_splits_hot_rows_only_when_told_to(device, ranks, bits):
    def plan(**constraints):
        topology = Topology(ranks, device, hbm_cap=2**35, ddr_cap=100 * 2**30 if device == "cpu" else 2**30)
        return planned(EmbeddingShardingPlanner(topology, constraints=constraints, stats=[]), bits=bits)

    free = plan()
    assert free["item"].sharding_type in ("table_wise", "data_parallel")
    assert free["country"].sharding_type not in ("table_wise", "data_parallel")
    assert plan(item=ParameterConstraints(["row_wise"]))["item"].sharding_type == "row_wise"


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), ("cuda", 8)])
@pytest.mark.parametrize("kind", [EmbeddingBagCollection, EmbeddingCollection])
@pytest.mark.parametrize("options", [{}, {"hot_share": 0.5}])
def test_torchrecs_planner_keeps_the_tables_of_compress_whole(device, ranks, kind, options):
    config = EmbeddingBagConfig if kind is EmbeddingBagCollection else EmbeddingConfig
    tables = kind(tables=[config(10**7, 16, "t", feature_names=["f"])], device=torch.device("meta"))
    model = compress(torch.nn.ModuleDict({"e": tables}), ratio=100, **options)
    plan = EmbeddingShardingPlanner(Topology(ranks, device), stats=[]).plan(model, get_default_sharders({"lr": 1}))
    assert any(key.endswith("hot.index") for key in model.state_dict())
    assert plan.plan["e"]["t"].sharding_type in ("table_wise", "data_parallel")


def test_the_planner_prices_their_bytes_and_their_exchange():
    def shard(kind, hot_rows):
        constraints = {"item": ParameterConstraints([kind], pooling_factors=[50])}
        planner = make_planner(Topology(8, "cuda"), batch_size=8192, constraints=constraints, stats=[])
        planned(planner, hot_rows)
        return next(option for option in planner._best_plan if option.name == "item").shards[0]

    owned, without = shard("table_wise", 10**6), shard("table_wise", 0)
    assert owned.storage.hbm - without.storage.hbm == pytest.approx(10**6 * (8 + 5 + 4), rel=1e-3)
    assert owned.perf.bwd_comms == without.perf.bwd_comms
    assert owned.perf.fwd_compute > without.perf.fwd_compute
    small, large, without = (shard("data_parallel", hot_rows) for hot_rows in (10**5, 10**6, 0))
    assert large.perf.total == small.perf.total
    assert large.perf.bwd_comms > without.perf.bwd_comms
    assert large.perf.bwd_compute > without.perf.bwd_compute
