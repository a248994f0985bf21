"""Criteo's click-log schema, and the conversion of its columns into rows."""

import binascii
import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data.columns import as_names, as_text, converted
from flowtt_torchrec.errors import InputError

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
    # The `skip` that would continue after these rows.
    position: int
    has_labels: bool = True
    # The `Id` column, if there is one and the rows are read for scoring.
    ids: pa.Array | None = None


def find_columns(names: Sequence[str], where: str, scoring: bool = False) -> list[int]:
    """The position of each of `COLUMNS` among a file's column names, whatever their case and order.

    For `scoring`, a label that is not there is left out.
    """
    given = [name.strip().lower() for name in names]
    wanted = COLUMNS[1:] if scoring and "label" not in given else COLUMNS
    missing = [column for column in wanted if column.lower() not in given]
    if missing == ["label"]:
        raise InputError(f"{where}: there is no label column, and training needs labels")
    if missing:
        label = "" if scoring else "label, "
        raise InputError(f"{where}: the columns must include {label}I1 to I13 and C1 to C26; missing: {missing}")
    if repeated := [column for column in COLUMNS if given.count(column.lower()) > 1]:
        raise InputError(f"{where}: column {repeated[0]} appears more than once")
    return [given.index(column.lower()) for column in wanted]


def find_id(names: Sequence[str]) -> int | None:
    return next((index for index, name in enumerate(names) if name.strip().lower() == "id"), None)


def to_rows(columns: Sequence[pa.Array], locate: Callable[[int], str], scoring: bool = False) -> np.ndarray:
    """Convert columns, in the order of `COLUMNS`. `locate` names the file and position of a row for errors.

    For `scoring`, labels may be empty, or their column left out.
    """
    if len(columns) < len(COLUMNS):
        columns = [pa.nulls(len(columns[0]), pa.float32()), *columns]
    # Filled by column and transposed once, which is faster than 40 strided writes.
    words = np.empty((len(COLUMNS), len(columns[0])), "<u4")
    targets = [*words[: -len(SPARSE_NAMES)].view("<f4"), *words[-len(SPARSE_NAMES) :]]
    kinds = [_OPTIONAL_LABEL if scoring else _LABEL] + [_COUNT] * len(DENSE_NAMES) + [_CATEGORY] * len(SPARSE_NAMES)
    for name, column, target, (convert, expected) in zip(COLUMNS, columns, targets, kinds, strict=True):
        target[:] = converted(column, convert, locate, f"{name} must be {expected}")
    return words.T.ravel().view(ROW)


def _counts(column: pa.Array) -> np.ndarray:
    numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_boolean(column.type)
    values = (column if numeric else as_text(column)).cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    # A fraction is either a thousands separator or a column that has been transformed already.
    if np.isinf(values).any() or (np.floor(values) < values).any():
        raise ValueError("not a count")
    return values


def _labels(column: pa.Array) -> np.ndarray:
    values = _counts(column)
    if not ((values == 0) | (values == 1)).all():
        raise ValueError("label is not 0 or 1")
    return values


def _optional_labels(column: pa.Array) -> np.ndarray:
    values = _counts(column)
    _labels(pa.array(values[~np.isnan(values)]))
    return values


def _categories(column: pa.Array) -> np.ndarray:
    if pa.types.is_integer(column.type):
        # A negative value is one that was stored as an int32.
        values = column.fill_null(0).to_numpy()
        if len(values) and not -(2**31) <= int(values.min()) <= int(values.max()) < 2**32:
            raise ValueError("more than 32 bits")
        return values.astype(np.uint32)
    if pa.types.is_floating(column.type):
        return _categories(as_names(column).cast(pa.int64()))
    with contextlib.suppress(ValueError):
        return _published_categories(column)
    return pc.binary_join_element_wise("0x", as_text(column).fill_null("0"), "").cast(pa.uint32()).to_numpy()


def _published_categories(column: pa.Array) -> np.ndarray:
    """Values as Criteo writes them, 8 digits or none, are decoded in one call on the column's buffer."""
    if column.type != pa.string() or column.null_count or not len(column):
        raise ValueError("not plain text")
    _, offsets, digits = column.buffers()
    ends = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    lengths = np.diff(ends)
    if (lengths & ~8).any():
        raise ValueError("not 8 digits")
    values = np.zeros(len(column), np.uint32)
    values[lengths > 0] = np.frombuffer(binascii.unhexlify(digits[ends[0] : ends[-1]]), ">u4")
    return values


_LABEL = (_labels, "0 or 1")
_OPTIONAL_LABEL = (_optional_labels, "0, 1 or empty")
_COUNT = (_counts, "a whole number or empty")
_CATEGORY = (_categories, "up to 8 hexadecimal digits, an integer of 32 bits, or empty")
