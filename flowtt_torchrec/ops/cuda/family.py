"""A family: the tables that share column factors and ranks, and so share compiled kernels."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import structs, tiling
from flowtt_torchrec.ops.cuda.runtime import Gpu
from flowtt_torchrec.ops.cuda.wave import Wave, bitmap_cells
from flowtt_torchrec.ops.layout import Layout

# The part of the workspace that holds a grouping; the row buffer has the rest.
GROUPING_SHARE = 3 / 8
# Keeps the slots of a wave within 32 bits.
MAX_WAVE_CELLS = 2**25
# A sort has the whole workspace: keys and order, each with the sort's second buffer, and the grouping it leaves.
SORT_BYTES_PER_KEY = 72
MAX_SORT_KEYS = 2**30
# A sort takes about as long as a bitmap of this many cells, plus this many for each lookup.
SORT_FIXED_CELLS, SORT_CELLS_PER_LOOKUP = 8_000_000, 20
# Without grouping, each lookup reads a whole slice B. Up to this many floats in all, that is the faster way.
ONE_HOT_FLOATS = 2**26
# A lane of the one-hot kernel keeps q1 * q3 sums in registers.
ONE_HOT_MAX_SUMS = 64

_SOURCES = {
    "group_bitmap.cu": ("mark_rows", "count_slices", "rank_slices", "schedule"),
    "group_sort.cu": ("write_keys", "flag_heads", "number_rows", "cut_slices"),
    "forward.cu": ("forward", "weight_gradient"),
    "backward.cu": ("backward",),
    "one_hot.cu": ("one_hot",),
}


class Span(NamedTuple):
    """What one launch sequence covers: a wave's lookups at positions from `first` to `end`."""

    wave: Wave
    first: int
    end: int
    sorts: bool


class Kernels(dict[str, Any]):
    """Kernels by name, each compiled when it is first asked for."""

    def __init__(self, gpu: Gpu, sizes: tiling.Tiling) -> None:
        self._gpu, self._sizes = gpu, sizes

    def __missing__(self, name: str) -> Any:
        source = next(source for source, names in _SOURCES.items() if name in names)
        if source.startswith("group"):
            self[name] = self._gpu.kernel(source, name, self._sizes.schedule_constants)
        else:
            shared_bytes = 0 if name == "one_hot" else self._sizes.shared_bytes[name == "backward"]
            self[name] = self._gpu.kernel(source, name, self._sizes.constants, shared_bytes)
        return self[name]


class Family:
    def __init__(self, gpu: Gpu, layout: Layout, tables: Sequence[int], workspace_bytes: int) -> None:
        self.gpu, self._layout, self._tables = gpu, layout, tables
        features = [layout.features[index] for table in tables for index in layout.features_of[table]]
        self._num_features = len(features)
        edges = [edge for feature in features for edge in (feature.output, feature.columns.start, feature.columns.stop)]
        shape = layout.shapes[tables[0]]
        self.tiling = tiling.choose(shape.q, shape.ranks, math.gcd(4, layout.width, *edges), gpu.shared_bytes)
        self.kernels = Kernels(gpu, self.tiling)
        self.grouping_bytes = int(workspace_bytes * GROUPING_SHARE)
        self.row_bytes = 4 * self.tiling.row_stride
        self.max_round_rows = min((workspace_bytes - self.grouping_bytes) // self.row_bytes, MAX_SORT_KEYS)
        self.max_round_rows -= self.max_round_rows % self.tiling.chunk_rows
        self._max_sort_keys = min(workspace_bytes // SORT_BYTES_PER_KEY, MAX_SORT_KEYS)
        self._cells = sum(bitmap_cells(layout.shapes[table]) for table in tables)

    def suits_one_hot(self, batch: Batch) -> bool:
        sizes = self.tiling
        small = self._num_features * batch.size * sizes.r1 * sizes.q2 * sizes.r2 <= ONE_HOT_FLOATS
        return batch.ids.numel() < batch.offsets.numel() and small and sizes.q1 * sizes.q3 <= ONE_HOT_MAX_SUMS

    def spans(self, batch: Batch) -> list[Span]:
        """Cut a batch so that each span fits the workspace: bitmaps by table, a sort by position."""
        lookups = batch.ids.numel()
        if self._cells < SORT_FIXED_CELLS + SORT_CELLS_PER_LOOKUP * lookups and self._bitmap_waves:
            return [Span(wave, 0, lookups, False) for wave in self._bitmap_waves]
        wave = self.whole
        count = -(-lookups // max(self._max_sort_keys // wave.layers(batch), 1))
        return [Span(wave, lookups * i // count, lookups * (i + 1) // count, True) for i in range(count)]

    @functools.cached_property
    def whole(self) -> Wave:
        return Wave(self.gpu, self._layout, self._tables)

    @functools.cached_property
    def _bitmap_waves(self) -> list[Wave]:
        """Empty if some table's bitmap does not fit."""
        runs: list[list[int]] = []
        used = budget = min(self.grouping_bytes, MAX_WAVE_CELLS * structs.CELL)
        for table in self._tables:
            shape = self._layout.shapes[table]
            prefixes, rows = shape.p[0] * shape.p[1], math.prod(shape.p)
            size = bitmap_cells(shape) * structs.CELL + prefixes * structs.GROUP + shape.p[1] * structs.COUNTS
            size += self.max_chunks(shape.p[1], prefixes, rows) * structs.CHUNK
            if size > budget:
                return []
            if used + size > budget:
                runs.append([])
                used = 0
            runs[-1].append(table)
            used += size
        return [Wave(self.gpu, self._layout, run) for run in runs]

    def max_chunks(self, slices: int, groups: int, rows: int) -> int:
        return min(slices, groups) + groups // self.tiling.chunk_groups + rows // self.tiling.chunk_rows
