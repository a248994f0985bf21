"""The work that one table gives the kernels in one step."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from flowtt_torchrec.tt.shape import TTShape

DEFAULT_ZIPF_EXPONENT = 1.05
# Ids of nearly equal popularity are counted together; this many bands keep the error of that below one percent.
_POPULARITY_BANDS = 128


@dataclass(frozen=True)
class Work:
    """Lookups in `width` columns of the table `shape`."""

    shape: TTShape
    width: int
    bags: float
    lookups: float
    unique_rows: float
    prefixes: float

    @classmethod
    def expected(
        cls, shape: TTShape, bags: float, lookups: float, exponent: float, row_shards: int = 1, width: int | None = None
    ) -> "Work":
        """For one of `row_shards` equal shards, when ids follow Zipf's law and the popular ones lie scattered."""
        unique = _distinct_ids(shape.rows, lookups, exponent)
        counts = (count / row_shards for count in (lookups, unique, scattered_prefixes(shape, unique)))
        return cls(shape, width or shape.dim, bags, *counts)


def scattered_prefixes(shape: TTShape, unique: float) -> float:
    """The prefixes of `unique` rows that lie anywhere in the table."""
    return min(math.ceil(shape.rows / shape.p[-1]) * (1 - (1 - unique / shape.rows) ** shape.p[-1]), unique)


def zipf_rank(quantile: np.ndarray, rows: int, exponent: float) -> np.ndarray:
    """The popularity rank, from 0 to `rows`, below which `quantile` of all lookups fall. It takes tensors too."""
    power = 1 - exponent or 1e-6
    return ((float(rows + 1) ** power - 1) * quantile + 1) ** (1 / power) - 1


@functools.lru_cache(maxsize=4096)
def _distinct_ids(rows: int, lookups: float, exponent: float) -> float:
    power = 1 - exponent or 1e-6
    edges = np.unique(np.geomspace(1, rows + 1, _POPULARITY_BANDS).round())
    shares, ids = np.diff(edges**power) / (edges[-1] ** power - 1), np.diff(edges)
    return float(min(-(ids * np.expm1(-lookups * shares / ids)).sum(), lookups, rows))
