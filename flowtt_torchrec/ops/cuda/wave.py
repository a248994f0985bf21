"""A wave: tables that go through the kernels together, and the records that describe them on the device."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch, Reports
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.addresses import Addresses
from flowtt_torchrec.ops.cuda.runtime import Gpu
from flowtt_torchrec.ops.cuda.tiling import ceil_div
from flowtt_torchrec.ops.hot import buckets_of
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.table import CELL_BITS
from flowtt_torchrec.tt.shape import NUM_CORES, TTShape

# The bytes of a `Cache` of csrc/common/wave.cuh.
_CACHE_BYTES = 16


def bitmap_cells(shape: TTShape) -> int:
    return shape.p[0] * shape.p[1] * ceil_div(shape.p[2], CELL_BITS)


def coarse_cells(shape: TTShape) -> int:
    """The cells of a bitmap with a bit for each of `bitmap_cells`, in which every slice starts a cell."""
    return shape.p[1] * ceil_div(bitmap_cells(shape) // shape.p[1], CELL_BITS)


class Extent(NamedTuple):
    """How much some TT tables have, all together."""

    first_matrices: int = 0
    slices: int = 0
    last_matrices: int = 0
    prefixes: int = 0
    rows: int = 0
    cells: int = 0
    coarse_cells: int = 0

    @classmethod
    def of(cls, shape: TTShape) -> "Extent":
        p1, p2, p3 = shape.p
        return cls(p1, p2, p3, p1 * p2, math.prod(shape.p), bitmap_cells(shape), coarse_cells(shape))

    def plus(self, other: "Extent") -> "Extent":
        return Extent(*(own + more for own, more in zip(self, other, strict=True)))


class Described(NamedTuple):
    """A wave on the device. `record` is valid for as long as `memory` is held."""

    record: structs.WaveRecord
    memory: Tensor


class Wave:
    """`tables` are of one family, or are all read as uncompressed rows, or all have an upkeep."""

    def __init__(self, gpu: Gpu, layout: Layout, tables: Sequence[int]) -> None:
        self._gpu = gpu
        self._layout = layout
        self.tables = list(tables)
        self._features = [(place, index) for place, table in enumerate(tables) for index in layout.features_of[table]]
        self.num_features = len(self._features)
        self._records, self.extent = _table_records(layout, tables)
        self._hots = _hot_records(layout, tables)
        shapes = [layout.tt_shapes[table] for table in tables if table in layout.tt_shapes]
        self.max_slice_cells = max((bitmap_cells(shape) // shape.p[1] for shape in shapes), default=0)
        self._by_keys: dict[tuple[int, ...], np.ndarray] = {}
        self._last_among: tuple[tuple[int, ...], tuple[int, ...]] = (), ()
        self._layers: dict[tuple[int, ...], int] = {}

    def describe(self, batch: Batch, addresses: Addresses) -> Described:
        """Bring this wave's records to the device, for the keys of `batch` and the tables at `addresses`.

        Records on the device never change, so calls on any streams, and CUDA graphs, cannot disturb each other. Those
        of tables that stay are copied once. Those of other tables are kept until the tables move, in a copy for each
        stream, since the allocator reuses freed memory after the work of only one stream.

        Two kinds of call on such tables get a temporary copy. An operator must leave nothing in its graph's memory
        pool, and a captured call would still read a kept copy once that has been freed.
        """
        if addresses.stays:
            return self._kept(batch.keys, addresses, stream=None)
        if addresses.in_operator or self._gpu.is_capturing():
            return self._copied(batch.keys, addresses)
        return self._kept(batch.keys, addresses, self._gpu.stream_handle())

    def among(self, tables: tuple[int, ...]) -> tuple[int, ...]:
        """Those of `tables` that it has. A step asks for the same again and again."""
        if tables is not self._last_among[0]:
            self._last_among = tables, tuple(sorted(set(self.tables).intersection(tables)))
        return self._last_among[1]

    def layers(self, batch: Batch) -> int:
        """The most features that read one key: how often the wave can use one id of the batch."""
        if batch.keys not in self._layers:
            self._layers[batch.keys] = int(self._feature_records(batch.keys)["layer"].max()) + 1
        return self._layers[batch.keys]

    def _kept(self, keys: tuple[int, ...], addresses: Addresses, stream: int | None) -> Described:
        key = self, keys, stream
        described = addresses.on_device.get(key)
        if described is None:
            described = self._copied(keys, addresses)
            # A captured copy has not been made yet.
            if not self._gpu.is_capturing():
                addresses.on_device[key] = described
        return described

    def _copied(self, keys: tuple[int, ...], addresses: Addresses) -> Described:
        key = self, keys
        if key not in addresses.on_host:
            addresses.on_host[key] = self._on_host(keys, addresses)
        memory = self._gpu.to_device(addresses.on_host[key])
        tables = memory.data_ptr()
        features = tables + self._records.nbytes
        caches = features + self._by_keys[keys].nbytes
        hots = caches + _CACHE_BYTES * len(self.tables) if len(self._hots) else 0
        sizes = len(self.tables), self.num_features, self.extent.slices
        return Described(structs.WaveRecord(tables, features, caches, hots, *sizes), memory)

    def _on_host(self, keys: tuple[int, ...], addresses: Addresses) -> Tensor:
        """The tables, features, caches and hot rows, one after another."""
        own = addresses.by_table[self.tables]
        tables = self._records.copy()
        tables["core"][:-1] = own["cores"]
        features = self._feature_records(keys).copy()
        features["order"] = own["order"][features["table"]]
        features["short_order"] = addresses.has_short_order[self.tables][features["table"]]
        caches = np.stack([own["cells"], own["rows"]], axis=1)
        hots = self._hots.copy()
        if len(hots):
            hots["weight"] = own["hot_weight"]
            hots["index"] = own["hot_index"]
            hots["codes"] = own["hot_codes"]
        joined = bytearray().join(part.tobytes() for part in (tables, features, caches, hots))
        return self._gpu.pinned(torch.frombuffer(joined, dtype=torch.uint8))

    def _feature_records(self, keys: tuple[int, ...]) -> np.ndarray:
        if keys not in self._by_keys:
            readers: collections.Counter[int] = collections.Counter()
            records = []
            for place, index in self._features:
                feature = self._layout.features[index]
                key = keys[feature.key]
                record = structs.FeatureRecord(
                    first_row=feature.rows.start,
                    rows=len(feature.rows),
                    last_row=self._layout.shapes[feature.table].rows - 1,
                    padding=-1 if feature.padding is None else feature.padding,
                    table=place,
                    key=key,
                    layer=readers[key],
                    mean=feature.mean,
                    hashed=feature.hashed,
                    first_column=feature.columns.start,
                    width=len(feature.columns),
                    output=feature.output,
                    report=Reports.FIRST_FEATURE + index,
                )
                records.append(record)
                readers[key] += 1
            self._by_keys[keys] = _as_array(structs.FeatureRecord, records)
        return self._by_keys[keys]


def _as_array(kind: type, records: Sequence[object]) -> np.ndarray:
    return np.frombuffer(bytearray().join(map(bytes, records)), np.dtype(kind))  # type: ignore[arg-type]


def _exact_divisor(divisor: int) -> tuple[int, int]:
    """The multiplier and the shift of an `ExactDivisor` of csrc/common/types.cuh.

    Rounding the multiplier up adds less than `number / 2^shift` to a quotient, which is below `1 / divisor`.
    """
    shift = 31 + (divisor - 1).bit_length()
    return ceil_div(2**shift, divisor), shift


def _table_records(layout: Layout, tables: Sequence[int]) -> tuple[np.ndarray, Extent]:
    """A record for each table and one for the end, still without addresses; and the tables' extent."""
    records = []
    before, features = Extent(), 0

    def next_record() -> structs.TableRecord:
        # The counts of cells wrap around for tables that are too large to be grouped by them.
        return structs.TableRecord(
            first_feature=features,
            first_slice=before.slices,
            first_cell=before.cells,
            first_coarse_cell=before.coarse_cells,
            first_a=before.first_matrices,
            first_d=before.last_matrices,
        )

    for table in tables:
        record = next_record()
        record.index = table
        records.append(record)
        features += len(layout.features_of[table])
        shape = layout.tt_shapes.get(table)
        if shape is None:
            continue
        first_core = layout.first_core[table]
        record.gradient[:] = layout.gradient_offsets[first_core : first_core + NUM_CORES]
        record.p1, record.p2, record.p3 = shape.p
        record.p2_reciprocal = (2**32 - 1) // record.p2
        record.p3_reciprocal = (2**32 - 1) // record.p3
        record.by_p2[:] = _exact_divisor(record.p2)
        record.by_p3[:] = _exact_divisor(record.p3)
        record.prefix_cells = ceil_div(record.p3, CELL_BITS)
        before = before.plus(Extent.of(shape))
    return _as_array(structs.TableRecord, [*records, next_record()]), before


def _hot_records(layout: Layout, tables: Sequence[int]) -> np.ndarray:
    """A record for each table, still without addresses; or none if no table has hot rows."""
    records = [structs.HotRecord() for _ in tables]
    ballots = 0
    for record, table in zip(records, tables, strict=True):
        if table not in layout.hot_place:
            continue
        record.slots = layout.hot_rows[table]
        record.width = layout.hot_shape(table)[1]
        record.buckets = buckets_of(record.slots)
        record.rate = layout.hot_place[table]
        record.gradient = layout.gradient_offsets[layout.hot_parameter(table)]
        record.first_ballot = ballots
        record.reciprocal = (2**64 - 1) // record.buckets
        record.ways, record.spare = divmod(record.slots, record.buckets)
        ballots += record.buckets + 1
    return _as_array(structs.HotRecord, records if ballots else [])
