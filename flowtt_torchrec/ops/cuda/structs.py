"""The records that kernels take. csrc/call.cuh and restage.cu explain the fields."""

import ctypes
from ctypes import c_int, c_int64, c_short, c_uint, c_uint64
from typing import Any

import torch

from flowtt_torchrec.ops.batch import Batch

# The sizes in bytes of the records that only kernels read and write.
CELL, COUNTS, GROUP, CHUNK, TASKS, ROUND, RATE, BALLOT = 8, 16, 8, 32, 16, 12, 16, 16


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class TableRecord(ctypes.Structure):
    _fields_ = (
        ("core", c_uint64 * 3),
        ("gradient", c_int64 * 3),
        *_fields(c_uint, "p1 p2 p3 words first_cell"),
        *_fields(c_int, "first_slice first_feature first_word index"),
        ("unused", c_int * 3),
    )


class FeatureRecord(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "first_row rows order last_row"),
        *_fields(c_int, "table key layer"),
        *_fields(c_short, "mean hashed"),
        *_fields(c_int, "first_column width output report"),
    )


class HotRecord(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "weight index"),
        ("gradient", c_int64),
        *_fields(c_int, "slots buckets width rate"),
        ("first_ballot", c_int64),
        ("reciprocal", c_uint64),
        *_fields(c_int, "ways spare"),
    )


class Call(ctypes.Structure):
    _fields_ = (
        *_fields(c_uint64, "tables features table_of_slice reports ids offsets weights pooled gradient"),
        *_fields(c_uint64, "rates slice_gradients cells slots digits homes coarse fine keys order heads block_sums"),
        *_fields(c_uint64, "counters long_slices counts groups chunks tasks rounds rows tickets"),
        ("pooled_stride", c_int64),
        *_fields(c_int, "num_tables num_features num_slices wide_ids wide_offsets batch_size num_lookups"),
        *_fields(c_int, "first_lookup end_lookup num_keys round_rows num_counters run_chunks chunk_tickets"),
        *_fields(c_int, "pieces checked_bags home_rows"),
        *_fields(c_uint64, "caches hots hot_rates ballots skipped"),
    )


def describe(batch: Batch, pooled: torch.Tensor) -> Call:
    call = Call()
    ids, offsets, weights = batch.ids, batch.offsets, batch.weights
    call.ids, call.wide_ids, call.num_lookups = ids.data_ptr(), ids.dtype == torch.int64, ids.numel()
    call.offsets, call.wide_offsets, call.batch_size = offsets.data_ptr(), offsets.dtype == torch.int64, batch.size
    call.weights = 0 if weights is None else weights.data_ptr()
    call.pooled, call.pooled_stride = pooled.data_ptr(), pooled.stride(0)
    return call


class Restage(ctypes.Structure):
    _fields_ = (("source", Call), *_fields(c_uint64, "ids offsets weights"), *_fields(c_int, "num_keys batch_size"))
