"""A reduce-scatter of unequal parts for gloo, whose collectives take only equal ones."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.dist_data import PooledEmbeddingsReduceScatter
from torchrec.distributed.types import Awaitable, QuantizedCommCodecs


class PaddedReduceScatter(nn.Module):
    """Stands in for `PooledEmbeddingsReduceScatter` and for its variable-batch twin."""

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
