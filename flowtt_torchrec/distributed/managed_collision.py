"""Shards TorchRec's managed-collision (ZCH) collections when they hold TT tables.

TorchRec resets the row of an evicted slot. Of a TT row, only its hot row is the evicted id's own, and that is dropped.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchrec.distributed.mc_embedding import (
    ManagedCollisionEmbeddingCollectionSharder,
    ShardedManagedCollisionEmbeddingCollection,
)
from torchrec.distributed.mc_embeddingbag import (
    ManagedCollisionEmbeddingBagCollectionSharder,
    ShardedManagedCollisionEmbeddingBagCollection,
)
from torchrec.distributed.mc_modules import ManagedCollisionCollectionSharder
from torchrec.distributed.types import ModuleSharder, ParameterSharding, ShardingEnv, ShardingEnv2D

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.sharding import TTSharding
from flowtt_torchrec.modules.collection import TTCollection, configs_of
from flowtt_torchrec.modules.config import TTConfig


class _Sharded(internals.StockShardedCollisions):
    def reset_rows(self, evictions: dict[str, Tensor]) -> None:
        hot = {name: slots for name, slots in evictions.items() if name in self.collection.tt_configs}
        self.collection.drop_hot_rows({name: slots + self.first_slot(name) for name, slots in hot.items()})
        super().reset_rows({name: slots for name, slots in evictions.items() if name not in hot})

    def input_dist(self, ctx: Any, features: Any) -> Any:
        """The ids are distributed by their collision modules, and not by the collection."""
        self.collection.note_input(ctx, features)
        return super().input_dist(ctx, features)  # type: ignore[misc]


class ShardedTTCollisionBags(_Sharded, ShardedManagedCollisionEmbeddingBagCollection):
    pass


class ShardedTTCollisionSequences(_Sharded, ShardedManagedCollisionEmbeddingCollection):
    pass


class _RemappingSharder(ManagedCollisionCollectionSharder):
    def shard(self, *args: Any, embedding_shardings: list[Any], **kwargs: Any) -> Any:
        stock = [each.stock if isinstance(each, TTSharding) else each for each in embedding_shardings]
        return super().shard(*args, embedding_shardings=stock, **kwargs)


class _Sharder:
    """`inner` shards the collection. One without TT tables is left to the stock class."""

    sharded_class: type[nn.Module]

    def __init__(self, inner: ModuleSharder[Any]) -> None:
        super().__init__(inner, qcomm_codecs_registry=inner.qcomm_codecs_registry)  # type: ignore[call-arg]
        self._inner = inner

    def shard(
        self,
        module: nn.Module,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> Any:
        collection = next((child for child in module.children() if isinstance(child, TTCollection)), None)
        if collection is None:
            return super().shard(module, params, env, device, module_fqn)  # type: ignore[misc]
        for config in configs_of(collection):
            if isinstance(config, TTConfig):
                _check_table(config, env)
        return self.sharded_class(module, params, self._inner, _RemappingSharder(), env, device or torch.device("cuda"))


def _check_table(config: TTConfig, env: ShardingEnv) -> None:
    name = config.name
    if config.tt_hash_ids:
        raise ValueError(f"table {name!r} gets slots from its collision module, so it takes no tt_hash_ids")
    if isinstance(env, ShardingEnv2D):
        raise ValueError(
            f"table {name!r} is a TT table under ZCH, which does not work with 2D parallelism: each sharding group "
            "gives an id another slot, and TT rows cannot be moved to merge them. Use DistributedModelParallel, "
            "or tt_hash_ids=True in place of the collision module."
        )


class TTCollisionBagsSharder(_Sharder, ManagedCollisionEmbeddingBagCollectionSharder):
    sharded_class = ShardedTTCollisionBags


class TTCollisionSequencesSharder(_Sharder, ManagedCollisionEmbeddingCollectionSharder):
    sharded_class = ShardedTTCollisionSequences
