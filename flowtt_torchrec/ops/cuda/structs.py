"""The records that kernels take. The header that each one names explains its fields."""

import ctypes
from ctypes import c_bool, c_int, c_int64, c_short, c_uint, c_uint64
from typing import Any

import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import MAX_LOOKUPS, Batch

# The sizes in bytes of the records that only kernels read and write.
CELL = GROUP = SLICE = TASK_COUNTS = TABLE_START = LATER_WINDOW = TASK_SOURCE = 8
COUNTS = RATE = BALLOT = 16
TASK = BOUNDARY = TOTALS = STRETCH = 32
TARGET = 64
TILE = 96


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


def _addresses(names: str) -> list[tuple[str, Any]]:
    return _fields(c_uint64, names)


def assign(record: ctypes.Structure, values: ctypes.Structure) -> None:
    """Copy `values` into a record of the same kind."""
    memoryview(record).cast("B")[:] = bytes(values)


class Range(ctypes.Structure):
    """common/types.cuh"""

    _fields_ = _fields(c_int, "begin end")


class TableRecord(ctypes.Structure):
    """common/wave.cuh"""

    _fields_ = (
        ("core", c_uint64 * 3),
        ("gradient", c_int64 * 3),
        *_fields(c_uint, "p2 p2_reciprocal p3 p3_reciprocal"),
        ("by_p2", c_uint * 2),
        ("by_p3", c_uint * 2),
        *_fields(c_uint, "p1 prefix_cells"),
        *_fields(c_int, "index first_feature first_slice"),
        *_fields(c_uint, "first_cell first_coarse_cell first_a first_d"),
        ("unused", c_int * 3),
    )


class FeatureRecord(ctypes.Structure):
    """common/wave.cuh"""

    _fields_ = (
        *_fields(c_int64, "first_row rows order"),
        ("last_row", ctypes.c_uint32),
        *_fields(c_int, "padding table key layer"),
        ("mean", c_short),
        *_fields(c_bool, "hashed short_order"),
        *_fields(c_int, "first_column width output report"),
    )


class HotRecord(ctypes.Structure):
    """common/wave.cuh"""

    _fields_ = (
        *_addresses("weight index"),
        ("gradient", c_int64),
        *_fields(c_int, "slots buckets width rate"),
        ("first_ballot", c_int64),
        ("reciprocal", c_uint64),
        *_fields(c_int, "ways spare"),
        *_addresses("codes unused"),
    )


class WaveRecord(ctypes.Structure):
    """common/wave.cuh"""

    _fields_ = (
        *_addresses("tables features caches hots"),
        *_fields(c_int, "num_tables num_features num_slices unused"),
    )


class BatchRecord(ctypes.Structure):
    """common/batch.cuh"""

    _fields_ = (
        *_addresses("ids offsets weights"),
        *_fields(c_int, "wide_ids wide_offsets size num_bags num_lookups span_begin span_end unused"),
    )

    def describe(self, batch: Batch) -> "BatchRecord":
        """Fill in all but the span."""
        ids, offsets, weights, self.size, _ = batch
        self.ids = ids.data_ptr()
        self.offsets = offsets.data_ptr()
        self.weights = 0 if weights is None else weights.data_ptr()
        self.wide_ids = ids.dtype == torch.int64
        self.wide_offsets = offsets.dtype == torch.int64
        self.num_bags = offsets.numel() - 1
        self.num_lookups = ids.numel()
        return self


def describe_batch(batch: Batch) -> BatchRecord:
    """The whole of `batch`."""
    return BatchRecord(span_end=MAX_LOOKUPS).describe(batch)


class Output(ctypes.Structure):
    """common/batch.cuh"""

    _fields_ = (("values", c_uint64), ("stride", c_int64))


def describe_output(values: Tensor) -> Output:
    return Output(values.data_ptr(), values.stride(0))


class ReportsRecord(ctypes.Structure):
    """common/batch.cuh"""

    _fields_ = (("entries", c_uint64), *_fields(c_int, "checks_offsets unused"))


class UniqueRows(ctypes.Structure):
    """common/grouping.cuh"""

    _fields_ = _addresses("cells digits slots homes counts groups")


class Schedule(ctypes.Structure):
    """common/grouping.cuh"""

    _fields_ = (
        *_addresses("totals round_starts boundaries table_starts feature_starts forward_tasks backward_tasks"),
        *_addresses("tile_owners shared_slices notice"),
        ("buffer_rows", c_int),
        ("serial", c_uint),
    )


class Counters(ctypes.Structure):
    """group/lookups.cuh"""

    _fields_ = _addresses("offsets_fall finished_blocks block_sums")


class WorkSizes(ctypes.Structure):
    """group/schedule.cuh"""

    _fields_ = _fields(c_int, "forward_task backward_task backward_blocks max_shared_slices")


class Pieces(ctypes.Structure):
    """group/bitmap.cu"""

    _fields_ = (("counts", c_uint64), *_fields(c_int, "per_slice unused"))


class Levels(ctypes.Structure):
    """group/sparse.cu"""

    _fields_ = _addresses("coarse fine keys groups")


class Sorted(ctypes.Structure):
    """group/sort.cu"""

    _fields_ = (*_addresses("keys lookups counts"), *_fields(c_int, "size unused"))


class Tiles(ctypes.Structure):
    """tiles/records.cuh"""

    _fields_ = (
        *_addresses("records row_words run_starts rows"),
        *_fields(c_int, "wide_rows described_rounds wanted_runs unused"),
    )


class Addends(ctypes.Structure):
    """hot/addends.cuh"""

    _fields_ = _addresses("codes units")


class PackedCores(ctypes.Structure):
    """tiles/pack.cuh"""

    _fields_ = _addresses("a d")


class GraphInput(ctypes.Structure):
    """forward/restage.cu"""

    _fields_ = (*_addresses("ids offsets weights"), *_fields(c_int, "num_keys batch_size"))


class UpdateRecord(ctypes.Structure):
    """backward/step.cuh"""

    _fields_ = _addresses("gradient rates hot_rates row_rules skipped")


class GradientBuffers(ctypes.Structure):
    """backward/core_gradients.cuh"""

    _fields_ = _addresses("targets last_cores shared_slices rows")


class Buckets(ctypes.Structure):
    """backward/row_gradients.cu"""

    _fields_ = (
        *_addresses("stretches totals later_windows sources starts entries scales"),
        *_fields(c_int, "keys min_slots window stretch_tasks"),
    )
