"""Reads a text file, plain or gzipped, in blocks of whole lines."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from flowtt_torchrec.errors import InputError

MAX_LINE = 2**20
# This bounds the memory that a reader takes.
BLOCK_CHARACTERS = 2**22
DELIMITERS = "\t,;|"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise InputError(f"{path}: unreadable, damaged or cut short: {error}") from error


def line_blocks(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each block's first line number and its lines. `to_bytes` gives back any bytes that are not UTF-8."""
    open_file, number = gzip.open if path.suffix.lower() == ".gz" else open, 1
    with reading(path), open_file(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        while text := file.read(BLOCK_CHARACTERS) + file.readline(MAX_LINE + 1):
            lines = io.StringIO(text).readlines()
            if number == 1 and (
                "\0" in lines[0] or not _is_utf8(lines[0][:2]) or text.startswith(("PAR1\x15", "PK\3"))
            ):
                raise InputError(
                    f"{path}, line 1: not UTF-8 text. "
                    "A gzipped file's name must end in .gz, a Parquet file's in .parquet"
                )
            if max(map(len, lines)) > MAX_LINE:
                number += next(index for index, line in enumerate(lines) if len(line) > MAX_LINE)
                raise InputError(f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters")
            yield number, lines
            number += len(lines)


def first_lines(path: Path, count: int) -> list[tuple[int, str]]:
    """Up to `count` lines that are not blank, with their numbers, from the first block that has any."""
    for number, lines in line_blocks(path):
        if found := [(at, line) for at, line in enumerate(lines, number) if not is_blank(line)][:count]:
            return found
    raise InputError(f"{path}: the file is empty, so there are no rows")


def is_blank(line: str) -> bool:
    """Spreadsheets save an empty row as its delimiters."""
    return not line.strip(DELIMITERS + ' "\n')


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _is_utf8(text: str) -> bool:
    return to_bytes(text).decode(errors="replace") == text
