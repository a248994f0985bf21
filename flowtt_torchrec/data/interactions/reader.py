"""Reads who interacted with what, and when."""

from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data.columns import Fields, as_names, as_text, converted
from flowtt_torchrec.data.interactions.columns import NO, warn_of_unused
from flowtt_torchrec.data.interactions.forms import open_log
from flowtt_torchrec.errors import InputError, warn

# No exponent: a spreadsheet that writes 1.36581E+09 has dropped the digits that order the rows.
_NUMBER = r"^-?\d+(\.\d+)?$"


class Interactions(NamedTuple):
    """The rows of a file. Users and items are numbered by the sorted order of their names."""

    users: np.ndarray
    items: np.ndarray
    # In the file's own unit. A file without times is taken to be in time order.
    times: np.ndarray | None
    user_names: pa.Array
    item_names: pa.Array


def read_interactions(path: Path, columns: str | None = None, scoring: bool = False) -> Interactions:
    """`columns` is the flag of that name. For `scoring`, every row is kept, and only its user and item are read."""
    check_file(path)
    form = open_log(path, columns)
    roles = {role: place for role, place in form.columns._asdict().items() if place is not None}
    if scoring:
        roles = {role: roles[role] for role in ("user", "item")}
    else:
        warn_of_unused(form.names, form.sample, form.columns, columns, str(path))
    blocks = []
    for fields in form.read(list(roles.values())):
        given = dict(zip(roles, fields.columns, strict=True))
        if roles.get("time") == len(form.names) - 1:
            _check_last_time(given["time"], fields)
        blocks.append(pa.table({role: _convert(role, column, fields) for role, column in given.items()}))
    if not blocks:
        raise InputError(f"{path}: there are no rows")
    table = pa.concat_tables(blocks)
    if "click" in roles:
        rows, table, name = len(table), table.filter(table["click"]), form.names[roles["click"]]
        if not len(table):
            raise InputError(f"{path}: column {name!r} says that none of its rows is a click")
        if left_out := rows - len(table):
            message = f"{path}: {left_out:,} of {rows:,} rows are left out, since {name!r} says that they are no clicks"
            warn(message)
    (users, user_names), (items, item_names) = _numbered(table["user"]), _numbered(table["item"])
    return Interactions(users, items, table["time"].to_numpy() if "time" in roles else None, user_names, item_names)


def check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path}: " + ("give one regular file" if path.exists() else "no such file"))


def _convert(role: str, column: pa.Array, fields: Fields) -> pa.Array:
    if role == "time":
        return converted(column, _times, fields.locate, "the time must be a plain number or a date like 2014-01-31")
    if role == "click":
        return converted(column, _clicks, fields.locate, "the click must be 0 or 1")
    names = converted(column, _names, fields.locate, f"the {role} must be one line of text, or a whole number")
    if names.null_count:
        raise InputError(f"{fields.locate(pc.index(names.is_null(), True).as_py())}: the {role} is empty")
    return names


def _names(column: pa.Array) -> pa.Array:
    names = as_names(column)
    if pc.any(pc.match_substring(names, "\n")).as_py():
        raise ValueError("a line break")
    return names.cast(pa.large_string())


def _clicks(column: pa.Array) -> pa.Array:
    """An empty value is no click, and a count above 1 is one."""
    return pc.invert(pc.is_in(pc.ascii_lower(as_text(column)).fill_null("0"), pa.array([*NO, "nan"])))


def _times(column: pa.Array) -> pa.Array:
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.int64())
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        column = as_text(column).fill_null("")
        if not pc.all(is_number := pc.match_substring_regex(column, _NUMBER)).as_py():
            pairs = zip(column.to_pylist(), is_number.to_pylist(), strict=True)
            column = pa.array([float(text) if plain else _seconds(text) for text, plain in pairs])
    times = column.cast(pa.float64(), safe=False)
    if not np.isfinite(times.to_numpy(zero_copy_only=False)).all():
        raise ValueError("no time")
    return times


def _seconds(date: str) -> float:
    moment = datetime.fromisoformat(date.replace("Z", "+00:00"))
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def _check_last_time(times: pa.Array, fields: Fields) -> None:
    """A file that stops inside its last time would make that row the oldest."""
    lengths = pc.binary_length(times).to_numpy() if fields.open_ended else []
    if len(lengths) > 1 and lengths[-1] < min(lengths[:-1]):
        raise InputError(f"{fields.locate(len(times) - 1)}: cut short in the middle of the time")


def _numbered(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    names = column.unique().sort()
    return pc.index_in(column, names).to_numpy().astype(np.int64), names
