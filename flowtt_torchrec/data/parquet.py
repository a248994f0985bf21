"""Streams Criteo rows from Parquet."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from flowtt_torchrec.data.columns import parquet_fields, parquet_names
from flowtt_torchrec.data.criteo import COLUMNS, Block, find_columns, find_id, to_rows


def read_parquet(path: Path, skip: int = 0, scoring: bool = False) -> Iterator[Block]:
    """Yield blocks of rows, each with the number of rows read so far, after the first `skip` rows."""
    all_names = parquet_names(path)
    names = [all_names[index] for index in find_columns(all_names, str(path), scoring)]
    id_names = [all_names[index]] if scoring and (index := find_id(all_names)) is not None else []
    for fields in parquet_fields(path, names + id_names):
        first, position = max(fields.rows_before, skip), fields.rows_before + len(fields.columns[0])
        if first < position:
            unread = [column[first - fields.rows_before :] for column in fields.columns]
            rows = to_rows(unread[: len(names)], partial(_locate, path, first), scoring)
            yield Block(rows, position, len(names) == len(COLUMNS), *map(_ids, unread[len(names) :]))


def _ids(column: pa.Array) -> pa.Array:
    return column if pa.types.is_integer(column.type) else column.cast(pa.string())


def _locate(path: Path, first: int, index: int) -> str:
    return f"{path}, row {first + index + 1}"
