"""What is missing, what is a number and what is a click: one rule for every kind of data and every format.

The `as_` functions raise `ValueError` for a value that they cannot take, and `fields.converted` finds its row.
"""

import contextlib
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data.fields import converted
from flowtt_torchrec.errors import InputError

# How databases, data frames and spreadsheets write a missing value. An empty one is missing too.
MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", "\\N")
_TRUTHS = {"false": 0, "true": 1}
_CLICK_WORDS = _TRUTHS | {"f": 0, "t": 1, "no": 0, "yes": 1, "n": 0, "y": 1}
# A cast that fails is slow, so it is tried on this many values first.
_TRIAL_VALUES = 64


def is_numeric(column: pa.Array) -> bool:
    return bool(pa.types.is_integer(column.type) or pa.types.is_floating(column.type))


def as_text(column: pa.Array) -> pa.Array:
    """The column as trimmed text, with empty values null."""
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return pc.if_else(pc.equal(text, ""), None, text)


def as_numbers(column: pa.Array, words: Mapping[str, int] = _TRUTHS) -> np.ndarray:
    """Finite numbers, with NaN for a missing one. `words` are those, in lower case, that stand for a number."""
    values: np.ndarray = _floats(column, words).to_numpy(zero_copy_only=False)
    if np.isinf(values).any():
        raise ValueError("not finite")
    return values


def as_clicks(column: pa.Array) -> np.ndarray:
    """1 for a click, 0 or -1 for none as the file has it, and NaN for a missing value. `Clicks` takes it from here."""
    values = as_numbers(column, _CLICK_WORDS)
    if not ((values == 0) | (np.abs(values) == 1) | np.isnan(values)).all():
        raise ValueError("not a click")
    return values


def read_labels(column: pa.Array, locate: Callable[[int], str], name: str, may_be_missing: bool) -> np.ndarray:
    """`as_clicks` of the column called `name`, or an error with the row of its first bad value."""
    if may_be_missing:
        return converted(column, as_clicks, locate, f"{name} must be 0, 1 or empty")
    return converted(column, _present_clicks, locate, f"{name} must be 0 or 1")


def read_row_ids(column: pa.Array, locate: Callable[[int], str]) -> pa.Array:
    """The column that names the rows to score. It is passed on as it is, but as text unless it holds integers."""
    if pa.types.is_integer(column.type):
        return column
    return converted(column, lambda part: part.cast(pa.string()), locate, "the row's id must be text")


class Clicks:
    """Follows one file's column of clicks. It may write "no click" as 0 or as -1, but with both, one means more."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._no: float | None = None

    def binary(self, values: np.ndarray, locate: Callable[[int], str]) -> np.ndarray:
        """The next result of `as_clicks`, with 0 for -1."""
        places = np.flatnonzero(values <= 0)
        if self._no is None and len(places):
            self._no = float(values[places[0]])
        others = places[values[places] != self._no]
        if len(others):
            raise InputError(
                f"{locate(others[0])}: {self.name} must be {self._no:.0f} or 1, as in the rows above, "
                f"not '{values[others[0]]:.0f}'"
            )
        return np.where(values < 0, 0, values)


def _present_clicks(column: pa.Array) -> np.ndarray:
    values = as_clicks(column)
    if np.isnan(values).any():
        raise ValueError("no label")
    return values


def _floats(column: pa.Array, words: Mapping[str, int]) -> pa.Array:
    if is_numeric(column) or pa.types.is_boolean(column.type):
        return column.cast(pa.float64(), safe=False)
    if column.type in (pa.binary(), pa.string()):
        with contextlib.suppress(pa.ArrowInvalid):
            return _cast(column)
    text = as_text(column)
    with contextlib.suppress(pa.ArrowInvalid):
        return _cast(text)
    # No number has letters whose case matters, so here the words match in any.
    meanings = {word.lower(): None for word in MISSING} | {word: str(number) for word, number in words.items()}
    places = pc.index_in(pc.ascii_lower(text), pa.array(list(meanings)))
    meant = pa.array(list(meanings.values()), pa.string()).take(places)
    return pc.if_else(places.is_valid(), meant, text).cast(pa.float64())


def _cast(text: pa.Array) -> pa.Array:
    text[:_TRIAL_VALUES].cast(pa.float64())
    return text.cast(pa.float64())
