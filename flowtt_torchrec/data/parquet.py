"""Reads a Parquet file in blocks of bounded size."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from flowtt_torchrec.data.fields import Fields
from flowtt_torchrec.data.lines import reading

SUFFIXES = (".parquet", ".pq")
# A block ends when it reaches either. Rows differ in size, so it is put together from smaller batches.
BLOCK_ROWS = 32_768
BLOCK_BYTES = 2**23
_BATCH_ROWS = 8192
# Each id of a list takes far more memory in the later steps than it does here.
_LIST_BLOCK_BYTES = 2**21
_LIST_BATCH_ROWS = 256


def parquet_names(path: Path) -> list[str]:
    with reading(path), pyarrow.parquet.ParquetFile(path) as file:
        return list(file.schema_arrow.names)


def parquet_blocks(path: Path, names: Sequence[str]) -> Iterator[Fields]:
    """The columns called `names`."""

    def split(fields: Fields) -> list[pa.Array]:
        return [fields.stored[name].combine_chunks() for name in names]

    done = 0
    for table in _tables(path, list(dict.fromkeys(names))):
        yield Fields(path, done, table, split)
        done += len(table)


def _tables(path: Path, names: list[str]) -> Iterator[pa.Table]:
    # Pre-buffering keeps all that it has read, and without a buffer size a whole row group is read at once.
    options = {"pre_buffer": False, "buffer_size": 2**20, "page_checksum_verification": True}
    with reading(path), pyarrow.parquet.ParquetFile(path, **options) as file:
        types = [field.type for field in file.schema_arrow if field.name in names]
        batch_rows = _BATCH_ROWS
        most_bytes = BLOCK_BYTES
        if any(map(pa.types.is_nested, types)):
            batch_rows = _LIST_BATCH_ROWS
            most_bytes = _LIST_BLOCK_BYTES
        has_dictionaries = any(map(pa.types.is_dictionary, types))
        batches = []
        rows = size = 0
        for batch in file.iter_batches(min(batch_rows, BLOCK_ROWS), columns=names, use_threads=False):
            if has_dictionaries:
                batch = pa.record_batch([decoded(column) for column in batch.columns], batch.schema.names)
            batches.append(batch)
            rows += len(batch)
            size += batch.get_total_buffer_size()
            if rows >= BLOCK_ROWS or size >= most_bytes:
                yield pa.Table.from_batches(batches)
                batches = []
                rows = size = 0
        if rows:
            yield pa.Table.from_batches(batches)


def decoded(column: pa.Array) -> pa.Array:
    """A data frame's categorical column as its values."""
    if pa.types.is_dictionary(column.type):
        return column.dictionary_decode()
    return column
