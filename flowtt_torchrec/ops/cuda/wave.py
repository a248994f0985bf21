"""A wave: tables of one shape that go through the kernels together, and their descriptors on the device."""

import collections
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.runtime import Gpu
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.tt.shape import NUM_CORES, TTShape

CELL_BITS = 32


def bitmap_cells(shape: TTShape) -> int:
    return shape.p[0] * shape.p[1] * -(-shape.p[2] // CELL_BITS)


class Wave:
    def __init__(self, gpu: Gpu, layout: Layout, tables: Sequence[int]) -> None:
        self._gpu, self._layout, self.tables = gpu, layout, tables
        self._features = [(place, index) for place, table in enumerate(tables) for index in layout.features_of[table]]
        self._cores = [[NUM_CORES * table + k for k in range(NUM_CORES)] for table in tables]
        shapes = [layout.shapes[table] for table in tables]
        p = np.array([shape.p for shape in shapes])
        self.slices, self.prefixes = int(p[:, 1].sum()), int(p[:, 0] @ p[:, 1])
        self.rows, self.cells = sum(math.prod(shape.p) for shape in shapes), sum(map(bitmap_cells, shapes))
        self.num_features = len(self._features)

        records = self._records = np.zeros(len(tables) + 1, np.dtype(structs.Table))
        records["gradient"][:-1] = np.array(layout.gradient_offsets)[self._cores]
        records["p1"][:-1], records["p2"][:-1], records["p3"][:-1] = p.T
        records["words"][:-1] = -(-p[:, 2] // CELL_BITS)
        records["first_cell"][1:] = np.cumsum([bitmap_cells(shape) for shape in shapes])  # unused where it overflows
        records["first_slice"][1:] = p[:, 1].cumsum()
        records["first_feature"][1:] = np.cumsum([len(layout.features_of[table]) for table in tables])
        self._table_of_slice = gpu.upload(np.arange(len(tables), dtype=np.int32).repeat(p[:, 1]))
        self._tables = gpu.upload(records.tobytes())
        self._addresses: list[int] | None = None
        self._by_keys: dict[tuple[tuple[int, ...], ...], tuple[Tensor, int]] = {}

    def locate(self, addresses: list[int]) -> None:
        """Tell the device where the cores of the layout are."""
        if addresses is not self._addresses:
            self._records["core"][:-1] = np.array(addresses, np.uint64)[self._cores]
            self._gpu.upload(self._records.tobytes(), self._tables)
            self._addresses = addresses

    def describe(self, call: structs.Call, batch: Batch) -> None:
        """Point `call` at this wave."""
        call.tables, call.num_tables = self._tables.data_ptr(), len(self._cores)
        call.features, call.num_features = self._describe_features(batch)[0].data_ptr(), self.num_features
        call.table_of_slice, call.num_slices = self._table_of_slice.data_ptr(), self.slices

    def layers(self, batch: Batch) -> int:
        """The most features that read one key: how often the wave can use one id of the batch."""
        return self._describe_features(batch)[1]

    def _describe_features(self, batch: Batch) -> tuple[Tensor, int]:
        keys, orders = batch.keys, tuple(0 if order is None else order.data_ptr() for order in batch.orders)
        if known := self._by_keys.get((keys, orders)):
            return known
        readers: collections.Counter[int] = collections.Counter()
        records = (structs.Feature * self.num_features)()
        for record, (place, index) in zip(records, self._features, strict=True):
            feature = self._layout.features[index]
            record.first_row, record.rows = feature.rows.start, len(feature.rows)
            record.order = orders[feature.table] if orders else 0
            record.last_row = self._layout.shapes[feature.table].rows - 1
            record.first_column, record.width = feature.columns.start, len(feature.columns)
            record.table, record.key, record.mean = place, keys[feature.key], feature.mean
            record.layer, record.output, record.report = readers[record.key], feature.output, 1 + index
            readers[record.key] += 1
        self._by_keys[keys, orders] = self._gpu.upload(records), max(readers.values())
        return self._by_keys[keys, orders]
