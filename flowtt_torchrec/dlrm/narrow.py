"""The sparse part of a DLRM whose large tables have fewer columns than the others."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor


class NarrowSparseArch(nn.Module):
    """In place of TorchRec's `SparseArch`. A trained matrix takes the rows of each of the `narrow` tables to `dim`.

    FBGEMM's rows come in fours, so a narrow table may store more than the `columns` that are read.
    """

    def __init__(self, collection: EmbeddingBagCollection, narrow: Collection[str], columns: int, dim: int) -> None:
        super().__init__()
        self.embedding_bag_collection = collection
        tables = collection.embedding_bag_configs()
        self._table_of = {feature: table.name for table in tables for feature in table.feature_names}
        self._matrix_of = {name: place for place, name in enumerate(narrow)}
        self._columns = columns
        self.matrices = nn.ParameterList(torch.eye(columns, dim) for _ in narrow)

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        """The rows as `[batch, features, dim]`."""
        pooled = self.embedding_bag_collection(features).to_dict()
        parts = []
        for feature, table in self._table_of.items():
            rows = pooled[feature]
            if table in self._matrix_of:
                rows = rows[:, : self._columns] @ self.matrices[self._matrix_of[table]]
            parts.append(rows)
        return torch.stack(parts, dim=1)
