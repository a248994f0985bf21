"""Chooses the compile-time sizes of the kernels for one table shape and one GPU."""

import ctypes
import dataclasses
import math
from dataclasses import dataclass

from flowtt_torchrec.ops.cuda import structs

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
# The digits of a chunk's rows take two bytes each and their homes four, twice over.
MAX_CHUNK_ROWS = 1024
# A sequence always has homes, so they must leave room for the tallest chunk.
MAX_SEQUENCE_CHUNK_ROWS = 256
# Finding the home of a narrower row of a bag takes longer than passing it through the row buffer.
MIN_HOME_FLOATS = 64
# The floats of the output buffer, which holds the gradients of a task's bags.
OUTPUT_BUFFER_FLOATS = 8 * 1024
# The entries that a thread takes in a prefix sum over a grid.
SCAN_ITEMS = 8
# The driver's own shared memory per block, and the kernels' few static variables.
RESERVED_SHARED_BYTES = 1024 + 256

# The kernels take these from here, as macros: a tensor-core tile is TILE wide and DEPTH deep, and the forward kernel
# lists the digits of DIGIT_ROWS rows at a time. More would take shared memory from L1, which holds the slices D.
TILE, DEPTH, DIGIT_ROWS = 16, 8, 256
# The floats of padding that put neighbouring rows of a matrix in other banks of shared memory.
BANK_SHIFT = 8
CHUNKS_UNDER_WAY = 2
POINTER, FLOAT, INT, SHORT, ALIGNMENT = 8, 4, 4, 2, 16
# `Part` of csrc/part.cuh with its padding, and `Header` of csrc/chunk.cuh without its homes and digits.
PART_BYTES = 3 * POINTER + 10 * INT + TILE * structs.GROUP
HEADER_BYTES = structs.CHUNK + ctypes.sizeof(structs.TableRecord) + structs.RATE + WARP * structs.GROUP + 3 * INT
UPCOMING_BYTES = structs.CHUNK + ALIGNMENT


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
    sequences: int = 0
    homes: int = 0
    window: int = WINDOW
    forward_blocks: int = 2
    backward_blocks: int = 2

    @property
    def height(self) -> int:
        return round_up(self.chunk_groups * self.q1, TILE)

    @property
    def width(self) -> int:
        return round_up(self.pass_q2 * round_up(self.r2, DEPTH), TILE)

    @property
    def slices_bytes(self) -> int:
        """Of `Slices` in csrc/prefixes.cuh."""
        r1 = round_up(self.r1, TILE)
        return FLOAT * (self.height * (r1 + BANK_SHIFT) + r1 * (self.width + BANK_SHIFT))

    @property
    def shared_bytes(self) -> tuple[int, int]:
        """Of the forward and the backward kernel, summed by the structs of csrc/. Each asserts that its own fit."""
        r2 = round_up(self.r2, DEPTH)
        products = TILE * self.pass_q2 * (r2 + BANK_SHIFT // 2) + TILE // 2 * BANK_SHIFT
        row_builder = PART_BYTES + FLOAT * products + SHORT * DIGIT_ROWS
        header = round_up(
            HEADER_BYTES + INT * (self.chunk_rows if self.homes else 1) + SHORT * self.chunk_rows, ALIGNMENT
        )
        prefixes = FLOAT * self.height * (-(-self.width // r2) * (r2 + BANK_SHIFT) | BANK_SHIFT)
        core_gradients = CHUNKS_UNDER_WAY * header + UPCOMING_BYTES + self.slices_bytes + prefixes
        output_buffer = FLOAT * (self.task_bags + 1 + self.teams) * THREADS // self.teams * self.vector
        offsets = THREADS // WARP + INT * (self.task_bags + 1)
        bags = round_up((INT + FLOAT + SHORT) * self.window + output_buffer + offsets, ALIGNMENT)
        return max(THREADS // WARP * row_builder, bags), max(core_gradients, bags + INT * self.window)

    @property
    def constants(self) -> dict[str, int]:
        forward, backward = self.shared_bytes
        fields = {name.upper(): value for name, value in dataclasses.asdict(self).items()}
        fixed = {"THREADS": THREADS, "TILE": TILE, "DEPTH": DEPTH, "DIGIT_ROWS": DIGIT_ROWS}
        return {**fields, **fixed, "FORWARD_SHARED_BYTES": forward, "BACKWARD_SHARED_BYTES": backward}

    @property
    def schedule_constants(self) -> dict[str, int]:
        """What grouping depends on, so that shapes share its compiled kernels."""
        names = ("CHUNK_GROUPS", "CHUNK_ROWS", "TASK_BAGS", "TASK_LOOKUPS", "SEQUENCES")
        return {name: self.constants[name] for name in names} | {"SCAN_THREADS": THREADS, "SCAN_ITEMS": SCAN_ITEMS}


def choose(
    q: tuple[int, ...],
    ranks: tuple[int, ...],
    vector: int,
    shared_bytes: int,
    sequences: bool = False,
    whole_sums: bool = False,
) -> Tiling:
    """The widest pass and then the tallest chunk with which two blocks, or else one, fit in `shared_bytes`.

    With `whole_sums`, every bag is a sum of whole rows, so that its gradient is that of each.
    """
    (q1, q2, q3), (r1, r2) = q, ranks
    row = row_stride(q)
    lanes = min(WARP, max(1 << (row // vector - 1).bit_length(), 2))
    wants_homes = whole_sums and vector == 4 and row >= MIN_HOME_FLOATS
    candidates = [
        Tiling(
            *(q1, q2, q3, r1, r2, vector, pass_q2),
            chunk_groups=min(WARP, height // q1),
            chunk_rows=min(MAX_SEQUENCE_CHUNK_ROWS if sequences else MAX_CHUNK_ROWS, PIECE_FLOATS // row),
            teams=THREADS // lanes,
            task_bags=min(THREADS, OUTPUT_BUFFER_FLOATS // (lanes * vector)),
            task_lookups=min(WINDOW * 7 // 8, PIECE_FLOATS // row),
            sequences=int(sequences),
            homes=int(sequences),
        )
        for heights in (HEIGHTS[:-1], HEIGHTS[-1:])
        for pass_q2 in range(min(q2, MAX_PAIRS // q1), 0, -1)
        if q2 % pass_q2 == 0
        for height in heights
    ]

    def resident(tiling: Tiling) -> list[int]:
        return [shared_bytes // (size + RESERVED_SHARED_BYTES) for size in tiling.shared_bytes]

    for blocks in 2, 1:
        for tiling in candidates:
            if min(counts := resident(tiling)) >= blocks:
                # Above rank 64 the fragments of one product need the registers of two blocks.
                forward, backward = (min(count, 2 if max(ranks) <= 64 else 1) for count in counts)
                chosen = dataclasses.replace(tiling, forward_blocks=forward, backward_blocks=backward)
                # Bags get homes only from the shared memory that is left.
                with_homes = dataclasses.replace(chosen, homes=1)
                return with_homes if wants_homes and resident(with_homes)[1] >= backward else chosen
    raise RuntimeError(f"q={q} with ranks {ranks} does not fit in {shared_bytes} bytes of shared memory")
