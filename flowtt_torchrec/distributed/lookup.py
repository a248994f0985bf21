"""This rank's part of the lookup for the tables of one sharding type, with the update of their cores."""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import Tensor, nn
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.embedding_lookup import (
    CommOpGradientScaling,
    GroupedEmbeddingsLookup,
    GroupedPooledEmbeddingsLookup,
)
from torchrec.distributed.embedding_sharding import EmbeddingSharding, EmbeddingShardingInfo
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig, ShardedEmbeddingTable
from torchrec.distributed.types import ShardingEnv, ShardingEnv2D
from torchrec.modules.embedding_configs import PoolingType
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizerModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.default_rule import DefaultRule
from flowtt_torchrec.distributed.placement import (
    COLUMN_SPLITTING,
    DATA_PARALLEL,
    ROW_SPLITTING,
    TABLE_WISE,
    is_replicated,
)
from flowtt_torchrec.distributed.settings import TableSettings
from flowtt_torchrec.distributed.table import FusedCoreOptimizer, Replicas, ShardedTTTable
from flowtt_torchrec.modules.adapter import cut_columns, flatten_by_rank, to_batch
from flowtt_torchrec.modules.clipping import clamp_gradient
from flowtt_torchrec.modules.collection import TTCollection, TTEmbeddingCollection, tables_of
from flowtt_torchrec.modules.replicas import Counting
from flowtt_torchrec.modules.table import ModuleTables
from flowtt_torchrec.modules.upkeep import OwnOptimizerUpkeep
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.ops.lookup import Lookup
from flowtt_torchrec.ops.peers import Peers
from flowtt_torchrec.ops.stepper import Sharing
from flowtt_torchrec.ops.store import Store, refuse_compiled_autograd

# This entry of a TT table's `fused_params` names its `CoreGroup`. TorchRec keeps tables apart that differ in it.
PART = "tt_part"


class GroupedAhead(NamedTuple):
    """The grouping of a batch that is still to be looked up, the event of its end, and the orders that it used."""

    grouping: Any
    done: torch.cuda.Event | None
    order_version: int

    def take(self, features: KeyedJaggedTensor, order_version: int) -> Any:
        """The grouping, ready for the current stream; None if a checkpoint has changed an order since."""
        if self.done is not None:
            stream = torch.cuda.current_stream(features.device())
            stream.wait_event(self.done)
            for tensor in features.offsets(), *(each.memory for each in self.grouping or ()):
                tensor.record_stream(stream)
        return self.grouping if self.order_version == order_version else None


class CoreGroup(nn.Module, FusedOptimizerModule):
    """The TT tables of one sharding type that are all owned or all replicated, and are clipped and checked alike.

    Args:
        source: the unsharded collection.
        infos: the group's tables.
        local: this rank's shards of the whole sharding type.
        settings: those of each table, by name.
    """

    tables: Any

    def __init__(
        self,
        source: TTCollection,
        infos: Sequence[EmbeddingShardingInfo],
        local: Sequence[GroupedEmbeddingConfig],
        settings: Mapping[str, TableSettings],
        env: ShardingEnv,
        device: torch.device,
    ) -> None:
        super().__init__()
        ranks: dist.ProcessGroup = env.sharding_pg if isinstance(env, ShardingEnv2D) else env.process_group
        plan = {info.embedding_config.name: info.param_sharding for info in infos}
        kind = infos[0].param_sharding.sharding_type
        common = settings[infos[0].embedding_config.name]
        replicated = common.replicated
        self._gradient_bound = common.gradient_bound
        shards = [shard for group in local for shard in group.embedding_tables if shard.name in plan]
        with_shards = {shard.name for shard in shards}
        self.tables = nn.ModuleDict()
        for name, sharding in plan.items():
            owner = None if is_replicated(kind, sharding.ranks) else sharding.sharding_spec.shards[0].placement
            is_local = owner is None or name in with_shards
            self.tables[name] = ShardedTTTable(tables_of(source)[name], device, owner, ranks, is_local, replicated)
        self._names = [name for name, table in self.tables.items() if table.has_cores]
        self._has_orders = any(self.tables[name].order is not None for name in self._names)

        named = {name: dict(table.named_parameters(name)) for name, table in self.tables.items()}
        # In the order of `Tables.parameters`.
        cores = dict(sorted((pair for name in self._names for pair in named[name].items()), key=_is_hot_weight))
        self.cores = list(cores.values())
        self.replicas = Replicas.of(env, kind, replicated)
        # Table-wise, the other ranks of a sharding group hold at most stand-ins, which look nothing up.
        readers = Replicas.of(env, kind, replicated and kind != TABLE_WISE)
        self.peers = None
        if readers.group and any(table.hot_rows for table in self.tables.values()):
            self.peers = Peers(readers.group, readers.divisor, kind in COLUMN_SPLITTING)
        choices = {}
        unnamed = []
        tagged = []
        for name, table in self.tables.items():
            each = zip(named[name].items(), settings[name].choices, settings[name].unnamed, strict=True)
            for (key, core), choice, is_unnamed in each:
                choices[key] = choice
                if is_unnamed:
                    unnamed.append(core)
                elif choice:
                    tagged.append((core, table.has_cores))
        self._optimizer = FusedCoreOptimizer(cores, choices, unnamed)
        self._default_rule = DefaultRule(self._optimizer)
        for core, is_held in tagged:
            internals.tag(core, self._optimizer if is_held else EmptyFusedOptimizer())

        features = _features(self._names, self.tables, shards, splits_rows=kind in ROW_SPLITTING)
        shapes, sequences = [self.tables[name].shape for name in self._names], isinstance(source, TTEmbeddingCollection)
        hot_rows = [self.tables[name].hot_rows for name in self._names]
        options: dict[str, Any] = source.options | {"on_bad_id": common.on_bad_id or source.on_bad_id}
        options["hot_widths"] = [self.tables[name].hot_width for name in self._names]
        self.lookup = Lookup(self._names, shapes, features, **options, sequences=sequences, hot_rows=hot_rows)
        self._upkeep: OwnOptimizerUpkeep | None = None
        self._columns = [feature.columns for feature in self.lookup.layout.features]
        self._keys, self._is_weighted = tuple(range(len(features))), not sequences and source.is_weighted()
        # Weights come from replicated modules, whose gradients DDP averages after TorchRec has already divided them.
        self._weight_scale = env.world_size if kind != DATA_PARALLEL and get_gradient_division() else 1
        # Its version grows with each change to an order.
        self._order_clock = torch.empty(0, device="cpu")
        self._reviewed_changes = -1
        self._store = self._create_store() if cores else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes a store of its own."""
        return super().__getstate__() | {"_store": None, "_upkeep": None}

    @property
    def fused_optimizer(self) -> FusedCoreOptimizer:
        return self._optimizer

    @property
    def store(self) -> Store:
        return self._current_store()

    @torch.compiler.disable(reason="sharded TT tables update their cores outside the graph; pass fullgraph=False")
    def forward(self, features: KeyedJaggedTensor, ahead: GroupedAhead | None = None) -> Tensor:
        """The output for this group's keys. A rank with replicas but no shard takes only the size of `features`."""
        refuse_compiled_autograd()
        store = self._current_store()
        variable = features.variable_stride_per_key()
        sequences = self.lookup.layout.sequences
        if not self._keys:
            # Backward must reach this output, or the rank would miss the all-reduce that the others enter.
            offsets = torch.zeros(1, dtype=torch.int64, device=store.tables.device)
            out = self._look_up(store, Batch(offsets[:0], offsets, None, features.stride(), ()))
            return out.flatten() if variable or sequences else out
        weights = features.weights().float() if self._is_weighted else None
        if weights is not None and weights.requires_grad:
            weights = CommOpGradientScaling.apply(weights, self._weight_scale)
        grouping = ahead.take(features, internals.version_of(self._order_clock)) if ahead else None
        out = self._look_up(store, to_batch(features, self._keys, weights), grouping)
        if self._gradient_bound is not None:
            clamp_gradient(out, self._gradient_bound)
        if sequences:
            return cut_columns(out, self._columns, features)
        return flatten_by_rank(out, list(map(len, self._columns)), features) if variable else out

    def group_ahead(self, features: KeyedJaggedTensor) -> GroupedAhead:
        """Group the ids on the current stream, for a later `forward` on another."""
        tables = self._current_store().tables
        batch = to_batch(features, self._keys, None)
        grouping = self.lookup.group(tables, batch)
        done = torch.cuda.current_stream(tables.device).record_event() if batch.ids.is_cuda else None
        return GroupedAhead(grouping, done, internals.version_of(self._order_clock))

    def broadcast(self) -> None:
        """Give every replica the cores and the hot rows of the first."""
        tables = [self.tables[name] for name in self._names]
        self.replicas.broadcast([core for table in tables for core in table.cores])
        for table in tables:
            for tensor in table.hot.stored_tensors().values() if table.hot_rows else ():
                self.replicas.broadcast([tensor])

    def _look_up(self, store: Store, batch: Batch, grouping: Any = None) -> Tensor:
        if self._upkeep is not None and torch.is_grad_enabled():
            self._upkeep.follow_steps_by_hand()
        out = store(batch, grouping)
        if store.unstepped_hot_tables and out.requires_grad:
            self._upkeep = self._upkeep or OwnOptimizerUpkeep(self.lookup)
            list_tables = functools.partial(ModuleTables, self.tables, self.lookup.layout, self._has_orders)
            self._upkeep.count_at_next_step(out, batch, Counting(store.unstepped_hot_tables, self.peers), list_tables)
        return out

    def _create_store(self) -> Store:
        """It steps the cores that `self._optimizer.holders` has. An earlier store must have been released."""
        holders = self._optimizer.holders
        optimizers = [[holders[core]] if core in holders else [] for core in self.cores]
        shares = [self.replicas.share(self.tables[self._names[place]]) for place in self.lookup.layout.parameter_tables]
        reduce = self.replicas.reduce if self.replicas.group else None
        sharing = Sharing(reduce, shares, self._default_rule.hand_over, self.peers)
        list_tables = functools.partial(ModuleTables, self.tables, self.lookup.layout, self._has_orders)
        return Store(self.lookup, list_tables, optimizers, sharing)

    def _current_store(self) -> Store:
        if self._store is not None and self._store.changes == self._reviewed_changes:
            return self._store
        parameters = ModuleTables(self.tables, self.lookup.layout, self._has_orders).parameters
        if not all(map(is_, parameters, self.cores)):
            raise RuntimeError(
                f"a core of the sharded TT tables {self._names} was replaced, so its optimizer no longer holds it. "
                "Copy values into the cores, as load_state_dict does without assign=True."
            )
        if self._store is not None and not self._store.holds(parameters):
            self._store.release()
            self._store = None
        if self._store is None:
            self._store = self._create_store()
        self._default_rule.confirm()
        for table in self.tables.values():
            if table.order is not None:
                table.order = internals.with_version_of(self._order_clock, table.order)
        self._reviewed_changes = self._store.changes
        return self._store


class ShardLookup(internals.StockLookup):
    """The stock lookup of this rank's dense shards, with `groups` of TT shards beside them.

    Stock code sees only the dense ones, and so leaves the cores' state alone.
    """

    def __init__(
        self, sharding: EmbeddingSharding, infos: Sequence[EmbeddingShardingInfo], groups: Mapping[str, CoreGroup]
    ) -> None:
        local = internals.local_groups(sharding)
        super().__init__(sharding, [group for group in local if part_of(group) is None])
        self.groups: Any = nn.ModuleDict(groups)
        runs = {part: list(own) for part, own in itertools.groupby(local, part_of)}
        # The widths of each run's features, in the order in which they arrive.
        self._runs = {part: [dim for group in own for dim in group.embedding_dims()] for part, own in runs.items()}
        self._ahead: collections.deque[tuple[KeyedJaggedTensor, dict[str, GroupedAhead]]] = collections.deque(maxlen=2)
        self._idle = [part for part, group in groups.items() if group.cores and part not in runs]
        dtypes = (info.fused_params.get("output_dtype", SparseType.FP32).as_dtype() for info in infos)
        self.output_dtype = functools.reduce(torch.promote_types, dtypes)

    def forward(self, sparse_features: KeyedJaggedTensor) -> Tensor:
        variable = sparse_features.variable_stride_per_key()
        runs = self._split(sparse_features)
        ahead = next((own for key, own in self._ahead if key is sparse_features), {})
        outputs = []
        for part, features in runs.items():
            outputs.append(
                super().forward(features) if part is None else self.groups[part](features, ahead.pop(part, None))
            )
        if variable and len(outputs) > 1:
            by_rank = [each.split(self._rank_sizes(*run)) for each, run in zip(outputs, runs.items(), strict=True)]
            outputs = [piece for pieces in zip(*by_rank, strict=True) for piece in pieces]
        outputs += [self.groups[part](sparse_features) for part in self._idle]
        outputs = outputs or [super().forward(sparse_features)]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)).to(self.output_dtype)

    def prefetch(self, sparse_features: KeyedJaggedTensor, *args: Any, **kwargs: Any) -> None:
        """A pipeline that prefetches calls this a batch ahead, on a stream of its own."""
        runs = self._split(sparse_features)
        if None in runs:
            super().prefetch(runs[None], *args, **kwargs)  # type: ignore[misc]
        ahead = {part: self.groups[part].group_ahead(features) for part, features in runs.items() if part}
        self._ahead.append((sparse_features, ahead))

    def _split(self, features: KeyedJaggedTensor) -> dict[str | None, KeyedJaggedTensor]:
        if len(self._runs) < 2:
            return dict.fromkeys(self._runs, features)
        return dict(zip(self._runs, features.split(list(map(len, self._runs.values()))), strict=True))

    def _rank_sizes(self, part: str | None, features: KeyedJaggedTensor) -> list[int]:
        """How much of a run's output for variable batches goes to each rank."""
        by_rank = zip(*features.stride_per_key_per_rank(), strict=True)
        return [sum(bags * width for bags, width in zip(own, self._runs[part], strict=True)) for own in by_rank]


class PooledShardLookup(ShardLookup, GroupedPooledEmbeddingsLookup):
    pass


class SequenceShardLookup(ShardLookup, GroupedEmbeddingsLookup):
    """Its output is flat. TorchRec has filled variable batches up before."""


def _is_hot_weight(named: tuple[str, Tensor]) -> bool:
    return named[0].endswith(".hot.weight")


def part_of(group: GroupedEmbeddingConfig) -> str | None:
    """The name of the `CoreGroup` that looks these tables up, or None for dense ones."""
    return (group.fused_params or {}).get(PART)


def _features(
    names: list[str], tables: Any, shards: Sequence[ShardedEmbeddingTable], splits_rows: bool
) -> list[Feature]:
    """Where rows are split, ids are hashed before they are distributed, and means are divided after."""
    index = {name: place for place, name in enumerate(names)}
    features: list[Feature] = []
    for shard in shards:
        rows = columns = None
        if (part := shard.local_metadata) is not None:
            rows, columns = (
                range(at, at + size) for at, size in zip(part.shard_offsets, part.shard_sizes, strict=True)
            )
        mean, hashed = (
            not splits_rows and own for own in (shard.pooling == PoolingType.MEAN, tables[shard.name].hashed)
        )
        for _ in shard.feature_names:
            features.append(Feature(index[shard.name], len(features), mean, rows, columns, hashed))
    return features
