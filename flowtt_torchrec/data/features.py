"""Turns rows into a model's inputs."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.data.criteo import SPARSE_NAMES
from flowtt_torchrec.data.hashing import uniform

# The shape parameter of the Pareto ids in MLPerf's multi-hot Criteo.
PARETO_SHAPE = 0.25


def dense_features(rows: np.ndarray) -> Tensor:
    """Counts on a signed log scale, with -1 for a missing one."""
    counts = rows["dense"]
    return torch.from_numpy(np.nan_to_num(np.sign(counts) * np.log1p(np.abs(counts)), nan=-1.0))


@dataclass(frozen=True)
class SparseFeatures:
    """Each category becomes its value modulo the table's rows, followed by `bag_size - 1` ids that depend on that."""

    table_rows: tuple[int, ...]
    bag_sizes: tuple[int, ...]
    pareto: bool = False

    def __call__(self, rows: np.ndarray) -> KeyedJaggedTensor:
        ids = rows["sparse"].T.astype(np.int64) % np.array(self.table_rows)[:, None]
        if max(self.bag_sizes) > 1:
            ids = np.concatenate([self._bags(column, first).ravel() for column, first in enumerate(ids)])
        return KeyedJaggedTensor(
            keys=list(SPARSE_NAMES),
            values=torch.from_numpy(ids.ravel()),
            lengths=torch.from_numpy(np.repeat(np.array(self.bag_sizes, np.int32), len(rows))),
            stride=len(rows),
            # Given here, so that TorchRec need not read them back from the GPU.
            length_per_key=[size * len(rows) for size in self.bag_sizes],
        )

    def _bags(self, column: int, first: np.ndarray) -> np.ndarray:
        size, table_rows = self.bag_sizes[column], self.table_rows[column]
        draws = uniform(first[:, None] * size + np.arange(1, size), salt=column)
        others = draws ** (-1 / PARETO_SHAPE) - 1 if self.pareto else draws * table_rows
        return np.column_stack([first, (others % table_rows).astype(np.int64)])
