"""Streams Criteo rows from Parquet."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from flowtt_torchrec.data.criteo import COLUMNS, Block, find_columns, find_id, to_rows

BLOCK_ROWS = 65_536


def read_parquet(path: Path, skip: int = 0, scoring: bool = False) -> Iterator[Block]:
    """Yield blocks of rows, each with the number of rows read so far, after the first `skip` rows."""
    # Pre-buffering keeps all that it has read, and without a buffer size a whole row group is read at once.
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        all_names = file.schema_arrow.names
        names = [all_names[index] for index in find_columns(all_names, str(path), scoring)]
        id_names = [all_names[index]] if scoring and (index := find_id(all_names)) is not None else []
        position = 0
        for block in file.iter_batches(BLOCK_ROWS, columns=names + id_names):
            first = max(position, skip)
            unread = block.slice(min(first - position, len(block)))
            position += len(block)
            if len(unread):
                rows = to_rows([unread[name] for name in names], partial(_locate, path, first), scoring)
                yield Block(rows, position, len(names) == len(COLUMNS), *(_ids(unread[name]) for name in id_names))


def _ids(column: pa.Array) -> pa.Array:
    return column if pa.types.is_integer(column.type) else column.cast(pa.string())


def _locate(path: Path, first: int, index: int) -> str:
    return f"{path}, row {first + index + 1}"
