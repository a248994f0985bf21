"""How a table's rows and columns are factored over its cores."""

import functools
import itertools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

# The kernels take three cores, and that is the default. Two and four are reduced to three.
NUM_CORES, CORE_COUNTS = 3, (2, 3, 4)
MAX_ROWS = 2**40
# The kernels hold a row digit in 16 bits.
MAX_ROW_FACTOR = 2**16
# Larger column factors or ranks would not fit the registers and shared memory of every supported GPU.
MAX_COLUMN_FACTOR = 16
MAX_RANK = 128
MAX_DIM = MAX_COLUMN_FACTOR**NUM_CORES
WIDE_DIM = 256
# The `group_size` for ordered ids, chosen on Gowalla's validation split.
ORDERED_GROUP_SIZE = 16
# With a group size, the first row factor is about this many times the middle one. Chosen likewise.
FIRST_OVER_MIDDLE = 8


@dataclass(frozen=True)
class TTShape:
    """A `rows` x `dim` table as cores `[p[k], r[k-1], q[k], r[k]]`, where `ranks` are the inner `r`.

    The products of `p` and `q` may exceed `rows` and `dim`; the padding is never read.
    """

    rows: int
    dim: int
    p: tuple[int, ...]
    q: tuple[int, ...]
    ranks: tuple[int, ...]

    def __post_init__(self) -> None:
        depth = _depth(self.p, self.q, self.ranks)
        for field, name, count, limit in (
            ("p", "tt_p_shapes", depth, MAX_ROW_FACTOR),
            ("q", "tt_q_shapes", depth, MAX_COLUMN_FACTOR),
            ("ranks", "tt_ranks", depth - 1, MAX_RANK),
        ):
            values = getattr(self, field)
            if not isinstance(values, Sequence) or len(values) != count:
                raise ValueError(f"{name} must have {count} entries, got {values!r}")
            object.__setattr__(self, field, tuple(_bounded(f"each of {name}", value, limit) for value in values))
        object.__setattr__(self, "rows", _bounded("num_embeddings", self.rows, MAX_ROWS))
        object.__setattr__(self, "dim", _bounded("embedding_dim", self.dim, MAX_DIM))
        if math.prod(self.p) < self.rows:
            raise ValueError(f"tt_p_shapes {self.p} hold {math.prod(self.p)} rows, fewer than {self.rows}")
        if math.prod(self.q) < self.dim:
            raise ValueError(f"tt_q_shapes {self.q} hold {math.prod(self.q)} columns, fewer than {self.dim}")
        for name, factors, limit in ("tt_p_shapes", self.p, MAX_ROW_FACTOR), ("tt_q_shapes", self.q, MAX_COLUMN_FACTOR):
            if math.prod(factors[:-2]) > limit:
                raise ValueError(f"the first two of four {name} must multiply to at most {limit}, got {factors}")

    @classmethod
    def choose(
        cls,
        rows: int,
        dim: int,
        ranks: int | Sequence[int],
        p: Sequence[int] | None = None,
        q: Sequence[int] | None = None,
        wide_last: bool = False,
    ) -> "TTShape":
        """Fill in near-equal factors where `p` or `q` is absent. The number of cores follows from the lists given.

        With `wide_last`, wide rows get the largest last column factor: the work for each prefix then is the least.
        """
        depth = _depth(p, q, ranks)
        if p is None:
            p = _row_factors(_bounded("num_embeddings", rows, MAX_ROWS), depth)
        if q is None:
            q = _column_factors(_bounded("embedding_dim", dim, MAX_DIM), depth)
            if wide_last and depth == NUM_CORES and dim >= WIDE_DIM:
                q = (*_column_factors(-(-dim // MAX_COLUMN_FACTOR), depth - 1), MAX_COLUMN_FACTOR)
        if not isinstance(ranks, Sequence):
            ranks = (ranks,) * (depth - 1)
        return cls(rows, dim, p, q, ranks)  # type: ignore[arg-type]  # __post_init__ makes the tuples

    @property
    def reduced(self) -> "TTShape":
        """The shape of the same table as three cores."""
        p, q, ranks = self.p, self.q, self.ranks
        if len(p) == NUM_CORES:
            return self
        if len(p) == 2:
            return TTShape(self.rows, self.dim, (p[0], 1, p[1]), (q[0], 1, q[1]), ranks * 2)
        return TTShape(self.rows, self.dim, (p[0] * p[1], *p[2:]), (q[0] * q[1], *q[2:]), ranks[1:])

    def grown(self, rows: int) -> "TTShape":
        """The shape with `rows` rows in which every present row has the same digits."""
        if _bounded("num_embeddings", rows, MAX_ROWS) < self.rows:
            raise ValueError(f"it has {self.rows} rows, and cannot shrink to {rows}")
        first, step = MAX_ROW_FACTOR // math.prod(self.p[1:-2]), math.prod(self.p[1:])
        if rows > first * step:
            raise ValueError(f"with tt_p_shapes {self.p} it can grow to {first * step} rows at most, not to {rows}")
        return TTShape(rows, self.dim, (max(self.p[0], -(-rows // step)), *self.p[1:]), self.q, self.ranks)

    @property
    def core_shapes(self) -> list[tuple[int, int, int, int]]:
        ranks = (1, *self.ranks, 1)
        return [(p, ranks[k], q, ranks[k + 1]) for k, (p, q) in enumerate(zip(self.p, self.q, strict=True))]

    @property
    def numel(self) -> int:
        """The number of elements in all cores."""
        return sum(map(math.prod, self.core_shapes))


def group_factors(rows: int, group_size: int | None) -> tuple[int, int, int] | None:
    """The row factors whose prefix groups hold `group_size` rows. None stands for the default ones.

    A middle slice takes as many bytes as a rank's worth of first ones, so fewer of them leave room for a higher rank.
    """
    if group_size is None:
        return None
    last = min(_bounded("group_size", group_size, MAX_ROW_FACTOR), _bounded("num_embeddings", rows, MAX_ROWS))
    if rows > last * MAX_ROW_FACTOR**2:
        raise ValueError(f"{rows} rows need a group_size of at least {-(-rows // MAX_ROW_FACTOR**2)}, got {last}")
    groups = -(-rows // last)
    middle = max(math.ceil(math.sqrt(groups / FIRST_OVER_MIDDLE)), -(-groups // MAX_ROW_FACTOR))
    return -(-groups // middle), middle, last


def _bounded(name: str, value: object, limit: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not 1 <= int(value) <= limit:
        raise ValueError(f"{name} must be an integer from 1 to {limit}, got {value!r}")
    return int(value)


def _depth(p: object, q: object, ranks: object) -> int:
    """The number of cores, by the first of these that is a list."""
    for name, values, fewer in ("tt_p_shapes", p, 0), ("tt_q_shapes", q, 0), ("tt_ranks", ranks, 1):
        if isinstance(values, Sequence):
            if len(values) + fewer not in CORE_COUNTS:
                raise ValueError(f"{name} must have {2 - fewer} to {4 - fewer} entries, got {values!r}")
            return len(values) + fewer
    return NUM_CORES


def _row_factors(rows: int, depth: int) -> tuple[int, ...]:
    side = round(rows ** (1 / depth))
    side += side**depth < rows
    return -(-rows // side ** (depth - 1)), *[side] * (depth - 1)


@functools.cache
def _column_factors(dim: int, depth: int) -> tuple[int, ...]:
    """The ascending factors with the least sum that cover `dim`; among those, the least padding."""
    if dim > MAX_COLUMN_FACTOR**depth:
        raise ValueError(f"{depth} cores hold at most {MAX_COLUMN_FACTOR**depth} columns, got embedding_dim={dim}")
    candidates = itertools.combinations_with_replacement(range(1, MAX_COLUMN_FACTOR + 1), depth)
    fitting = (q for q in candidates if math.prod(q) >= dim and math.prod(q[:-2]) <= MAX_COLUMN_FACTOR)
    return min(fitting, key=lambda q: (sum(q), math.prod(q)))
