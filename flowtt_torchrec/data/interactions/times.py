"""Reads the times of a log, which only order its rows."""

from datetime import datetime, timezone

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data.values import as_text, is_numeric

TIME_DEMAND = "the time must be a plain number or a date like 2014-01-31"
# No exponent: a spreadsheet that writes 1.36581E+09 has dropped the digits that order the rows.
_NUMBER = r"^-?\d+(\.\d+)?$"
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def as_times(column: pa.Array) -> np.ndarray:
    """A number stays in its own unit. A date becomes seconds, whether it is text or has a type."""
    ticks = 1
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(column.type):
        ticks = _TICKS_PER_SECOND[column.type.unit]
        column = column.cast(pa.int64())
    if not is_numeric(column):
        column = _parsed(as_text(column).fill_null(""))
    times: np.ndarray = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / ticks
    if not np.isfinite(times).all():
        raise ValueError("no time")
    return times


def _parsed(text: pa.Array) -> pa.Array:
    if pc.all(pc.ascii_is_decimal(text)).as_py():
        return text
    is_number = pc.match_substring_regex(text, _NUMBER)
    if pc.all(is_number).as_py():
        return text
    pairs = zip(text.to_pylist(), is_number.to_pylist(), strict=True)
    return pa.array([float(value) if is_plain else _seconds(value) for value, is_plain in pairs])


def _seconds(date: str) -> float:
    moment = datetime.fromisoformat(date.replace("Z", "+00:00"))
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
