"""Streams Criteo rows from delimited text, plain or gzipped."""

import contextlib
import csv
import gzip
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from flowtt_torchrec.data.criteo import COLUMNS, SPARSE_NAMES, find_columns, to_rows
from flowtt_torchrec.data.threads import map_ahead
from flowtt_torchrec.errors import InputError

# About 8 MB of text, which bounds the memory that each thread uses.
BLOCK_LINES = 32_768
# Pyarrow passes over this much text once for each column, so it should stay in the CPU's cache.
_PARSE_BYTES = 512 * 1024
# The lines that tell a column of ids from one of labels.
_SAMPLE_LINES = 100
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
        blocks = iter(lambda: list(itertools.islice(remaining, BLOCK_LINES)), [])

        def parse(block: tuple[int, list[str]]) -> tuple[np.ndarray, int]:
            start, lines = block
            return _parse(lines, layout, path, first_line=start + 1), start + len(lines)

        yield from map_ahead(parse, zip(itertools.count(position, BLOCK_LINES), blocks))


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
    if len(fields) == len(COLUMNS) + 1 and _starts_with_ids([line, *itertools.islice(file, _SAMPLE_LINES)], delimiter):
        return _Layout(delimiter, len(fields), list(range(1, len(fields))), header_lines=0)
    ends_with_delimiter = fields[len(COLUMNS) :] == [""]
    return _Layout(delimiter, len(COLUMNS) + ends_with_delimiter, list(range(len(COLUMNS))), header_lines=0)


def _starts_with_ids(lines: list[str], delimiter: str) -> bool:
    firsts = [_split(line, delimiter)[0].strip() for line in lines if not _is_blank(line)]
    return len(set(firsts)) == len(firsts) and all(map(str.isdecimal, firsts)) and not {"0", "1"}.issuperset(firsts)


def _parse(lines: list[str], layout: _Layout, path: Path, first_line: int) -> np.ndarray:
    # Pyarrow reads the numbers of a clean block itself. Any other block is gone through line by line.
    with contextlib.suppress(InputError):
        rows = _convert(lines, layout, pa.float32(), str)
        if rows is not None and lines[-1].endswith("\n"):
            return rows
    numbers = [number for number, line in enumerate(lines, first_line) if not _is_blank(line)]
    lines = [lines[number - first_line] for number in numbers]
    if not lines:
        return to_rows([pa.array([], pa.string())] * len(COLUMNS), str)

    def locate(index: int) -> str:
        return f"{path}, line {numbers[index]}"

    rows = _convert(lines, layout, pa.string(), locate)
    if rows is None:
        for index, line in enumerate(lines):
            if line.count('"') % 2:
                raise InputError(f"{locate(index)}: a quotation mark is not closed")
            if len(_split(line, layout.delimiter)) != layout.width:
                raise InputError(_wrong_width(locate(index), layout.width, line, layout.delimiter))
        raise InputError(f"{path}, lines {numbers[0]} to {numbers[-1]}: not delimited text")
    if _ends_inside_a_category(lines[-1], layout):
        raise InputError(f"{locate(-1)}: the file is cut short, inside its last value")
    return rows


def _convert(
    lines: list[str], layout: _Layout, number_type: pa.DataType, locate: Callable[[int], str]
) -> np.ndarray | None:
    """The rows, or None unless each line gives one."""
    names = [str(index) for index in range(layout.width)]
    numbers = {names[index]: number_type for index in layout.columns[: -len(SPARSE_NAMES)]}
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader("".join(lines).encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_PARSE_BYTES),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()) | numbers, null_values=[""], check_utf8=False
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != len(lines):
        return None
    return to_rows([table.column(index).combine_chunks() for index in layout.columns], locate)


def _ends_inside_a_category(line: str, layout: _Layout) -> bool:
    """Whether `line` has no line break, and its last value alone has fewer than Criteo's 8 digits."""
    fields = _split(line, layout.delimiter)
    short = [index for index in layout.columns[-len(SPARSE_NAMES) :] if 0 < len(fields[index].strip()) < 8]
    return short == [layout.width - 1] and not line.endswith("\n")


def _wrong_width(where: str, width: int, line: str, delimiter: str) -> str:
    return f"{where}: expected {width} fields, found {len(_split(line, delimiter))} in {line.rstrip()[:40]!r}"
