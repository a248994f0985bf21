"""Streams Criteo rows from delimited text, plain or gzipped."""

import csv
import gzip
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from flowtt_torchrec.data.criteo import COLUMNS, find_columns, to_rows
from flowtt_torchrec.errors import InputError

# About 16 MB of text, which bounds the memory in use.
BLOCK_LINES = 65_536
_DELIMITERS = "\t,;|"


class _Layout(NamedTuple):
    delimiter: str
    width: int
    columns: list[int]
    header_lines: int


def read_text(path: Path, skip: int = 0) -> Iterator[tuple[np.ndarray, int]]:
    """Yield blocks of rows, each with the number of lines read so far, after the first `skip` lines."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with open_file(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        layout = _read_layout(file, path)
        file.seek(0)
        position = max(skip, layout.header_lines)
        remaining = itertools.islice(file, position, None)
        while lines := list(itertools.islice(remaining, BLOCK_LINES)):
            rows = _parse(lines, layout, path, first_line=position + 1)
            position += len(lines)
            yield rows, position


def _is_blank(line: str) -> bool:
    return not line.strip(_DELIMITERS + " \n")


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter))


def _read_layout(file: Iterator[str], path: Path) -> _Layout:
    number, line = next(((number, line) for number, line in enumerate(file, 1) if not _is_blank(line)), (0, ""))
    if not line:
        raise InputError(f"{path}: the file is empty")
    where = f"{path}, line {number}"
    if "\ufffd" in line or "\0" in line:
        raise InputError(
            f"{where}: not UTF-8 text. A gzipped file's name must end in .gz, a Parquet file's in .parquet"
        )
    delimiter = max(_DELIMITERS, key=line.count)
    fields = _split(line, delimiter)
    if {"label", "i1"} & {field.strip().lower() for field in fields}:
        return _Layout(delimiter, len(fields), find_columns(fields, where), header_lines=number)
    if len(fields) == len(COLUMNS) - 1:
        raise InputError(f"{_wrong_width(where, len(COLUMNS), line, delimiter)}. Is it a test set, without labels?")
    ends_with_delimiter = fields[len(COLUMNS) :] == [""]
    return _Layout(delimiter, len(COLUMNS) + ends_with_delimiter, list(range(len(COLUMNS))), header_lines=0)


def _parse(lines: list[str], layout: _Layout, path: Path, first_line: int) -> np.ndarray:
    numbers = [number for number, line in enumerate(lines, first_line) if not _is_blank(line)]
    lines = [lines[number - first_line] for number in numbers]
    names = [str(index) for index in range(layout.width)]
    if not lines:
        return to_rows([pa.array([], pa.string())] * len(COLUMNS), str)

    def locate(index: int) -> str:
        return f"{path}, line {numbers[index]}"

    try:
        table = pyarrow.csv.read_csv(
            io.BytesIO("".join(lines).encode()),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        table = None
    if table is None or len(table) != len(lines):
        for index, line in enumerate(lines):
            if line.count('"') % 2:
                raise InputError(f"{locate(index)}: a quotation mark is not closed")
            if len(_split(line, layout.delimiter)) != layout.width:
                raise InputError(_wrong_width(locate(index), layout.width, line, layout.delimiter))
        raise InputError(f"{path}, lines {numbers[0]} to {numbers[-1]}: not delimited text")
    return to_rows([table.column(index).combine_chunks() for index in layout.columns], locate)


def _wrong_width(where: str, width: int, line: str, delimiter: str) -> str:
    return f"{where}: expected {width} fields, found {len(_split(line, delimiter))} in {line.rstrip()[:40]!r}"
