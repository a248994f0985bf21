"""A family: the tables that share column factors and ranks, and so share compiled kernels."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flowtt_torchrec.ops.batch import MAX_LOOKUPS, Batch
from flowtt_torchrec.ops.cuda import structs, tiling
from flowtt_torchrec.ops.cuda.kernels import Kernels, Variant, vector_of
from flowtt_torchrec.ops.cuda.runtime import Gpu
from flowtt_torchrec.ops.cuda.tiling import ceil_div
from flowtt_torchrec.ops.cuda.wave import Extent, Wave, bitmap_cells, coarse_cells
from flowtt_torchrec.ops.layout import Layout

# The most of the workspace that the groupings of a batch take; the row buffer has the rest.
GROUPING_SHARE = 1 / 2
# Keeps the slots of a wave below 2^30.
MAX_WAVE_CELLS = 2**25
# A sort has the whole workspace: keys and order, each with the sort's second buffer, and the grouping it leaves.
SORT_BYTES_PER_KEY = 72
MAX_SORT_KEYS = 2**29
# A sparse grouping takes about as long as a bitmap of this many cells, plus this many for each lookup.
SPARSE_FIXED_CELLS, SPARSE_CELLS_PER_LOOKUP = 2_000_000, 2
# For each id it takes a fine cell with its key and running totals, beside what it keeps.
SPARSE_BYTES_PER_KEY, KEPT_BYTES_PER_KEY = 20, 22
# Keeps the number of a fine cell and its bit within 32 bits, and the blocks of a prefix sum few.
MAX_SPARSE_BYTES = 2**28
# A sort takes about as long as a bitmap of this many cells for each lookup.
SORT_CELLS_PER_LOOKUP = 20
# As GROUP_CELLS in csrc/group/sparse.cu.
SPARSE_GROUP_CELLS = 8
BITMAP, SPARSE, SORT = "bitmap", "sparse", "sort"
# Without grouping, each lookup reads a whole slice B. Up to this many floats in all, that is the faster way.
ONE_HOT_FLOATS = 2**26
# A lane of the one-hot kernel keeps q1 * q3 sums in registers.
ONE_HOT_MAX_SUMS = 64
# Without grouping, eight warps share a bag. With more ids per bag than this on average, they take too long.
FEW_BAGS_MAX_LENGTH = 32


class Span(NamedTuple):
    """What is grouped together: a wave's lookups at the positions from `begin` to `end`, if it has as many."""

    wave: Wave
    begin: int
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


class Family:
    """Chooses how the lookups of `tables` are grouped.

    Args:
        cached: whether any of the tables has a cache.
        core_format: as CORE_FORMAT in csrc/common/cores.cuh.
    """

    def __init__(
        self,
        gpu: Gpu,
        layout: Layout,
        tables: Sequence[int],
        workspace_bytes: int,
        cached: bool = False,
        core_format: int = 0,
    ) -> None:
        self.gpu = gpu
        self._layout = layout
        self._tables = tables
        self.workspace_bytes = workspace_bytes
        self.grouping_bytes = int(workspace_bytes * GROUPING_SHARE)
        shape = layout.tt_shapes[tables[0]]
        self.tiling = tiling.Tiling(shape.q, shape.ranks)
        self.row_floats = tiling.row_stride(shape.q)

        features = layout.features_in(tables)
        with_fp32_rows = layout.hot_place.keys() - layout.packed_place
        hot_widths = [layout.shapes[table].dim for table in tables if table in with_fp32_rows]
        self.variant = Variant(
            vector=vector_of(layout, features),
            sequences=layout.sequences,
            hashed=any(feature.maps_ids for feature in features),
            cached=cached,
            partial=not layout.sequences and any(len(feature.columns) < self.row_floats for feature in features),
            hot_vector=math.gcd(4, *hot_widths) if hot_widths else 0,
            packed_width=max(layout.hot_widths[table] for table in tables),
            core_format=core_format,
        )
        # The hot rows' kernels read each slot's row from a list.
        self.listed_row_bytes = 0
        if self.variant.hot_vector or self.variant.packed_width:
            most_rows = max(math.prod(layout.tt_shapes[table].p) for table in tables)
            self.listed_row_bytes = 4 if most_rows <= 2**31 else 8
        self._has_means = any(feature.mean for feature in features)
        self.plain_kernels = Kernels(gpu, self.tiling, self.variant, scaled=False)
        self.scaled_kernels = Kernels(gpu, self.tiling, self.variant, scaled=True)

        # With the tables of this shape that a frozen model holds dense: without them it could turn to another way of
        # grouping, and need more workspace than its budget has set aside.
        alike = next(members for members in by_family(layout, layout.tt_shapes) if tables[0] in members)
        self._cells = sum(bitmap_cells(layout.tt_shapes[table]) for table in alike)
        self._coarse_cells = sum(coarse_cells(layout.tt_shapes[table]) for table in alike)
        self._waves: dict[tuple[int, ...], Wave] = {}
        self._num_features = len(features)
        # The most lookups that are faster without grouping.
        has_direct = shape.q[0] * shape.q[2] <= ONE_HOT_MAX_SUMS and not layout.sequences
        self._max_direct = ONE_HOT_FLOATS // self.tiling.slice_floats if has_direct else 0

    @functools.cached_property
    def whole(self) -> Wave:
        return self._wave_of(self._tables)

    def kernels_for(self, batch: Batch) -> Kernels:
        scaled = self._has_means or batch.weights is not None
        return self.scaled_kernels if scaled else self.plain_kernels

    def direct_kernel(self, batch: Batch) -> str | None:
        """The kernel that serves `batch` without grouping, if one pays. It gives no gradients."""
        lookups, bags = batch.ids.numel(), batch.offsets.numel() - 1
        if lookups <= bags:
            return "one_hot" if self._num_features * batch.size <= self._max_direct else None
        return "few_bags" if lookups <= min(self._max_direct, FEW_BAGS_MAX_LENGTH * bags) else None

    def direct_blocks(self, kernel: str, batch: Batch) -> int:
        """`one_hot` gives a warp to each middle column digit of each bag, and `few_bags` a block."""
        parts = self._num_features * batch.size * self.tiling.q[1]
        return ceil_div(parts * tiling.WARP, tiling.THREADS) if kernel == "one_hot" else parts

    def compile_inference(self) -> None:
        """So that no later batch waits for the compiler, whichever path it takes. A kernel compiles its whole file."""
        names = ["mark_rows", "mark_cells", "write_keys", "describe_tiles", "rebuild_rows"]
        names.append("copy_repeats" if self.variant.sequences else "pool")
        if self._max_direct:
            names.append("one_hot")
        if self.variant.hot_vector:
            names.append("add_hot_rows")
        if self.variant.packed_width:
            names.append("gather_packed_rows")
        for name in names:
            _ = self.plain_kernels[name]

    def method(self, batch: Batch) -> str:
        """The fastest way to group `batch` that fits the workspace."""
        lookups = planned_lookups(batch)
        if self._cells < sparse_cost_in_cells(lookups) and self._bitmap_waves(batch):
            return BITMAP
        keys = lookups * self.whole.layers(batch)
        size = self._coarse_cells * structs.CELL + keys * (SPARSE_BYTES_PER_KEY + KEPT_BYTES_PER_KEY)
        if size <= min(self.workspace_bytes, MAX_SPARSE_BYTES) and keys * KEPT_BYTES_PER_KEY <= self.grouping_bytes:
            return SPARSE
        cheaper_than_sort = self._cells < SORT_CELLS_PER_LOOKUP * lookups
        return BITMAP if cheaper_than_sort and self._bitmap_waves(batch) else SORT

    def spans(self, batch: Batch) -> list[Span]:
        """Cut a batch so that each span fits the workspace: bitmaps by table, a sort by position."""
        lookups, method = planned_lookups(batch), self.method(batch)
        if method == BITMAP:
            return [Span(self._wave_of(tables), 0, lookups, BITMAP) for tables in self._bitmap_waves(batch)]
        if method == SPARSE:
            return [Span(self.whole, 0, lookups, SPARSE)]
        max_keys = min(self.workspace_bytes // SORT_BYTES_PER_KEY, MAX_SORT_KEYS)
        count = ceil_div(lookups, max(max_keys // self.whole.layers(batch), 1))
        return [Span(self.whole, lookups * i // count, lookups * (i + 1) // count, SORT) for i in range(count)]

    def max_groups(self, extent: Extent, keys: int, method: str) -> int:
        """The most groups that `keys` lookups can make. Each method has its own rule for cutting long prefixes."""
        rows = min(keys, extent.rows)
        full_groups = rows // self.tiling.group_rows
        cuts = {BITMAP: full_groups, SPARSE: 2 * (full_groups + 1) + rows // SPARSE_GROUP_CELLS, SORT: rows}
        return min(keys, extent.prefixes + cuts[method])

    def max_tiles(self, extent: Extent, groups: int) -> int:
        return min(extent.slices, groups) + groups // self.tiling.tile_groups

    def _wave_of(self, tables: Sequence[int]) -> Wave:
        key = tuple(tables)
        if key not in self._waves:
            self._waves[key] = Wave(self.gpu, self._layout, tables)
        return self._waves[key]

    def _bitmap_waves(self, batch: Batch) -> list[list[int]]:
        """Empty if some table's bitmap does not fit, and for sequences, which need each lookup's slot listed."""
        if self._layout.sequences:
            return []
        keys = planned_lookups(batch) * self.whole.layers(batch)
        if self._fits_bitmap(self.whole.extent, keys):
            return [list(self._tables)]
        waves: list[list[int]] = [[]]
        extent = Extent()
        for table in self._tables:
            own = Extent.of(self._layout.tt_shapes[table])
            if not self._fits_bitmap(own, keys):
                return []
            extent = extent.plus(own)
            if not self._fits_bitmap(extent, keys):
                waves.append([])
                extent = own
            waves[-1].append(table)
        return waves

    def _fits_bitmap(self, extent: Extent, keys: int) -> bool:
        groups = self.max_groups(extent, keys, BITMAP)
        size = extent.cells * structs.CELL + groups * structs.GROUP + extent.slices * structs.COUNTS
        size += self.max_tiles(extent, groups) * structs.SLICE
        return size <= self.grouping_bytes and extent.cells < MAX_WAVE_CELLS
