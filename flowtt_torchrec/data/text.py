"""Streams Criteo rows from delimited text, plain or gzipped."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.csv

from flowtt_torchrec.data.columns import converted, split_line
from flowtt_torchrec.data.criteo import COLUMNS, SPARSE_NAMES, Block, find_columns, find_id, to_rows
from flowtt_torchrec.data.lines import DELIMITERS, first_lines, is_blank, line_blocks, to_bytes
from flowtt_torchrec.data.threads import map_ahead
from flowtt_torchrec.errors import InputError

# The most lines that a thread takes at a time.
BLOCK_LINES = 32_768
# Pyarrow passes over this much text once for each column, so it should stay in the CPU's cache.
_PARSE_BYTES = 512 * 1024
# The lines that tell a column of labels from one of counts.
_SAMPLE_LINES = 100


class _Layout(NamedTuple):
    delimiter: str
    width: int
    columns: list[int]
    header_lines: int = 0
    id_column: int | None = None
    scoring: bool = False


def read_text(path: Path, skip: int = 0, scoring: bool = False) -> Iterator[Block]:
    """Yield blocks of rows, each with the number of lines read so far, after the first `skip` lines."""
    layout = _read_layout(path, scoring)._replace(scoring=scoring)
    skip = max(skip, layout.header_lines)

    def parse(block: tuple[int, list[str]]) -> Block:
        number, lines = block
        return _parse(lines, layout, path, number)._replace(position=number - 1 + len(lines))

    blocks = (
        (number + start, lines[start : start + BLOCK_LINES])
        for number, lines in line_blocks(path)
        for start in range(max(skip + 1 - number, 0), len(lines), BLOCK_LINES)
    )
    yield from map_ahead(parse, blocks)


def _read_layout(path: Path, scoring: bool) -> _Layout:
    """Without a header, the columns are those of Criteo's own files: all 40, or for scoring all but the label."""
    head = first_lines(path, _SAMPLE_LINES)
    (number, line), where = head[0], f"{path}, line {head[0][0]}"
    delimiter = max(DELIMITERS, key=line.count)
    fields = split_line(line, delimiter)
    if {"label", "i1"} & {field.lower() for field in fields}:
        return _Layout(delimiter, len(fields), find_columns(fields, where, scoring), number, find_id(fields))
    if len(fields) == len(COLUMNS) - 1 and scoring:
        if len(head) == _SAMPLE_LINES and {split_line(each, delimiter)[0] for _, each in head} == {"0", "1"}:
            raise InputError(
                f"{where}: there are {len(fields)} fields, as in a file without labels, but the first looks like a "
                "label. Is a column missing? If not, add a header"
            )
        return _Layout(delimiter, len(fields), list(range(len(fields))))
    if len(fields) == len(COLUMNS) - 1:
        raise InputError(f"{_wrong_width(where, len(COLUMNS), line, delimiter)}. Is it a test set, without labels?")
    if len(fields) < len(COLUMNS) or fields[len(COLUMNS) :] not in ([], [""]):
        raise InputError(
            f"{_wrong_width(where, len(COLUMNS), line, delimiter)}. Criteo's columns in another layout need a header, "
            "and other columns need --dataset table"
        )
    return _Layout(delimiter, len(fields), list(range(len(COLUMNS))))


def _parse(lines: list[str], layout: _Layout, path: Path, first_line: int) -> Block:
    # Pyarrow reads the numbers of a clean block itself. Any other block is gone through line by line.
    with contextlib.suppress(InputError):
        block = _convert(lines, layout, pa.float32(), str)
        # Where no label is needed, a line of nothing but delimiters passes for a row.
        if block is not None and lines[-1].endswith("\n") and not (layout.scoring and any(map(is_blank, lines))):
            return block
    numbers = [number for number, line in enumerate(lines, first_line) if not is_blank(line)]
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
            if len(split_line(line, layout.delimiter)) != layout.width:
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
            pa.BufferReader(to_bytes("".join(lines))),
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
    ids = None
    if layout.scoring and layout.id_column is not None:
        raw = table.column(layout.id_column).combine_chunks().view(pa.binary())
        ids = converted(raw, lambda column: column.cast(pa.string()), locate, "Id must be text")
    return Block(rows, len(lines), len(layout.columns) == len(COLUMNS), ids)


def _ends_inside_a_category(line: str, layout: _Layout) -> bool:
    """Whether `line` has no line break, and its last value alone has fewer than Criteo's 8 digits."""
    fields = split_line(line, layout.delimiter)
    short = [index for index in layout.columns[-len(SPARSE_NAMES) :] if 0 < len(fields[index].strip()) < 8]
    return short == [layout.width - 1] and not line.endswith("\n")


def _wrong_width(where: str, width: int, line: str, delimiter: str) -> str:
    return f"{where}: expected {width} fields, found {len(split_line(line, delimiter))} in {line.rstrip()[:40]!r}"
