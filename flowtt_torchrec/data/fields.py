"""A block of rows from a file of any format, and errors that say where a bad value stands."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from flowtt_torchrec.errors import InputError

Value = TypeVar("Value")
# What a conversion raises for a value that it cannot take.
BAD_VALUE = (ValueError, pa.ArrowNotImplementedError, pa.ArrowTypeError)


@dataclasses.dataclass(frozen=True)
class Fields:
    """Consecutive rows of a file. They are split into columns only on demand, so any thread can do that work."""

    path: Path
    rows_before: int
    # The lines of a text file, or a table of a Parquet file.
    stored: Any
    split: Callable[["Fields"], list[pa.Array]]
    # For text: the line on which each row starts, and whether the last one lacks its line break.
    lines: np.ndarray | None = None
    open_ended: bool = False

    def __len__(self) -> int:
        return len(self.stored)

    def columns(self) -> list[pa.Array]:
        """The columns that were asked for. Those of a text file hold its bytes."""
        return self.split(self)

    def part(self, start: int, stop: int | None = None) -> "Fields":
        """The rows from `start` to `stop`, counted within this block."""
        lines = self.lines
        if lines is not None:
            lines = lines[start:stop]
        open_ended = self.open_ended and (stop is None or stop >= len(self))
        return Fields(self.path, self.rows_before + start, self.stored[start:stop], self.split, lines, open_ended)

    def locate(self, index: int) -> str:
        place = f"{self.path}, row {self.rows_before + index + 1}"
        if self.lines is None:
            return place
        return f"{place}, line {self.lines[index]}"


def converted(
    column: pa.Array, convert: Callable[[pa.Array], Value], locate: Callable[[int], str], demand: str
) -> Value:
    """`convert(column)`. If that raises, the error has the first value that it refuses, after `demand`."""
    with contextlib.suppress(*BAD_VALUE):
        return convert(column)
    index = first_refused(column, convert)
    raise InputError(f"{locate(index)}: {demand}, {_shown(column[index : index + 1])}")


def first_refused(values: pa.Array, convert: Callable[[pa.Array], object]) -> int:
    """The place of the first value for which `convert` raises, by bisection."""
    low = 0
    high = len(values)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            convert(values[low:middle])
            low = middle
        except BAD_VALUE:
            high = middle
    return low


def _shown(one: pa.Array) -> str:
    if one.null_count:
        return "not ''"
    # Python cannot hold every time, nor text that is not UTF-8.
    if pa.types.is_temporal(one.type):
        one = one.cast(pa.string())
    if one.type in (pa.string(), pa.large_string()):
        one = one.cast(pa.large_binary())
    value = one[0].as_py()
    if isinstance(value, bytes):
        try:
            value = value.decode()
        except UnicodeDecodeError:
            return f"but {value!r:.60} is not UTF-8 text"
    return f"not {value!r:.60}"
