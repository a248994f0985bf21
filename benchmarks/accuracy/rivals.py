"""Hashing and quotient-remainder tables that fit a given number of floats."""

import math

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor

from benchmarks.accuracy.settings import Settings


def _start(rows: int, table: EmbeddingBagConfig, correlation: float) -> nn.Parameter:
    """Rows with the table's starting deviation, each with `correlation` to the one before it."""
    weight = table.init_fn(torch.empty(rows, table.embedding_dim))
    for row in range(1, rows if correlation else 0):
        weight[row] = correlation * weight[row - 1] + math.sqrt(1 - correlation**2) * weight[row]
    return nn.Parameter(weight)


def _least_divisor(rows: int, dim: int, floats: int, step: int) -> int:
    """Where no quotient-remainder table fits, that of the smallest one."""
    return min(range(step, math.isqrt(rows) + step + 1, step), key=lambda k: max((-(-rows // k) + k) * dim, floats))


class Hashed(nn.Module):
    """Runs of neighbouring ids share a bucket. For ids in random order that is a random hash; it also uses an order."""

    def __init__(self, table: EmbeddingBagConfig, floats: int, settings: Settings) -> None:
        super().__init__()
        rows, buckets, step = table.num_embeddings, floats // table.embedding_dim, settings.run_step
        if step > 1:
            run = -(-rows // (buckets * step)) * step
            buckets = -(-rows // run)
            rows = buckets * run
        self.rows, self.weight = rows, _start(buckets, table, settings.correlation)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """A matrix, and the row of it that each id has."""
        return self.weight, ids * len(self.weight) // self.rows


class QuotientRemainder(nn.Module):
    """A row is the product of a quotient row and a remainder row, with the least divisor that fits.

    The remainder rows start near 1, so that neighbouring ids start alike, as in a TT table's prefix group.
    """

    def __init__(self, table: EmbeddingBagConfig, floats: int, settings: Settings) -> None:
        super().__init__()
        rows, dim = table.num_embeddings, table.embedding_dim
        divisor = _least_divisor(rows, dim, floats, settings.run_step)
        self.quotients = _start(-(-rows // divisor), table, settings.correlation)
        self.remainders = nn.Parameter(1 + 0.1 * torch.randn(divisor, dim))

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return (self.quotients[:, None] * self.remainders).flatten(0, 1), ids


class RivalCollection(nn.Module):
    """As much of `EmbeddingBagCollection` as DLRM needs, with mean pooling."""

    def __init__(self, tables: list[EmbeddingBagConfig], bags: list[nn.Module]) -> None:
        super().__init__()
        self._tables = tables
        self.embedding_bags = nn.ModuleDict({table.name: bag for table, bag in zip(tables, bags, strict=True)})

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._tables

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        keys, blocks = [], []
        for table in self._tables:
            parts = [features[name] for name in table.feature_names]
            weight, rows = self.embedding_bags[table.name](torch.cat([part.values() for part in parts]))
            lengths = torch.cat([part.lengths() for part in parts])
            pooled = nn.functional.embedding_bag(rows, weight, lengths.cumsum(0) - lengths, mode="mean")
            keys += table.feature_names
            blocks += pooled.chunk(len(parts))
        return KeyedTensor(keys, [block.shape[1] for block in blocks], torch.cat(blocks, dim=1))
