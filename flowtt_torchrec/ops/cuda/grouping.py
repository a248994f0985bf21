"""Groups one span of a batch on the device. No count comes back to the host, so buffers have worst-case sizes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.family import BITMAP, SPARSE, Family, Span
from flowtt_torchrec.ops.cuda.tiling import SCAN_ITEMS, THREADS, TILE, WARP, round_up

# A block's threads per slice of a bitmap, each taking one prefix: most tables have 50 to 350 prefixes per slice.
SLICE_THREADS = 128
# A slice of more cells than this is cut into pieces of about this many, as far as the grid's size allows.
LONG_SLICE_CELLS, PIECE_CELLS, MAX_PIECES, MAX_PIECE_BLOCKS = 2**14, 2**12, 64, 2**15
SCHEDULE_THREADS = 1024
SCAN_BLOCK = THREADS * SCAN_ITEMS
# The host does not know which features are long, so each gets an equal share of a grid that fills a GPU several
# times, but no more blocks than the whole batch could keep busy.
ID_BLOCKS, IDS_PER_BLOCK = 8192, 2048
ALIGNMENT = 256
# Two counters for each phase: at most five in a round, and one at the end.
TICKET_BYTES_PER_ROUND, LAST_TICKET_BYTES = 5 * 2 * 4, 2 * 4
# Runs grow until the long slices' gradients fit this part of the workspace. Longer ones would end a phase unevenly.
LONG_SLICES_SHARE, MAX_RUN_CHUNKS = 1 / 2, 12
# In the forward kernel, a chunk may have a ticket for each this many parts' worth of its slice's ids.
PARTS_PER_TICKET, MANY_SLICES_PER_PROCESSOR = 4, 64
# Finding the homes of bags takes as long as this many floats of unique rows take through the row buffer, for each id
# and for HOME_FIXED_IDS more. A home is four floats of an output of less than MAX_HOME_FLOATS.
HOME_FLOATS_PER_ID, HOME_FIXED_IDS, MAX_HOME_FLOATS = 24, 150_000, 2**32


def _place(call: structs.Call, address: int, sizes: dict[str, int]) -> None:
    """Point the named fields of `call` at consecutive buffers of these aligned sizes."""
    for name, size in sizes.items():
        setattr(call, name, address)
        address += size


def _aligned(sizes: dict[str, int]) -> dict[str, int]:
    return {name: size + -size % ALIGNMENT for name, size in sizes.items()}


def _may_have_homes(call: structs.Call) -> bool:
    return not call.weights and call.batch_size * call.pooled_stride < MAX_HOME_FLOATS


class Plan:
    """The sizes of one span's grouping. They hold for any batch with the same keys and `planned_lookups`."""

    def __init__(self, family: Family, span: Span, batch: Batch) -> None:
        self.family, self.span = family, span
        wave, sizes = span.wave, family.tiling
        keys = self.keys = (span.end - span.first) * wave.layers(batch)
        rows, groups = min(keys, wave.rows), min(keys, wave.prefixes)
        self.round_rows = min(family.max_round_rows, round_up(rows + 1, sizes.chunk_rows))
        rounds = rows // self.round_rows + 1
        self.home_rows = 4 * HOME_FLOATS_PER_ID * (keys + HOME_FIXED_IDS) // family.row_bytes
        self.home_bytes = round_up(self.round_rows * family.home_bytes_per_row, 16) if rows >= self.home_rows else 0
        # A long slice has more chunks than a run, or ends a round. These are the chunks beyond one for each slice.
        more_chunks, slices = groups // sizes.chunk_groups + rows // sizes.chunk_rows, min(wave.slices, groups)
        room = int(family.workspace_bytes * LONG_SLICES_SHARE) // family.slice_bytes
        self.run_chunks = 1 if slices <= room else min(more_chunks // (room + 1) + 1, MAX_RUN_CHUNKS)
        self.long_slices = min(more_chunks // self.run_chunks + rounds, slices)
        # A ticket that finds no part is wasted, so many small chunks get only what their ids are likely to fill.
        part_groups = TILE // sizes.q1
        self.chunk_tickets = -(-sizes.chunk_groups // part_groups)
        if slices > MANY_SLICES_PER_PROCESSOR * family.gpu.processors:
            self.chunk_tickets = min(-(-keys // (slices * part_groups * PARTS_PER_TICKET)) + 1, self.chunk_tickets)

        # The first kernel clears these: the count of long slices, the tickets of two launches, the prefix sums, and
        # after them the homes.
        self.ticket_bytes = rounds * TICKET_BYTES_PER_ROUND + LAST_TICKET_BYTES
        self.schedule_blocks = wave.slices // SCHEDULE_THREADS + 1
        self.scan_blocks = (wave.words // SCAN_BLOCK + 1, keys // SCAN_BLOCK + 1) if span.method == SPARSE else (0, 0)
        counter_bytes = 8 + 2 * self.ticket_bytes + 8 * (2 * self.schedule_blocks + sum(self.scan_blocks))
        self.pieces, kept = 1, {"slots": 4 * keys, "digits": 2 * rows}
        if span.method == BITMAP:
            if wave.slice_cells > LONG_SLICE_CELLS:
                self.pieces = min(wave.slice_cells // PIECE_CELLS, MAX_PIECES, -(-MAX_PIECE_BLOCKS // wave.slices))
            kept = {"cells": wave.cells * structs.CELL, "heads": 8 * wave.slices * self.pieces}
        self.sizes = _aligned(
            {
                "counters": counter_bytes,
                "homes": 4 * rows * sizes.sequences,
                "long_slices": 4 * self.long_slices,
                "counts": (wave.slices + 1) * structs.COUNTS,
                "groups": groups * structs.GROUP,
                "chunks": (slices + more_chunks) * structs.CHUNK,
                "tasks": (wave.num_features + 1) * structs.TASKS,
                "rounds": (rounds + 1) * structs.ROUND,
                **kept,
            }
        )
        self.size = sum(self.sizes.values())


class Grouping:
    """The unique rows of one span, their prefix groups and their chunks."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self.family, self.span, self.size = plan, plan.family, plan.span, plan.size
        self.memory: Tensor | None = None
        self._launches = 0
        self._call: structs.Call | None = None

    def prepare(self, call: structs.Call, batch: Batch, addresses: np.ndarray, stream: Any) -> None:
        """Point `call` at the grouping, after launching the kernels that build it if `memory` does not hold it."""
        if call is self._call:  # It was started early, and no other grouping since.
            return
        plan, built, self._call = self._plan, self.memory is not None, call
        self.span.wave.describe(call, batch, addresses)
        if self.memory is None:
            self.memory, self._launches = self.family.gpu.allocate(self.size), 0
        call.first_lookup, call.end_lookup, call.round_rows = self.span.first, self.span.end, plan.round_rows
        call.run_chunks, call.chunk_tickets, call.num_keys = plan.run_chunks, plan.chunk_tickets, plan.keys
        call.cells = call.coarse = 0
        _place(call, self.memory.data_ptr(), plan.sizes)
        if not built:
            call.block_sums = call.counters + 8 + 2 * plan.ticket_bytes
            {BITMAP: self._mark, SPARSE: self._mark_sparsely}.get(self.span.method, self._sort)(call, stream)

    def launch(self, kernel: str, call: structs.Call, stream: Any) -> None:
        """Run one of the fused kernels on the prepared grouping."""
        plan, gpu, family = self._plan, self.family.gpu, self.family
        call.tickets = call.counters + 8 + plan.ticket_bytes * min(self._launches, 1)
        if self._launches > 1:
            gpu.clear(call.tickets, plan.ticket_bytes, stream)
        self._launches += 1
        blocks = gpu.processors * (
            family.tiling.backward_blocks if kernel == "backward" else family.tiling.forward_blocks
        )
        row_bytes = size = 0 if family.tiling.sequences and kernel == "forward" else plan.round_rows * family.row_bytes
        if call.rates:
            size += round_up((plan.long_slices + round_up(blocks, 4) * (plan.run_chunks > 1)) * family.slice_bytes, 16)
        home_bytes = plan.home_bytes if kernel == "backward" and _may_have_homes(call) else 0
        memory = gpu.allocate(size + home_bytes)
        call.rows = memory.data_ptr()
        call.slice_gradients = call.rows + row_bytes
        if not family.tiling.sequences:
            call.homes, call.home_rows = home_bytes and call.rows + size, plan.home_rows
        gpu.launch(family.kernels[kernel], blocks, THREADS, call, stream)

    def _visit_ids(self, kernel: str, call: structs.Call, stream: Any, clears: bool = True) -> None:
        plan = self._plan
        features, blocks = self.span.wave.num_features, -(-plan.keys // IDS_PER_BLOCK)
        call.num_counters = (plan.sizes["counters"] + plan.sizes["homes"]) // 4 if clears else 0
        blocks = features * min(blocks, -(-ID_BLOCKS // features))
        self.family.gpu.launch(self.family.kernels[kernel], blocks, THREADS, call, stream)
        call.num_counters = call.checked_bags = 0

    def _schedule(self, call: structs.Call, stream: Any) -> None:
        kernel = self.family.kernels["schedule"]
        self.family.gpu.launch(kernel, self._plan.schedule_blocks, SCHEDULE_THREADS, call, stream)

    def _mark(self, call: structs.Call, stream: Any) -> None:
        plan, gpu, kernels, slices = self._plan, self.family.gpu, self.family.kernels, self.span.wave.slices
        gpu.clear(call.cells, plan.sizes["cells"], stream)
        self._visit_ids("mark_rows", call, stream)
        call.pieces = plan.pieces
        gpu.launch(kernels["count_slices"], slices * plan.pieces, SLICE_THREADS, call, stream)
        self._schedule(call, stream)
        gpu.launch(kernels["rank_slices"], slices * plan.pieces, SLICE_THREADS, call, stream)
        if plan.pieces > 1:
            gpu.launch(kernels["cut_slices"], -(-slices * WARP // THREADS), THREADS, call, stream)

    def _mark_sparsely(self, call: structs.Call, stream: Any) -> None:
        plan, gpu, kernels, slices = self._plan, self.family.gpu, self.family.kernels, self.span.wave.slices
        words, cells = (blocks * SCAN_BLOCK for blocks in plan.scan_blocks)
        sizes = {"coarse": structs.CELL * words, "fine": 4 * cells, "keys": 8 * cells, "heads": 8 * cells}
        scratch = gpu.allocate(sum(sizes.values()))
        _place(call, scratch.data_ptr(), sizes)
        gpu.clear(call.coarse, sizes["coarse"] + sizes["fine"], stream)
        self._visit_ids("mark_cells", call, stream)
        gpu.launch(kernels["number_cells"], plan.scan_blocks[0], THREADS, call, stream)
        # Bad ids have been reported. A second report could outlast the host's reading of the first.
        reports, call.reports = call.reports, 0
        self._visit_ids("mark_digits", call, stream, clears=False)
        call.reports = reports
        call.block_sums += 8 * plan.scan_blocks[0]
        gpu.launch(kernels["number_digits"], plan.scan_blocks[1], THREADS, call, stream)
        call.block_sums += 8 * plan.scan_blocks[1]
        self._schedule(call, stream)
        gpu.launch(kernels["finish_slots"], -(-max(plan.keys, slices) // THREADS), THREADS, call, stream)

    def _sort(self, call: structs.Call, stream: Any) -> None:
        plan, gpu, kernels, slices = self._plan, self.family.gpu, self.family.kernels, self.span.wave.slices
        unsorted = torch.full((plan.keys,), slices << 32, dtype=torch.int64, device=gpu.device)
        call.keys = unsorted.data_ptr()
        self._visit_ids("write_keys", call, stream)
        keys, order = unsorted.sort()
        heads = unsorted
        call.keys, call.order, call.heads = keys.data_ptr(), order.data_ptr(), heads.data_ptr()
        gpu.launch(kernels["flag_heads"], -(-plan.keys // THREADS), THREADS, call, stream)
        heads.cumsum_(0)
        gpu.launch(kernels["number_rows"], -(-max(plan.keys, slices) // THREADS), THREADS, call, stream)
        self._schedule(call, stream)
        gpu.launch(kernels["cut_slices"], -(-slices * WARP // THREADS), THREADS, call, stream)
