"""Reads who interacted with what, and when, from the published forms of Amazon reviews and MovieLens."""

import csv
import gzip
import zlib
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data.interactions.lines import parse
from flowtt_torchrec.errors import InputError

# Only this many rows are Python objects at a time.
BLOCK_ROWS = 65_536
_SCHEMA = pa.schema({"user": pa.large_string(), "item": pa.large_string(), "time": pa.float64()})


class Interactions(NamedTuple):
    """The rows of a file. Users and items are numbered by the sorted order of their names."""

    users: np.ndarray
    items: np.ndarray
    # In the file's own unit. A file without times is taken to be in time order.
    times: np.ndarray | None
    user_names: pa.Array
    item_names: pa.Array


def read_interactions(path: Path, columns: str | None = None) -> Interactions:
    """`columns` names the columns of delimited text in order, as in "item,user,rating,timestamp"."""
    check_file(path)
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    blocks = []
    try:
        with open_file(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            rows = parse(path, file, columns)
            while block := list(islice(rows, BLOCK_ROWS)):
                blocks.append(pa.table(list(zip(*block, strict=True)), schema=_SCHEMA))
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"{path}: unreadable, damaged or cut short: {error}") from error
    if not blocks:
        raise InputError(f"{path}: there are no rows")
    table = pa.concat_tables(blocks)
    (users, user_names), (items, item_names) = _numbered(table["user"]), _numbered(table["item"])
    times = None if table["time"].null_count else table["time"].to_numpy()
    return Interactions(users, items, times, user_names, item_names)


def check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path}: " + ("give one regular file" if path.exists() else "no such file"))


def _numbered(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    names = column.unique().sort()
    return pc.index_in(column, names).to_numpy().astype(np.int64), names
