"""Every use of a private TorchRec name. Check this file first when a new TorchRec release breaks something."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.embedding_sharding import EmbeddingSharding, EmbeddingShardingContext
from torchrec.distributed.embedding_types import ShardedEmbeddingTable
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, ShardedEmbeddingBagCollection
from torchrec.distributed.sharding.grid_sharding import GridPooledEmbeddingDist, GridPooledEmbeddingSharding
from torchrec.distributed.sharding.rw_sharding import RwPooledEmbeddingDist
from torchrec.distributed.sharding.twrw_sharding import TwRwPooledEmbeddingDist, TwRwPooledEmbeddingSharding
from torchrec.distributed.types import Shard, ShardedTensor, ShardedTensorMetadata
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.optim.keyed import KeyedOptimizerWrapper, OptimizerWrapper

# From TorchRec 1.9 on, this attribute of a collection keeps its data-parallel dense tables out of DDP.
_SKIP_GRAD_SYNC = "_torchrec_data_parallel_skip_grad_sync"


class StockShardedCollection(ShardedEmbeddingBagCollection):
    """The stock sharded collection, with public names for the places where a subclass has to step in."""

    _embedding_bag_configs: list[EmbeddingBagConfig]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The subclass divides for mean pooling: the stock division also hits tables that do not pool by mean.
        self._has_mean_pooling_callback = False

    def _initialize_torch_state(self, skip_registering: bool = False) -> None:
        super()._initialize_torch_state(skip_registering)
        self.register_tables()

    def register_tables(self) -> None:
        """Called once `embedding_bags` exists, which it does not under a fake process group."""

    def reset_stock_tables(self, configs: list[EmbeddingBagConfig]) -> None:
        everything = self._embedding_bag_configs
        self._embedding_bag_configs = configs
        try:
            super().reset_parameters()
        finally:
            self._embedding_bag_configs = everything

    def output_blocks(self) -> Iterator[tuple[str, int]]:
        """The name and width of each key of the output."""
        return zip(self._embedding_names, self._embedding_dims, strict=True)

    def replace_reduce_scatters(self, make: Callable[[dist.ProcessGroup, Any], nn.Module]) -> None:
        """Swap each reduce-scatter, for fixed and variable batches alike, for `make(process_group, codecs)`."""
        for output in self._output_dists:
            if isinstance(output, RwPooledEmbeddingDist):
                output._dist = make(output._pg, output._codecs)
            elif isinstance(output, TwRwPooledEmbeddingDist | GridPooledEmbeddingDist):
                output._create_output_dist_modules(EmbeddingShardingContext(variable_batch_per_feature=True))
                output._intra_dist = output._variable_intra_dist = make(output._intra_pg, output._intra_codecs)


def sharding_order(sharder: EmbeddingBagCollectionSharder) -> list[str] | None:
    order: list[str] | None = sharder._sharded_module_order_overwrite
    return order


def forward_marks(source: nn.Module, target: nn.Module) -> None:
    setattr(target, _SKIP_GRAD_SYNC, getattr(source, _SKIP_GRAD_SYNC, False))


def local_shards(sharding: EmbeddingSharding) -> list[ShardedEmbeddingTable]:
    """This rank's shards, in the order in which their features arrive."""
    groups = sharding._grouped_embedding_configs_per_rank[sharding._rank]
    return [table for group in groups for table in group.embedding_tables]


def input_names(sharding: EmbeddingSharding) -> list[str]:
    """The output key that each input key of a row-splitting sharding contributes to."""
    if isinstance(sharding, GridPooledEmbeddingSharding):
        return list(sharding._embedding_names)
    return list(sharding.embedding_names())


def create_input_dist(sharding: EmbeddingSharding, device: torch.device | None) -> nn.Module:
    """The stock input distribution, with 64-bit block sizes where the stock one would overflow 32 bits."""
    if not isinstance(sharding, TwRwPooledEmbeddingSharding | GridPooledEmbeddingSharding):
        return sharding.create_input_dist(device)
    rows = sharding._get_feature_hash_sizes()
    narrow = copy.copy(sharding)
    narrow._get_feature_hash_sizes = lambda: [1] * len(rows)
    input_dist: Any = narrow.create_input_dist(device)
    blocks = [-(-count // sharding._local_size) for count in rows]
    input_dist._feature_block_sizes_tensor = torch.tensor(blocks, device=input_dist._feature_block_sizes_tensor.device)
    return input_dist


def sharded_tensor(
    shards: list[Shard], metadata: ShardedTensorMetadata, group: dist.ProcessGroup | None
) -> ShardedTensor:
    """Made without communication."""
    return ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata, process_group=group)


def wrapped_optimizer(wrapper: OptimizerWrapper | KeyedOptimizerWrapper) -> torch.optim.Optimizer:
    return wrapper._optimizer
