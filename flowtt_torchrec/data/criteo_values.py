"""Turns the columns of a Criteo file into rows."""

import binascii
import contextlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data import ids
from flowtt_torchrec.data.criteo import COLUMNS, DENSE_NAMES, ROW, SPARSE_NAMES
from flowtt_torchrec.data.fields import converted
from flowtt_torchrec.data.lines import bytes_of, offsets_of
from flowtt_torchrec.data.values import MISSING, as_numbers, is_numeric, read_labels

PUBLISHED_DIGITS = 8
_HEXADECIMAL_DEMAND = "up to 8 hexadecimal digits, an integer of 32 bits, or empty"
_DECIMAL_DEMAND = "an integer of 32 bits, like the categories of the file's first rows, or empty"


def to_rows(
    columns: Sequence[pa.Array], locate: Callable[[int], str], scoring: bool = False, decimal: bool = False
) -> np.ndarray:
    """Convert columns, in the order of `COLUMNS`. The labels are those of `as_clicks`, so some may be -1.

    For `scoring`, labels may be empty, or their column left out. With `decimal`, categories in text are integers.
    """
    if len(columns) < len(COLUMNS):
        columns = [pa.nulls(len(columns[0]), pa.float32()), *columns]
    named = dict(zip(COLUMNS, columns, strict=True))
    # Filled by column and transposed once, which is faster than 40 strided writes.
    words = np.empty((len(COLUMNS), len(columns[0])), "<u4")
    numbers = words.view("<f4")
    numbers[0] = read_labels(named["label"], locate, "label", scoring)
    for place, name in enumerate(DENSE_NAMES, 1):
        numbers[place] = converted(named[name], _counts, locate, f"{name} must be a whole number or empty")
    categories = partial(_categories, decimal=decimal)
    demand = _DECIMAL_DEMAND if decimal else _HEXADECIMAL_DEMAND
    for place, name in enumerate(SPARSE_NAMES, 1 + len(DENSE_NAMES)):
        words[place] = converted(named[name], categories, locate, f"{name} must be {demand}")
    return words.T.ravel().view(ROW)


def are_decimal(categories: Sequence[pa.Array]) -> bool:
    """Whether text holds categories that have been numbered, in place of Criteo's hexadecimal hashes.

    Among 26 columns of hashes there is a letter or a leading zero, or at the least, all have their 8 digits.
    """
    columns = [column for column in categories if column.type in (pa.binary(), pa.string(), pa.large_string())]
    if not columns:
        return False
    values = pa.concat_arrays([column.cast(pa.large_binary()) for column in columns]).drop_null().unique()
    texts = {value.decode(errors="replace").strip() for value in values.to_pylist()} - {"", *MISSING}
    numbers = [text.removeprefix("-").partition(".")[0] for text in texts]
    if not all(number == "0" or (number.isdecimal() and not number.startswith("0")) for number in numbers):
        return False
    return any(len(number) != PUBLISHED_DIGITS for number in numbers)


def _counts(column: pa.Array) -> np.ndarray:
    values = as_numbers(column)
    # A fraction is either a thousands separator or a column that has been transformed already.
    if (np.floor(values) < values).any() or (np.abs(values) > np.finfo(np.float32).max).any():
        raise ValueError("not a count")
    return values


def _categories(column: pa.Array, decimal: bool) -> np.ndarray:
    if pa.types.is_integer(column.type):
        # A negative value is one that was stored as an int32.
        values = column.fill_null(0).to_numpy()
        if len(values) and not -(2**31) <= int(values.min()) <= int(values.max()) < 2**32:
            raise ValueError("more than 32 bits")
        return values.astype(np.uint32)  # type: ignore[no-any-return]
    is_number = decimal or is_numeric(column) or pa.types.is_decimal(column.type)
    if not is_number:
        with contextlib.suppress(ValueError):
            return _published_categories(column)
    column = column.dictionary_encode()
    text = ids.as_ids(column.dictionary).fill_null("0")
    if is_number:
        numbers = text.cast(pa.int64())
    else:
        numbers = pc.binary_join_element_wise("0x", text, "").cast(pa.uint32())
    return _categories(numbers.take(column.indices), decimal)


def _published_categories(column: pa.Array) -> np.ndarray:
    """Values as Criteo writes them, 8 digits or none, are decoded in one call on the column's buffer."""
    column = column.cast(pa.binary())
    lengths = np.diff(offsets_of(column))
    if (lengths & ~PUBLISHED_DIGITS).any():
        raise ValueError("not 8 digits")
    values = np.zeros(len(column), np.uint32)
    if lengths.any():
        values[lengths > 0] = np.frombuffer(binascii.unhexlify(bytes_of(column)), ">u4")
    return values
