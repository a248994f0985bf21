"""Chooses the compile-time sizes of the kernels for one table shape and one GPU."""

import dataclasses
import math
from dataclasses import dataclass

WARP = 32
# Eight warps: one per 16 columns of a rank-32 slice B with q2 = 4.
THREADS = 256
# Stacked rows of A per chunk. A taller chunk spreads each load of B further, until C crowds out a second block.
HEIGHTS = (96, 64, 32, 16)
# A lane of the backward kernel keeps this many floats of C, and of dC, in registers.
MAX_PAIRS = 16
# A chunk's rows, and a task's lookups, cover at most this many floats. Larger pieces would end a phase unevenly.
PIECE_FLOATS = 128 * 1024
# Lookups that a block stages at a time: eight per thread. A task aims at 7/8 of them, so that most need one window.
WINDOW = 2048
# The digits of a chunk's rows take two bytes each, three times over.
MAX_CHUNK_ROWS = 1024
# The floats of the output buffer, which holds the gradients of a task's bags.
OUTPUT_BUFFER_FLOATS = 8 * 1024
# The driver's own shared memory per block, and the kernels' few static variables.
RESERVED_SHARED_BYTES = 1024 + 256


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def row_stride(q: tuple[int, ...]) -> int:
    """The floats between rows of the row buffer, and of a cache."""
    return round_up(math.prod(q), 4)


@dataclass(frozen=True)
class Tiling:
    """The fields, in upper case, are the macros of csrc/; csrc/shape.cuh and csrc/schedule.cuh explain them."""

    q1: int
    q2: int
    q3: int
    r1: int
    r2: int
    vector: int
    pass_q2: int
    chunk_groups: int
    chunk_rows: int
    teams: int
    task_bags: int
    task_lookups: int
    window: int = WINDOW
    slice_buffers: int = 1
    forward_blocks: int = 2
    backward_blocks: int = 2

    @property
    def shared_bytes(self) -> tuple[int, int]:
        """Of the forward and the backward kernel; each asserts that its buffers fit."""
        r1, r2 = round_up(self.r1, 16), round_up(self.r2, 8)
        height, width = round_up(self.chunk_groups * self.q1, 16), round_up(self.pass_q2 * r2, 16)
        segments = -(-width // r2)
        headers = 3 * round_up(376 + 2 * self.chunk_rows, 16)
        slices = 4 * (height * (r1 + 8) + r1 * (width + 8))
        rows = THREADS // WARP * (4 * (16 * self.pass_q2 * (r2 + 4) + 64) + 512 + 176)
        gradients = headers + self.slice_buffers * slices + 4 * height * (segments * (r2 + 8) | 8)
        output_buffer = 4 * (self.task_bags + 1 + self.teams) * THREADS // self.teams * self.vector
        bags = round_up(10 * self.window + output_buffer + 4 * (self.task_bags + 1), 16)
        return max(rows, bags), max(gradients, bags + 4 * self.window)

    @property
    def constants(self) -> dict[str, int]:
        forward, backward = self.shared_bytes
        fields = {name.upper(): value for name, value in dataclasses.asdict(self).items()}
        return {**fields, "THREADS": THREADS, "FORWARD_SHARED_BYTES": forward, "BACKWARD_SHARED_BYTES": backward}

    @property
    def schedule_constants(self) -> dict[str, int]:
        """What grouping depends on, so that shapes share its compiled kernels."""
        names = ("CHUNK_GROUPS", "CHUNK_ROWS", "TASK_BAGS", "TASK_LOOKUPS")
        return {name: self.constants[name] for name in names}


def choose(q: tuple[int, ...], ranks: tuple[int, ...], vector: int, shared_bytes: int) -> Tiling:
    """The widest pass and then the tallest chunk with which two blocks, or else one, fit in `shared_bytes`."""
    (q1, q2, q3), (r1, r2) = q, ranks
    row = row_stride(q)
    lanes = min(WARP, max(1 << (row // vector - 1).bit_length(), 2))
    candidates = [
        Tiling(
            *(q1, q2, q3, r1, r2, vector, pass_q2),
            chunk_groups=min(WARP, height // q1),
            chunk_rows=min(MAX_CHUNK_ROWS, PIECE_FLOATS // row),
            teams=THREADS // lanes,
            task_bags=min(THREADS, OUTPUT_BUFFER_FLOATS // (lanes * vector)),
            task_lookups=min(WINDOW * 7 // 8, PIECE_FLOATS // row),
        )
        for heights in (HEIGHTS[:-1], HEIGHTS[-1:])
        for pass_q2 in range(min(q2, MAX_PAIRS // q1), 0, -1)
        if q2 % pass_q2 == 0
        for height in heights
    ]
    for blocks in 2, 1:
        for tiling in candidates:
            forward, backward = (shared_bytes // (size + RESERVED_SHARED_BYTES) for size in tiling.shared_bytes)
            if min(forward, backward) >= blocks:
                # Above rank 64 the fragments of one product need the registers of two blocks.
                most = 2 if max(ranks) <= 64 else 1
                return dataclasses.replace(
                    tiling, forward_blocks=min(forward, most), backward_blocks=min(backward, most)
                )
    raise RuntimeError(f"q={q} with ranks {ranks} does not fit in {shared_bytes} bytes of shared memory")
