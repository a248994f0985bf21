"""A small model, its batches and plans, and the comparison of a sharded run with an unsharded one."""

import contextlib
import functools
import pickle
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_in_backward
from torch.distributed.tensor import DTensor
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import ShardedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagCollectionSharder, TTEmbeddingBagConfig
from flowtt_torchrec.distributed.state import Replicated
from flowtt_torchrec.ops.cuda import runtime

LR = 0.1
STEPS = 5
TOLERANCE = 1e-5
# One lookup of the kernels is within 1e-5 in norm. Single elements, and the errors of several steps, are larger.
KERNEL_TOLERANCE = 1e-4
SGD = (torch.optim.SGD, {"lr": LR})
# An accumulator that starts at zero would turn the rounding error of a near-zero gradient into a full step.
ADAGRAD = (torch.optim.Adagrad, {"lr": LR, "initial_accumulator_value": 0.01})
TWO_RANK_TYPES = ["table_wise", "data_parallel", "row_wise", "column_wise"]
TWO_HOST_TYPES = ["table_row_wise", "table_column_wise", "grid_shard"]


def tt(name, rows, features=None, **options):
    """All TT tables have the same column factors and ranks, so a GPU compiles one set of kernels."""
    options = {"weight_init_min": -1.0, "weight_init_max": 1.0, "tt_ranks": 8, **options}
    return TTEmbeddingBagConfig(rows, 16, name, feature_names=features or [name], **options)


def dense(name, rows, features=None, **options):
    options = {"weight_init_min": -1.0, "weight_init_max": 1.0, **options}
    return EmbeddingBagConfig(rows, 16, name, feature_names=features or [name], **options)


def mixed_tables(mean=PoolingType.MEAN):
    """Both poolings, a table with two features, a feature with two tables, and fewer rows than ranks."""
    return [
        tt("item", 1001, ["item", "history"]),
        dense("country", 50),
        tt("user", 333, pooling=mean),
        tt("recent", 1001, ["history"], pooling=mean),
        dense("tags", 41, pooling=mean),
        tt("tiny", 3),
    ]


@dataclass
class Batch(Pipelineable):
    sparse: KeyedJaggedTensor
    labels: torch.Tensor
    share: torch.Tensor  # of each sample in this rank's loss

    def to(self, device, non_blocking=False):
        return Batch(*(part.to(device, non_blocking=non_blocking) for part in vars(self).values()))

    def record_stream(self, stream):
        for part in vars(self).values():
            part.record_stream(stream)


class Model(nn.Module):
    def __init__(self, tables, weighted=False, device=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.head = nn.Linear(sum(table.embedding_dim * table.num_features() for table in tables), 1)
        self.bags = TTEmbeddingBagCollection(tables, weighted, device)
        self.tables, self.weighted = tables, weighted
        self.keys = [key for keys in get_embedding_names_by_table(tables) for key in keys]

    def forward(self, batch):
        pooled = self.bags(batch.sparse)
        logits = self.head(torch.cat([pooled[key] for key in self.keys], dim=1)).squeeze(1)
        losses = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="none")
        return (losses * batch.share).sum(), logits.detach()


def make_batch(model, step, sizes, rank=None, dtype=torch.int64):
    """The global batch of `step`, or the part of it that `rank` gets when the ranks take `sizes` samples."""
    generator = torch.Generator().manual_seed(step)
    total = sum(sizes)
    start, stop = (0, total) if rank is None else (sum(sizes[:rank]), sum(sizes[: rank + 1]))
    rows = {name: table.num_embeddings for table in model.tables for name in table.feature_names}
    ids, lengths, weights = [], [], []
    for count in rows.values():
        bag_lengths = torch.randint(4, (total,), generator=generator)
        part = slice(int(bag_lengths[:start].sum()), int(bag_lengths[:stop].sum()))
        ids.append(torch.randint(min(count, torch.iinfo(dtype).max), (3 * total,), generator=generator)[part])
        weights.append(torch.rand(3 * total, generator=generator)[part])
        lengths.append(bag_lengths[start:stop])
    weights = torch.cat(weights) if model.weighted else None
    sparse = KeyedJaggedTensor(list(rows), torch.cat(ids).to(dtype), weights, torch.cat(lengths).to(dtype))
    labels = torch.randint(2, (total,), generator=generator).float()[start:stop]
    return Batch(sparse, labels, torch.tensor((1 if rank is None else len(sizes)) / total))


def make_plan(model, device, kinds, sharders, world_size=None, local_size=None):
    """The stock planner's plan, where `kinds` is one sharding type for all tables or a type per table."""
    kinds = kinds if isinstance(kinds, dict) else {table.name: kinds for table in model.tables}
    constraints = {
        table.name: ParameterConstraints(
            [kinds[table.name]], ["fused", "dense"], min_partition=8, pooling_factors=[1.5] * table.num_features()
        )
        for table in model.tables
        if kinds.get(table.name)
    }
    topology = Topology(
        world_size or dist.get_world_size(), device.type, local_world_size=local_size or get_local_size()
    )
    planner = EmbeddingShardingPlanner(topology, constraints=constraints, stats=[])
    return on_device(planner.collective_plan(model, sharders, dist.group.WORLD), device)


@contextlib.contextmanager
def streams_for_ddp(device):
    """DDP runs in-backward optimizers on a stream of the accelerator, so a CPU needs stand-ins."""
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(mock.patch.object(torch, "Stream", contextlib.nullcontext))
            stack.enter_context(mock.patch.object(torch.accelerator, "current_stream"))
        yield


def on_device(plan, device):
    """A plan gives each rank of a host its own GPU; here they share one."""
    for tables in plan.plan.values():
        for sharding in tables.values():
            for shard in sharding.sharding_spec.shards if sharding.sharding_spec else ():
                shard.placement = type(shard.placement)(f"rank:{shard.placement.rank()}/{device}")
    return plan


def cores_of(model):
    return [parameter for name, parameter in model.named_parameters() if ".cores." in name]


def tag(model, core_optimizer=SGD, table_optimizer=SGD):
    tables = [parameter for name, parameter in model.named_parameters() if "bags." in name and ".cores." not in name]
    for parameters, choice in (cores_of(model), core_optimizer), (tables, table_optimizer):
        if choice:
            apply_in_backward(choice[0], parameters, dict(choice[1]))
    return model


def shard(model, device, kinds, sharder=None):
    sharders = [sharder or TTEmbeddingBagCollectionSharder()]
    return DistributedModelParallel(
        model, device=device, plan=make_plan(model, device, kinds, sharders), sharders=sharders
    )


def optimizer_of(sharded, choice=SGD):
    """The fused optimizer, and `choice` for all that is not updated in backward."""
    rest = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    outer = KeyedOptimizerWrapper(rest, lambda parameters: choice[0](parameters, **choice[1]))
    return CombinedOptimizer([sharded.fused_optimizer, outer])


def local_batches(model, steps=range(STEPS), sizes=None, **options):
    sizes = sizes or [24 // dist.get_world_size()] * dist.get_world_size()
    return [make_batch(model, step, sizes, dist.get_rank(), **options) for step in steps]


def train_pipelined(sharded, optimizer, batches, after_step=lambda: None):
    pipeline, remaining = TrainPipelineSparseDist(sharded, optimizer, sharded.device), iter(batches)
    for _ in batches:
        pipeline.progress(remaining)
        after_step()


@mock.patch.object(runtime, "gpu_of", lambda device: None)
def train_unsharded(model, core_optimizer=SGD, steps=range(STEPS), total=24, after_step=lambda _: None, **options):
    """Plain `torch.optim` steps on the global batches, on the CPU and never through the emulated kernels."""
    rest = [parameter for name, parameter in model.named_parameters() if ".cores." not in name]
    optimizers = [core_optimizer[0](cores_of(model), **core_optimizer[1]), torch.optim.SGD(rest, LR)]
    for step in steps:
        model.zero_grad()
        model(make_batch(model, step, [total], **options))[0].backward()
        for optimizer in optimizers:
            optimizer.step()
        after_step(optimizers)
    return model


_REFERENCES = {}


def trained_reference(tables, core_optimizer=SGD, weighted=False, **options):
    """An unsharded model, trained once for all the cases that a rank runs. Callers must not change it."""
    key = pickle.dumps((tables, core_optimizer, weighted, options))
    if key not in _REFERENCES:
        _REFERENCES[key] = train_unsharded(Model(tables, weighted), core_optimizer, **options)
    return _REFERENCES[key]


def shared_result(compute):
    """The result of `compute()`, which must be the same on every rank. All ranks must call this."""
    # NCCL's ranks would keep the GPU busy for as long as they waited, so each computes for itself.
    if not dist.is_initialized() or dist.get_backend() == "nccl":
        return compute()
    result = [None]
    if dist.get_rank() == 0:
        result[0] = compute()
    dist.broadcast_object_list(result)
    return result[0]


def computed_once(function):
    """Caches `function`. Ranks must all call it, since they may share the first one's result."""
    results = {}

    @functools.wraps(function)
    def cached(*arguments, **options):
        key = repr((arguments, options))
        if key not in results:
            results[key] = shared_result(lambda: function(*arguments, **options))
        return results[key]

    return cached


def local_parts(value):
    """The (offsets, tensor) pairs that this rank holds of a state dict's value."""
    if isinstance(value, Replicated):
        value = value.whole()
    if isinstance(value, ShardedTensor):
        return [(part.metadata.shard_offsets, part.tensor) for part in value.local_shards()]
    if isinstance(value, DTensor):
        return list(zip(value.to_local().local_offsets(), value.to_local().local_shards(), strict=False))
    return [([0] * value.dim(), value)]


def tolerance_on(device):
    return KERNEL_TOLERANCE if runtime.gpu_of(device) else TOLERANCE


def assert_same_weights(model, reference, tolerance=None):
    devices = {parameter.device for parameter in model.parameters() if not parameter.is_meta}
    tolerance = tolerance or max(map(tolerance_on, devices), default=TOLERANCE)
    state, expected = model.state_dict(), reference.state_dict()
    assert state.keys() == expected.keys()
    errors = {}
    for key, whole in expected.items():
        assert state[key].size() == whole.size(), key
        for offsets, part in local_parts(state[key]):
            if part.numel():
                window = tuple(slice(at, at + size) for at, size in zip(offsets, part.shape, strict=True))
                errors[f"{key} at {offsets}"] = float(
                    (part.cpu() - whole[window]).abs().max() / (whole.abs().max() or 1)
                )
    assert not (wrong := {key: error for key, error in errors.items() if not error <= tolerance}), wrong


def check_training(device, kinds, tables=None, optimizer=SGD, weighted=False, sizes=None, **options):
    """Five pipelined steps with in-backward optimizers give the unsharded model's weights."""
    tables = tables or mixed_tables()
    model = tag(Model(tables, weighted), optimizer)
    sharded = shard(model, device, kinds)
    train_pipelined(sharded, optimizer_of(sharded), local_batches(model, sizes=sizes, **options))
    total = sum(sizes) if sizes else 24
    assert_same_weights(sharded, trained_reference(tables, optimizer, weighted, total=total, **options))
