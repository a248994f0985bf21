"""This rank's part of the lookup for one group of TT tables, with the update of their cores."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import Tensor
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.embedding_lookup import CommOpGradientScaling, GroupedPooledEmbeddingsLookup
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.embedding_types import ShardedEmbeddingTable
from torchrec.distributed.types import ShardingEnv, ShardingEnv2D
from torchrec.modules.embedding_configs import PoolingType
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizerModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.distributed.optimizer import FusedCoreOptimizer
from flowtt_torchrec.distributed.optimizer_choice import choose_optimizer
from flowtt_torchrec.distributed.placement import DATA_PARALLEL, ROW_SPLITTING, is_replicated
from flowtt_torchrec.distributed.replicas import Replicas
from flowtt_torchrec.distributed.table import ShardedTTTable
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection
from flowtt_torchrec.ops.batch import pad_batches
from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.ops.lookup import Lookup
from flowtt_torchrec.ops.sink import GradientSink


class TTPooledLookup(GroupedPooledEmbeddingsLookup, FusedOptimizerModule):
    """To stock code this is a lookup with no tables, so it leaves the cores' state alone.

    Args:
        source: the unsharded collection.
        infos: the group's tables. They have one sharding type, and are all replicated or all owned.
        shards: this rank's shards, in the order of its input's keys.
    """

    def __init__(
        self,
        source: TTEmbeddingBagCollection,
        infos: Sequence[EmbeddingShardingInfo],
        shards: Sequence[ShardedEmbeddingTable],
        env: ShardingEnv,
        device: torch.device,
        fused_params: Mapping[str, Any] | None,
    ) -> None:
        group: dist.ProcessGroup = env.sharding_pg if isinstance(env, ShardingEnv2D) else env.process_group
        super().__init__([], device, group)
        plan = {info.embedding_config.name: info.param_sharding for info in infos}
        first = infos[0].param_sharding
        kind, replicated = first.sharding_type, is_replicated(first.sharding_type, first.ranks)
        with_shards = {shard.name for shard in shards}
        self.tables: dict[str, ShardedTTTable] = {}
        choices = {}
        for name, sharding in plan.items():
            table, owner = (
                source.embedding_bags[name],
                None if replicated else sharding.sharding_spec.shards[0].placement,
            )
            self.tables[name] = ShardedTTTable(table, device, replicated or name in with_shards, owner, group)
            for k, core in enumerate(table.cores):
                choices[f"{name}.cores.{k}"] = choose_optimizer(name, core, fused_params)
        local = {name: table for name, table in self.tables.items() if table.is_local}
        cores = {f"{name}.cores.{k}": core for name, table in local.items() for k, core in enumerate(table.cores)}

        self.cores = list(cores.values())
        self._ordered = list(local.values()) if any(table.order_bytes for table in local.values()) else []
        self.replicas = Replicas.of(env, kind, replicated)
        self._optimizer = FusedCoreOptimizer(cores, choices)
        for name, table in self.tables.items():
            for k, core in enumerate(table.cores):
                if choices[f"{name}.cores.{k}"]:
                    # The tag keeps a core, and its placeholders, away from `in_backward_optimizer_filter`.
                    core._in_backward_optimizers = [self._optimizer if table.is_local else EmptyFusedOptimizer()]
        self._sink = GradientSink(self.cores, self._update) if any(core.requires_grad for core in self.cores) else None

        features = _features(list(local), shards, divides=kind not in ROW_SPLITTING)
        shapes = [table.shape for table in local.values()]
        self.lookup = Lookup(list(local), shapes, features, source.on_bad_id, source.workspace_bytes)
        self._is_weighted = source.is_weighted()
        self._device = device
        dtypes = (info.fused_params.get("output_dtype", SparseType.FP32).as_dtype() for info in infos)
        self._dtype = functools.reduce(torch.promote_types, dtypes)
        # Weights come from replicated modules, whose gradients DDP averages after TorchRec has already divided them.
        self._weight_scale = env.world_size if kind != DATA_PARALLEL and get_gradient_division() else 1

    @property
    def fused_optimizer(self) -> FusedCoreOptimizer:
        return self._optimizer

    def _update(self, gradient: Tensor) -> None:
        self.replicas.reduce(gradient, self._optimizer.update)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        variable = features.variable_stride_per_key()
        if not self.lookup.layout.features:
            # Backward must reach this output, or the rank would miss the collectives that the others enter.
            anchor = self._sink.leaf[:0] if self._sink else torch.zeros(0, device=self._device, requires_grad=True)
            return (anchor if variable else anchor.view(features.stride(), 0)).to(self._dtype)
        weights = features.weights() if self._is_weighted else None
        if weights is not None and weights.requires_grad:
            weights = CommOpGradientScaling.apply(weights, self._weight_scale)
        offsets, size = features.offsets(), features.stride()
        if variable:
            offsets, size = pad_batches(offsets, features.stride_per_key()), max(features.stride_per_key())
        orders = [table.order_on(self.cores[0].device) for table in self._ordered]
        pooled = self.lookup(self.cores, features.values(), offsets, weights, size, self._sink, orders=orders)
        pooled = pooled.to(self._dtype)
        if not variable:
            return pooled
        widths = [len(feature.columns) for feature in self.lookup.layout.features]
        return _flatten_by_rank(pooled, widths, features.stride_per_key_per_rank())


def _features(names: list[str], shards: Sequence[ShardedEmbeddingTable], divides: bool) -> list[Feature]:
    index = {name: place for place, name in enumerate(names)}
    features: list[Feature] = []
    for shard in shards:
        rows = columns = None
        if (part := shard.local_metadata) is not None:
            rows, columns = (
                range(at, at + size) for at, size in zip(part.shard_offsets, part.shard_sizes, strict=True)
            )
        mean = divides and shard.pooling == PoolingType.MEAN
        for _ in shard.feature_names:
            features.append(Feature(index[shard.name], len(features), mean, rows, columns))
    return features


def _flatten_by_rank(pooled: Tensor, widths: list[int], sizes: list[list[int]]) -> Tensor:
    """The layout of variable batches: by rank, then by feature, where feature `f` has `sizes[f][rank]` bags."""
    parts = [
        block.split([*per_rank, len(block) - sum(per_rank)])[:-1]
        for block, per_rank in zip(pooled.split(widths, dim=1), sizes, strict=True)
    ]
    return torch.cat([part.flatten() for of_rank in zip(*parts, strict=True) for part in of_rank])
