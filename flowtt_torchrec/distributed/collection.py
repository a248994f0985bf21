"""The sharded collections: TorchRec's own, with another lookup for the TT tables."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.permute_pooled_embedding_modules import PermutePooledEmbeddings
from torch import Tensor, nn
from torchrec.distributed.embedding_sharding import EmbeddingSharding, EmbeddingShardingInfo
from torchrec.distributed.types import (
    ParameterSharding,
    QuantizedCommCodecs,
    ShardedTensor,
    ShardingEnv,
    ShardingEnv2D,
    ShardingType,
)
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.lookup import PART, CoreGroup, PooledShardLookup, SequenceShardLookup, ShardLookup
from flowtt_torchrec.distributed.optimizer_entries import OptimizerEntries
from flowtt_torchrec.distributed.placement import (
    DATA_PARALLEL,
    ROW_SPLITTING,
    logical_sharding,
)
from flowtt_torchrec.distributed.settings import TableSettings
from flowtt_torchrec.distributed.sharding import MeanDivision, PaddedReduceScatter, TTSharding
from flowtt_torchrec.distributed.state import Copies
from flowtt_torchrec.distributed.table import Replicas
from flowtt_torchrec.modules.collection import (
    TTCollection,
    TTEmbeddingBagCollection,
    TTEmbeddingCollection,
    configs_of,
    meta_twin,
    tables_of,
)
from flowtt_torchrec.modules.config import TTConfig
from flowtt_torchrec.modules.init_fn import refuse_given_rows
from flowtt_torchrec.modules.mismatch import explain_dense_or_tt


class ShardedTTCollection(internals.StockSharded):
    """What both kinds add to the stock class. The sharders make them, with the arguments of that class."""

    lookup_class: type[ShardLookup]
    # What the keys of its tables start with in a state dict.
    tables_attribute: str

    def __init__(
        self,
        module: TTCollection,
        table_name_to_parameter_sharding: Mapping[str, ParameterSharding],
        env: ShardingEnv,
        fused_params: dict[str, Any] | None = None,
        device: torch.device | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        configs = configs_of(module)
        plan = dict(table_name_to_parameter_sharding)
        missing = [config.name for config in configs if config.name not in plan]
        if missing:
            raise ValueError(f"the sharding plan has no entry for the tables {missing}")
        self._tt_device = device = torch.device(device or "cpu")
        # The stock constructor calls the overrides below, so they need these first.
        self.tt_configs = {config.name: config for config in configs if isinstance(config, TTConfig)}
        self._dense_configs = [config for config in configs if config.name not in self.tt_configs]
        self._places = {config.name: place for place, config in enumerate(configs)}
        self._settings: dict[str, TableSettings] = {}
        for name, config in self.tt_configs.items():
            self._settings[name] = TableSettings.of(config, tables_of(module)[name], plan[name], fused_params, env)
            plan[name] = logical_sharding(name, config.tt_shape, plan[name])
        # The cores of these are copied below. Every rank checks the others, though only some will draw them.
        self._given = {name for name in self.tt_configs if not tables_of(module)[name].cores[0].is_meta}
        for name, config in self.tt_configs.items():
            if name not in self._given and device.type != "meta":
                refuse_given_rows(config)
        self._core_groups: list[CoreGroup] = []
        ranks = env.sharding_pg if isinstance(env, ShardingEnv2D) else env.process_group
        self.copies = Copies(ranks, device, self._replicated_tensors)
        self._make_group = functools.partial(CoreGroup, module, settings=self._settings, env=env, device=device)
        super().__init__(self._stand_in(module), plan, env, fused_params, device, *args, **kwargs)
        del self._make_group  # It holds the unsharded weights.
        self._given = set()
        self.register_load_state_dict_post_hook(explain_dense_or_tt)
        if self.copies.group is not None:
            self.register_state_dict_post_hook(_wrap_replicated)
        if self.tt_configs:
            self.refuse_delta_trackers(
                f"the delta tracker cannot list the changed rows of the TT tables {list(self.tt_configs)}: rows share "
                "their cores, so a step also changes rows that it did not look up. Put the collection's name in "
                "fqns_to_skip, and publish its state dict whole."
            )
        if device.type != "meta" and self.table_modules is not None:
            self._copy_weights(module, env)
            for name in self.tt_configs:
                self.table_modules[name].agree_on_order(tables_of(module)[name], device, env.process_group)

    def _stand_in(self, module: TTCollection) -> nn.Module:
        """A stock collection with the real dense tables, and meta tables of the TT tables' logical size."""
        stand_in: nn.Module = meta_twin(module, configs_of(module), tt=False)
        for config in self._dense_configs:
            tables_of(stand_in)[config.name] = tables_of(module)[config.name]
        internals.forward_marks(module, stand_in)
        return stand_in

    def _copy_weights(self, module: TTCollection, env: ShardingEnv) -> None:
        """Take over whatever weights `module` has. Ranks may have drawn different ones; the first rank's count."""
        names = {name for name, parameter in module.named_parameters() if not parameter.is_meta}
        if not names:
            return
        names |= {key.removesuffix("weight") + "index" for key in names if key.endswith(".hot.weight")}
        given = {key: value for key, value in module.state_dict().items() if key in names}
        self.load_state_dict({**self.state_dict(), **given}, strict=False)
        self.broadcast_cores()
        for config in self._dense_configs:
            if self.module_sharding_plan[config.name].sharding_type == DATA_PARALLEL:
                weight = self.table_modules[config.name].weight
                Replicas.of(env, DATA_PARALLEL, replicated=True).broadcast([weight.data])

    def broadcast_cores(self) -> None:
        """Give every replica the values of the first."""
        for group in self._core_groups:
            group.broadcast()

    def add_optimizer_entries(self) -> None:
        """From now on, its state dict also holds the state of the TT tables' in-backward optimizers.

        All ranks call this together, since those that do not own a table must learn the form of its state.
        """
        if self.table_modules is None or self._tt_device.type == "meta":
            return
        own_forms = {}
        for group in self._core_groups:
            for name, table in group.tables.items():
                table.optimizer_entries = OptimizerEntries(name, table, group.fused_optimizer.holders)
                if table.is_local:
                    own_forms[name] = table.optimizer_entries.forms
        if self.copies.group is None or self.copies.group.size() == 1:
            return
        forms_by_rank: list[Any] = [None] * self.copies.group.size()
        dist.all_gather_object(forms_by_rank, own_forms, self.copies.group)
        for forms in forms_by_rank:
            for name in forms.keys() - own_forms.keys():
                self.table_modules[name].optimizer_entries.forms = forms[name]

    def _replicated_tensors(self) -> list[Tensor]:
        """The entries of the TT tables' state dicts that every rank holds."""
        entries = [entry for name in self.tt_configs for entry in self.table_modules[name].state_dict().values()]
        return [entry for entry in entries if not isinstance(entry, ShardedTensor)]

    def join_written_shards(self) -> None:
        """If the job has written into the local shards of a state dict, pass those on to the other replicas."""
        if not torch.compiler.is_compiling():
            self.copies.join()

    def create_grouped_sharding_infos(self, *args: Any, **kwargs: Any) -> dict[str, list[EmbeddingShardingInfo]]:
        """TT and dense tables of one sharding type share its distributions, each kind of table in one run."""
        groups: dict[str, list[EmbeddingShardingInfo]] = {}
        for kind, infos in super().create_grouped_sharding_infos(*args, **kwargs).items():
            for info in infos:
                if info.embedding_config.name in self._settings:
                    info.fused_params = {**info.fused_params, PART: self._settings[info.embedding_config.name].part}
            for part, run in _runs(infos).items():
                # Data-parallel tables have no distributions, and TorchRec wraps the lookup of dense ones in DDP.
                groups.setdefault(f"tt_{kind}" if part and kind == DATA_PARALLEL else kind, []).extend(run)
        return groups

    def _with_tt_lookup(self, stock: EmbeddingSharding, infos: list[EmbeddingShardingInfo]) -> Any:
        local = internals.local_groups(stock)
        groups = {part: self._make_group(run, local) for part, run in _runs(infos).items() if part is not None}
        if not groups:
            return stock
        self._core_groups += groups.values()
        return TTSharding(stock, infos, self.lookup_class(stock, infos, groups), self.tt_configs, self._settings)

    def register_tables(self) -> None:
        for group in self._core_groups:
            self.table_modules.update(group.tables)

    def reset_parameters(self) -> None:
        self.reset_stock_tables(self._dense_configs)
        for group in self._core_groups:
            for name, table in group.tables.items():
                if table.has_cores and not table.cores[0].is_meta and name not in self._given:
                    table.initialize(self.tt_configs[name])
            group.broadcast()

    def drop_hot_rows(self, ids: Mapping[str, Tensor]) -> None:
        """Free the slots of these ids, by table, on every replica. All ranks call it together, with their own."""
        for group in self._core_groups:
            tables = {name: table for name, table in group.tables.items() if table.hot_rows}
            nothing = torch.empty(0, dtype=torch.int64, device=self._tt_device)
            each = [ids.get(name, nothing).long() for name in tables]
            sizes = list(map(len, each))
            if group.peers:
                sizes = group.peers.largest(sizes)
            for table, own, size in zip(tables.values(), each, sizes, strict=True):
                if group.peers and size:
                    # The largest id stands in for the padding.
                    joined = group.peers.gather(own, size, -1)
                    own = torch.where(joined < 0, joined.max(), joined)
                if size:
                    table.drop_hot_rows(own)

    def check_ids(self) -> None:
        """Wait for the GPU and report the bad ids that this rank has looked up and not reported yet."""
        for group in self._core_groups:
            group.lookup.check_ids()

    def note_input(self, ctx: Any, features: Any) -> None:
        """Called with a batch before it is distributed."""

    def input_dist(self, ctx: Any, features: Any) -> Any:
        self.note_input(ctx, features)
        return super().input_dist(ctx, features)

    def output_steps(self, ctx: Any) -> list[Callable[[Any], Any]]:
        """What is done to the output once it has arrived."""
        return []

    def compute(self, ctx: Any, dist_input: Any) -> Any:
        self.join_written_shards()
        return super().compute(ctx, dist_input)

    def output_dist(self, ctx: Any, output: Any) -> Any:
        return self._finished(ctx, super().output_dist(ctx, output))

    def compute_and_output_dist(self, ctx: Any, input: Any) -> Any:
        self.join_written_shards()
        return self._finished(ctx, super().compute_and_output_dist(ctx, input))

    def _finished(self, ctx: Any, awaitable: Any) -> Any:
        awaitable.callbacks.extend(self.output_steps(ctx))
        if self._tt_device.type == "cuda" and not torch.compiler.is_compiling():
            awaitable.callbacks.append(functools.partial(_follow_reader, torch.cuda.current_stream(self._tt_device)))
        return awaitable


class ShardedTTEmbeddingBagCollection(ShardedTTCollection, internals.StockShardedBags):
    lookup_class = PooledShardLookup
    tables_attribute = "embedding_bags"

    def __init__(
        self,
        module: TTEmbeddingBagCollection,
        table_name_to_parameter_sharding: Mapping[str, ParameterSharding],
        env: ShardingEnv,
        fused_params: dict[str, Any] | None = None,
        device: torch.device | None = None,
        qcomm_codecs_registry: dict[str, QuantizedCommCodecs] | None = None,
        module_fqn: str | None = None,
        sharded_module_order_overwrite: list[str] | None = None,
    ) -> None:
        configs = configs_of(module)
        plan = table_name_to_parameter_sharding
        device = torch.device(device or "cpu")
        self._output_runs: list[tuple[str | None, list[str]]] = []
        stock = (qcomm_codecs_registry, module_fqn, sharded_module_order_overwrite)
        super().__init__(module, plan, env, fused_params, device, *stock)
        self._reorder = self._output_order(sharded_module_order_overwrite or [], device)
        means = {
            key: feature
            for config, keys in zip(configs, get_embedding_names_by_table(configs), strict=True)
            if config.pooling == PoolingType.MEAN and plan[config.name].sharding_type in ROW_SPLITTING
            for key, feature in zip(keys, config.feature_names, strict=True)
        }
        self._mean = MeanDivision(self.output_blocks(), means, device) if means else None
        self._grid_tables = [name for name in plan if plan[name].sharding_type == ShardingType.GRID_SHARD.value]
        if device.type == "cpu" or dist.get_backend(env.process_group) == "gloo":
            self.replace_reduce_scatters(PaddedReduceScatter)

    def create_embedding_bag_sharding(self, infos: list[EmbeddingShardingInfo], *args: Any, **kwargs: Any) -> Any:
        create = super().create_embedding_bag_sharding
        stock = create(infos, *args, **kwargs)
        # The order of the output's keys depends only on whether a table is dense, owned or replicated.
        runs: dict[bool | None, list[EmbeddingShardingInfo]] = {}
        for info in infos:
            settings = self._settings.get(info.embedding_config.name)
            runs.setdefault(settings.replicated if settings else None, []).append(info)
        for replicated, run in runs.items():
            run.sort(key=lambda info: self._places[info.embedding_config.name])
            alone = stock if len(_runs(infos)) == 1 else create(run, *args, **kwargs)
            kind = infos[0].param_sharding.sharding_type if replicated is None else None
            self._output_runs.append((kind, alone.embedding_names()))
        return self._with_tt_lookup(stock, infos)

    def _output_order(
        self, first_kinds: list[str], device: torch.device
    ) -> Callable[[KeyedTensor], KeyedTensor] | None:
        """What puts the output's keys in the order that they would have if each run were distributed by itself.

        A model that takes the output's values whole has weights for that order, and its checkpoints must go on fitting.
        """
        kinds = [kind.lower() for kind in first_kinds]
        blocks = self.output_blocks()
        runs = sorted(self._output_runs, key=lambda run: kinds.index(run[0]) if run[0] in kinds else len(kinds))
        keys = [key for _, own in runs for key in own]
        if keys == list(blocks):
            return None
        places = {key: place for place, key in enumerate(blocks)}
        widths = [blocks[key] for key in keys]
        permute = PermutePooledEmbeddings(list(blocks.values()), [places[key] for key in keys], device)
        return lambda pooled: KeyedTensor(keys=keys, length_per_key=widths, values=permute(pooled.values()))

    def note_input(self, ctx: Any, features: Any) -> None:
        if self._grid_tables or self._mean:
            batch = maybe_td_to_kjt(features, None)
            if self._grid_tables and batch.variable_stride_per_key():
                raise ValueError(f"grid sharding takes no variable batch per feature; tables: {self._grid_tables}")
            ctx.divisor = self._mean.lengths(batch) if self._mean else None

    def output_steps(self, ctx: Any) -> list[Callable[[Any], Any]]:
        mean = self._mean and functools.partial(self._mean.divide, ctx.divisor)
        return [step for step in (mean, self._reorder) if step]

    def update_shards(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"a collection with TT tables ({', '.join(self.tt_configs)}) cannot be resharded in place. "
            "Save a checkpoint and load it under the new plan."
        )

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return TTEmbeddingBagCollection


class ShardedTTEmbeddingCollection(ShardedTTCollection, internals.StockShardedSequences):
    lookup_class = SequenceShardLookup
    tables_attribute = "embeddings"

    def create_embedding_sharding(
        self, sharding_type: str, sharding_infos: list[EmbeddingShardingInfo], *args: Any, **kwargs: Any
    ) -> Any:
        kind = sharding_infos[0].param_sharding.sharding_type
        return self._with_tt_lookup(
            super().create_embedding_sharding(kind, sharding_infos, *args, **kwargs), sharding_infos
        )

    def deduplicate(self, features: KeyedJaggedTensor, keys_per_table: list[int]) -> tuple[KeyedJaggedTensor, Tensor]:
        """Each table's distinct ids, spread evenly over its bags, and the place among them of each id of `features`.

        FBGEMM's operator numbers the rows of all tables through, so it takes a raw or a bad id for another table's.
        """
        ends = itertools.pairwise(itertools.accumulate(keys_per_table, initial=0))
        values: list[Tensor] = []
        starts, lengths, places = features.offset_per_key(), [], []
        for first, end in ends:
            distinct, place = features.values()[starts[first] : starts[end]].unique(return_inverse=True)
            bags = (end - first) * features.stride()
            places.append(place + sum(map(len, values)))
            values.append(distinct)
            lengths.append((torch.arange(bags, device=place.device) + len(distinct)) // max(bags, 1))
        lengths_of_all = torch.cat(lengths).to(features.lengths().dtype)
        return KeyedJaggedTensor(features.keys(), torch.cat(values), lengths=lengths_of_all), torch.cat(places)

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return TTEmbeddingCollection


def _wrap_replicated(collection: ShardedTTCollection, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """Make a `ShardedTensor` of each entry of a TT table that is not one yet."""
    tables = f"{prefix}{collection.tables_attribute}."
    for key, entry in state.items():
        name, _, part = key.removeprefix(tables).partition(".")
        if not key.startswith(tables) or name not in collection.tt_configs or isinstance(entry, ShardedTensor):
            continue
        if part == "definition":  # This entry is a copy, and not the table's own memory.
            state[key] = collection.copies.wrap_copy(entry)
        elif not entry.is_meta:
            state[key] = collection.copies.wrap(entry)


def _follow_reader(lookup_stream: torch.cuda.Stream, output: Any) -> Any:
    """A lookup on a side stream frees its buffers there, which must not reuse them while they are still being read."""
    if internals.raw_stream(lookup_stream.device) != lookup_stream.cuda_stream:
        lookup_stream.wait_stream(torch.cuda.current_stream(lookup_stream.device))
    return output


def _runs(infos: list[EmbeddingShardingInfo]) -> dict[str | None, list[EmbeddingShardingInfo]]:
    """The dense tables under None, and the TT tables by the `CoreGroup` that they share."""
    runs: dict[str | None, list[EmbeddingShardingInfo]] = {}
    for info in infos:
        runs.setdefault(info.fused_params.get(PART), []).append(info)
    return runs
