"""Plans and shards the model, and gives it its optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan, ShardMetadata
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from flowtt_torchrec.distributed.graphed import device as graphs
from flowtt_torchrec.distributed.planner.memory import host_memory
from flowtt_torchrec.distributed.planner.planner import make_planner
from flowtt_torchrec.distributed.sharder import get_default_sharders
from flowtt_torchrec.dlrm.model import ClickModel
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.errors import DoesNotFit
from flowtt_torchrec.internals import apply_optimizer_in_backward
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig

# On GPUs, dense tables of up to this many bytes in all are replicated, so that a step can be a CUDA graph.
MOST_REPLICATED_BYTES = 128 * 2**20
_MEMORIES = {"ddr_cap": "host", "hbm_cap": "GPU"}


def shard(
    model: ClickModel, options: Options, world: World, bag_sizes: Sequence[float] = ()
) -> tuple[DistributedModelParallel, CombinedOptimizer]:
    """`bag_sizes` has the mean number of ids of each feature, if that is not in the `options`."""
    optimizer_class = torch.optim.Adagrad if options.adagrad else torch.optim.SGD
    arguments: dict[str, Any] = {"lr": options.learning_rate} | ({"eps": options.eps} if options.adagrad else {})

    for table in model.collection.embedding_bag_configs():
        own = arguments | {"lr": options.table_rate(table.name, isinstance(table, TTEmbeddingBagConfig))}
        parameters = model.collection.embedding_bags[table.name].parameters()
        # The sharded tables read these tags and do the update themselves, so they need no hooks.
        apply_optimizer_in_backward(optimizer_class, parameters, own, register_hook=False)

    plan = _plan(model, options, world, bag_sizes or options.bag_sizes)
    for name, child in model.dlrm.named_children():
        if name != "sparse_arch":
            child.to(world.device)
    sharded = DistributedModelParallel(model, device=world.device, plan=plan, sharders=get_default_sharders())
    mlp_optimizer = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(sharded.named_parameters())),
        lambda parameters: optimizer_class(parameters, **arguments),
    )
    return sharded, CombinedOptimizer([sharded.fused_optimizer, mlp_optimizer])


def _plan(model: ClickModel, options: Options, world: World, bag_sizes: Sequence[float]) -> ShardingPlan:
    memory = {"ddr_cap": host_memory() // world.local_size}
    if world.device.type == "cuda":
        memory["hbm_cap"] = torch.cuda.get_device_properties(world.device).total_memory // world.ranks_per_gpu
    topology = Topology(world.size, world.device.type, local_world_size=world.group_size, **memory)
    tables = model.collection.embedding_bag_configs()

    def plan(replicate: bool) -> ShardingPlan | str:
        """A plan, or why there is none."""
        sizes = iter(bag_sizes)
        constraints = {
            table.name: ParameterConstraints(
                sharding_types=None if replicate else _sharding_types(table, world),
                pooling_factors=[max(next(sizes), 1) for _ in table.feature_names],
            )
            for table in tables
        }
        batch_size = -(-options.rows_per_step(world.size) // world.size)
        planner = make_planner(topology=topology, batch_size=batch_size, constraints=constraints, replicate=replicate)
        try:
            return planner.plan(model, get_default_sharders())
        except PlannerError as error:
            return str(error)

    # Not `collective_plan`, in which the other ranks would wait for ever for a plan that the first could not make.
    outcome: list[Any] = [None]
    if world.rank == 0 and _should_replicate(tables, options, world):
        outcome = [plan(replicate=True)]
    if world.rank == 0 and not isinstance(outcome[0], ShardingPlan):
        outcome = [plan(replicate=False)]
    if world.size > 1:
        dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], str):
        room = " and ".join(f"{size / 1e9:.3g} GB of {_MEMORIES[name]} memory" for name, size in memory.items())
        raise DoesNotFit(f"the tables do not fit in a rank's {room}", outcome[0])
    return place_on_own_gpus(outcome[0], world)


def place_on_own_gpus(plan: ShardingPlan, world: World) -> ShardingPlan:
    """TorchRec takes a rank's GPU to be its place on its host, but a launcher may give it any, or show it only one."""
    for table in (table for module in plan.plan.values() for table in module.values()):
        shards = table.sharding_spec.shards if table.sharding_spec and world.gpu_indices else []
        for place, shard in enumerate(shards):
            rank = shard.placement.rank()
            own = f"rank:{rank}/cuda:{world.gpu_indices[rank]}"
            shards[place] = ShardMetadata(shard.shard_offsets, shard.shard_sizes, own)
    return plan


def _should_replicate(tables: Sequence[EmbeddingBagConfig], options: Options, world: World) -> bool:
    """Replicated dense tables are stepped with the MLPs, so they must have those layers' rate."""
    dense = [table for table in tables if not isinstance(table, TTEmbeddingBagConfig)]
    if world.size == 1 or not graphs.has_graphs(world.device):
        return False
    if any(options.table_rate(table.name, compressed=False) != options.learning_rate for table in dense):
        return False
    return sum(4 * table.num_embeddings * table.embedding_dim for table in dense) <= MOST_REPLICATED_BYTES


def _sharding_types(table: EmbeddingBagConfig, world: World) -> list[str] | None:
    if world.size == 1:
        return ["table_wise"]
    # A data-parallel dense table would all-reduce a gradient of its full size in every step.
    return None if isinstance(table, TTEmbeddingBagConfig) else ["table_wise", "row_wise", "column_wise"]
