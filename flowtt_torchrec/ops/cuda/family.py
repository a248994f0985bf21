"""A family: the tables that share column factors and ranks, and so share compiled kernels."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from flowtt_torchrec.ops.batch import MAX_LOOKUPS, Batch
from flowtt_torchrec.ops.cuda import structs, tiling
from flowtt_torchrec.ops.cuda.runtime import Gpu, Launch
from flowtt_torchrec.ops.cuda.wave import Wave, bitmap_cells, coarse_words
from flowtt_torchrec.ops.layout import Layout, PlacedFeature

# The part of the workspace that holds a grouping; the row buffer has the rest.
GROUPING_SHARE = 3 / 8
# Keeps the slots of a wave within 32 bits.
MAX_WAVE_CELLS = 2**25
# A sort has the whole workspace: keys and order, each with the sort's second buffer, and the grouping it leaves.
SORT_BYTES_PER_KEY = 72
MAX_SORT_KEYS = 2**30
# A sparse grouping takes about as long as a bitmap of this many cells, plus this many for each lookup.
SPARSE_FIXED_CELLS, SPARSE_CELLS_PER_LOOKUP = 2_000_000, 2
# For each id it takes a fine cell with its key and running totals, beside what it keeps.
SPARSE_BYTES_PER_KEY, KEPT_BYTES_PER_KEY = 20, 22
# Keeps the number of a fine cell and its bit within 32 bits, and the blocks of a prefix sum few.
MAX_SPARSE_BYTES = 2**28
# A sort takes about as long as a bitmap of this many cells for each lookup.
SORT_CELLS_PER_LOOKUP = 20
BITMAP, SPARSE, SORT = "bitmap", "sparse", "sort"
# Without grouping, each lookup reads a whole slice B. Up to this many floats in all, that is the faster way.
ONE_HOT_FLOATS = 2**26
# A lane of the one-hot kernel keeps q1 * q3 sums in registers.
ONE_HOT_MAX_SUMS = 64
# Without grouping, eight warps share a bag. With more ids per bag than this on average, they take too long.
FEW_BAGS_MAX_LENGTH = 32

_SOURCES = {
    "group_bitmap.cu": ("mark_rows", "count_slices", "rank_slices", "schedule"),
    "group_sparse.cu": ("mark_cells", "number_cells", "mark_digits", "number_digits", "finish_slots"),
    "group_sort.cu": ("write_keys", "flag_heads", "number_rows", "cut_slices"),
    "forward.cu": ("forward", "weight_gradient"),
    "backward.cu": ("backward",),
    "one_hot.cu": ("one_hot", "few_bags"),
}


class Span(NamedTuple):
    """What one launch sequence covers: a wave's lookups at positions from `first` to `end`, if it has as many."""

    wave: Wave
    first: int
    end: int
    method: str


def planned_lookups(batch: Batch) -> int:
    """The batch's ids, and up to a sixteenth more, so that one plan serves the batches of a job."""
    lookups = batch.ids.numel()
    return min(tiling.round_up(lookups, 1 << max(lookups.bit_length() - 5, 0)), MAX_LOOKUPS)


def sparse_cost_in_cells(lookups: float) -> float:
    return SPARSE_FIXED_CELLS + SPARSE_CELLS_PER_LOOKUP * lookups


def by_family(layout: Layout, tables: Iterable[int]) -> list[list[int]]:
    """Those of `tables` that have features."""
    members: dict[Any, list[int]] = {}
    for table in tables:
        if layout.features_of[table]:
            members.setdefault((layout.tt_shapes[table].q, layout.tt_shapes[table].ranks), []).append(table)
    return list(members.values())


def vector_of(layout: Layout, features: Sequence[PlacedFeature]) -> int:
    """The most floats at a time in which the features' rows can be read and their outputs written."""
    edges = [edge for feature in features for edge in (feature.output, feature.columns.start, feature.columns.stop)]
    return math.gcd(4, layout.width, *edges)


class Kernels(dict[str, Any]):
    """Kernels by name, each compiled when it is first asked for. `variant` has the macros that are 0 by default."""

    def __init__(self, gpu: Gpu, sizes: tiling.Tiling, variant: Mapping[str, int] | None = None) -> None:
        self._gpu, self._sizes = gpu, sizes
        self._variant = {name: value for name, value in (variant or {}).items() if value}

    @property
    def constants(self) -> dict[str, int]:
        return self._sizes.constants | self._variant

    def __missing__(self, name: str) -> Any:
        source = next(source for source, names in _SOURCES.items() if name in names)
        if source.startswith("group"):
            of_ids = {macro: 1 for macro in ("CACHED", "HASHED") if macro in self._variant}
            self[name] = self._gpu.kernel(source, name, self._sizes.schedule_constants | of_ids)
        else:
            shared_bytes = 0 if source == "one_hot.cu" else self._sizes.shared_bytes[name == "backward"]
            self[name] = self._gpu.kernel(source, name, self.constants, shared_bytes)
        return self[name]


class Family:
    def __init__(
        self,
        gpu: Gpu,
        layout: Layout,
        tables: Sequence[int],
        workspace_bytes: int,
        variant: Mapping[str, int] | None = None,
    ) -> None:
        self.gpu, self._layout, self._tables = gpu, layout, tables
        shape, features = layout.tt_shapes[tables[0]], layout.features_in(tables)
        vector = 4 if layout.sequences else vector_of(layout, features)
        whole_sums = all(not each.mean and len(each.columns) == math.prod(shape.q) for each in features)
        self.tiling = tiling.choose(shape.q, shape.ranks, vector, gpu.shared_bytes, layout.sequences, whole_sums)
        self.kernels, self._num_features = Kernels(gpu, self.tiling, variant), len(features)
        self.grouping_bytes = int(workspace_bytes * GROUPING_SHARE)
        self.row_bytes = 4 * tiling.row_stride(shape.q)
        # The homes of a sequence are part of its grouping.
        self.home_bytes_per_row = tiling.INT * (self.tiling.homes and not layout.sequences)
        room = workspace_bytes - self.grouping_bytes
        self.max_round_rows = min(room // (self.row_bytes + self.home_bytes_per_row), MAX_SORT_KEYS)
        self.max_round_rows -= self.max_round_rows % self.tiling.chunk_rows
        self.workspace_bytes = workspace_bytes
        self._max_sort_keys = min(workspace_bytes // SORT_BYTES_PER_KEY, MAX_SORT_KEYS)
        # With the tables of this shape that a frozen model holds dense: without them it could turn to another way of
        # grouping, and need more workspace than its budget has set aside.
        alike = next(members for members in by_family(layout, layout.tt_shapes) if tables[0] in members)
        self._cells = sum(bitmap_cells(layout.tt_shapes[table]) for table in alike)
        self._words = sum(coarse_words(layout.tt_shapes[table]) for table in alike)
        (q1, q2, q3), (r1, r2) = shape.q, shape.ranks
        self.slice_bytes = 4 * r1 * q2 * r2
        # The most lookups that are faster without grouping.
        has_direct = q1 * q3 <= ONE_HOT_MAX_SUMS and not layout.sequences
        self._max_direct = ONE_HOT_FLOATS // (r1 * q2 * r2) if has_direct else 0

    def direct_kernel(self, batch: Batch) -> str | None:
        """The kernel that serves `batch` without grouping, if one pays. It gives no gradients."""
        lookups, bags = batch.ids.numel(), batch.offsets.numel() - 1
        if lookups <= bags:
            return "one_hot" if self._num_features * batch.size <= self._max_direct else None
        return "few_bags" if lookups <= min(self._max_direct, FEW_BAGS_MAX_LENGTH * bags) else None

    def direct_launch(self, kernel: str, call: structs.Call, batch: Batch, addresses: np.ndarray) -> Launch:
        self.whole.describe(call, batch, addresses)
        blocks = call.num_features * call.batch_size * self.tiling.q2
        if kernel == "one_hot":
            blocks = -(-blocks * tiling.WARP // tiling.THREADS)
        return Launch(self.kernels[kernel], blocks, tiling.THREADS, call)

    def compile_inference(self) -> None:
        """So that no later batch waits for the compiler, whichever path it takes."""
        for name in ("mark_rows", "mark_cells", "write_keys", "forward", *(["one_hot"] if self._max_direct else [])):
            _ = self.kernels[name]

    def method(self, batch: Batch) -> str:
        """The fastest way to group `batch` that fits the workspace."""
        lookups = planned_lookups(batch)
        if self._cells < sparse_cost_in_cells(lookups) and self._bitmap_waves:
            return BITMAP
        keys = lookups * self.whole.layers(batch)
        size = self._words * structs.CELL + keys * (SPARSE_BYTES_PER_KEY + KEPT_BYTES_PER_KEY)
        fits = size <= min(self.workspace_bytes, MAX_SPARSE_BYTES) and keys * KEPT_BYTES_PER_KEY <= self.grouping_bytes
        if fits:
            return SPARSE
        cheaper_than_sort = self._cells < SORT_CELLS_PER_LOOKUP * lookups
        return BITMAP if cheaper_than_sort and self._bitmap_waves else SORT

    def spans(self, batch: Batch) -> list[Span]:
        """Cut a batch so that each span fits the workspace: bitmaps by table, a sort by position."""
        lookups, method = planned_lookups(batch), self.method(batch)
        if method != SORT:
            return [
                Span(wave, 0, lookups, method) for wave in (self._bitmap_waves if method == BITMAP else [self.whole])
            ]
        wave = self.whole
        count = -(-lookups // max(self._max_sort_keys // wave.layers(batch), 1))
        return [Span(wave, lookups * i // count, lookups * (i + 1) // count, SORT) for i in range(count)]

    @functools.cached_property
    def whole(self) -> Wave:
        return Wave(self.gpu, self._layout, self._tables)

    @functools.cached_property
    def _bitmap_waves(self) -> list[Wave]:
        """Empty if some table's bitmap does not fit, and for sequences, which need each lookup's slot listed."""
        if self._layout.sequences:
            return []
        runs: list[list[int]] = []
        used = budget = min(self.grouping_bytes, MAX_WAVE_CELLS * structs.CELL)
        for table in self._tables:
            shape = self._layout.tt_shapes[table]
            prefixes, rows = shape.p[0] * shape.p[1], math.prod(shape.p)
            size = bitmap_cells(shape) * structs.CELL + prefixes * structs.GROUP + shape.p[1] * (structs.COUNTS + 8)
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
