"""What happens around a rank's lookup: a stock sharding's distributions, with the repairs that TT tables need."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.dist_data import PooledEmbeddingsReduceScatter
from torchrec.distributed.embedding_sharding import EmbeddingSharding, EmbeddingShardingInfo
from torchrec.distributed.types import Awaitable, QuantizedCommCodecs
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.lookup import ShardLookup
from flowtt_torchrec.distributed.placement import ROW_SPLITTING
from flowtt_torchrec.distributed.settings import TableSettings
from flowtt_torchrec.modules.config import TTConfig
from flowtt_torchrec.ops.batch import FORGIVING, bad_id_message, hashed_ids

# FBGEMM computes a table's row blocks in the ids' own type. From this size on, 32 bits come near to overflowing.
_WIDE_TABLE_ROWS = 2**30


class TTSharding:
    """Delegates to `stock`. It is no subclass, since TorchRec would wrap a data-parallel one's lookup in DDP."""

    def __init__(
        self,
        stock: EmbeddingSharding,
        infos: Sequence[EmbeddingShardingInfo],
        lookup: ShardLookup,
        tt_configs: Mapping[str, TTConfig],
        settings: Mapping[str, TableSettings],
    ) -> None:
        self.stock = stock
        self._infos = infos
        self._lookup = lookup
        self._hashed = {name for name, config in tt_configs.items() if config.tt_hash_ids}
        self._strict = {name for name, own in settings.items() if own.on_bad_id not in FORGIVING}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "stock":
            raise AttributeError(name)
        return getattr(self.stock, name)

    def create_lookup(self, *args: Any, **kwargs: Any) -> ShardLookup:
        return self._lookup

    def create_input_dist(self, device: torch.device | None = None) -> nn.Module:
        input_dist = internals.create_input_dist(self.stock, device)
        if self._infos[0].param_sharding.sharding_type in ROW_SPLITTING:
            configs = [info.embedding_config for info in self._infos]
            by_name = {name: (c.name, c.num_embeddings) for c in configs for name in c.embedding_names}
            tables = [by_name[name] for name in internals.input_names(self.stock)]
            input_dist.register_forward_pre_hook(
                functools.partial(_before_row_split, tables, self._hashed, self._strict)
            )
        return input_dist


@torch.compiler.disable
def _before_row_split(
    tables: list[tuple[str, int]],
    hashed: Collection[str],
    strict: Collection[str],
    _module: nn.Module,
    inputs: tuple[KeyedJaggedTensor],
) -> KeyedJaggedTensor:
    """`tables` has the name and the row count of each key's table.

    The `hashed` tables hash their ids, and the `strict` ones raise for a bad id on a CPU.
    """
    (features,) = inputs
    ids = features.values()
    hashes = any(name in hashed for name, _ in tables)
    if hashes:
        # An id's row decides which rank gets it, so this cannot be left to that rank's kernels.
        parts = zip(tables, ids.long().split(features.length_per_key()), strict=True)
        ids = torch.cat([hashed_ids(part, rows) if name in hashed else part for (name, rows), part in parts])
    if ids.is_cpu:
        # The split keeps a bad id bad but changes its value, so only here can the error quote it.
        for (name, rows), part in zip(tables, ids.long().split(features.length_per_key()), strict=True):
            if name in strict:
                bad = part[(part < 0) | (part >= rows)]
                if len(bad):
                    raise IndexError(bad_id_message(name, rows, int(bad[0])))
    if not hashes and (ids.dtype == torch.int64 or max(rows for _, rows in tables) < _WIDE_TABLE_ROWS):
        return features
    return KeyedJaggedTensor(
        keys=features.keys(),
        values=ids.long(),
        weights=features.weights_or_none(),
        lengths=features.lengths(),
        stride_per_key_per_rank=features.stride_per_key_per_rank() if features.variable_stride_per_key() else None,
    )


class PaddedReduceScatter(nn.Module):
    """A reduce-scatter of unequal parts for gloo, whose collectives take only equal ones.

    It stands in for `PooledEmbeddingsReduceScatter` and for its variable-batch twin.
    """

    def __init__(self, group: dist.ProcessGroup, codecs: QuantizedCommCodecs | None) -> None:
        super().__init__()
        self._rank = group.rank()
        self._equal = PooledEmbeddingsReduceScatter(group, codecs)

    def forward(
        self,
        pooled: Tensor,
        input_splits: list[int] | None = None,
        batch_size_per_rank_per_feature: list[list[int]] | None = None,
        embedding_dims: list[int] | None = None,
    ) -> Awaitable[Tensor]:
        if embedding_dims is None:
            return self._scatter(pooled, input_splits)
        splits = [
            sum(size * dim for size, dim in zip(sizes, embedding_dims, strict=True))
            for sizes in batch_size_per_rank_per_feature or ()
        ]
        result = self._scatter(pooled[:, None], splits)
        result.callbacks.append(torch.flatten)
        return result

    def _scatter(self, rows: Tensor, splits: list[int] | None) -> Awaitable[Tensor]:
        if not splits or len(set(splits)) == 1:
            return self._equal(rows)
        own = splits[self._rank]
        result = self._equal(nn.utils.rnn.pad_sequence(list(rows.split(splits)), batch_first=True).flatten(0, 1))
        result.callbacks.append(lambda part: part[:own])
        return result


class MeanDivision:
    """Mean pooling for tables whose rows are split over ranks: the shards sum, and the sums are divided here.

    Args:
        blocks: the width of each key of the collection's output.
        features: for each of those keys that is to be divided, the input feature whose bag lengths divide it.
    """

    def __init__(self, blocks: Mapping[str, int], features: Mapping[str, str], device: torch.device) -> None:
        self._features = list(features.values())
        column = {key: 1 + place for place, key in enumerate(features)}
        self._columns = torch.tensor(
            [column.get(key, 0) for key, width in blocks.items() for _ in range(width)], device=device
        )

    def lengths(self, batch: KeyedJaggedTensor) -> Tensor:
        """A row per sample: a one, then the features' bag lengths."""
        by_key = dict(zip(batch.keys(), batch.lengths().split(batch.stride_per_key()), strict=True))
        lengths = [by_key[feature] for feature in self._features]
        if batch.variable_stride_per_key():
            keys, inverse = batch.inverse_indices()
            lengths = [each[inverse[keys.index(name)]] for each, name in zip(lengths, self._features, strict=True)]
        return torch.stack([torch.ones_like(lengths[0]), *lengths], dim=1).clamp_(min=1)

    def divide(self, lengths: Tensor, sums: KeyedTensor) -> KeyedTensor:
        values = sums.values() / lengths.index_select(1, self._columns)
        return KeyedTensor(keys=sums.keys(), length_per_key=sums.length_per_key(), values=values)
