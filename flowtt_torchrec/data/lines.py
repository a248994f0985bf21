"""Reads a text file, plain or compressed, in blocks of whole lines."""

import codecs
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.errors import InputError

# These two bound the memory that a reader takes.
BLOCK_BYTES = 2**22
MAX_LINE = 2**22
# What is read at a time where only a file's first line is wanted.
HEAD_BYTES = 2**14
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
# Spreadsheets save an empty row as its delimiters.
_BLANK_CHARACTERS = '\t,;| "\n'


class Lines(NamedTuple):
    """Lines that lie one after another in memory, each with its line feed. They need not be valid UTF-8."""

    text: pa.Array
    # The number of each line in its file.
    numbers: np.ndarray
    # Whether the file ends here, without the line feed that the last line has been given.
    open_ended: bool = False

    def where(self, is_kept: np.ndarray) -> "Lines":
        if is_kept.all():
            return self
        return Lines(self.text.filter(is_kept), self.numbers[is_kept], self.open_ended and bool(is_kept[-1]))

    def are_blank(self) -> np.ndarray:
        rest = pc.ascii_ltrim(self.text.view(pa.string()), _BLANK_CHARACTERS)
        return np.diff(offsets_of(rest)) == 0  # type: ignore[no-any-return]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into an error that names it."""
    try:
        yield
    except (OSError, EOFError, pa.ArrowException) as error:
        raise InputError(f"{path}: unreadable, damaged or cut short: {error}") from error


def offsets_of(text: pa.Array) -> np.ndarray:
    """Where each value of a string or binary array starts in its buffer, and where the last one ends."""
    return np.frombuffer(text.buffers()[1], np.int32, len(text) + 1, 4 * text.offset)


def bytes_of(text: pa.Array) -> pa.Buffer:
    """All values of a string or binary array, end to end, without a copy."""
    offsets = offsets_of(text)
    return text.buffers()[2][offsets[0] : offsets[-1]]


def holds(text: pa.Array, character: str) -> bool:
    """Whether any value of a string or binary array has this ASCII character."""
    return bool((np.frombuffer(bytes_of(text), np.uint8) == ord(character)).any())


def split_lines(data: bytes) -> pa.Array:
    """The lines of `data` up to its last line feed, without a copy."""
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
    offsets = np.append(0, ends).astype(np.int32)
    return pa.Array.from_buffers(pa.binary(), len(ends), [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def line_blocks(path: Path, block_bytes: int | None = None) -> Iterator[Lines]:
    """All lines of the file, whichever line ends it has, without byte-order marks."""
    number = 1
    rest = b""
    for chunk in _chunks(path, block_bytes or BLOCK_BYTES):
        data = rest + chunk
        if number == 1:
            _check_start(data, path)
        # Files that have been joined have a mark at the start of each.
        if codecs.BOM_UTF8[:1] in data:
            data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        text = split_lines(data)
        offsets = offsets_of(text)
        rest = data[offsets[-1] :]
        too_long = np.flatnonzero(np.diff(offsets, append=len(data)) > MAX_LINE)
        if len(too_long):
            raise InputError(f"{path}, line {number + too_long[0]}: longer than the limit of {MAX_LINE:,} bytes")
        if len(text):
            yield Lines(text, np.arange(number, number + len(text)))
            number += len(text)
    if rest:
        yield Lines(split_lines(rest + b"\n"), np.array([number]), open_ended=True)


def first_line(path: Path) -> tuple[int, bytes]:
    """The number and the text of the first line that is not blank."""
    for lines in line_blocks(path, HEAD_BYTES):
        lines = lines.where(~lines.are_blank())
        if len(lines.text):
            return int(lines.numbers[0]), lines.text[0].as_py()
    raise InputError(f"{path}: the file is empty, so there are no rows")


def _chunks(path: Path, size: int) -> Iterator[bytes]:
    """The file's content, with a line feed for every kind of line end."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    follows_return = False
    with reading(path), path.open("rb") as file, pa.input_stream(file, compression) as stream:
        for chunk in iter(lambda: stream.read(size), b""):
            if follows_return:
                chunk = chunk.removeprefix(b"\n")
            follows_return = chunk.endswith(b"\r")
            if b"\r" in chunk:
                chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            yield chunk


def _check_start(data: bytes, path: Path) -> None:
    # The first bytes of gzip, bzip2, Zstandard, Parquet, zip and UTF-16.
    marks = (b"\x1f\x8b", b"BZh91AY", b"\x28\xb5\x2f\xfd", b"PAR1\x15", b"PK\3", b"\xff\xfe", b"\xfe\xff")
    if data.startswith(marks) or b"\0" in data[:HEAD_BYTES].partition(b"\n")[0]:
        raise InputError(
            f"{path}, line 1: not UTF-8 text. A compressed file's name must end in .gz, .bz2 or .zst, "
            "and a Parquet file's in .parquet"
        )
