"""Reads and orders a log once, for all ranks and for later runs.

A prepared folder holds `sequences.npz`, the row of each name in `users.parquet` and `items.parquet`, and
`manifest.json`, which is written last.
"""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from filelock import FileLock

from flowtt_torchrec.data.interactions.reader import Interactions, check_file, read_interactions
from flowtt_torchrec.data.interactions.sequences import Sequences
from flowtt_torchrec.data.prepare import LOCK
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record

FORMAT_VERSION = 1
# Part of a folder's name, so that what an earlier reader made of a file is not used.
_READER_VERSION = 2
MANIFEST = "manifest.json"
FILES = (MANIFEST, "sequences.npz", "users.parquet", "items.parquet")


class Prepared(NamedTuple):
    """What a prepared folder holds. The names are in the order of the reader's numbers."""

    sequences: Sequences
    user_names: pa.Array
    item_names: pa.Array

    @classmethod
    def read(cls, folder: Path) -> "Prepared":
        try:
            read_record(folder / MANIFEST, FORMAT_VERSION)
            with np.load(folder / "sequences.npz", allow_pickle=False) as arrays:
                sequences = Sequences(**arrays)
            return cls(
                sequences,
                _read_names(folder / "users.parquet", sequences.user_rows),
                _read_names(folder / "items.parquet", sequences.item_rows),
            )
        except InputError:
            raise
        except (OSError, EOFError, ValueError, TypeError, KeyError, RuntimeError, zipfile.BadZipFile) as error:
            raise InputError(f"{folder} is damaged: {error}") from error

    def write(self, folder: Path, **manifest: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "sequences.npz", **vars(self.sequences))
        for kind, names, rows in (
            ("users", self.user_names, self.sequences.user_rows),
            ("items", self.item_names, self.sequences.item_rows),
        ):
            table = pa.table({"name": names, "row": rows})
            pyarrow.parquet.write_table(table, folder / f"{kind}.parquet", write_page_checksum=True)
        for name in FILES[1:]:
            with (folder / name).open("rb") as file:
                os.fsync(file.fileno())
        write_record(folder / MANIFEST, FORMAT_VERSION, manifest)


def _read_names(path: Path, rows: np.ndarray) -> pa.Array:
    with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
        table = file.read()
    if not np.array_equal(table["row"], rows):
        raise ValueError(f"{path.name} does not list the rows of sequences.npz")
    names = table["name"].combine_chunks()
    names.validate(full=True)
    # The first release wrote no checksums, but damage seldom leaves the names sorted.
    if pc.any(pc.greater_equal(names[:-1], names[1:])).as_py():
        raise ValueError(f"{path.name} has lost the order of its names")
    return names


def prepare(
    data: Path, columns: str | None, cache: Path, settings: Any, convert: Callable[[Interactions], Sequences]
) -> tuple[Prepared, Path]:
    """The prepared log of `data`, and its folder under `cache`. `settings` is all that `convert` depends on."""
    check_file(data)
    source = [str(data.resolve()), data.stat().st_size, data.stat().st_mtime_ns, columns, _READER_VERSION]
    folder = cache / f"interactions-{hashlib.sha256(json.dumps([source, settings]).encode()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / LOCK):
        if not (folder / MANIFEST).exists():
            log = read_interactions(data, columns)
            Prepared(convert(log), log.user_names, log.item_names).write(folder, source=source, settings=settings)
    try:
        return Prepared.read(folder), folder
    except InputError as error:
        raise InputError(f"{error}. Delete the folder, and it is prepared again") from error
