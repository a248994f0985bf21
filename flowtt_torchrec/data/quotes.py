"""Finds where the rows of delimited text end, when quoted values may hold line breaks.

Pyarrow lets a stray quotation mark swallow all rows up to the next one, so the marks are checked before it reads them.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data.lines import MAX_LINE, Lines, bytes_of, holds, offsets_of, split_lines
from flowtt_torchrec.errors import InputError

_QUOTED_ON_ONE_LINE = r'"[^"\n]*(?:""[^"\n]*)*"'
_QUOTED = r'"[^"]*(?:""[^"]*)*"'


def whole_rows(blocks: Iterable[Lines], delimiter: str, path: Path) -> Iterator[Lines]:
    """`blocks` with one row to a line: a line break inside a value becomes a carriage return."""
    unfinished = None
    for lines in blocks:
        if unfinished is not None:
            text = pa.concat_arrays([unfinished.text, lines.text])
            lines = Lines(text, np.append(unfinished.numbers, lines.numbers), lines.open_ended)
            unfinished = None
        if holds(lines.text, '"') and not _are_paired(lines.text, delimiter):
            lines, unfinished = _joined(lines, delimiter)
        if len(lines.text):
            yield lines
        if unfinished is not None and len(bytes_of(unfinished.text)) > MAX_LINE:
            break
    if unfinished is not None:
        raise InputError(f"{path}, line {unfinished.numbers[0]}: a quotation mark is not closed")


def unquoted(column: pa.Array) -> pa.Array:
    """Without the marks around a whole value. Any other quotation mark is text."""
    if not holds(column, '"'):
        return column
    enclosed = r'^ *"((?:[^"]|"")*)" *$'
    inside = pc.replace_substring(pc.replace_substring_regex(column, enclosed, r"\1"), '""', '"')
    return pc.if_else(pc.match_substring_regex(column, enclosed), inside, column)


def _are_paired(text: pa.Array, delimiter: str) -> bool:
    """The usual case, which is quick to check: all marks enclose whole values, and no value spans lines."""
    characters = np.frombuffer(bytes_of(text), np.uint8)
    quotes = np.flatnonzero(characters == ord('"'))
    line_ends = offsets_of(text) - offsets_of(text)[0]
    if (np.searchsorted(quotes, line_ends) % 2).any():
        return False
    # A doubled mark counts as one that closes and one that opens. Index -1 is the last line feed.
    is_boundary = np.zeros(256, bool)
    is_boundary[[ord(delimiter), ord("\n"), ord('"')]] = True
    return bool(is_boundary[characters[quotes[0::2] - 1]].all() and is_boundary[characters[quotes[1::2] + 1]].all())


def _joined(lines: Lines, delimiter: str) -> tuple[Lines, Lines | None]:
    """The whole rows, and the lines from the first quotation mark on that is not closed within `lines`."""
    mark = re.escape(delimiter)
    plain_field = rf'(?:{_QUOTED_ON_ONE_LINE}| *(?:[^" {mark}\n][^{mark}\n]*)?)'
    is_plain = pc.match_substring_regex(lines.text, rf"^{plain_field}(?:{mark}{plain_field})*\n$")
    irregular = np.flatnonzero(~is_plain.to_numpy(zero_copy_only=False))
    if not len(irregular):
        return lines, None

    # Text may follow a closing mark, as in `"A" and "B"`, but only in a value that stays on one line.
    value = rf'{_QUOTED} *|{_QUOTED_ON_ONE_LINE}(?!")[^{mark}\n]*|(?![ "])[^{mark}\n]*'
    field = re.compile(rf" *((?:{value})[{mark}\n])".encode())
    data = bytes_of(lines.text).to_pybytes()
    offsets = (offsets_of(lines.text) - offsets_of(lines.text)[0]).tolist()
    starts_row = np.ones(len(lines.text), bool)
    pieces = []
    done = 0
    stop = len(lines.text)
    for index in irregular.tolist():
        if index < done:
            continue
        row = _row_at(data, offsets[index], field)
        if row is None:
            stop = index
            break
        breaks = row.count(b"\n") - 1
        pieces += [data[offsets[done] : offsets[index]], row.replace(b"\n", b"\r", breaks)]
        done = index + breaks + 1
        starts_row[index + 1 : done] = False
    pieces.append(data[offsets[done] : offsets[stop]])
    text = split_lines(b"".join(pieces))
    numbers = lines.numbers[:stop][starts_row[:stop]]
    if stop == len(lines.text):
        return Lines(text, numbers, lines.open_ended), None
    return Lines(text, numbers), Lines(lines.text[stop:], lines.numbers[stop:])


def _row_at(data: bytes, position: int, field: re.Pattern[bytes]) -> bytes | None:
    """The row that starts at `position`, without the spaces before its values, which hide a quote from pyarrow."""
    fields = []
    while True:
        match = field.match(data, position)
        if match is None:
            return None
        fields.append(match[1])
        position = match.end()
        if data[position - 1] == ord("\n"):
            return b"".join(fields)
