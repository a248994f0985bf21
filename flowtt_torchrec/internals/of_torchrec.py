"""Every use of a private name of TorchRec."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrec.distributed.batched_embedding_kernel import BatchedDenseEmbedding
from torchrec.distributed.embedding import EmbeddingCollectionSharder, ShardedEmbeddingCollection
from torchrec.distributed.embedding_sharding import EmbeddingSharding, EmbeddingShardingContext
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig, ShardedEmbeddingModule
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder, ShardedEmbeddingBagCollection
from torchrec.distributed.sharding.grid_sharding import GridPooledEmbeddingDist, GridPooledEmbeddingSharding
from torchrec.distributed.sharding.rw_sharding import RwPooledEmbeddingDist
from torchrec.distributed.sharding.twrw_sharding import TwRwPooledEmbeddingDist, TwRwPooledEmbeddingSharding
from torchrec.distributed.types import Shard, ShardedTensor, ShardedTensorMetadata
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.optim.keyed import KeyedOptimizerWrapper, OptimizerWrapper


def wrapped_optimizer(wrapper: OptimizerWrapper | KeyedOptimizerWrapper) -> Optimizer:
    return wrapper._optimizer


# These rules do not count their steps.
_WITHOUT_STEPS = (EmbOptimType.NONE, EmbOptimType.EXACT_SGD, EmbOptimType.EXACT_ADAGRAD, EmbOptimType.LARS_SGD)


def fbgemm_steps(optimizer: Optimizer) -> int | None:
    """The step count of the FBGEMM tables behind `optimizer`. None for other optimizers, and rules that have none."""
    tables: Any = getattr(optimizer, "_emb_module", None)
    if not hasattr(tables, "iter_cpu") or tables.optimizer in _WITHOUT_STEPS:
        return None
    # FBGEMM counts on the host. It reads the count on the device only while that on the host is 0.
    return int(tables.iter_cpu) or int(tables.iter)


def set_fbgemm_steps(optimizer: Any, steps: int) -> None:
    """Unlike `set_optimizer_step`, this also works once the tables have been called."""
    optimizer._emb_module.iter.fill_(steps)
    optimizer._emb_module.iter_cpu.fill_(steps)


# Unsharded collections.


def sequence_arguments(collection: EmbeddingCollection) -> dict[str, Any]:
    """What the stock constructor was given beside tables and device. Each release of TorchRec has added some."""
    names = list(inspect.signature(EmbeddingCollection).parameters)[2:]
    return {name: getattr(collection, f"_{name}") for name in names}


def set_configs(collection: nn.Module, configs: list[Any]) -> None:
    setattr(
        collection,
        "_embedding_bag_configs" if isinstance(collection, EmbeddingBagCollection) else "_embedding_configs",
        configs,
    )


def set_device(collection: EmbeddingBagCollection | EmbeddingCollection, device: torch.device) -> None:
    """TorchRec remembers the device that it was built on, and copies no weights when it shards a meta collection."""
    collection._device = device


def remapper(wrapper: nn.Module) -> Any:
    """The `ManagedCollisionCollection` that turns ids into slots for an unsharded managed-collision collection."""
    return wrapper._managed_collision_collection


def collision_modules(remapper: nn.Module) -> Any:
    """Its module for each table, by name."""
    return remapper._managed_collision_modules


def wrapped_collection(module: nn.Module) -> Any:
    """The collection inside a managed-collision wrapper. None for other modules, even half-built ones."""
    return vars(module).get("_modules", {}).get("_embedding_module")


def remove_forward_hooks(module: nn.Module, kind: type) -> None:
    """Remove the hooks that are instances of `kind`. A copied or unpickled module has no handles for them."""
    for key, hook in list(module._forward_hooks.items()):
        if isinstance(hook, kind):
            del module._forward_hooks[key]


# Sharded collections.

# From TorchRec 1.9 on, this attribute of a collection keeps its data-parallel dense tables out of DDP.
_SKIP_GRAD_SYNC = "_torchrec_data_parallel_skip_grad_sync"


class _UntrackedConfigs(dict[str, Any]):
    """TorchRec looks a sharded collection's configs up by name. Only its delta tracker goes through all of them.

    In two of its modes that is the tracker's only contact with a collection that has no dense table.
    """

    message = ""

    def items(self) -> Any:
        raise ValueError(self.message)

    def __reduce__(self) -> Any:
        return type(self), (dict(self),), vars(self)


class StockSharded(ShardedEmbeddingModule):
    """Public names for the places where a subclass of a stock sharded collection has to step in."""

    # The attributes that hold the tables' modules and their configs.
    _TABLES: str
    _CONFIGS: str

    @property
    def table_modules(self) -> Any:
        """None under a fake process group."""
        return getattr(self, self._TABLES, None)

    def _initialize_torch_state(self, *args: Any, **kwargs: Any) -> None:
        super()._initialize_torch_state(*args, **kwargs)
        self.register_tables()

    def register_tables(self) -> None:
        """Called once `table_modules` exists."""

    def refuse_delta_trackers(self, message: str) -> None:
        """Make TorchRec's delta tracker raise a `ValueError` with `message` when it lists this collection's tables."""
        self._table_name_to_config: dict[str, Any] = _UntrackedConfigs(self._table_name_to_config)
        self._table_name_to_config.message = message

    def reset_stock_tables(self, configs: list[Any]) -> None:
        everything = getattr(self, self._CONFIGS)
        setattr(self, self._CONFIGS, configs)
        try:
            super().reset_parameters()
        finally:
            setattr(self, self._CONFIGS, everything)


class StockShardedSequences(StockSharded, ShardedEmbeddingCollection):
    _TABLES, _CONFIGS = "embeddings", "_embedding_configs"

    def _create_lookups(self) -> None:
        super()._create_lookups()
        for kernel in (module for lookup in self._lookups for module in lookup.modules()):
            if isinstance(kernel, BatchedDenseEmbedding) and kernel.emb_module.weights.is_cpu:
                kernel.forward = functools.partial(_unpooled_rows, kernel)

    def _dedup_indices(self, ctx: Any, splits: list[Any]) -> list[Any]:
        """Leaves the work to the subclass's `deduplicate`."""
        if self._enable_feature_score_weight_accumulation:
            raise ValueError("index deduplication cannot accumulate feature scores in a collection with TT tables")
        distinct = []
        for features, sharding in zip(splits, self._sharding_type_to_sharding.values(), strict=True):
            own, places = self.deduplicate(features, [table.num_features() for table in sharding.embedding_tables()])
            ctx.input_features.append(features)
            ctx.reverse_indices.append(places)
            distinct.append(own)
        return distinct


def _unpooled_rows(kernel: BatchedDenseEmbedding, features: Any) -> Tensor:
    """For data-parallel dense sequence tables on a CPU, where FBGEMM's operator sums each sample's rows."""
    tables = kernel.emb_module.weights.view(-1, kernel._local_cols[0]).split(kernel._local_rows)
    pairs = zip(features.values().split(features.length_per_key()), kernel._feature_table_map, strict=True)
    return torch.cat([nn.functional.embedding(ids, tables[table]) for ids, table in pairs]).float()


class StockShardedBags(StockSharded, ShardedEmbeddingBagCollection):
    _TABLES, _CONFIGS = "embedding_bags", "_embedding_bag_configs"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The subclass divides for mean pooling: the stock division also hits tables that do not pool by mean.
        self._has_mean_pooling_callback = False

    def output_blocks(self) -> dict[str, int]:
        """The width of each key of the output, in order."""
        return dict(zip(self._embedding_names, self._embedding_dims, strict=True))

    def replace_reduce_scatters(self, make: Callable[[dist.ProcessGroup, Any], nn.Module]) -> None:
        """Swap each reduce-scatter, for fixed and variable batches alike, for `make(process_group, codecs)`."""
        for output in self._output_dists:
            if isinstance(output, RwPooledEmbeddingDist):
                output._dist = make(output._pg, output._codecs)
            elif isinstance(output, TwRwPooledEmbeddingDist | GridPooledEmbeddingDist):
                output._create_output_dist_modules(EmbeddingShardingContext(variable_batch_per_feature=True))
                output._intra_dist = output._variable_intra_dist = make(output._intra_pg, output._intra_codecs)


class StockShardedCollisions:
    """Public names for a subclass of a sharded managed-collision collection."""

    _embedding_module: Any
    _managed_collision_collection: Any

    @property
    def collection(self) -> Any:
        return self._embedding_module

    def first_slot(self, table: str) -> int:
        """Of this rank's shard. Evicted slots count from it."""
        return int(self._managed_collision_collection._table_to_offset[table])

    def reset_rows(self, evictions: dict[str, Tensor]) -> None:
        """Give fresh values to the rows of each dense table's evicted slots."""
        super()._evict(evictions)  # type: ignore[misc]

    def _evict(self, evictions: dict[str, Tensor | None]) -> None:
        self.reset_rows({table: slots for table, slots in evictions.items() if slots is not None})


class StockLookup(nn.Module):
    """Beside the stock class: the lookup that `sharding` would make if this rank had only `groups`."""

    def __init__(self, sharding: EmbeddingSharding, groups: list[GroupedEmbeddingConfig]) -> None:
        narrow = copy.copy(sharding)
        narrow._grouped_embedding_configs = groups
        narrow._grouped_embedding_configs_per_rank = {sharding._rank: groups}
        self.__dict__.update(vars(narrow.create_lookup()))


def deduplicates(sharder: EmbeddingCollectionSharder) -> bool:
    return sharder._use_index_dedup


def sharding_order(sharder: EmbeddingBagCollectionSharder) -> list[str] | None:
    return sharder._sharded_module_order_overwrite


def inner_sharder(sharder: Any) -> Any:
    """The one to which the sharder of a feature-processed or managed-collision collection leaves its tables."""
    return getattr(sharder, "_ebc_sharder", None) or getattr(sharder, "_e_sharder", None)


def forward_marks(source: nn.Module, target: nn.Module) -> None:
    setattr(target, _SKIP_GRAD_SYNC, getattr(source, _SKIP_GRAD_SYNC, False))


def local_groups(sharding: EmbeddingSharding) -> list[GroupedEmbeddingConfig]:
    """This rank's shards, in the groups and the order in which their features arrive."""
    return sharding._grouped_embedding_configs_per_rank[sharding._rank]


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
    """A `ShardedTensor`, made without communication."""
    return ShardedTensor._init_from_local_shards_and_global_metadata(shards, metadata, process_group=group)
