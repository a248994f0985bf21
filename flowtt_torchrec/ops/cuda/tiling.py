"""Chooses the compile-time sizes of the kernels for one table shape."""

import math
from dataclasses import dataclass

WARP = 32
# The block of a kernel that needs no particular one.
THREADS = 256
# The sizes of csrc/tiles/layout.cuh. Its kernels assert that their shared memory fits.
TILE_THREADS, TILE_LINES, PASS_J, PASS_R, BAND = 128, 64, 4, 32, 16
REBUILD_SHARED_BYTES, GRADIENT_SHARED_BYTES = 40 * 1024, 64 * 1024
# A thread of a prefix sum over a grid takes this many entries.
SCAN_ITEMS = 8
# The blocks of pooling, and of the sum of row gradients, with as many as leave 64 registers to a thread.
POOL_THREADS, POOL_BLOCKS, POOL_ENTRIES = 256, 4, 16
SUM_THREADS, SUM_BLOCKS, SUM_SHARED_BYTES = 512, 2, 81 * 1024
# From this many floats on, a row takes so long to move that a block is given fewer lookups at a time.
WIDE_ROW = 128


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def row_stride(q: tuple[int, ...]) -> int:
    """The floats between rows of the row buffer, and of a cache."""
    return round_up(math.prod(q), 4)


def team_lanes(row_floats: int, vector: int, most: int) -> int:
    """The lanes that share a row, with `vector` floats each."""
    return min(next_power_of_two(ceil_div(row_floats, vector)), most)


@dataclass(frozen=True)
class Tiling:
    """How the cores of one shape are cut into passes. csrc/tiles/layout.cuh explains the sizes."""

    q: tuple[int, ...]
    ranks: tuple[int, ...]

    @property
    def pass_i(self) -> int:
        return 2 if self.q[0] <= 2 else 4

    @property
    def tile_groups(self) -> int:
        return TILE_LINES // self.pass_i

    @property
    def item_rows(self) -> int:
        return 2 if self.q[2] <= 4 else 1

    @property
    def item_k(self) -> int:
        return 8 // self.item_rows

    @property
    def bands(self) -> int:
        return 1 if self.ranks[1] <= BAND else 2

    @property
    def i_passes(self) -> int:
        return ceil_div(self.q[0], self.pass_i)

    @property
    def j_passes(self) -> int:
        return ceil_div(self.q[1], PASS_J)

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.q[2], self.item_k)

    @property
    def r_passes(self) -> int:
        return ceil_div(self.ranks[0], PASS_R)

    @property
    def s_passes(self) -> int:
        return ceil_div(self.ranks[1], BAND * self.bands)

    @property
    def group_rows(self) -> int:
        """The rows at which a prefix is cut into another group: 16 items for one warp."""
        return 16 * self.item_rows // self.k_blocks

    @property
    def packed_a_bytes(self) -> int:
        """Of one matrix A as two bf16 halves, with the padding of whole passes."""
        return 4 * self.i_passes * self.pass_i * self.r_passes * PASS_R

    @property
    def packed_d_bytes(self) -> int:
        """Of one matrix D as two bf16 halves, with the padding of whole passes."""
        return 4 * self.s_passes * self.bands * BAND * self.k_blocks * self.item_k

    @property
    def slice_floats(self) -> int:
        return self.ranks[0] * self.q[1] * self.ranks[1]

    @property
    def shape_constants(self) -> dict[str, int]:
        return dict(zip(("Q1", "Q2", "Q3", "R1", "R2"), (*self.q, *self.ranks), strict=True))

    @property
    def record_constants(self) -> dict[str, int]:
        """What the records of a tile depend on."""
        return {"TILE_GROUPS": self.tile_groups, "ITEM_ROWS": self.item_rows}

    @property
    def grouping_constants(self) -> dict[str, int]:
        return {
            "TILE_GROUPS": self.tile_groups,
            "GROUP_ROWS": self.group_rows,
            "SCAN_THREADS": THREADS,
            "SCAN_ITEMS": SCAN_ITEMS,
        }

    @property
    def tile_constants(self) -> dict[str, int]:
        return {
            **self.shape_constants,
            **self.record_constants,
            "BANDS": self.bands,
            "I_PASSES": self.i_passes,
            "J_PASSES": self.j_passes,
            "K_BLOCKS": self.k_blocks,
            "R_PASSES": self.r_passes,
            "S_PASSES": self.s_passes,
            "REBUILD_SHARED_BYTES": REBUILD_SHARED_BYTES,
            "GRADIENT_SHARED_BYTES": GRADIENT_SHARED_BYTES,
        }


@dataclass(frozen=True)
class Gathering:
    """The sizes of a kernel that is built on csrc/common/segments.cuh."""

    threads: int
    blocks: int
    thread_entries: int
    vector: int
    row_floats: int

    @classmethod
    def for_pooling(cls, row_floats: int, vector: int) -> "Gathering":
        return cls(POOL_THREADS, POOL_BLOCKS, 4 if row_floats >= WIDE_ROW else POOL_ENTRIES, vector, row_floats)

    @classmethod
    def for_row_gradients(cls, row_floats: int, vector: int, is_plain: bool) -> "Gathering":
        """An entry that is not plain also has a scale or a range of columns, which take registers."""
        thread_entries = 16 if is_plain else 8
        return cls(SUM_THREADS, SUM_BLOCKS, 4 if row_floats >= WIDE_ROW else thread_entries, vector, row_floats)

    @property
    def max_entries(self) -> int:
        return self.threads * self.thread_entries

    def pool_shared_bytes(self, scaled: bool) -> int:
        """For each entry a source, a key and perhaps a scale; for each thread a vector; and some padding."""
        return self.max_entries * (10 if scaled else 6) + self.threads * 16 + 128

    @property
    def constants(self) -> dict[str, int]:
        return {
            "THREADS": self.threads,
            "BLOCKS": self.blocks,
            "THREAD_ENTRIES": self.thread_entries,
            "VECTOR": self.vector,
            "ROW_FLOATS": self.row_floats,
            "TEAM_LANES": team_lanes(self.row_floats, self.vector, self.threads),
        }
