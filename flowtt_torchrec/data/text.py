"""Streams Criteo rows from delimited text, plain or gzipped."""

import contextlib
import csv
import gzip
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

from flowtt_torchrec.data.criteo import COLUMNS, DENSE_NAMES, SPARSE_NAMES, Block, find_columns, find_id, to_rows
from flowtt_torchrec.data.threads import map_ahead
from flowtt_torchrec.errors import InputError

# About 8 MB of text, which bounds the memory that each thread uses.
BLOCK_LINES = 32_768
# Pyarrow passes over this much text once for each column, so it should stay in the CPU's cache.
_PARSE_BYTES = 512 * 1024
# The lines that tell a column of ids from one of labels.
_SAMPLE_LINES = 100
_DELIMITERS = "\t,;|"
_CATEGORY = re.compile(r"[0-9a-fA-F]{8}")


class _Layout(NamedTuple):
    delimiter: str
    width: int
    columns: list[int]
    header_lines: int = 0
    id_column: int | None = None
    scoring: bool = False


def read_text(path: Path, skip: int = 0, scoring: bool = False) -> Iterator[Block]:
    """Yield blocks of rows, each with the number of lines read so far, after the first `skip` lines."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with open_file(path, "rt", encoding="utf-8-sig", errors="replace") as file:
        layout = _read_layout(file, path, scoring)._replace(scoring=scoring)
        file.seek(0)
        position = max(skip, layout.header_lines)
        remaining = itertools.islice(file, position, None)
        blocks = iter(lambda: list(itertools.islice(remaining, BLOCK_LINES)), [])

        def parse(block: tuple[int, list[str]]) -> Block:
            start, lines = block
            return _parse(lines, layout, path, first_line=start + 1)._replace(position=start + len(lines))

        yield from map_ahead(parse, zip(itertools.count(position, BLOCK_LINES), blocks))


def _is_blank(line: str) -> bool:
    return not line.strip(_DELIMITERS + " \n")


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter))


def _read_layout(file: Iterator[str], path: Path, scoring: bool) -> _Layout:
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
        return _Layout(delimiter, len(fields), find_columns(fields, where, scoring), number, find_id(fields))
    lines = [line, *itertools.islice(file, _SAMPLE_LINES)]
    sample = [[field.strip() for field in _split(each, delimiter)] for each in lines if not _is_blank(each)]
    if scoring and (first := _first_count_without_labels(sample, where)) is not None:
        columns = list(range(first, first + len(COLUMNS) - 1))
        return _Layout(delimiter, len(fields), columns, id_column=0 if first else None)
    if len(fields) == len(COLUMNS) - 1:
        raise InputError(f"{_wrong_width(where, len(COLUMNS), line, delimiter)}. Is it a test set, without labels?")
    if len(fields) == len(COLUMNS) + 1 and _starts_with_ids(sample):
        return _Layout(delimiter, len(fields), list(range(1, len(fields))), id_column=0)
    ends_with_delimiter = fields[len(COLUMNS) :] == [""]
    return _Layout(delimiter, len(COLUMNS) + ends_with_delimiter, list(range(len(COLUMNS))))


def _first_count_without_labels(sample: list[list[str]], where: str) -> int | None:
    """Where I1 is in rows that have no header, or None unless they lack the label."""
    width = len(sample[0])
    if width == len(COLUMNS) - 1:
        if len(sample) > _SAMPLE_LINES and {row[0] for row in sample} == {"0", "1"}:
            raise InputError(
                f"{where}: there are {width} fields, as in a file without labels, but the first looks like a label. "
                "Is a column missing? If not, add a header"
            )
        return 0
    rows = [row for row in sample if len(row) == width]
    if width != len(COLUMNS):
        return None
    # A delimiter at the end of each line makes up for the label, and C1 is then in the place of I13.
    categories = sum(_CATEGORY.fullmatch(row[len(DENSE_NAMES)]) is not None for row in rows)
    if 2 * categories > len(rows) and not any(row[-1] for row in rows):
        return 0
    return 1 if _starts_with_ids(sample) else None


def _starts_with_ids(sample: list[list[str]]) -> bool:
    firsts = [row[0] for row in sample]
    return len(set(firsts)) == len(firsts) and all(map(str.isdecimal, firsts)) and not {"0", "1"}.issuperset(firsts)


def _parse(lines: list[str], layout: _Layout, path: Path, first_line: int) -> Block:
    # Pyarrow reads the numbers of a clean block itself. Any other block is gone through line by line.
    with contextlib.suppress(InputError):
        block = _convert(lines, layout, pa.float32(), str)
        # Where no label is needed, a line of nothing but delimiters passes for a row.
        if block is not None and lines[-1].endswith("\n") and not (layout.scoring and any(map(_is_blank, lines))):
            return block
    numbers = [number for number, line in enumerate(lines, first_line) if not _is_blank(line)]
    lines = [lines[number - first_line] for number in numbers]
    if not lines:
        return Block(to_rows([pa.array([], pa.string())] * len(COLUMNS), str), 0)

    def locate(index: int) -> str:
        return f"{path}, line {numbers[index]}"

    block = _convert(lines, layout, pa.string(), locate)
    if block is None:
        for index, line in enumerate(lines):
            if line.count('"') % 2:
                raise InputError(f"{locate(index)}: a quotation mark is not closed")
            if len(_split(line, layout.delimiter)) != layout.width:
                raise InputError(_wrong_width(locate(index), layout.width, line, layout.delimiter))
        raise InputError(f"{path}, lines {numbers[0]} to {numbers[-1]}: not delimited text")
    if _ends_inside_a_category(lines[-1], layout):
        raise InputError(f"{locate(-1)}: the file is cut short, inside its last value")
    return block


def _convert(lines: list[str], layout: _Layout, number_type: pa.DataType, locate: Callable[[int], str]) -> Block | None:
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
    rows = to_rows([table.column(index).combine_chunks() for index in layout.columns], locate, layout.scoring)
    ids = table.column(layout.id_column).combine_chunks() if layout.scoring and layout.id_column is not None else None
    return Block(rows, len(lines), len(layout.columns) == len(COLUMNS), ids)


def _ends_inside_a_category(line: str, layout: _Layout) -> bool:
    """Whether `line` has no line break, and its last value alone has fewer than Criteo's 8 digits."""
    fields = _split(line, layout.delimiter)
    short = [index for index in layout.columns[-len(SPARSE_NAMES) :] if 0 < len(fields[index].strip()) < 8]
    return short == [layout.width - 1] and not line.endswith("\n")


def _wrong_width(where: str, width: int, line: str, delimiter: str) -> str:
    return f"{where}: expected {width} fields, found {len(_split(line, delimiter))} in {line.rstrip()[:40]!r}"
