"""Reads delimited text. All of it goes through the one call of pyarrow's reader in `_parse`."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from flowtt_torchrec.data.fields import Fields, first_refused
from flowtt_torchrec.data.lines import (
    HEAD_BYTES,
    Lines,
    bytes_of,
    first_line,
    holds,
    line_blocks,
    offsets_of,
    split_lines,
)
from flowtt_torchrec.data.quotes import unquoted, whole_rows
from flowtt_torchrec.errors import InputError, warn

_DELIMITERS = ("\t", "::", ";", ",", "|")
# With these delimiters, quotation marks protect what they enclose. With the others they are mostly text, as in 12".
_QUOTING = (",", ";", "|")
# Pyarrow passes over this much text once for each column, so it should stay in the CPU's cache.
_PARSE_BYTES = 2**19
_LIBSVM_LINE = re.compile(rb"[-+]?[\d.]+([ \t]+(\w+:)?\d+:[-+\d.e]+)+\s*")


def find_delimiter(line: bytes, width: int | None = None) -> str:
    """The mark that gives `line` `width` fields, or else its most frequent one. " " is any run of white space."""
    bare = re.sub(rb'"[^"\t]*"', b"", line)
    counts = {mark: bare.count(mark.encode()) for mark in _DELIMITERS}
    for mark, count in counts.items():
        if count and count + 1 == width:
            return mark
    if not any(counts.values()):
        return " "
    return max(counts, key=counts.__getitem__)


class TextFile:
    """Delimited text, in which every row has as many fields as the first."""

    def __init__(self, path: Path, width: int | None = None) -> None:
        """`width` is the number of columns that the user has named, if any."""
        self.path = path
        self.first_number, line = first_line(path)
        if _LIBSVM_LINE.fullmatch(line):
            raise InputError(
                f"{path}, line {self.first_number}: this is the index:value format of libSVM or libFFM, which is not "
                "read. Write each field's id in a column of its own, and use --dataset table"
            )
        self._delimiter = find_delimiter(line, width)
        if self._delimiter == " " and len(line.split()) == 1:
            self._delimiter = ","
        heads = (lines.text.filter(lines.numbers == self.first_number) for lines in self._rows(HEAD_BYTES))
        self._first_row = next(head for head in heads if len(head))
        self.first_fields = _fields_of(self._first_row, self._delimiter)

    def blocks(self, places: Sequence[int], has_header: bool, keeps_empty_rows: bool) -> Iterator[Fields]:
        """The columns at `places`. Blank lines are left out, and so are repeats of the header, as in joined files.

        With `keeps_empty_rows`, a blank line that has a field for each column is a row.
        """
        split = partial(self._split, places=places)
        done = 0
        for lines in self._rows():
            is_row = ~lines.are_blank()
            if keeps_empty_rows:
                is_row |= self._empty_rows(lines, ~is_row)
            if has_header:
                is_row &= pc.not_equal(lines.text, self._first_row[0]).to_numpy(zero_copy_only=False)
            lines = lines.where(is_row)
            if len(lines.text):
                yield Fields(self.path, done, lines.text, split, lines.numbers, lines.open_ended)
                done += len(lines.text)

    def _rows(self, block_bytes: int | None = None) -> Iterator[Lines]:
        blocks = line_blocks(self.path, block_bytes)
        if self._delimiter in _QUOTING:
            return whole_rows(blocks, self._delimiter, self.path)
        return blocks

    def _empty_rows(self, lines: Lines, is_blank: np.ndarray) -> np.ndarray:
        is_empty = is_blank & (lines.numbers > self.first_number)
        marks = pc.count_substring(lines.text.filter(is_empty), self._delimiter).to_numpy()
        is_empty[is_empty.copy()] = marks + 1 == len(self.first_fields)
        if is_empty.any():
            number = lines.numbers[is_empty][0]
            warn(f"{self.path}, line {number}: all its fields are empty. Such a row is scored, with no features")
        return is_empty

    def _split(self, fields: Fields, places: Sequence[int]) -> list[pa.Array]:
        width = len(self.first_fields)
        parse = partial(_parse, delimiter=self._delimiter, width=width, places=places)
        try:
            return parse(fields.stored)
        except pa.ArrowInvalid:
            index = first_refused(fields.stored, parse)
        row = fields.stored[index : index + 1]
        found = len(_fields_of(row, self._delimiter))
        shown = row[0].as_py().decode(errors="replace").rstrip()[:60]
        raise InputError(f"{fields.locate(index)}: expected {width} fields, found {found} in {shown!r}")


def _fields_of(row: pa.Array, delimiter: str) -> list[str]:
    """The trimmed fields of one row, however many it has."""
    values = [column[0].as_py() or b"" for column in _parse(row, delimiter)]
    return [value.decode(errors="replace").strip() for value in values]


def _parse(rows: pa.Array, delimiter: str, width: int | None = None, places: Sequence[int] = ()) -> list[pa.Array]:
    """The columns at `places` of rows that have `width` fields, or else all columns. An empty value is null."""
    is_quoting = delimiter in _QUOTING
    # Pyarrow's delimiter is one character.
    if delimiter == "::":
        rows = pc.replace_substring(rows, delimiter, "\t")
        delimiter = "\t"
    if delimiter == " ":
        rows = _single_spaced(rows)
    names = [f"f{place}" for place in range(width or rows[0].as_py().count(delimiter.encode()) + 1)]
    longest = int(np.diff(offsets_of(rows)).max())
    table = pyarrow.csv.read_csv(
        pa.BufferReader(bytes_of(rows)),
        pyarrow.csv.ReadOptions(
            column_names=names if width else None,
            autogenerate_column_names=not width,
            use_threads=False,
            block_size=max(_PARSE_BYTES, 2 * longest),
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char='"' if is_quoting else False,
            newlines_in_values=is_quoting and holds(rows, "\r"),
            ignore_empty_lines=False,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.binary()),
            include_columns=[names[place] for place in set(places)],
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    columns = [table[names[place]].combine_chunks() for place in places or range(table.num_columns)]
    if is_quoting or not holds(rows, '"'):
        return columns
    return [unquoted(column) for column in columns]


def _single_spaced(rows: pa.Array) -> pa.Array:
    """With one space between fields, and none around them."""
    characters = np.frombuffer(bytes_of(rows), np.uint8)
    is_gap = characters <= ord(" ")
    if not (is_gap[0] or (is_gap[1:] & is_gap[:-1]).any() or (characters == ord("\t")).any()):
        return rows
    return split_lines(b"".join([b" ".join(row.split()) + b"\n" for row in rows.to_pylist()]))
