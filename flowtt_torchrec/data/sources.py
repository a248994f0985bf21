"""Finds the files of a click log, and the reader of each."""

import re
from collections.abc import Iterator
from pathlib import Path

from flowtt_torchrec.data.criteo import Block
from flowtt_torchrec.data.lines import reading
from flowtt_torchrec.data.npy import read_npy, triple
from flowtt_torchrec.data.parquet import read_parquet
from flowtt_torchrec.data.text import read_text
from flowtt_torchrec.errors import InputError

_READERS = {".parquet": read_parquet, ".pq": read_parquet, ".npy": read_npy}
# What the name of a file gains when it is packed, converted, backed up or downloaded again.
_COPY_MARKS = re.compile(r"(\.(gz|csv|tsv|txt|parquet|pq|snappy|bak|orig)|~| \(\d+\)|( -)? copy)+$", re.IGNORECASE)


def list_files(data: Path) -> list[Path]:
    """`data` itself, or a folder's files with numbers in order (day_2 before day_10), less markers like _SUCCESS.

    A triple of arrays is listed once, by its labels.
    """
    if data.is_file():
        return parts_of(data)[:1]
    if not data.is_dir():
        raise InputError(
            f"{data}: " + ("not a regular file or a folder" if data.exists() else "no such file or folder")
        )
    files = {parts_of(path)[0] for path in data.iterdir() if not path.is_dir() and not path.name.startswith((".", "_"))}
    if not files:
        raise InputError(f"{data}: the folder holds no data files")
    if len({path.suffix == ".npy" for path in files}) > 1:
        raise InputError(f"{data}: the folder holds both .npy arrays and other files, which may be the same rows twice")
    ordered = sorted(files, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name), path.name))
    seen: dict[object, Path] = {}
    for path in ordered:
        for key in _COPY_MARKS.sub("", path.name), path.resolve():
            if (other := seen.setdefault(key, path)) != path:
                raise InputError(f"{data}: {other.name} and {path.name} look like the same rows twice; move one away")
    return ordered


def parts_of(path: Path) -> list[Path]:
    """Every file that reading `path` opens."""
    return triple(path) if path.suffix == ".npy" else [path]


def read_blocks(path: Path, skip: int = 0, scoring: bool = False) -> Iterator[Block]:
    """For `scoring`, the file needs no labels, and its `Id` column is kept."""
    with reading(path):
        yield from _READERS.get(path.suffix.lower(), read_text)(path, skip, scoring)
