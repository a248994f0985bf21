"""Writes the scores, as delimited text or Parquet, into a file that appears whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from flowtt_torchrec.errors import InputError

# A spreadsheet runs a cell that starts with one of these, quoted or not. The apostrophe makes the escape reversible.
_FORMULA_START = r"^([=+\-@\t\r'])"


def check_output(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse to write over any of `inputs`, or into one that is a folder."""
    if output.exists() and not output.is_file():
        raise InputError(f"--output {output} must be a regular file")
    for path in inputs:
        if output.resolve().is_relative_to(path.resolve()):
            raise InputError(f"--output {output} would {'be inside' if path.is_dir() else 'replace'} the input {path}")


@contextlib.contextmanager
def table_writer(output: Path) -> Iterator[Callable[[pa.Table], None]]:
    """Gives a function that appends rows. The first call sets the columns."""
    suffixes = output.name.lower()
    parquet = suffixes.endswith((".parquet", ".pq"))
    text_options = pyarrow.csv.WriteOptions(delimiter="\t" if suffixes.endswith((".tsv", ".tsv.gz")) else ",")
    target = output.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".flowtt-partial-", dir=target.parent) as folder:
        partial = Path(folder, "scores")
        with contextlib.ExitStack() as stack:
            sink = stack.enter_context(pa.output_stream(partial, "gzip" if suffixes.endswith(".gz") else None))
            writer: Any = None

            def write(table: pa.Table) -> None:
                nonlocal writer
                if not parquet:
                    table = pa.table(list(map(_inert, table.columns)), table.column_names)
                if writer is None:
                    writer = stack.enter_context(
                        pyarrow.parquet.ParquetWriter(sink, table.schema)
                        if parquet
                        else pyarrow.csv.CSVWriter(sink, table.schema, write_options=text_options)
                    )
                writer.write_table(table)

            yield write
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)


def _inert(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if column.type not in (pa.string(), pa.large_string()):
        return column
    escaped = pc.replace_substring_regex(column, _FORMULA_START, r"'\1", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(column, r"^-\d+$"), column, escaped)
