"""Streams Criteo rows from Parquet."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet

from flowtt_torchrec.data.criteo import find_columns, to_rows

BLOCK_ROWS = 65_536


def read_parquet(path: Path, skip: int = 0) -> Iterator[tuple[np.ndarray, int]]:
    """Yield blocks of rows, each with the number of rows read so far, after the first `skip` rows."""
    # Pre-buffering keeps all that it has read, and without a buffer size a whole row group is read at once.
    with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        all_names = file.schema_arrow.names
        names = [all_names[index] for index in find_columns(all_names, str(path))]
        position = 0
        for block in file.iter_batches(BLOCK_ROWS, columns=names):
            first = max(position, skip)
            unread = block.slice(min(first - position, len(block)))
            position += len(block)
            if len(unread):
                yield to_rows([unread[name] for name in names], partial(_locate, path, first)), position


def _locate(path: Path, first: int, index: int) -> str:
    return f"{path}, row {first + index + 1}"
