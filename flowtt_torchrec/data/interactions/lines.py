"""Turns the lines of delimited text or of JSON into users, items and times."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from itertools import chain, islice
from pathlib import Path

from flowtt_torchrec.data.interactions.columns import Columns, is_header, named_columns, unnamed_columns
from flowtt_torchrec.errors import InputError

Row = tuple[str, str, float | None]
_Lines = Iterator[tuple[int, str]]

# Enough rows to tell the columns apart, even where one user has thousands.
_SAMPLE_LINES = 10_000
# No exponent: a spreadsheet that writes 1.36581E+09 has dropped the digits that order the rows.
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


def parse(path: Path, file: Iterator[str], names: str | None) -> Iterator[Row]:
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip('\t,;|" \n'))
    if not (head := list(islice(lines, _SAMPLE_LINES))):
        return iter(())
    first = head[0][1]
    if "\ufffd" in first[:2] or "\0" in first:
        raise InputError(f"{path}: not UTF-8 text. A gzipped file's name must end in .gz")
    if first.lstrip().startswith(("{", "[")):
        return _json_rows(path, chain(head, lines))
    return _delimited_rows(path, head, lines, names)


def _json_rows(path: Path, lines: _Lines) -> Iterator[Row]:
    keys: list[str] = []
    for number, line in lines:
        try:
            record = json.loads(line)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: cut short, or not one JSON object a line: {error}") from None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number}: expected one JSON object a line")
        if not keys:
            names = list(record)
            keys = [names[k] for k in named_columns(names, f"{path}, line {number}") if k is not None]
        if missing := [key for key in keys if not isinstance(record.get(key), str | int | float)]:
            raise InputError(f"{path}, line {number}: {missing[0]!r} is missing, or is neither text nor a number")
        yield _row([str(record[key]).strip() for key in keys], Columns(0, 1, 2 if keys[2:] else None), path, number)


def _delimiter(line: str) -> str:
    return next((mark for mark in ("::", "\t", ";", "|", ",") if mark in line), " ")


def _is_header_line(line: str) -> bool:
    return _delimiter(line) != " " and is_header(line.split(_delimiter(line)))


def _delimited_rows(path: Path, head: list[tuple[int, str]], rest: _Lines, names: str | None) -> Iterator[Row]:
    first = head[0][1]
    delimiter = _delimiter(first)
    later = [number for number, line in head[1:20] if _is_header_line(line)]
    if later and not _is_header_line(first):
        raise InputError(f"{path}: the header is on line {later[0]}; remove the lines above it")

    def split(number: int, line: str) -> list[str]:
        if delimiter == "::" or '"' not in line:
            fields = line.split(None if delimiter == " " else delimiter)
        elif line.count('"') % 2:
            raise InputError(f"{path}, line {number}: a quotation mark is not closed")
        else:
            fields = next(csv.reader([line.strip("\n ")], delimiter=delimiter, skipinitialspace=True))
        return [field.strip() for field in fields]

    header, where = split(*head[0]), f"{path}, line {head[0][0]}"
    if names is not None:
        columns = named_columns(names.split(","), "--columns")
        if (count := names.count(",") + 1) != len(header):
            raise InputError(f"{where}: --columns names {count} columns, but there are {len(header)}")
    elif is_header(header):
        columns = named_columns(header, where)
    else:
        columns = unnamed_columns([split(*each) for each in head], delimiter, where)

    skipped = header if is_header(header) else None
    shortest = None
    for number, line in chain(head, rest):
        if (fields := split(number, line)) == skipped:
            continue
        if len(fields) != len(header):
            raise InputError(
                f"{path}, line {number}: expected {len(header)} fields as in line {head[0][0]}, "
                f"found {len(fields)} in {line.rstrip()[:60]!r}"
            )
        if columns.time == len(fields) - 1 and not line.endswith("\n") and len(fields[-1]) < (shortest or 0):
            raise InputError(f"{path}, line {number}: cut short in the middle of the time {fields[-1]!r}")
        shortest = min(shortest or len(fields[-1]), len(fields[-1]))
        yield _row(fields, columns, path, number)


def _id(text: str) -> str:
    """Data frames write a column of whole numbers as 31.0 once it has had a gap."""
    return text[:-2] if text.endswith(".0") and text[:-2].isdecimal() else text


def _row(fields: Sequence[str], columns: Columns, path: Path, number: int) -> Row:
    user, item = _id(fields[columns.user]), _id(fields[columns.item])
    if not user or not item:
        raise InputError(f"{path}, line {number}: the {'item' if user else 'user'} is empty")
    if "\ufffd" in user or "\ufffd" in item:
        raise InputError(f"{path}, line {number}: not UTF-8 text")
    if columns.time is None:
        return user, item, None
    time = fields[columns.time]
    if _NUMBER.fullmatch(time):
        return user, item, float(time)
    try:
        moment = datetime.fromisoformat(time.replace("Z", "+00:00"))
    except ValueError:
        raise InputError(
            f"{path}, line {number}: the time must be a plain number or a date like 2014-01-31, not {time!r:.60}"
        ) from None
    return user, item, moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
