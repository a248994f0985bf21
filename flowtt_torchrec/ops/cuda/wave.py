"""A wave: tables that go through the kernels together, and the records that describe them on the device."""

import collections
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch, Reports
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.runtime import Gpu
from flowtt_torchrec.ops.hot import buckets_of
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.table import CELL_BITS, Table
from flowtt_torchrec.tt.shape import NUM_CORES, TTShape

# Where the tensors of a `Table` are; 0 for those that it lacks.
ADDRESSES = np.dtype([("cores", np.uint64, NUM_CORES), *((name, np.uint64) for name in Table._fields[1:])])


def bitmap_cells(shape: TTShape) -> int:
    return shape.p[0] * shape.p[1] * -(-shape.p[2] // CELL_BITS)


def coarse_words(shape: TTShape) -> int:
    """The words of a bitmap with a bit for each cell, in which every slice starts a word."""
    return shape.p[1] * -(-(bitmap_cells(shape) // shape.p[1]) // CELL_BITS)


def _hot_records(layout: Layout, tables: Sequence[int]) -> np.ndarray:
    records, ballots = (structs.HotRecord * len(tables))(), 0
    for record, table in zip(records, tables, strict=True):
        if (place := layout.hot_place.get(table)) is not None:
            record.slots, record.width = layout.hot_rows[table], layout.shapes[table].dim
            record.buckets, record.rate, record.first_ballot = buckets_of(record.slots), place, ballots
            record.gradient = layout.gradient_offsets[len(layout.core_shapes) + place]
            record.reciprocal = (2**64 - 1) // record.buckets
            record.ways, record.spare = divmod(record.slots, record.buckets)
            ballots += record.buckets + 1
    return np.frombuffer(bytearray(records), np.dtype(structs.HotRecord))


class Wave:
    """`tables` are of one family, or are all read as uncompressed rows, or all have an upkeep."""

    def __init__(self, gpu: Gpu, layout: Layout, tables: Sequence[int]) -> None:
        self._gpu, self._layout, self.tables = gpu, layout, list(tables)
        self._features = [(place, index) for place, table in enumerate(tables) for index in layout.features_of[table]]
        self.num_features = len(self._features)
        records = self._records = np.zeros(len(tables) + 1, np.dtype(structs.TableRecord))
        records["first_feature"][1:] = np.cumsum([len(layout.features_of[table]) for table in tables])
        self.slices = self.prefixes = self.rows = self.cells = self.words = self.slice_cells = 0
        slices = np.ones(len(tables), np.int64)
        if all(table in layout.tt_shapes for table in tables):
            shapes = [layout.tt_shapes[table] for table in tables]
            p = np.array([shape.p for shape in shapes])
            slices, self.slices, self.prefixes = p[:, 1], int(p[:, 1].sum()), int(p[:, 0] @ p[:, 1])
            self.rows, self.cells = sum(math.prod(shape.p) for shape in shapes), sum(map(bitmap_cells, shapes))
            cores = np.array([layout.first_core[table] for table in tables])[:, None] + np.arange(NUM_CORES)
            records["gradient"][:-1] = np.array(layout.gradient_offsets)[cores]
            records["p1"][:-1], records["p2"][:-1], records["p3"][:-1] = p.T
            records["words"][:-1] = -(-p[:, 2] // CELL_BITS)
            records["first_cell"][1:] = np.cumsum(list(map(bitmap_cells, shapes)))  # unused where it overflows
            self.slice_cells = max(bitmap_cells(shape) // shape.p[1] for shape in shapes)
            self.words = sum(map(coarse_words, shapes))
            records["first_word"][1:] = np.cumsum(list(map(coarse_words, shapes)))  # likewise
            records["index"][:-1] = tables
            records["first_slice"][1:] = slices.cumsum()
        self._table_of_slice = gpu.upload(np.arange(len(tables), dtype=np.int32).repeat(slices))
        self._hots = _hot_records(layout, tables) if any(table in layout.hot_place for table in tables) else None
        self._addresses: np.ndarray | None = None
        self._on_device: dict[object, Tensor] = {}
        self._by_keys: dict[tuple[int, ...], np.ndarray] = {}
        self._layers: dict[tuple[int, ...], int] = {}

    def describe(self, call: structs.Call, batch: Batch, addresses: np.ndarray) -> None:
        """Point `call` at this wave, whose tables are at `addresses`."""
        if addresses is not self._addresses:
            self._addresses, own = addresses, addresses[self.tables]
            self._records["core"][:-1] = own["cores"]
            self._upload("tables", self._records)
            self._upload("caches", np.stack([own["cells"], own["rows"]], axis=1))
            if self._hots is not None:
                self._hots["weight"], self._hots["index"] = own["hot_weight"], own["hot_index"]
                self._upload("hots", self._hots)
            for keys in self._by_keys.keys() & self._on_device.keys():
                self._upload_features(keys, addresses)
        if (features := self._on_device.get(batch.keys)) is None:
            features = self._upload_features(batch.keys, addresses)
        call.tables, call.num_tables = self._on_device["tables"].data_ptr(), len(self.tables)
        call.features, call.num_features = features.data_ptr(), self.num_features
        call.table_of_slice, call.num_slices = self._table_of_slice.data_ptr(), self.slices
        call.caches = self._on_device["caches"].data_ptr()
        call.hots = 0 if self._hots is None else self._on_device["hots"].data_ptr()

    def layers(self, batch: Batch) -> int:
        """The most features that read one key: how often the wave can use one id of the batch."""
        if (layers := self._layers.get(batch.keys)) is None:
            layers = self._layers[batch.keys] = int(self._feature_records(batch.keys)["layer"].max()) + 1
        return layers

    def _upload(self, name: object, records: np.ndarray) -> Tensor:
        self._on_device[name] = self._gpu.upload(records.tobytes(), self._on_device.get(name))
        return self._on_device[name]

    def _upload_features(self, keys: tuple[int, ...], addresses: np.ndarray) -> Tensor:
        records = self._feature_records(keys)
        records["order"] = addresses["order"][self.tables][records["table"]]
        return self._upload(keys, records)

    def _feature_records(self, keys: tuple[int, ...]) -> np.ndarray:
        if keys not in self._by_keys:
            readers: collections.Counter[int] = collections.Counter()
            records = (structs.FeatureRecord * self.num_features)()
            for record, (place, index) in zip(records, self._features, strict=True):
                feature = self._layout.features[index]
                record.first_row, record.rows = feature.rows.start, len(feature.rows)
                record.last_row = self._layout.shapes[feature.table].rows - 1
                record.first_column, record.width = feature.columns.start, len(feature.columns)
                record.table, record.key, record.mean = place, keys[feature.key], feature.mean
                record.layer, record.output = readers[record.key], feature.output
                record.report, record.hashed = Reports.FIRST_FEATURE + index, feature.hashed
                readers[record.key] += 1
            self._by_keys[keys] = np.frombuffer(bytearray(records), np.dtype(structs.FeatureRecord))
        return self._by_keys[keys]
