"""Reads and orders a log once, for all ranks and for later runs.

A prepared folder holds `sequences.npz`, the row of each name in `users.parquet` and `items.parquet`, and
`manifest.json`, which is written last.
"""

import dataclasses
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

from flowtt_torchrec.data.interactions.reader import Interactions, read_interactions
from flowtt_torchrec.data.interactions.sequences import Sequences
from flowtt_torchrec.data.prepare import LOCK
from flowtt_torchrec.data.sources import list_files, stamps
from flowtt_torchrec.data.tabular import Reading
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.locks import locked
from flowtt_torchrec.records import read_record, write_record

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
NAME_FILES = ("users.parquet", "items.parquet")
FILES = (MANIFEST, "sequences.npz", *NAME_FILES)
# The folder in a run's `--output` that holds its prepared log.
HISTORIES = "histories"
# What reading a damaged folder raises.
_DAMAGE = (OSError, EOFError, ValueError, TypeError, KeyError, RuntimeError, zipfile.BadZipFile)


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
        except _DAMAGE as error:
            raise InputError(f"{folder} is damaged: {error}") from error

    @staticmethod
    def has_names(folder: Path) -> bool:
        """Whether `write_names` has been finished there."""
        try:
            for name in NAME_FILES:
                pyarrow.parquet.read_metadata(folder / name)
        except _DAMAGE:
            return False
        return True

    def write(self, folder: Path, **manifest: Any) -> None:
        self.write_names(folder)
        np.savez(folder / "sequences.npz", **vars(self.sequences))
        _sync(folder / "sequences.npz")
        write_record(folder / MANIFEST, FORMAT_VERSION, manifest)

    def write_names(self, folder: Path) -> None:
        """Write the table row of each name, which says nothing of who took what."""
        folder.mkdir(parents=True, exist_ok=True)
        users = pa.table({"name": self.user_names, "row": self.sequences.user_rows})
        items = pa.table({"name": self.item_names, "row": self.sequences.item_rows})
        for name, table in zip(NAME_FILES, (users, items), strict=True):
            pyarrow.parquet.write_table(table, folder / name, write_page_checksum=True)
            _sync(folder / name)

    def with_rows_of(self, folder: Path) -> "Prepared | None":
        """This log with the table rows that `write_names` left in `folder`; None if the names there are others."""
        try:
            users, items = (_read_table(folder / name) for name in NAME_FILES)
            names = [users["name"].combine_chunks(), items["name"].combine_chunks()]
            rows = {"user_rows": users["row"].to_numpy(), "item_rows": items["row"].to_numpy()}
        except _DAMAGE as error:
            raise InputError(f"{folder} is damaged: {error}") from error
        if not (names[0].equals(self.user_names) and names[1].equals(self.item_names)):
            return None
        return self._replace(sequences=dataclasses.replace(self.sequences, **rows))


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _read_table(path: Path) -> pa.Table:
    with pyarrow.parquet.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read()


def _read_names(path: Path, rows: np.ndarray) -> pa.Array:
    table = _read_table(path)
    if not np.array_equal(table["row"], rows):
        raise ValueError(f"{path.name} does not list the rows of sequences.npz")
    names = table["name"].combine_chunks()
    names.validate(full=True)
    # The first release wrote no checksums, but damage seldom leaves the names sorted.
    if pc.any(pc.greater_equal(names[:-1], names[1:])).as_py():
        raise ValueError(f"{path.name} has lost the order of its names")
    return names


def prepare(
    data: Path, reading: Reading, cache: Path, settings: Any, convert: Callable[[Interactions], Sequences], is_new: bool
) -> tuple[Prepared, Path]:
    """The prepared log of `data`, and its folder under `cache`. `settings` is all that `convert` depends on.

    `is_new` says that no stored run was trained on it, as in `read_interactions`.
    """
    source = [stamps(list_files(data)), reading.columns, reading.version, is_new]
    folder = cache / f"interactions-{hashlib.sha256(json.dumps([source, settings]).encode()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with locked(cache / LOCK):
        if not (folder / MANIFEST).exists():
            log = read_interactions(data, reading.columns, version=reading.version, is_new=is_new)
            Prepared(convert(log), log.user_names, log.item_names).write(folder, source=source, settings=settings)
    try:
        return Prepared.read(folder), folder
    except InputError as error:
        raise InputError(f"{error}. Delete the folder, and it is prepared again") from error
