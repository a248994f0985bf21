"""The sharders of the TT collections, and the list of sharders that a job passes to TorchRec."""

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import BaseEmbeddingSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.fused_embeddingbag import FusedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ModuleSharder, ParameterSharding, QuantizedCommCodecs, ShardingEnv
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.collection import ShardedTTEmbeddingBagCollection, ShardedTTEmbeddingCollection
from flowtt_torchrec.distributed.managed_collision import TTCollisionBagsSharder, TTCollisionSequencesSharder
from flowtt_torchrec.distributed.offers import ShardableParameters, offered_types
from flowtt_torchrec.distributed.placement import proxy_parameter
from flowtt_torchrec.modules.collection import TTCollection, TTEmbeddingBagCollection, TTEmbeddingCollection, tables_of
from flowtt_torchrec.modules.table import TTTable


class TTEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder):
    """Shards a `TTEmbeddingBagCollection`. It takes the arguments of `EmbeddingBagCollectionSharder`.

    Give it those of the sharder that the collection had before `compress`: a stock sharder beside it never sees a TT
    collection. Sharding raises a `ValueError` for an option that only the stock one has.

    Example::

        sharder = TTEmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.1})
        model = DistributedModelParallel(model, sharders=[sharder])
    """

    def shard(
        self,
        module: TTEmbeddingBagCollection,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> Any:
        if not isinstance(module, TTCollection):  # A wrapper's sharder passes on whatever collection it finds.
            return super().shard(module, params, env, device, module_fqn)
        _refuse_lost_options(self, EmbeddingBagCollection)
        codecs = self.qcomm_codecs_registry
        order = internals.sharding_order(self)
        return ShardedTTEmbeddingBagCollection(
            module, params, env, self.fused_params, device, codecs, module_fqn, order
        )

    def shardable_parameters(self, module: TTEmbeddingBagCollection) -> dict[str, nn.Parameter]:
        return _shardable_parameters(module)

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """The CPU is offered the types that the stock sharder keeps for CUDA."""
        device_type = "cuda" if compute_device_type == "cpu" else compute_device_type
        return offered_types(super().sharding_types(device_type))

    @property
    def module_type(self) -> type[TTEmbeddingBagCollection]:
        return TTEmbeddingBagCollection

    @property
    def sharded_module_type(self) -> type[ShardedTTEmbeddingBagCollection]:
        return ShardedTTEmbeddingBagCollection


class TTEmbeddingCollectionSharder(EmbeddingCollectionSharder):
    """Shards a `TTEmbeddingCollection`. It takes the arguments of `EmbeddingCollectionSharder`.

    As with `TTEmbeddingBagCollectionSharder`, give it those of the sharder that the collection had before `compress`.

    Example::

        sharder = TTEmbeddingCollectionSharder(fused_params={"learning_rate": 0.1}, use_index_dedup=True)
        model = DistributedModelParallel(model, sharders=[sharder])
    """

    def shard(
        self,
        module: TTEmbeddingCollection,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> Any:
        if not isinstance(module, TTCollection):
            return super().shard(module, params, env, device, module_fqn)
        _refuse_lost_options(self, EmbeddingCollection)
        codecs = self.qcomm_codecs_registry
        dedup = internals.deduplicates(self)
        return ShardedTTEmbeddingCollection(module, params, env, self.fused_params, device, codecs, dedup, module_fqn)

    def shardable_parameters(self, module: TTEmbeddingCollection) -> dict[str, nn.Parameter]:
        return _shardable_parameters(module)

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return offered_types(super().sharding_types(compute_device_type))

    @property
    def module_type(self) -> type[TTEmbeddingCollection]:
        return TTEmbeddingCollection

    @property
    def sharded_module_type(self) -> type[ShardedTTEmbeddingCollection]:
        return ShardedTTEmbeddingCollection


def _refuse_lost_options(sharder: Any, stock_type: type[nn.Module]) -> None:
    """Raise if the job gives an option to its stock sharder, which had the collection before, and not to `sharder`.

    TorchRec tells a sharder nothing of the others, but keeps them all in a dict by the type that each one shards.
    """
    own = _options_of(sharder)
    if None not in own.values():
        return
    for holder in gc.get_referrers(sharder):
        if type(holder) is not dict or not isinstance(holder.get(stock_type), BaseEmbeddingSharder):
            continue
        for name, value in _options_of(holder[stock_type]).items():
            if value and own.get(name) is None:
                raise ValueError(
                    f"the job's {type(holder[stock_type]).__name__} has {name}, but never sees a TT collection. Give "
                    f"the TT sharder the same, or an empty value: {type(sharder).__name__}({name}=...)"
                )


def _options_of(sharder: BaseEmbeddingSharder) -> dict[str, Any]:
    """Those that change results, by the name of their argument."""
    options = {"fused_params": sharder.fused_params, "qcomm_codecs_registry": sharder.qcomm_codecs_registry}
    if isinstance(sharder, EmbeddingBagCollectionSharder):
        options["sharded_module_order_overwrite"] = internals.sharding_order(sharder)
    return options


def _shardable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    tables = tables_of(module)
    parameters = {
        name: proxy_parameter(table) if isinstance(table, TTTable) else table.weight for name, table in tables.items()
    }
    with_hot_rows = {name for name, table in tables.items() if isinstance(table, TTTable) and table.hot_rows}
    return ShardableParameters(parameters, with_hot_rows)


def with_tt_sharders(sharders: Sequence[ModuleSharder[nn.Module]]) -> list[ModuleSharder[nn.Module]]:
    """The job's sharders, and for each stock one what shards the same module once it has TT tables.

    A subclass of a stock sharder gets none, since what it overrides would be lost.
    """
    by_module = {sharder.module_type: sharder for sharder in sharders}
    for sharder in list(by_module.values()):
        own = _tt_sharder_like(sharder)
        if own is not None:
            by_module.setdefault(own.module_type, own)
        inner = _tt_sharder_like(internals.inner_sharder(sharder))
        if inner is None:
            continue
        if type(sharder) is FeatureProcessedEmbeddingBagCollectionSharder:
            by_module[sharder.module_type] = type(sharder)(inner, sharder.qcomm_codecs_registry)
        elif type(sharder) is ManagedCollisionEmbeddingBagCollectionSharder:
            by_module[sharder.module_type] = TTCollisionBagsSharder(inner)
        elif type(sharder) is ManagedCollisionEmbeddingCollectionSharder:
            by_module[sharder.module_type] = TTCollisionSequencesSharder(inner)
    return list(by_module.values())


def _tt_sharder_like(sharder: Any) -> Any:
    """None unless `sharder` is the stock one of a plain collection."""
    if type(sharder) is EmbeddingBagCollectionSharder:
        return TTEmbeddingBagCollectionSharder(**_options_of(sharder))
    if type(sharder) is EmbeddingCollectionSharder:
        return TTEmbeddingCollectionSharder(**_options_of(sharder), use_index_dedup=internals.deduplicates(sharder))
    return None


def get_default_sharders(
    fused_params: dict[str, Any] | None = None, qcomm_codecs_registry: dict[str, QuantizedCommCodecs] | None = None
) -> list[ModuleSharder[nn.Module]]:
    """TorchRec's default sharders, with those of the TT collections. Those of its wrappers take TT collections too.

    Args:
        fused_params: FBGEMM's options, such as `optimizer` and `learning_rate`, for all TT and dense tables that train.
        qcomm_codecs_registry: how their outputs are quantized between ranks.

    Example::

        sharders = get_default_sharders(fused_params={"learning_rate": 0.1})
        model = DistributedModelParallel(model, plan=planner.collective_plan(model, sharders), sharders=sharders)
    """
    codecs = {"qcomm_codecs_registry": qcomm_codecs_registry}
    options = {"fused_params": fused_params, **codecs}
    bags = TTEmbeddingBagCollectionSharder(**options)
    sequences = TTEmbeddingCollectionSharder(**options)
    given = [
        FeatureProcessedEmbeddingBagCollectionSharder(bags, **codecs),
        FusedEmbeddingBagCollectionSharder(**codecs),
        TTCollisionBagsSharder(bags),
        TTCollisionSequencesSharder(sequences),
    ]
    by_module = {sharder.module_type: sharder for sharder in given}

    def with_options(stock: ModuleSharder[nn.Module]) -> ModuleSharder[nn.Module]:
        if stock.module_type in by_module:
            return by_module[stock.module_type]
        return type(stock)(**options) if isinstance(stock, BaseEmbeddingSharder) else stock

    return [*map(with_options, sharding_plan.get_default_sharders()), sequences, bags]
