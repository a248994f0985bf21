"""Pools stored tables on the CPU. It serves tables in host memory, and is the twin of cuda/frozen.py."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from flowtt_torchrec.ops.bad_ids import BadIdReports, bad_id_message
from flowtt_torchrec.ops.batch import Batch, bags_of
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.stored import StoredTable, cached_slots
from flowtt_torchrec.ops.torch_backend import rebuild_rows
from flowtt_torchrec.tt.shape import TTShape


class FrozenTorch:
    """Bad ids go to `reports` and contribute zeros, as in the kernels; without `reports` they raise."""

    def __init__(self, layout: Layout, tables: Mapping[int, StoredTable], reports: BadIdReports | None) -> None:
        self._layout, self._tables, self._reports = layout, tables, reports
        self._indices = [index for table in tables for index in layout.features_of[table]]
        self.features = [layout.features[index] for index in self._indices]

    def __call__(self, batch: Batch) -> list[Tensor]:
        """The pooled output of each of `features`."""
        return [self._pool(index, batch) for index in self._indices]

    def _pool(self, index: int, batch: Batch) -> Tensor:
        feature = self._layout.features[index]
        table, (positions, offsets) = self._tables[feature.table], bags_of(batch, feature.key)
        ids, weights = batch.ids[positions].long(), None if batch.weights is None else batch.weights[positions]
        if not len(ids):
            return torch.zeros(batch.size, len(feature.columns), dtype=torch.float32, device="cpu")
        low, high = map(int, ids.aminmax())
        if low < 0 or high >= len(feature.rows):
            if self._reports is None:
                raise IndexError(bad_id_message(self._layout, feature, low if low < 0 else high))
            self._reports.add(index, low if low < 0 else high)
            valid = (ids >= 0) & (ids < len(feature.rows))
            ids, weights = ids * valid, valid.float() if weights is None else weights * valid
        rows = table.rows
        if table.cores or rows is None:
            unique, ids = ids.unique(return_inverse=True)
            rows = rows_of(table, self._layout.shapes[feature.table], unique)
        pooled = embedding_bag(ids, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)
        return pooled.div_(offsets.diff().clamp_(min=1)[:, None]) if feature.mean else pooled


def rows_of(table: StoredTable, shape: TTShape, ids: Tensor) -> Tensor:
    """The rows of a TT table for valid `ids`, from its cache where that has them."""
    rows = torch.empty(len(ids), shape.dim, dtype=torch.float32, device=ids.device)
    missed = torch.ones_like(ids, dtype=torch.bool)
    if table.cells is not None and table.rows is not None:
        slots = cached_slots(table.cells, ids)
        missed = slots < 0
        rows[~missed] = table.rows[slots[~missed], : shape.dim]
    if len(ids := ids[missed]):
        cores = [core.float() for core in table.cores]
        rows[missed] = rebuild_rows(cores, shape, ids if table.order is None else table.order[ids].long())
    return rows
