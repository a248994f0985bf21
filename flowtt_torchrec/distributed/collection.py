"""The sharded `TTEmbeddingBagCollection`: TorchRec's own, with another lookup for the TT tables."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.types import ParameterSharding, QuantizedCommCodecs, ShardingEnv, ShardingType
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.embedding_modules import EmbeddingBagCollection, get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from flowtt_torchrec.distributed import internals
from flowtt_torchrec.distributed.lookup import TTPooledLookup
from flowtt_torchrec.distributed.mean import MeanDivision
from flowtt_torchrec.distributed.placement import DATA_PARALLEL, ROW_SPLITTING, is_replicated, logical_sharding
from flowtt_torchrec.distributed.reduce_scatter import PaddedReduceScatter
from flowtt_torchrec.distributed.replicas import Replicas
from flowtt_torchrec.distributed.sharding import TTSharding
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig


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
        self._tt_lookups: list[TTPooledLookup] = []
        self._make_lookup = functools.partial(TTPooledLookup, module, env=env, device=device, fused_params=fused_params)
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
        del self._make_lookup  # It holds the unsharded weights.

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
        for lookup in self._tt_lookups:
            lookup.replicas.broadcast(lookup.cores)
        for config in self._dense_configs:
            if self.module_sharding_plan[config.name].sharding_type == DATA_PARALLEL:
                Replicas.of(env, DATA_PARALLEL, replicated=True).broadcast(
                    [self.embedding_bags[config.name].weight.data]
                )

    def create_grouped_sharding_infos(self, *args: Any, **kwargs: Any) -> dict[str, list[EmbeddingShardingInfo]]:
        groups: dict[str, list[EmbeddingShardingInfo]] = {}
        for kind, infos in super().create_grouped_sharding_infos(*args, **kwargs).items():
            for info in infos:
                key = kind
                if info.embedding_config.name in self._tt_configs:
                    key = f"tt_{'replicated' if is_replicated(kind, info.param_sharding.ranks) else 'owned'}_{kind}"
                groups.setdefault(key, []).append(info)
        return groups

    def create_embedding_bag_sharding(self, infos: list[EmbeddingShardingInfo], *args: Any, **kwargs: Any) -> Any:
        stock = super().create_embedding_bag_sharding(infos, *args, **kwargs)
        if infos[0].embedding_config.name not in self._tt_configs:
            return stock
        self._tt_lookups.append(self._make_lookup(infos, internals.local_shards(stock)))
        return TTSharding(stock, infos, self._tt_lookups[-1])

    def register_tables(self) -> None:
        for lookup in self._tt_lookups:
            self.embedding_bags.update(lookup.tables)

    def reset_parameters(self) -> None:
        self.reset_stock_tables(self._dense_configs)
        for lookup in self._tt_lookups:
            for name, table in lookup.tables.items():
                if table.is_local and not table.cores[0].is_meta:
                    self._tt_configs[name].init_cores(list(table.cores))
            lookup.replicas.broadcast(lookup.cores)

    def input_dist(self, ctx: Any, features: Any) -> Any:
        if self._grid_tables or self._mean:
            batch = maybe_td_to_kjt(features, None)
            if self._grid_tables and batch.variable_stride_per_key():
                raise ValueError(f"grid sharding takes no variable batch per feature; tables: {self._grid_tables}")
            ctx.divisor = self._mean.lengths(batch) if self._mean else None
        return super().input_dist(ctx, features)

    def output_dist(self, ctx: Any, output: Any) -> Any:
        return self._with_mean(ctx, super().output_dist(ctx, output))

    def compute_and_output_dist(self, ctx: Any, input: Any) -> Any:
        return self._with_mean(ctx, super().compute_and_output_dist(ctx, input))

    def _with_mean(self, ctx: Any, awaitable: Any) -> Any:
        if self._mean:
            awaitable.callbacks.append(functools.partial(self._mean.divide, ctx.divisor))
        return awaitable

    def check_ids(self) -> None:
        """Wait for the GPU and report the bad ids that this rank has looked up and not reported yet."""
        for lookup in self._tt_lookups:
            lookup.lookup.check_ids()

    def update_shards(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"a collection with TT tables ({', '.join(self._tt_configs)}) cannot be resharded in place. "
            "Save a checkpoint and load it under the new plan."
        )

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return TTEmbeddingBagCollection
