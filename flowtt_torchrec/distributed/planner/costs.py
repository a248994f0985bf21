"""The memory and time of each way to shard a TT table, and of a whole plan on each rank."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torchrec.distributed.planner.types import ParameterConstraints, Perf, ShardingOption, Storage, Topology

from flowtt_torchrec.distributed.placement import DATA_PARALLEL, is_replicated
from flowtt_torchrec.distributed.planner.cost_model import CostModel, call_terms, lookup_terms, table_terms
from flowtt_torchrec.distributed.planner.work import Work
from flowtt_torchrec.modules.collection import TTCollection, TTEmbeddingCollection, tables_of
from flowtt_torchrec.modules.optimizer_rule import Choice, choose_optimizer, has_default_optimizer
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops.member import follows_gradient
from flowtt_torchrec.ops.row_rules import RowRule
from flowtt_torchrec.tt.shape import TTShape

FLOAT_BYTES, ID_BYTES = 4, 8
# What one access to a random place moves.
ACCESS_BYTES = 64
# What replicas of hot rows exchange for each id: a key, or for 8-bit rows a whole entry.
KEY_BYTES, ENTRY_BYTES = 8, 16
# Each rank sorts those. That holds about four copies of them, and moves them about twenty times.
SORT_COPIES, SORT_TRAFFIC = 4, 20


@dataclass(frozen=True)
class TableCost:
    """What a TT table costs each rank that holds its cores, with or without a shard."""

    shape: TTShape
    core_bytes: int  # with their gradient, optimizer state, order and hot rows
    update_ms: float
    all_reduce_ms: float
    workspace_bytes: int
    sequences: bool
    hot_rows: int
    hot_width: int  # of 8-bit hot rows, or 0
    replica_gradient_bytes: int  # the gradient of fp32 hot rows that an owner would do without

    @classmethod
    def of(
        cls, name: str, collection: TTCollection, fused_params: Any, model: CostModel, topology: Topology
    ) -> "TableCost":
        table = tables_of(collection)[name]
        choice = choose_optimizer(name, table, table.cores[0], fused_params)
        has_fp32_rows = bool(table.hot_rows) and not table.hot_width
        # The job's own optimizer may still take such a table.
        may_step_outside = has_default_optimizer(table.cores[0], fused_params) and not has_fp32_rows
        copies = 2 + _state_copies(None if may_step_outside else choice)
        size = table.shape.numel * FLOAT_BYTES
        update_ms = model.train_ms(table_terms(table.shape))
        held = copies * size + table.order_bytes + table.hot_bytes
        hot = _HotTraining(0, 0)
        if table.hot_rows:
            choice = None if may_step_outside else choose_optimizer(name, table, table.hot.weight, fused_params)
            hot = _HotTraining.of(table, choice, topology)
        if hot.gradient_bytes:
            update_ms += model.train_ms({"core_elements": hot.gradient_bytes / FLOAT_BYTES})
        # Replicas all-reduce the whole gradient of fp32 hot rows, whatever their optimizer.
        reduced = size + (table.hot.weight.nbytes if has_fp32_rows else hot.gradient_bytes)
        return cls(
            table.shape,
            held + hot.state_bytes + hot.gradient_bytes,
            update_ms,
            _all_reduce_ms(reduced, topology),
            collection.workspace_bytes,
            isinstance(collection, TTEmbeddingCollection),
            table.hot_rows,
            table.hot_width,
            reduced - size - hot.gradient_bytes,
        )

    def packed_ms(self, unique_rows: float, topology: Topology) -> tuple[float, float]:
        """What reading and what stepping its 8-bit hot rows take, if every row of a batch is hot."""
        if not self.hot_width:
            return 0, 0
        codes = max(self.hot_width, ACCESS_BYTES)
        floats = FLOAT_BYTES * self.hot_width
        # Both find the row. One adds it to the row buffer; the other reads that, and changes the row and its state.
        reading = ACCESS_BYTES + codes + 2 * floats
        stepping = ACCESS_BYTES + floats + 2 * (codes + ACCESS_BYTES)
        ms_per_byte = unique_rows / _memory_bandwidth(topology)
        return reading * ms_per_byte, stepping * ms_per_byte

    def exchange(self, lookups: float, gradient_rows: float, topology: Topology) -> "Exchange":
        """What a replica of its hot rows spends on the `lookups` of all ranks, which have these rows of gradient."""
        if not self.hot_rows:
            return Exchange(0, 0, 0)
        sorted_bytes = lookups * (ENTRY_BYTES if self.hot_width else KEY_BYTES)
        gradient_bytes = gradient_rows * self.hot_width * FLOAT_BYTES
        traffic = SORT_TRAFFIC * sorted_bytes + lookups * self.hot_width * FLOAT_BYTES + self.replica_gradient_bytes
        held = round(SORT_COPIES * sorted_bytes + gradient_bytes) + self.replica_gradient_bytes
        # An all-gather is half of an all-reduce.
        return Exchange(
            held, traffic / _memory_bandwidth(topology), _all_reduce_ms(sorted_bytes + gradient_bytes, topology) / 2
        )


class Exchange(NamedTuple):
    bytes: int
    compute_ms: float
    communication_ms: float


class _HotTraining(NamedTuple):
    """What training adds to the hot rows of one owner."""

    state_bytes: int
    gradient_bytes: int

    @classmethod
    def of(cls, table: TTTable, choice: Choice | None, topology: Topology) -> "_HotTraining":
        if choice is not None and issubclass(choice.kind, RowRule):
            return cls(FLOAT_BYTES * table.hot_rows * (choice.kind.state_name is not None), 0)
        size = FLOAT_BYTES * table.hot.weight.numel()
        if table.hot_width:
            # With the working copy during a step.
            return cls((_state_copies(choice) + 1) * size, size)
        # Only the used fp32 rows are stepped, with no gradient of their own size, where that gives the same.
        is_sparse = choice is not None and follows_gradient(choice.kind, choice.arguments)
        is_sparse &= topology.compute_device != "cpu"
        return cls(_state_copies(choice) * size, 0 if is_sparse else size)


@dataclass
class RankLoad:
    """One rank's predicted device memory and time for the embedding tables."""

    bytes: int = 0
    compute_ms: float = 0
    communication_ms: float = 0

    @property
    def ms(self) -> float:
        return self.compute_ms + self.communication_ms


class Costs:
    """`tables` has the TT tables of the model being planned, by `ShardingOption.fqn`."""

    def __init__(
        self,
        topology: Topology,
        constraints: Mapping[str, ParameterConstraints],
        model: CostModel,
        zipf_exponent: float,
    ) -> None:
        self.topology, self.model = topology, model
        self.tables: dict[str, TableCost] = {}
        self._constraints, self._exponent = constraints, zipf_exponent
        self._memory = "ddr" if topology.compute_device == "cpu" else "hbm"

    def device_bytes(self, storage: Storage) -> int:
        return int(getattr(storage, self._memory))

    def estimate(self, option: ShardingOption) -> None:
        """Correct the stock estimates of a TT table's option. Those of its all-to-alls stay."""
        table, parallel = self.tables[option.fqn], option.sharding_type == DATA_PARALLEL
        constraint = self._constraints.get(option.name) or ParameterConstraints()
        sizes = constraint.batch_sizes or [option.batch_size] * option.num_inputs
        sources = 1 if parallel else self.topology.world_size
        bags = sources * sum(sizes)
        lookups = sources * sum(size * length for size, length in zip(sizes, option.input_lengths, strict=True))
        row_shards = 1 if parallel else sum(shard.offset[1] == 0 for shard in option.shards)
        if table.sequences:  # A shard has an output row for each of its ids, and a column shard rebuilds that whole.
            bags = lookups / row_shards
        all_reduce_ms = table.all_reduce_ms if option.num_shards > 1 else 0
        exchange = Exchange(0, 0, 0)
        if self.topology.world_size > 1 and (parallel or option.num_shards > 1):
            # Each rank sends as much as the busiest, and each row shard has a gradient for every bag.
            ranks = self.topology.world_size
            exchange = table.exchange(ranks * lookups / row_shards, ranks * bags, self.topology)
        for width in {shard.size[1] for shard in option.shards}:
            work = Work.expected(
                table.shape, bags, lookups, self._exponent, row_shards, None if table.sequences else width
            )
            terms = lookup_terms(work)
            forward, train = self.model.forward_ms(terms), self.model.train_ms(terms) + table.update_ms
            reading, stepping = table.packed_ms(work.unique_rows, self.topology)
            forward += reading
            train += reading + stepping + exchange.compute_ms
            size = table.core_bytes + round(work.lookups * ID_BYTES + work.bags * work.width * FLOAT_BYTES)
            size += exchange.bytes
            for shard in option.shards:
                if shard.size[1] == width:
                    to, back = (0, 0) if parallel else (shard.perf.fwd_comms, shard.perf.bwd_comms)
                    ids = shard.perf.input_dist_comms
                    back += all_reduce_ms + exchange.communication_ms
                    shard.perf = Perf(min(forward, train), to, max(train - forward, 0), back, ids)
                    shard.storage = Storage(**{"hbm": 0, "ddr": 0, self._memory: size})

    def spread(self, option: ShardingOption) -> tuple[float, float]:
        """Before placement: the milliseconds that `option` adds to all ranks together, and to its busiest one."""
        times = [shard.perf.total for shard in option.shards]
        total, table = sum(times), self.tables.get(option.fqn)
        if table and len(times) > 1:
            total += max(self.topology.world_size - len(times), 0) * (table.update_ms + table.all_reduce_ms)
        return total, max(times)

    def rank_loads(self, plan: Sequence[ShardingOption]) -> list[RankLoad]:
        loads = [RankLoad() for _ in range(self.topology.world_size)]
        # A rank makes one call for each group of TT tables in which it has a shard.
        calls: dict[tuple[Any, ...], list[TableCost]] = collections.defaultdict(list)
        for option in plan:
            for shard in option.shards:
                load, perf = loads[shard.rank], shard.perf
                load.bytes += self.device_bytes(shard.storage)
                load.compute_ms += perf.fwd_compute + perf.bwd_compute + perf.prefetch_compute
                load.communication_ms += perf.fwd_comms + perf.bwd_comms
            if not (table := self.tables.get(option.fqn)):
                continue
            shards = collections.Counter(shard.rank for shard in option.shards)
            replicated = is_replicated(option.sharding_type, list(shards))
            # Each shard was charged for the cores, but a rank holds them once, even one that has no shard.
            for rank in range(len(loads)) if replicated else shards:
                if missing := 1 - shards[rank]:
                    loads[rank].bytes += missing * table.core_bytes
                    loads[rank].compute_ms += missing * table.update_ms
                    loads[rank].communication_ms += (missing if replicated else missing - 1) * table.all_reduce_ms
            for rank in shards:
                calls[rank, option.path, option.sharding_type, replicated].append(table)
        for (rank, *_), tables in calls.items():
            loads[rank].compute_ms += self.model.train_ms(call_terms(table.shape for table in tables))
            loads[rank].bytes += tables[0].workspace_bytes if self._memory == "hbm" else 0
        return loads


def _state_copies(choice: Choice | None) -> int:
    """Tensors of a core's size in its optimizer's state. An unknown or outside optimizer counts as Adam."""
    if choice is None:
        return 2
    if choice.kind is torch.optim.SGD:
        return bool(choice.arguments.get("momentum"))
    if issubclass(choice.kind, torch.optim.Adagrad):
        return 1
    return 2 + bool(choice.arguments.get("amsgrad"))


def _memory_bandwidth(topology: Topology) -> float:
    """In bytes for each millisecond."""
    return float(topology.ddr_mem_bw if topology.compute_device == "cpu" else topology.hbm_mem_bw)


def _all_reduce_ms(size: float, topology: Topology) -> float:
    """A ring, in which the links between hosts work side by side."""
    links, ranks = topology.comms_bandwidths, topology.world_size
    bandwidth = links.intra_host_bw
    if ranks > topology.local_world_size:
        bandwidth = min(bandwidth, links.inter_host_bw * topology.local_world_size)
    return float(2 * (ranks - 1) / ranks * size / bandwidth)
