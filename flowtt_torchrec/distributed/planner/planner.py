"""`make_planner`, and the parts of the planner that judge a whole plan."""

import inspect
import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.constants import BATCH_SIZE, DDR_CAP
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner, SortBy
from torchrec.distributed.planner.types import (
    Partitioner,
    PerfModel,
    PlannerError,
    PlannerErrorType,
    ShardingOption,
    Topology,
)
from torchrec.distributed.types import ModuleSharder, ShardingPlan

from flowtt_torchrec.distributed.placement import DATA_PARALLEL
from flowtt_torchrec.distributed.planner.cost_model import CostModel
from flowtt_torchrec.distributed.planner.costs import Costs, RankLoad
from flowtt_torchrec.distributed.planner.enumerator import TTEnumerator
from flowtt_torchrec.distributed.planner.memory import memory_limit
from flowtt_torchrec.distributed.planner.proposer import TTProposer
from flowtt_torchrec.distributed.planner.work import DEFAULT_ZIPF_EXPONENT
from flowtt_torchrec.distributed.sharder import get_default_sharders


class SlowestRank(PerfModel):
    def __init__(self, costs: Costs) -> None:
        self._costs = costs

    def rate(self, plan: list[ShardingOption]) -> float:
        return max(load.ms for load in self._costs.rank_loads(plan))


class CheckedPartitioner(Partitioner):
    """Takes the first placement by `partitioners` that leaves room for replicas and workspace."""

    def __init__(self, costs: Costs, partitioners: list[Partitioner]) -> None:
        self._costs, self._partitioners = costs, partitioners

    def partition(self, proposal: list[ShardingOption], storage_constraint: Topology) -> list[ShardingOption]:
        for partitioner in self._partitioners[:-1]:
            try:
                return self._checked(partitioner.partition(proposal, storage_constraint), storage_constraint)
            except PlannerError:
                continue
        return self._checked(self._partitioners[-1].partition(proposal, storage_constraint), storage_constraint)

    def _checked(self, plan: list[ShardingOption], room: Topology) -> list[ShardingOption]:
        for load, device in zip(self._costs.rank_loads(plan), room.devices, strict=True):
            if load.bytes > (free := self._costs.device_bytes(device.storage)):
                raise PlannerError(
                    f"rank {device.rank} needs {load.bytes} bytes with the TT replicas and workspace, but has {free}",
                    PlannerErrorType.PARTITION,
                )
        return plan


class ReplicatingEnumerator(TTEnumerator):
    """Offers only data-parallel sharding."""

    def enumerate(self, module: nn.Module, sharders: list[ModuleSharder[nn.Module]]) -> list[ShardingOption]:
        options = super().enumerate(module, sharders)
        replicated = [option for option in options if option.sharding_type == DATA_PARALLEL]
        others = {option.fqn for option in options} - {option.fqn for option in replicated}
        if others:
            raise PlannerError(
                f"replicate=True needs data-parallel sharding, which the constraints or the sharders of the tables "
                f"{sorted(others)} do not allow",
                PlannerErrorType.STRICT_CONSTRAINTS,
            )
        return replicated


class TTPlanner(EmbeddingShardingPlanner):
    """After `plan`, `rank_loads` has that plan's predicted memory and time on each rank."""

    def __init__(self, model: CostModel, zipf_exponent: float, replicate: bool = False, **stock: Any) -> None:
        topology, constraints = stock.get("topology") or _default_topology(), stock.get("constraints") or {}
        costs = Costs(topology, constraints, model, zipf_exponent)
        self.rank_loads: list[RankLoad] = []

        def record(plan: list[ShardingOption]) -> list[ShardingOption]:
            self.rank_loads = costs.rank_loads(plan)
            return plan

        # Placing the slowest tables first balances best; placing the largest first fits best.
        partitioners = [GreedyPerfPartitioner(SortBy.PERF), GreedyPerfPartitioner(SortBy.STORAGE)]
        # One rank has every table under any plan, and FBGEMM is quickest for a dense table that it updates itself.
        enumerator = ReplicatingEnumerator if replicate and topology.world_size > 1 else TTEnumerator
        stock |= {
            "topology": topology,
            "enumerator": enumerator(
                costs, stock.get("batch_size") or BATCH_SIZE, constraints, stock.get("enumerator")
            ),
            "proposer": stock.get("proposer") or TTProposer(costs),
            "partitioner": CheckedPartitioner(
                costs, [stock["partitioner"]] if stock.get("partitioner") else partitioners
            ),
            "performance_model": stock.get("performance_model") or SlowestRank(costs),
            "callbacks": [*(stock.get("callbacks") or ()), record],
        }
        super().__init__(**stock)

    def collective_plan(
        self,
        module: nn.Module,
        sharders: list[ModuleSharder[nn.Module]] | None = None,
        pg: dist.ProcessGroup | None = None,
    ) -> ShardingPlan:
        return super().collective_plan(module, get_default_sharders() if sharders is None else sharders, pg)


def make_planner(
    *args: Any,
    cost_model: str | os.PathLike[str] | None = None,
    zipf_exponent: float = DEFAULT_ZIPF_EXPONENT,
    replicate: bool = False,
    **kwargs: Any,
) -> EmbeddingShardingPlanner:
    """An `EmbeddingShardingPlanner`, made from the same arguments, that knows the memory and time of TT tables.

    Args:
        cost_model: a file written by `flowtt calibrate`, in place of the shipped one.
        zipf_exponent: how skewed the ids are taken to be, from which unique rows are estimated; 0 is uniform.
        replicate: gives every rank all tables, as `TrainPipelineGraphed` needs.

    Raises:
        ValueError: if `cost_model` is not such a file.

    Example::

        plan = make_planner(topology=Topology(8, "cuda"), batch_size=8192).collective_plan(model)
    """
    if not 0 <= zipf_exponent < math.inf:
        raise ValueError(f"zipf_exponent must be 0 or more, got {zipf_exponent}")
    stock = inspect.signature(EmbeddingShardingPlanner).bind(*args, **kwargs).arguments
    return TTPlanner(CostModel.load(cost_model), zipf_exponent, replicate, **stock)


def _default_topology() -> Topology:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    local_size, limit = get_local_size(), memory_limit()
    share = None if limit is None else min(limit // local_size, DDR_CAP)
    return Topology(dist.get_world_size(), device, ddr_cap=share, local_world_size=local_size)
