"""How a table's rows and columns are factored over its cores."""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass

NUM_CORES = 3
MAX_ROWS = 2**40
# The kernels hold a row digit in 16 bits.
MAX_ROW_FACTOR = 2**16
# Larger column factors or ranks would not fit the registers and shared memory of every supported GPU.
MAX_COLUMN_FACTOR = 16
MAX_RANK = 128
MAX_DIM = MAX_COLUMN_FACTOR**NUM_CORES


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
        for field, name, count, limit in (
            ("p", "tt_p_shapes", NUM_CORES, MAX_ROW_FACTOR),
            ("q", "tt_q_shapes", NUM_CORES, MAX_COLUMN_FACTOR),
            ("ranks", "tt_ranks", NUM_CORES - 1, MAX_RANK),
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

    @classmethod
    def choose(
        cls,
        rows: int,
        dim: int,
        ranks: int | Sequence[int],
        p: Sequence[int] | None = None,
        q: Sequence[int] | None = None,
    ) -> "TTShape":
        """Fill in near-equal factors where `p` or `q` is absent."""
        if p is None:
            p = _row_factors(_bounded("num_embeddings", rows, MAX_ROWS))
        if q is None:
            q = _column_factors(_bounded("embedding_dim", dim, MAX_DIM))
        if not isinstance(ranks, Sequence):
            ranks = (ranks,) * (NUM_CORES - 1)
        return cls(rows, dim, p, q, ranks)  # type: ignore[arg-type]  # __post_init__ makes the tuples

    @property
    def core_shapes(self) -> list[tuple[int, int, int, int]]:
        ranks = (1, *self.ranks, 1)
        return [(p, ranks[k], q, ranks[k + 1]) for k, (p, q) in enumerate(zip(self.p, self.q, strict=True))]

    @property
    def numel(self) -> int:
        """The number of elements in all cores."""
        return sum(map(math.prod, self.core_shapes))


def highest_rank(fits: Callable[[int], bool]) -> int | None:
    """The highest rank that the kernels take and that `fits`, if there is one."""
    return next(filter(fits, range(MAX_RANK, 0, -1)), None)


def _bounded(name: str, value: object, limit: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or not 1 <= int(value) <= limit:
        raise ValueError(f"{name} must be an integer from 1 to {limit}, got {value!r}")
    return int(value)


def _row_factors(rows: int) -> tuple[int, ...]:
    side = round(rows ** (1 / 3))
    side += side**3 < rows
    return -(-rows // side**2), side, side


@functools.cache
def _column_factors(dim: int) -> tuple[int, ...]:
    """The ascending factors with the least sum that cover `dim`; among those, the least padding."""
    candidates = itertools.combinations_with_replacement(range(1, MAX_COLUMN_FACTOR + 1), NUM_CORES)
    return min((q for q in candidates if math.prod(q) >= dim), key=lambda q: (sum(q), math.prod(q)))
