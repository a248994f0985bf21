"""The sharded `TTEmbeddingBagCollection`: TorchRec's own, with another lookup for the TT tables."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.permute_pooled_embedding_modules import PermutePooledEmbeddings
from torch import nn
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.types import ParameterSharding, QuantizedCommCodecs, ShardingEnv, ShardingType
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.embedding_modules import EmbeddingBagCollection, get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.lookup import PART, CoreGroup, ShardLookup
from flowtt_torchrec.distributed.placement import DATA_PARALLEL, ROW_SPLITTING, is_replicated, logical_sharding
from flowtt_torchrec.distributed.sharding import MeanDivision, PaddedReduceScatter, TTSharding
from flowtt_torchrec.distributed.table import Replicas
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig
from flowtt_torchrec.modules.in_backward import choose_optimizer


class ShardedTTEmbeddingBagCollection(internals.StockShardedCollection):
    """Made by `TTEmbeddingBagCollectionSharder`. Its arguments are those of the stock class."""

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
        configs, plan = module.embedding_bag_configs(), dict(table_name_to_parameter_sharding)
        if missing := [config.name for config in configs if config.name not in plan]:
            raise ValueError(f"the sharding plan has no entry for the tables {missing}")
        device = torch.device(device or "cpu")
        # The stock constructor calls the overrides below, so they need these first.
        self._tt_configs = {config.name: config for config in configs if isinstance(config, TTEmbeddingBagConfig)}
        self._dense_configs = [config for config in configs if config.name not in self._tt_configs]
        self._choices = {
            name: [choose_optimizer(name, core, fused_params) for core in module.embedding_bags[name].cores]
            for name in self._tt_configs
        }
        self._core_groups: list[CoreGroup] = []
        self._make_group = functools.partial(CoreGroup, module, choices=self._choices, env=env, device=device)
        self._output_runs: list[tuple[str | None, list[str]]] = []
        for name, config in self._tt_configs.items():
            plan[name] = logical_sharding(name, config.tt_shape, plan[name])
        super().__init__(
            self._stand_in(module),
            plan,
            env,
            fused_params,
            device,
            qcomm_codecs_registry,
            module_fqn,
            sharded_module_order_overwrite,
        )
        del self._make_group  # It holds the unsharded weights.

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
        if device.type != "meta" and hasattr(self, "embedding_bags"):
            self._copy_weights(module, env)
            for name in self._tt_configs:
                self.embedding_bags[name].agree_on_order(device, env.process_group)

    def _stand_in(self, module: TTEmbeddingBagCollection) -> EmbeddingBagCollection:
        """A stock collection with the real dense tables, and meta tables of the TT tables' logical size."""
        stand_in = EmbeddingBagCollection(module.embedding_bag_configs(), module.is_weighted(), torch.device("meta"))
        for config in self._dense_configs:
            stand_in.embedding_bags[config.name] = module.embedding_bags[config.name]
        internals.forward_marks(module, stand_in)
        return stand_in

    def _copy_weights(self, module: TTEmbeddingBagCollection, env: ShardingEnv) -> None:
        """Take over whatever weights `module` has. Ranks may have drawn different ones; the first rank's count."""
        names = {name for name, parameter in module.named_parameters() if not parameter.is_meta}
        if not names:
            return
        self.load_state_dict({key: value for key, value in module.state_dict().items() if key in names}, strict=False)
        for group in self._core_groups:
            group.replicas.broadcast(group.cores)
        for config in self._dense_configs:
            if self.module_sharding_plan[config.name].sharding_type == DATA_PARALLEL:
                Replicas.of(env, DATA_PARALLEL, replicated=True).broadcast(
                    [self.embedding_bags[config.name].weight.data]
                )

    def create_grouped_sharding_infos(self, *args: Any, **kwargs: Any) -> dict[str, list[EmbeddingShardingInfo]]:
        """TT and dense tables of one sharding type share its distributions, each kind of table in one run."""
        groups: dict[str, list[EmbeddingShardingInfo]] = {}
        for kind, infos in super().create_grouped_sharding_infos(*args, **kwargs).items():
            for info in infos:
                if choices := self._choices.get(info.embedding_config.name):
                    # All ranks need the gradient of a core that the job's own optimizer steps, to clip it alike.
                    replicated = is_replicated(kind, info.param_sharding.ranks) or not all(choices)
                    info.fused_params = {**info.fused_params, PART: "replicated" if replicated else "owned"}
            for part, run in _runs(infos).items():
                # Data-parallel tables have no distributions, and TorchRec wraps the lookup of dense ones in DDP.
                groups.setdefault(f"tt_{kind}" if part and kind == DATA_PARALLEL else kind, []).extend(run)
        return groups

    def create_embedding_bag_sharding(self, infos: list[EmbeddingShardingInfo], *args: Any, **kwargs: Any) -> Any:
        create, runs = super().create_embedding_bag_sharding, _runs(infos)
        stock, kind = create(infos, *args, **kwargs), infos[0].param_sharding.sharding_type
        for part, run in runs.items():
            alone = stock if len(runs) == 1 else create(run, *args, **kwargs)
            self._output_runs.append((None if part else kind, alone.embedding_names()))
        if not any(runs):
            return stock
        local = internals.local_groups(stock)
        groups = {part: self._make_group(run, local) for part, run in runs.items() if part}
        self._core_groups += groups.values()
        return TTSharding(stock, infos, ShardLookup(stock, infos, groups), self._tt_configs.keys())

    def _output_order(
        self, first_kinds: list[str], device: torch.device
    ) -> Callable[[KeyedTensor], KeyedTensor] | None:
        """What puts the output's keys in the order that they would have if each run were distributed by itself.

        A model that takes the output's values whole has weights for that order, and its checkpoints must go on fitting.
        """
        kinds, blocks = [kind.lower() for kind in first_kinds], self.output_blocks()
        runs = sorted(self._output_runs, key=lambda run: kinds.index(run[0]) if run[0] in kinds else len(kinds))
        if (keys := [key for _, own in runs for key in own]) == list(blocks):
            return None
        places, widths = {key: place for place, key in enumerate(blocks)}, [blocks[key] for key in keys]
        permute = PermutePooledEmbeddings(list(blocks.values()), [places[key] for key in keys], device)
        return lambda pooled: KeyedTensor(keys=keys, length_per_key=widths, values=permute(pooled.values()))

    def register_tables(self) -> None:
        for group in self._core_groups:
            self.embedding_bags.update(group.tables)

    def reset_parameters(self) -> None:
        self.reset_stock_tables(self._dense_configs)
        for group in self._core_groups:
            for name, table in group.tables.items():
                if table.has_cores and not table.cores[0].is_meta:
                    self._tt_configs[name].init_cores(list(table.cores))
            group.replicas.broadcast(group.cores)

    def input_dist(self, ctx: Any, features: Any) -> Any:
        if self._grid_tables or self._mean:
            batch = maybe_td_to_kjt(features, None)
            if self._grid_tables and batch.variable_stride_per_key():
                raise ValueError(f"grid sharding takes no variable batch per feature; tables: {self._grid_tables}")
            ctx.divisor = self._mean.lengths(batch) if self._mean else None
        return super().input_dist(ctx, features)

    def output_dist(self, ctx: Any, output: Any) -> Any:
        return self._finished(ctx, super().output_dist(ctx, output))

    def compute_and_output_dist(self, ctx: Any, input: Any) -> Any:
        return self._finished(ctx, super().compute_and_output_dist(ctx, input))

    def _finished(self, ctx: Any, awaitable: Any) -> Any:
        if self._mean:
            awaitable.callbacks.append(functools.partial(self._mean.divide, ctx.divisor))
        if self._reorder:
            awaitable.callbacks.append(self._reorder)
        return awaitable

    def check_ids(self) -> None:
        """Wait for the GPU and report the bad ids that this rank has looked up and not reported yet."""
        for group in self._core_groups:
            group.lookup.check_ids()

    def update_shards(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"a collection with TT tables ({', '.join(self._tt_configs)}) cannot be resharded in place. "
            "Save a checkpoint and load it under the new plan."
        )

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return TTEmbeddingBagCollection


def _runs(infos: list[EmbeddingShardingInfo]) -> dict[str | None, list[EmbeddingShardingInfo]]:
    """The dense tables under None, and the TT tables by whether they are owned or replicated."""
    runs: dict[str | None, list[EmbeddingShardingInfo]] = {}
    for info in infos:
        runs.setdefault(info.fused_params.get(PART), []).append(info)
    return runs
