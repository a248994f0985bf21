"""Groups one span of a batch on the device. No count comes back to the host, so buffers have worst-case sizes."""

from typing import Any

import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.family import Family, Span
from flowtt_torchrec.ops.cuda.tiling import THREADS, round_up

# A block's threads per slice of a bitmap, each taking one prefix: most tables have 50 to 350 prefixes per slice.
SLICE_THREADS = 128
SCHEDULE_THREADS = 1024
# The host does not know which features are long, so each gets an equal share of a grid that fills a GPU several
# times, but no more blocks than the whole batch could keep busy.
ID_BLOCKS, IDS_PER_BLOCK = 8192, 2048
ALIGNMENT = 256
# Two counters for each of a round's phases, of which there are at most three.
TICKET_BYTES_PER_ROUND = 2 * 3 * 4


class Grouping:
    """The unique rows of one span, their prefix groups and their chunks."""

    def __init__(self, family: Family, span: Span, batch: Batch) -> None:
        self.family, self.span = family, span
        wave = span.wave
        self._lookups = (span.end - span.first) * wave.layers(batch)
        rows, groups = min(self._lookups, wave.rows), min(self._lookups, wave.prefixes)
        self.round_rows = min(family.max_round_rows, round_up(rows + 1, family.tiling.chunk_rows))
        self.max_rounds = rows // self.round_rows + 1
        self._sizes = {
            "counts": (wave.slices + 1) * structs.COUNTS,
            "groups": groups * structs.GROUP,
            "chunks": family.max_chunks(wave.slices, groups, rows) * structs.CHUNK,
            "tasks": (wave.num_features + 1) * structs.TASKS,
            "rounds": (self.max_rounds + 1) * structs.ROUND,
            **(
                {"slots": 4 * self._lookups, "digits": 2 * rows} if span.sorts else {"cells": wave.cells * structs.CELL}
            ),
        }
        self.size = sum(self._sizes.values()) + ALIGNMENT * len(self._sizes)
        self.memory: Tensor | None = None

    def prepare(self, call: structs.Call, stream: Any) -> None:
        """Point `call` at the grouping, after launching the kernels that build it if `memory` does not hold it."""
        built = self.memory is not None
        if self.memory is None:
            self.memory = self.family.gpu.allocate(self.size)
        call.first_lookup, call.end_lookup, call.round_rows = self.span.first, self.span.end, self.round_rows
        call.cells, address = 0, self.memory.data_ptr()
        for name, size in self._sizes.items():
            setattr(call, name, address)
            address += size + -size % ALIGNMENT
        if not built:
            (self._sort if self.span.sorts else self._mark)(call, stream)

    def launch(self, kernel: str, call: structs.Call, stream: Any) -> None:
        """Run one of the fused kernels on the prepared grouping."""
        gpu, family = self.family.gpu, self.family
        ticket_bytes = round_up(self.max_rounds * TICKET_BYTES_PER_ROUND, ALIGNMENT)
        memory = gpu.allocate(ticket_bytes + self.round_rows * family.row_bytes)
        call.tickets = memory.data_ptr()
        call.rows = call.tickets + ticket_bytes
        gpu.clear(call.tickets, ticket_bytes, stream)
        resident = family.tiling.backward_blocks if kernel == "backward" else family.tiling.forward_blocks
        gpu.launch(family.kernels[kernel], resident * gpu.processors, THREADS, call, stream)

    def _id_blocks(self) -> int:
        features, blocks = self.span.wave.num_features, -(-self._lookups // IDS_PER_BLOCK)
        return features * min(blocks, -(-ID_BLOCKS // features))

    def _mark(self, call: structs.Call, stream: Any) -> None:
        gpu, kernels, slices = self.family.gpu, self.family.kernels, self.span.wave.slices
        gpu.clear(call.cells, self._sizes["cells"], stream)
        gpu.launch(kernels["mark_rows"], self._id_blocks(), THREADS, call, stream)
        gpu.launch(kernels["count_slices"], slices, SLICE_THREADS, call, stream)
        gpu.launch(kernels["schedule"], 1, SCHEDULE_THREADS, call, stream)
        gpu.launch(kernels["rank_slices"], slices, SLICE_THREADS, call, stream)

    def _sort(self, call: structs.Call, stream: Any) -> None:
        gpu, kernels, slices = self.family.gpu, self.family.kernels, self.span.wave.slices
        unsorted = torch.full((self._lookups,), slices << 32, dtype=torch.int64, device=gpu.device)
        call.keys, call.num_keys = unsorted.data_ptr(), self._lookups
        gpu.launch(kernels["write_keys"], self._id_blocks(), THREADS, call, stream)
        keys, order = unsorted.sort()
        heads = unsorted
        call.keys, call.order, call.heads = keys.data_ptr(), order.data_ptr(), heads.data_ptr()
        gpu.launch(kernels["flag_heads"], -(-self._lookups // THREADS), THREADS, call, stream)
        heads.cumsum_(0)
        gpu.launch(kernels["number_rows"], -(-max(self._lookups, slices) // THREADS), THREADS, call, stream)
        gpu.launch(kernels["schedule"], 1, SCHEDULE_THREADS, call, stream)
        gpu.launch(kernels["cut_slices"], -(-slices // THREADS), THREADS, call, stream)
