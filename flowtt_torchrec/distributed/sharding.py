"""A stock sharding with a TT lookup in place of FBGEMM's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torchrec.distributed.embedding_sharding import EmbeddingSharding, EmbeddingShardingInfo
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.distributed import internals
from flowtt_torchrec.distributed.lookup import TTPooledLookup
from flowtt_torchrec.distributed.placement import ROW_SPLITTING

# FBGEMM computes a table's row blocks in the ids' own type. From this size on, 32 bits come near to overflowing.
_WIDE_TABLE_ROWS = 2**30


class TTSharding:
    """Delegates to `stock`. It is no subclass, since TorchRec would wrap a data-parallel one's lookup in DDP."""

    def __init__(
        self, stock: EmbeddingSharding, infos: Sequence[EmbeddingShardingInfo], lookup: TTPooledLookup
    ) -> None:
        self._stock, self._infos, self._lookup = stock, infos, lookup

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stock, name)

    def create_lookup(self, *args: Any, **kwargs: Any) -> TTPooledLookup:
        return self._lookup

    def create_input_dist(self, device: torch.device | None = None) -> nn.Module:
        input_dist = internals.create_input_dist(self._stock, device)
        if self._infos[0].param_sharding.sharding_type in ROW_SPLITTING:
            configs = [info.embedding_config for info in self._infos]
            by_name = {name: (c.name, c.num_embeddings) for c in configs for name in c.embedding_names}
            tables = [by_name[name] for name in internals.input_names(self._stock)]
            input_dist.register_forward_pre_hook(functools.partial(_before_row_split, tables))
        return input_dist


def _before_row_split(
    tables: list[tuple[str, int]], _module: nn.Module, inputs: tuple[KeyedJaggedTensor]
) -> KeyedJaggedTensor:
    """`tables` has the name and the row count of each key's table."""
    (features,) = inputs
    ids = features.values()
    if ids.is_cpu:
        # The split keeps a bad id bad but changes its value, so only here can the error quote it.
        for (name, rows), part in zip(tables, ids.long().split(features.length_per_key()), strict=True):
            if len(bad := part[(part < 0) | (part >= rows)]):
                raise IndexError(f"table {name!r}: id {int(bad[0])} is out of range; valid ids are 0 to {rows - 1}")
    if ids.dtype == torch.int64 or max(rows for _, rows in tables) < _WIDE_TABLE_ROWS:
        return features
    return KeyedJaggedTensor(
        keys=features.keys(),
        values=ids.long(),
        weights=features.weights_or_none(),
        lengths=features.lengths(),
        stride_per_key_per_rank=features.stride_per_key_per_rank() if features.variable_stride_per_key() else None,
    )
