"""Divides the workspace for one span of a batch. No count comes back to the host, so buffers have worst-case sizes."""

from collections.abc import Sequence
from typing import NamedTuple

from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.buffers import Buffers
from flowtt_torchrec.ops.cuda.family import BITMAP, SPARSE, Family, Span
from flowtt_torchrec.ops.cuda.tiling import SCAN_ITEMS, THREADS, WARP, ceil_div, round_up

# The parts of the workspace that the row words take, and that a backward pass adds for the entries of its row gradients
# and for the gradients of its shared slices.
ROW_WORDS_SHARE, ENTRIES_SHARE, SHARED_SLICES_SHARE = 1 / 8, 1 / 4, 1 / 4
# The most that training adds for a list of the lookups' slots.
SLOTS_SHARE = 1 / 4
# The row buffer gets this part even beside a grouping that has outgrown its own.
MIN_ROW_BUFFER_SHARE = 1 / 4
# The limits of csrc/backward/row_gradients.cu: the buckets of a table in a round, and the slots of a bucket.
MAX_KEYS = 2048
MAX_ROUND_ROWS = (MAX_KEYS - 2) * MAX_KEYS
# A bucket's rows have at least this many floats, or sorting them would take longer than summing.
MIN_BUCKET_FLOATS = 8 * 1024
# The lookups that a block pools or sums at a time cover at most this many floats, so that all blocks end together.
POOL_TASK_FLOATS, SUM_WINDOW_FLOATS = 128 * 1024, 256 * 1024
# A small batch has tasks small enough to give each block this many.
POOL_TASKS_PER_BLOCK, MIN_POOL_TASK = 4, 256
# As in csrc/group/schedule.cuh.
SCHEDULE_THREADS, BACKWARD_BAGS_PER_LOOKUP, MAX_TILES_NEVER_SHARED = 1024, 4, 2
# A slice of a bitmap is cut into pieces of about this many cells, one for each warp, as far as a grid allows.
PIECE_CELLS, MAX_PIECES, MAX_PIECE_WARPS = 1024, 256, 2**17
# The blocks of the core gradients that a multiprocessor holds, if it has the shared memory.
GRADIENT_BLOCKS = 3
SCAN_BLOCK = THREADS * SCAN_ITEMS


class BucketSizes(NamedTuple):
    """The fields of these names in `Buckets` of csrc/backward/row_gradients.cu."""

    keys: int
    min_slots: int
    window: int
    stretch_tasks: int


class Plan:
    """The sizes for one span. They hold for any batch with the same keys, size, scaling and `planned_lookups`.

    Attributes:
        kept: the grouping, which lasts from a forward call to its backward.
        keeps_tiles: whether that includes the records of the tiles. Otherwise each pass has its own.
        lists_slots: whether pooling lists each lookup's slot, so that backward need not find it in a bitmap again.
        grouping, forward, differentiating, stepping: what each kind of pass needs only while it runs.
        round_rows: the rows that the row buffer holds.
        rounds: the most rounds that the batch can need. The kernels of those that it does not need return at once.
        described_rounds: the rounds whose tiles are described together.
    """

    def __init__(self, family: Family, span: Span, batch: Batch) -> None:
        self.family = family
        self.span = span
        self.kernels = family.kernels_for(batch)
        wave = span.wave
        self.keys = (span.end - span.begin) * wave.layers(batch)
        self._rows = min(self.keys, wave.extent.rows)
        self._groups = family.max_groups(wave.extent, self.keys, span.method)
        self.tiles = family.max_tiles(wave.extent, self._groups)
        bags = 0 if family.variant.sequences else wave.num_features * batch.size
        self.output_floats = (bags or self.keys) * family.row_floats
        self._plan_tasks(bags)
        self.schedule_blocks = wave.extent.slices // SCHEDULE_THREADS + 2
        self.pieces = min(ceil_div(wave.max_slice_cells, PIECE_CELLS), MAX_PIECES)
        self.pieces = min(self.pieces, ceil_div(MAX_PIECE_WARPS, wave.extent.slices))
        self._plan_grouping()
        self.grouping_bytes = Buffers(self._kept_sizes(rounds=1)).size
        self.fit_beside(0)

    def fit_beside(self, other_bytes: int) -> None:
        """Give the rounds what is left of the workspace, beside this grouping and `other_bytes` of other ones."""
        family = self.family
        workspace = family.workspace_bytes
        word_bytes = 4 * family.tiling.item_rows
        described_row_bytes = word_bytes + family.listed_row_bytes
        word_rows = int(workspace * ROW_WORDS_SHARE) // described_row_bytes
        room = workspace - other_bytes - self.grouping_bytes
        room -= min(word_rows, self._rows) * described_row_bytes + self.tiles * structs.TILE
        room = max(room, int(workspace * MIN_ROW_BUFFER_SHARE))
        addend_bytes = {"codes": family.variant.packed_width, "units": 4} if family.variant.packed_width else {}
        round_row_bytes = 4 * family.row_floats + sum(addend_bytes.values())
        self.round_rows = min(self._rows, room // round_row_bytes, word_rows, MAX_ROUND_ROWS)
        self.rounds = ceil_div(self._rows, self.round_rows)
        self.described_rounds = self.rounds if word_rows >= self._rows else word_rows // self.round_rows
        self.work_sizes.max_shared_slices = self._shared_slices(rounds=0)

        described_rows = min(self.described_rounds * self.round_rows, self._rows)
        extent = self.span.wave.extent
        tiles = {
            "records": (self.tiles + self.rounds) * structs.TILE,
            "run_starts": 4 * (self.tiles + 2 * self.rounds),
            "row_words": described_rows * word_bytes + 2 * 4 * WARP,
        }
        if family.listed_row_bytes:
            tiles["listed_rows"] = described_rows * family.listed_row_bytes
        for_tiles = {
            "packed_a": extent.first_matrices * family.tiling.packed_a_bytes,
            "packed_d": extent.last_matrices * family.tiling.packed_d_bytes,
        }
        # The workspace has room for the tiles of one plan at a time.
        self.keeps_tiles = not other_bytes
        kept = self._kept_sizes(self.rounds)
        has_room_for_slots = not other_bytes and 4 * self.keys <= workspace * SLOTS_SHARE
        self.lists_slots = self.span.method == BITMAP and has_room_for_slots
        if self.keeps_tiles:
            kept |= tiles
        else:
            for_tiles |= tiles
        self.kept = Buffers(kept)
        # One more row is all zeros, for the lookups that have no row in a round.
        row_buffer = {"rows": (self.round_rows + 1) * 4 * family.row_floats}
        addends = {name: size * round_up(self.round_rows, 4) for name, size in addend_bytes.items()}
        # A sequence's rows are rebuilt straight into the output.
        self.forward = Buffers(({} if family.variant.sequences else row_buffer) | for_tiles | addends)
        self._plan_backward(row_buffer | for_tiles)

    def scan_blocks(self) -> tuple[int, int]:
        """Those of a sparse grouping's prefix sums, over the coarse cells and over the fine ones."""
        return self.span.wave.extent.coarse_cells // SCAN_BLOCK + 1, self.keys // SCAN_BLOCK + 1

    def cut_work_warps(self) -> int:
        wave = self.span.wave
        jobs = ceil_div(wave.extent.slices, WARP) + len(wave.tables) // WARP + 1 + self.rounds + 1
        return jobs + self.forward_tasks + self.backward_tasks

    def _plan_tasks(self, bags: int) -> None:
        family, pooling = self.family, self.kernels.pooling
        features = self.span.wave.num_features
        # A task ends with a whole bag, and most should still fit one window.
        forward = min(pooling.max_entries * 15 // 16, POOL_TASK_FLOATS // family.row_floats)
        blocks = family.gpu.processors * pooling.blocks
        forward = min(forward, max((self.keys + bags) // (blocks * POOL_TASKS_PER_BLOCK), MIN_POOL_TASK))
        backward = self.kernels.summing.max_entries
        self.forward_tasks = 0 if family.variant.sequences else (self.keys + bags) // forward + features
        self.backward_tasks = (self.keys + bags // BACKWARD_BAGS_PER_LOOKUP) // backward + features
        self.work_sizes = structs.WorkSizes(forward, backward, family.gpu.processors * GRADIENT_BLOCKS)

    def _shared_slices(self, rounds: int) -> int:
        """The most slices that blocks share: long ones as far as there is room, and one where two `rounds` meet."""
        family = self.family
        room = int(family.workspace_bytes * SHARED_SLICES_SHARE) // (4 * family.tiling.slice_floats)
        long_slices = self._groups // (MAX_TILES_NEVER_SHARED * family.tiling.tile_groups)
        return min(min(room, long_slices) + max(rounds - 1, 0), self.span.wave.extent.slices)

    def _kept_sizes(self, rounds: int) -> dict[str, int]:
        wave = self.span.wave
        slices = wave.extent.slices
        if self.span.method == BITMAP:
            own = {"cells": wave.extent.cells * structs.CELL}
        else:
            own = {"slots": 4 * self.keys, "digits": 2 * self._rows}
        if self.family.variant.sequences:
            own["homes"] = 4 * self._rows
        common = {
            "counts": (slices + 1) * structs.COUNTS,
            "groups": self._groups * structs.GROUP,
            "totals": structs.TOTALS,
            "round_starts": 4 * (rounds + 1),
            "boundaries": (rounds + 1) * structs.BOUNDARY,
            "table_starts": (len(wave.tables) + 1) * structs.TABLE_START,
            "feature_starts": (wave.num_features + 1) * structs.TASK_COUNTS,
            "forward_tasks": self.forward_tasks * structs.TASK,
            "backward_tasks": self.backward_tasks * structs.TASK,
            "tile_owners": self.tiles * structs.SLICE,
            "shared_slices": self._shared_slices(rounds) * structs.SLICE,
        }
        return own | common

    def _plan_grouping(self) -> None:
        extent = self.span.wave.extent
        cleared = {"offsets_fall": 4, "finished_blocks": 4, "block_sums": 8 * 2 * self.schedule_blocks}
        others = {}
        if self.span.method == BITMAP:
            cleared["bits"] = 4 * extent.cells
            others["counts"] = 8 * extent.slices * self.pieces
        elif self.span.method == SPARSE:
            coarse_blocks, fine_blocks = self.scan_blocks()
            cleared["coarse_sums"] = 8 * coarse_blocks
            cleared["fine_sums"] = 8 * fine_blocks
            cleared["coarse"] = coarse_blocks * SCAN_BLOCK * structs.CELL
            cleared["fine"] = fine_blocks * SCAN_BLOCK * structs.CELL
            others["keys"] = fine_blocks * SCAN_BLOCK * 8
            others["groups"] = fine_blocks * SCAN_BLOCK * 4
        self.grouping = Buffers(cleared | others)
        self.grouping_cleared_bytes = Buffers(cleared).size

    def _plan_backward(self, shared_with_forward: dict[str, int]) -> None:
        family, entries = self.family, self.kernels.summing.max_entries
        min_slots = min(ceil_div(MIN_BUCKET_FLOATS, family.row_floats), MAX_KEYS)
        buckets = ceil_div(self.round_rows, min_slots)
        keys = min(buckets, MAX_KEYS)
        window = min(entries, SUM_WINDOW_FLOATS // family.row_floats)
        per_task = {
            "later_windows": ceil_div(entries, window) * structs.LATER_WINDOW,
            "sources": structs.TASK_SOURCE,
            "starts": 2 * (keys + 1),
            "entries": 4 * entries,
            "scales": 4 * entries * self.kernels.scaled,
        }
        stretch_tasks = int(family.workspace_bytes * ENTRIES_SHARE) // sum(per_task.values())
        stretch_tasks = min(stretch_tasks, self.backward_tasks, 2**31 // entries)
        self.bucket_sizes = BucketSizes(keys, min_slots, window, stretch_tasks)
        cleared = {
            "stretches": ceil_div(self.backward_tasks, stretch_tasks) * structs.STRETCH,
            "totals": 4 * buckets,
            "last_cores": shared_with_forward["packed_d"],
        }
        self.backward_cleared_bytes = Buffers(cleared).size
        sizes = cleared | {"targets": len(self.span.wave.tables) * structs.TARGET}
        sizes |= {name: size * stretch_tasks for name, size in per_task.items()}
        sizes |= shared_with_forward
        self.differentiating = Buffers(sizes)
        shared_bytes = self._shared_slices(self.rounds) * 4 * family.tiling.slice_floats
        self.stepping = Buffers(sizes | {"shared_slices": shared_bytes})


def plan_batch(families: Sequence[Family], batch: Batch) -> tuple[list[Plan], bool]:
    """The plans for all spans of a batch, and whether the workspace holds their groupings all at once."""
    plans = [Plan(family, span, batch) for family in families for span in family.spans(batch)]
    total = sum(plan.grouping_bytes for plan in plans)
    fit_together = bool(plans) and total <= families[0].grouping_bytes
    if fit_together and len(plans) > 1:
        for plan in plans:
            plan.fit_beside(total - plan.grouping_bytes)
    return plans, fit_together
