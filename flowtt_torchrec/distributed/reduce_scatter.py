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
        if batch_size_per_rank_per_feature and embedding_dims:
            input_splits = [
                sum(size * dim for size, dim in zip(sizes, embedding_dims, strict=True))
                for sizes in batch_size_per_rank_per_feature
            ]
        if not input_splits or len(set(input_splits)) == 1:
            return self._equal(pooled)
        own = input_splits[self._rank]
        padded = torch.nn.utils.rnn.pad_sequence(list(pooled.split(input_splits)), batch_first=True)
        result = self._equal(padded.flatten(0, 1))
        result.callbacks.append(lambda part: part[:own])
        return result
