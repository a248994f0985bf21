"""The launches of csrc/group/, which find the unique rows of one span and share out the work on them."""

from ctypes import c_int, c_uint64
from typing import Any

import torch
from torch import Tensor

from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.buffers import Pointers
from flowtt_torchrec.ops.cuda.family import BITMAP, SORT
from flowtt_torchrec.ops.cuda.plan import Plan
from flowtt_torchrec.ops.cuda.runtime import BoundLaunch
from flowtt_torchrec.ops.cuda.tiling import THREADS, WARP, ceil_div

# The host does not know which features are long, so each gets an equal share of a grid that fills a GPU several
# times, but no more blocks than the whole batch could keep busy. Idle blocks take time, so small batches get fewer.
MIN_ID_BLOCKS, MAX_ID_BLOCKS, IDS_PER_BLOCK = 1024, 8192, 1024
PIECE_WARPS = 4


class Arguments:
    """The kernel arguments that all stages of a plan share. Each call fills them in."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.kept = Pointers(plan.kept)
        self.wave = structs.WaveRecord()
        self.batch = structs.BatchRecord(span_begin=plan.span.begin, span_end=plan.span.end)
        self.reports = structs.ReportsRecord()
        self.unique = self.kept.record(structs.UniqueRows)
        # The same for a kernel that only asks for the slots of lookups, which it takes from a list if there is one.
        self.for_slots = structs.UniqueRows()
        self.schedule = self.kept.record(structs.Schedule)
        self.schedule.buffer_rows = plan.round_rows
        # The arguments with which many kernels begin.
        self.grouped = self.wave, self.batch, self.unique, self.schedule

    def point_to(self, memory: Tensor, slots: Tensor | None) -> None:
        """At a grouping, and for a bitmap at the list of slots that pooling fills, if there is one."""
        self.kept.point_to(memory)
        if self.plan.span.method == BITMAP:
            self.unique.slots = 0 if slots is None else slots.data_ptr()
        self.for_slots.slots = self.unique.slots
        self.for_slots.cells = 0 if self.unique.slots else self.unique.cells

    def bind(self, kernel: str, blocks: int, *arguments: Any) -> BoundLaunch:
        return self.plan.family.gpu.bind(self.plan.kernels[kernel], blocks, *arguments)

    def id_blocks(self, ids_per_block: int = IDS_PER_BLOCK) -> int:
        """The grid of a kernel whose blocks stride over the ids of one feature each."""
        features = self.plan.span.wave.num_features
        busy = ceil_div(self.plan.keys, ids_per_block)
        grid = min(max(3 * busy // 2, MIN_ID_BLOCKS), MAX_ID_BLOCKS)
        return features * min(busy, ceil_div(grid, features))


class Grouper:
    """Groups a batch in the way that the plan's span names."""

    def __init__(self, arguments: Arguments) -> None:
        plan = arguments.plan
        self._arguments = arguments
        self._plan = plan
        self._scratch = Pointers(plan.grouping)
        self._counters = self._scratch.record(structs.Counters)
        self._first_steps: list[BoundLaunch] = []
        if plan.span.method == BITMAP:
            self._first_steps.append(self._first_kernel("mark_rows", self._scratch.pointer("bits")))
            self._steps = self._by_bitmap()
        elif plan.span.method == SORT:
            self._steps = self._by_sorting()
        else:
            self._steps = self._sparsely()
        blocks = ceil_div(plan.cut_work_warps() * WARP, THREADS)
        self._steps.append(arguments.bind(f"cut_work_{plan.span.method}", blocks, *arguments.grouped, plan.work_sizes))

    def clear_scratch(self, stream: Any) -> Tensor:
        """Comes before each call. The caller holds the memory that it returns until that has ended."""
        gpu = self._plan.family.gpu
        memory = gpu.allocate(self._plan.grouping.size)
        self._scratch.point_to(memory)
        gpu.clear(self._scratch.start, self._plan.grouping_cleared_bytes, stream)
        return memory

    def start(self, stream: Any) -> None:
        """Launch what needs no memory but the scratch, so that the device has work while the host goes on."""
        for step in self._first_steps:
            step(stream)

    def finish(self, stream: Any) -> None:
        for step in self._steps:
            step(stream)

    def _first_kernel(self, name: str, *more: Any) -> BoundLaunch:
        """That which visits the ids, and reports what is wrong with the batch."""
        own = self._arguments
        return own.bind(name, own.id_blocks(), own.wave, own.batch, own.reports, self._counters, *more)

    def _schedule(self, counts: Any) -> BoundLaunch:
        plan = self._plan
        arguments = *self._arguments.grouped, plan.work_sizes, self._counters, counts
        return self._arguments.bind(f"schedule_{plan.span.method}", plan.schedule_blocks, *arguments)

    def _by_bitmap(self) -> list[BoundLaunch]:
        own, plan = self._arguments, self._plan
        bits = self._scratch.pointer("bits")
        pieces = self._scratch.record(structs.Pieces)
        pieces.per_slice = plan.pieces
        blocks = ceil_div(plan.span.wave.extent.slices * plan.pieces, PIECE_WARPS)
        return [
            own.bind("count_slices", blocks, own.wave, bits, pieces),
            self._schedule(pieces),
            own.bind("rank_slices", blocks, own.wave, own.unique, bits, pieces),
        ]

    def _sparsely(self) -> list[BoundLaunch]:
        own, scratch, counters = self._arguments, self._scratch, self._counters
        coarse_blocks, fine_blocks = self._plan.scan_blocks()
        levels = scratch.record(structs.Levels)
        coarse, slots, keys = scratch.pointer("coarse"), own.kept.pointer("slots"), c_int(self._plan.keys)
        return [
            self._first_kernel("mark_cells", coarse, slots, keys),
            own.bind("number_cells", coarse_blocks, coarse, scratch.pointer("coarse_sums")),
            own.bind("mark_digits", own.id_blocks(), own.wave, own.batch, counters, levels, slots),
            own.bind(
                "number_digits", fine_blocks, own.wave, own.unique, counters, levels, scratch.pointer("fine_sums")
            ),
            self._schedule(levels),
            own.bind("finish_slots", ceil_div(keys.value, IDS_PER_BLOCK), own.batch, own.unique, levels, keys),
        ]

    def _by_sorting(self) -> list[BoundLaunch]:
        own, plan, counters = self._arguments, self._plan, self._counters
        unsorted_keys = c_uint64()
        record = structs.Sorted(size=plan.keys)
        blocks = ceil_div(plan.keys, THREADS)
        write_keys = self._first_kernel("write_keys", unsorted_keys)
        flag_heads = own.bind("flag_heads", blocks, own.wave, counters, record)
        number_rows = own.bind("number_rows", blocks, own.wave, own.batch, own.unique, counters, record)
        schedule = self._schedule(record)
        beyond_all_rows = plan.span.wave.extent.slices << 32

        def sort(stream: Any) -> None:
            unsorted = torch.full((plan.keys,), beyond_all_rows, dtype=torch.int64, device=plan.family.gpu.device)
            unsorted_keys.value = unsorted.data_ptr()
            write_keys(stream)
            keys, lookups = unsorted.sort()
            # The unsorted keys are not needed any more.
            counts = unsorted
            record.keys, record.lookups, record.counts = keys.data_ptr(), lookups.data_ptr(), counts.data_ptr()
            flag_heads(stream)
            counts.cumsum_(0)
            number_rows(stream)
            schedule(stream)

        return [sort]
