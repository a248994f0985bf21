"""Streams chosen columns of delimited text or Parquet, and says where a bad value stands."""

import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from flowtt_torchrec.data.lines import MAX_LINE, is_blank, line_blocks, reading, to_bytes
from flowtt_torchrec.errors import InputError

PARQUET_SUFFIXES = (".parquet", ".pq")
PARQUET_BLOCK_ROWS = 32_768
Value = TypeVar("Value")
_BAD_VALUE = (ValueError, pa.ArrowNotImplementedError, pa.ArrowTypeError)


class Fields(NamedTuple):
    """Some columns of consecutive rows. Those of a text file hold its bytes."""

    path: Path
    columns: list[pa.Array]
    rows_before: int
    # For text: the line on which each row starts, and whether the last one lacks its line break.
    lines: np.ndarray | None = None
    open_ended: bool = False

    def locate(self, index: int) -> str:
        line = "" if self.lines is None else f", line {self.lines[index]}"
        return f"{self.path}, row {self.rows_before + index + 1}{line}"


def converted(
    column: pa.Array, convert: Callable[[pa.Array], Value], locate: Callable[[int], str], demand: str
) -> Value:
    """`convert(column)`. If that raises, the error has the first value that it refuses, after `demand`."""
    with contextlib.suppress(*_BAD_VALUE):
        return convert(column)
    low, high = 0, len(column)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            convert(column[low:middle])
            low = middle
        except _BAD_VALUE:
            high = middle
    value = column.view(pa.binary())[low].as_py() if column.type == pa.string() else column[low].as_py()
    try:
        value = value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise InputError(f"{locate(low)}: {demand}, but {value!r:.60} is not UTF-8 text") from None
    raise InputError(f"{locate(low)}: {demand}, not {value!r:.60}")


def as_text(column: pa.Array) -> pa.Array:
    """The column as trimmed text, with empty values null."""
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    return pc.if_else(pc.equal(text, ""), None, text)


def as_names(column: pa.Array) -> pa.Array:
    """Ids as text. Data frames turn whole numbers into floats once a column has had a gap, so 31.0 is 31."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        if pc.any(pc.greater(pc.abs(column), 2.0 ** (53 if column.type == pa.float64() else 24))).as_py():
            raise ValueError("a float this large has lost digits")
        column = column.cast(pa.int64())
    text = as_text(column)
    if pc.any(pc.match_substring(text, ".")).as_py():
        return pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
    return text


def find_column(names: Sequence[str], wanted: str, where: str) -> int | None:
    """The place of `wanted`: as it is spelled, or else in any case and with any of space, _ and - between words."""
    for spell in str.strip, lambda name: re.sub(r"[\s_-]+", "_", name.strip()).casefold():
        places = [place for place, name in enumerate(names) if spell(name) == spell(wanted)]
        if len(places) > 1:
            raise InputError(f"{where}: column {wanted!r} appears more than once")
        if places:
            return places[0]
    return None


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in PARQUET_SUFFIXES


def parquet_names(path: Path) -> list[str]:
    with reading(path), pyarrow.parquet.ParquetFile(path) as file:
        return list(file.schema_arrow.names)


def parquet_fields(path: Path, names: Sequence[str]) -> Iterator[Fields]:
    # Pre-buffering keeps all that it has read, and without a buffer size a whole row group is read at once.
    options = {"pre_buffer": False, "buffer_size": 2**20, "page_checksum_verification": True}
    with reading(path), pyarrow.parquet.ParquetFile(path, **options) as file:
        done = 0
        for block in file.iter_batches(PARQUET_BLOCK_ROWS, columns=list(dict.fromkeys(names)), use_threads=False):
            columns = [block[name] for name in names]
            yield Fields(path, [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in columns], done)
            done += len(block)


def split_line(line: str, delimiter: str) -> list[str]:
    """The trimmed fields of one line. A `delimiter` of " " is any run of white space."""
    return [field.strip() for field in next(_records(iter([line]), delimiter))]


def text_fields(
    path: Path, delimiter: str, width: int, places: Sequence[int], header: tuple[int, str] | None
) -> Iterator[Fields]:
    """The columns at `places` of the rows after `header`, which is a line's number and text.

    Blank rows are skipped, and so are repeats of the header, as in files that have been joined.
    """
    blocks, done, start = line_blocks(path), 0, header[0] + 1 if header else 1
    for number, lines in blocks:
        number, lines = max(number, start), lines[max(start - number, 0) :]
        repeats = (header[1], "\ufeff" + header[1]) if header else ()
        while lines:
            open_ended = not lines[-1].endswith("\n")
            lines[-1] += "\n" * open_ended
            columns = None if any(map(lines.__contains__, repeats)) else _parse_clean(lines, delimiter, width, places)
            if columns is None:
                numbers, columns, number, lines = _parse_slowly(
                    path, number, lines, blocks, delimiter, width, places, repeats
                )
            else:
                numbers, lines = np.arange(number, number + len(lines)), []
            if len(numbers):
                yield Fields(path, columns, done, numbers, open_ended)
                done += len(numbers)


def _parse_clean(lines: list[str], delimiter: str, width: int, places: Sequence[int]) -> list[pa.Array] | None:
    """The columns, if each line is one whole row and none is blank."""
    text = "".join(lines)
    if delimiter == "::" or (delimiter == " " and any(mark in text for mark in ('"', "\t", "  ", " \n"))):
        return None
    # In tab-separated text a quotation mark is text, unless a pair of them encloses a whole value.
    if '"' in text and (delimiter == "\t" or f'{delimiter} "' in text or lines[-1].count('"') % 2):
        return None
    names = [str(place) for place in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(to_bytes(text)),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=4 * MAX_LINE),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values='"' in text),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.binary()), include_columns=[names[at] for at in set(places)]
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = [table[names[place]].combine_chunks() for place in places]
    if len(table) != len(lines):
        return None
    doubtful = np.flatnonzero(pc.equal(pc.binary_length(pc.ascii_trim_whitespace(columns[0].view(pa.string()))), 0))
    return None if any(is_blank(lines[index]) for index in doubtful) else columns


def _parse_slowly(
    path: Path,
    number: int,
    lines: list[str],
    blocks: Iterator[tuple[int, list[str]]],
    delimiter: str,
    width: int,
    places: Sequence[int],
    repeats: Sequence[str],
) -> tuple[np.ndarray, list[pa.Array], int, list[str]]:
    """Row by row. A quoted line break may draw in the next block, whose unread rest is returned with its number."""
    own = len(lines)

    def supply() -> Iterator[str]:
        for index in itertools.count():
            if index == len(lines):
                lines.extend(next(blocks, (0, []))[1])
                if index == len(lines):
                    return
            taken.append(lines[index].removesuffix("\n") + "\n")
            yield taken[-1]

    taken: list[str] = []
    records, used, numbers, rows = _records(supply(), delimiter), 0, [], []
    while used < own:
        where = f"{path}, line {number + used}"
        try:
            fields = next(records)
            if len(taken) > 1 or (fields[-1:] and fields[-1].endswith("\n")):
                # A stray quotation mark would otherwise swallow the rows up to the next one.
                next(csv.reader(taken, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            raise InputError(f"{where}: a quotation mark is not closed") from None
        if not is_blank(taken[0]) or len(taken) > 1:
            if len(fields) != width and taken[0] not in repeats:
                raise InputError(f"{where}: expected {width} fields, found {len(fields)} in {taken[0].rstrip()[:60]!r}")
            if taken[0] not in repeats:
                numbers.append(number + used)
                rows.append([to_bytes(fields[place]) for place in places])
        used += len(taken)
        taken.clear()
    return (
        np.array(numbers),
        [pa.array(column, pa.binary()) for column in zip(*rows, strict=True)],
        number + used,
        lines[used:],
    )


def _records(lines: Iterator[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == "::":
        return (line.rstrip("\n").split(delimiter) for line in lines)
    if delimiter == "\t":
        return ([_unquoted(field) for field in line.rstrip("\n").split(delimiter)] for line in lines)
    if delimiter == " ":
        return ([_unquoted(field) for field in line.split()] for line in lines)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _unquoted(field: str) -> str:
    enclosed = '"' in field and re.fullmatch(r'\s*"((?:[^"]|"")*)"\s*', field)
    return enclosed[1].replace('""', '"') if enclosed else field
