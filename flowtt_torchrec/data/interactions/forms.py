"""Opens a log in any of its forms: delimited text, one line for each user, JSON lines or Parquet."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from flowtt_torchrec.data.columns import Fields, is_parquet, parquet_fields, split_line, text_fields
from flowtt_torchrec.data.interactions.columns import (
    LISTS,
    Columns,
    are_lists,
    is_header_of,
    known_names,
    named_columns,
    unnamed_columns,
)
from flowtt_torchrec.data.lines import first_lines, is_blank, line_blocks, reading, to_bytes
from flowtt_torchrec.errors import InputError

# Enough rows to tell the columns apart, even where one user has thousands.
_SAMPLE_ROWS = 10_000


class Form(NamedTuple):
    names: Sequence[str]
    # The first rows, as text.
    sample: Sequence[Sequence[str]]
    columns: Columns
    # Streams the columns at the given places.
    read: Callable[[Sequence[int]], Iterator[Fields]]


def open_log(path: Path, flag: str | None) -> Form:
    """`flag` is the value of `--columns`."""
    if is_parquet(path):
        return _parquet(path, flag)
    head = first_lines(path, _SAMPLE_ROWS)
    return (_json if head[0][1].lstrip().startswith(("{", "[")) else _delimited)(path, head, flag)


def _parquet(path: Path, flag: str | None) -> Form:
    with reading(path), pyarrow.parquet.ParquetFile(path) as file:
        names, first = file.schema_arrow.names, next(file.iter_batches(_SAMPLE_ROWS), None)
        # Python cannot hold every time, and only the columns of 0 and 1 matter here.
        texts = [c.cast(pa.string()) if pa.types.is_temporal(c.type) else c for c in (first.columns if first else ())]
        sample = [list(map(_text, row)) for row in zip(*(column.to_pylist() for column in texts), strict=True)]
    columns = named_columns(names, flag, str(path))
    return Form(names, sample, columns, lambda places: parquet_fields(path, [names[place] for place in places]))


def _json(path: Path, head: list[tuple[int, str]], flag: str | None) -> Form:
    def record(number: int, line: str) -> dict[str, Any]:
        try:
            found = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: cut short, or not one JSON object a line: {error}") from None
        if not isinstance(found, dict):
            raise InputError(f"{path}, line {number}: expected one JSON object a line")
        return found

    records = [record(*each) for each in head]
    names = list(dict.fromkeys(name for each in records for name in each))

    def values(number: int, line: str, keys: list[str]) -> list[list[str]]:
        found = record(number, line)
        if missing := [key for key in keys if not isinstance(found.get(key), str | int | float)]:
            raise InputError(f"{path}, line {number}: {missing[0]!r} is missing, or is neither text nor a number")
        return [[str(found[key]) for key in keys]]

    def read(places: Sequence[int]) -> Iterator[Fields]:
        return _by_line(path, lambda number, line: values(number, line, [names[place] for place in places]))

    # An object's keys have no order to go by.
    columns = named_columns(names, flag if flag and "=" in flag else None, f"{path}, line {head[0][0]}")
    return Form(names, [[_text(each.get(name)) for name in names] for each in records], columns, read)


def _delimited(path: Path, head: list[tuple[int, str]], flag: str | None) -> Form:
    delimiter, where = _delimiter(head[0][1]), f"{path}, line {head[0][0]}"
    rows = [split_line(line, delimiter) for _, line in head]
    has_header = is_header_of(rows[0], flag) if flag else known_names(rows[0]) > 0
    if known_names(rows[0]) < 2 and not (flag and has_header):
        for number, line in head[1:20]:
            if _delimiter(line) != " " and known_names(split_line(line, _delimiter(line))) == 2:
                raise InputError(f"{path}: the header is on line {number}; remove the lines above it")

    if flag == LISTS or (flag is None and not has_header and delimiter == " " and are_lists(rows)):

        def pairs(number: int, line: str) -> list[list[str]]:
            user, *items = split_line(line, delimiter)
            return [] if has_header and number == head[0][0] else [[user, item] for item in items if item]

        return Form(["user", "item"], [], Columns(0, 1), lambda places: _by_line(path, pairs))

    is_named = flag or has_header
    columns = named_columns(rows[0], flag, where) if is_named else unnamed_columns(rows, delimiter, where)
    names = rows[0] if has_header else flag.split(",") if flag else [f"column {at + 1}" for at in range(len(rows[0]))]
    header = head[0] if has_header else None
    return Form(
        names, rows[has_header:], columns, lambda places: text_fields(path, delimiter, len(names), places, header)
    )


def _by_line(path: Path, rows_of: Callable[[int, str], list[list[str]]]) -> Iterator[Fields]:
    done = 0
    for first, lines in line_blocks(path):
        found = [(at, row) for at, line in enumerate(lines, first) if not is_blank(line) for row in rows_of(at, line)]
        if found:
            numbers, rows = zip(*found, strict=True)
            columns = [pa.array(map(_bytes, column), pa.binary()) for column in zip(*rows, strict=True)]
            yield Fields(path, columns, done, np.array(numbers))
            done += len(found)


def _bytes(text: str) -> bytes:
    try:
        return to_bytes(text)
    except UnicodeEncodeError:  # JSON can spell half a character.
        return text.encode(errors="surrogatepass")


def _delimiter(line: str) -> str:
    return next((mark for mark in ("::", "\t", ";", "|", ",") if mark in line), " ")


def _text(value: object) -> str:
    return "" if value is None else str(value)
