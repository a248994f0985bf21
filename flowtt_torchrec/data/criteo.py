"""Criteo's click-log schema, and the rows that hold it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

DENSE_NAMES = tuple(f"I{number}" for number in range(1, 14))
SPARSE_NAMES = tuple(f"C{number}" for number in range(1, 27))
COLUMNS = ("label", *DENSE_NAMES, *SPARSE_NAMES)

# The number of distinct values in each categorical column of the Kaggle training set.
KAGGLE_TABLE_ROWS = (
    1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194,
    27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572,
)  # fmt: skip
# The tables of MLPerf's DLRM-DCNv2, and the ids in each bag of its multi-hot data.
MLPERF_ROWS = (
    40_000_000, 39_060, 17_295, 7424, 20_265, 3, 7122, 1543, 63, 40_000_000, 3_067_956, 405_282, 10,
    2209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973, 108, 36,
)  # fmt: skip
MLPERF_BAG_SIZES = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)

# Values stay as the log has them. A missing count is NaN and a missing category is 0.
ROW = np.dtype([("label", "<f4"), ("dense", "<f4", len(DENSE_NAMES)), ("sparse", "<u4", len(SPARSE_NAMES))])


class Block(NamedTuple):
    """Consecutive rows of a file. Where they are read for scoring, a missing label is NaN."""

    rows: np.ndarray
    has_labels: bool = True
    # The `Id` column, if there is one and the rows are read for scoring.
    ids: pa.Array | None = None
    # Whether every version of the reader is sure to give these rows.
    is_plain: bool = True


def row_type(bag_sizes: Sequence[int] | None) -> np.dtype:
    """`ROW`, or with `bag_sizes`, a row that has a whole bag of ids in place of each category."""
    if bag_sizes is None:
        return ROW
    bags = [(name, "<u4", (size,)) for name, size in zip(SPARSE_NAMES, bag_sizes, strict=True)]
    return np.dtype([("label", ROW["label"]), ("dense", ROW["dense"]), ("sparse", bags)])


def stored_bag_sizes(rows: np.ndarray) -> tuple[int, ...] | None:
    """The argument of `row_type` that gives the type of `rows`."""
    if rows.dtype == ROW:
        return None
    return tuple(rows.dtype["sparse"][name].shape[0] for name in SPARSE_NAMES)


def words_of(rows: np.ndarray) -> np.ndarray:
    """`rows` as a matrix of 32-bit words: the label, the counts, and then all ids."""
    return np.ascontiguousarray(rows).view("<u4").reshape(len(rows), rows.itemsize // 4)
