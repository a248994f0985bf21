"""The sharder of `TTEmbeddingBagCollection`."""

import torch
from torch import nn
from torchrec.distributed import sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ModuleSharder, ParameterSharding, ShardingEnv

from flowtt_torchrec.distributed import internals
from flowtt_torchrec.distributed.collection import ShardedTTEmbeddingBagCollection
from flowtt_torchrec.distributed.placement import proxy_parameter
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection
from flowtt_torchrec.modules.table import TTTable


class TTEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder):
    """Shards a `TTEmbeddingBagCollection`. It takes the arguments of `EmbeddingBagCollectionSharder`."""

    def shard(
        self,
        module: TTEmbeddingBagCollection,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedTTEmbeddingBagCollection:
        codecs, order = self.qcomm_codecs_registry, internals.sharding_order(self)
        return ShardedTTEmbeddingBagCollection(
            module, params, env, self.fused_params, device, codecs, module_fqn, order
        )

    def shardable_parameters(self, module: TTEmbeddingBagCollection) -> dict[str, nn.Parameter]:
        return {
            name: proxy_parameter(table) if isinstance(table, TTTable) else table.weight
            for name, table in module.embedding_bags.items()
        }

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """The CPU is offered the types that the stock sharder keeps for CUDA."""
        return super().sharding_types("cuda" if compute_device_type == "cpu" else compute_device_type)

    @property
    def module_type(self) -> type[TTEmbeddingBagCollection]:
        return TTEmbeddingBagCollection

    @property
    def sharded_module_type(self) -> type[ShardedTTEmbeddingBagCollection]:
        return ShardedTTEmbeddingBagCollection


def get_default_sharders() -> list[ModuleSharder[nn.Module]]:
    """TorchRec's default sharders and `TTEmbeddingBagCollectionSharder`."""
    return [*sharding_plan.get_default_sharders(), TTEmbeddingBagCollectionSharder()]
