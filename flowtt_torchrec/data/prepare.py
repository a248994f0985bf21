"""Converts a click log into a memory-mapped array of rows, in bounded memory, resuming if interrupted.

The prepared folder holds `rows.bin`, an array of `criteo.ROW`, and `manifest.json`, which says how much of it is valid.
"""

import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from flowtt_torchrec.data.criteo import ROW
from flowtt_torchrec.data.sources import list_files, parts_of, read_blocks
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record

FORMAT_VERSION = 1
_MANIFEST, _ROWS, LOCK = "manifest.json", "rows.bin", ".flowtt-lock"


@dataclasses.dataclass
class _Manifest:
    # Path, size and modification time of each file.
    sources: list[list[str | int]]
    rows: int = 0
    files_done: int = 0
    # Lines or rows done, in the next file.
    position: int = 0
    finished: bool = False


def prepare(
    data: Path, folder: Path, on_progress: Callable[[int], None] = lambda rows: None, overwrite: bool = True
) -> np.ndarray:
    """The rows of the file or folder `data`, converted into `folder` unless they are there already.

    Any number of processes may call this at once; one converts while the others wait. `data` may itself be
    a prepared folder. Without `overwrite`, rows in `folder` that came from other paths are an error.
    """
    if is_prepared(data):
        return open_prepared(data)
    files = list_files(data)
    if folder.resolve() == data.resolve():
        raise InputError(f"{data} is the data itself, so it cannot also hold the converted rows")
    parts = [part for file in files for part in parts_of(file)]
    sources: list[list[str | int]] = [[str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns] for f in parts]
    folder.mkdir(parents=True, exist_ok=True)
    manifest_path, rows_path = folder / _MANIFEST, folder / _ROWS
    with FileLock(folder / LOCK):
        manifest = _read_manifest(folder) if manifest_path.exists() else None
        if manifest is None and rows_path.exists():
            raise InputError(f"{rows_path} was not written by flowtt, and would be replaced; choose another folder")
        if manifest and manifest.rows and not overwrite:
            paths = {source[0] for source in sources}
            if other := next((source[0] for source in manifest.sources if source[0] not in paths), None):
                raise InputError(f"{folder} holds the rows of {other}; choose another folder, or pass --overwrite")
        if manifest is None or manifest.sources != sources or _stored_rows(folder) < manifest.rows:
            manifest = _Manifest(sources)
            write_record(manifest_path, FORMAT_VERSION, dataclasses.asdict(manifest))
            # Unlinked rather than truncated, since another job may have the old rows mapped.
            rows_path.unlink(missing_ok=True)
        if not manifest.finished:
            with rows_path.open("ab") as output:
                output.truncate(manifest.rows * ROW.itemsize)
                for rows in _read_rest(files, manifest):
                    output.write(rows.data)
                    output.flush()
                    os.fsync(output.fileno())
                    write_record(manifest_path, FORMAT_VERSION, dataclasses.asdict(manifest))
                    on_progress(manifest.rows)
            manifest.finished = True
            write_record(manifest_path, FORMAT_VERSION, dataclasses.asdict(manifest))
        if manifest.rows == 0:
            raise InputError(f"{data}: there are no rows")
        return open_prepared(folder)


def is_prepared(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file() and (folder / _ROWS).is_file()


def open_prepared(folder: Path) -> np.ndarray:
    manifest = _read_manifest(folder)
    if not manifest.finished or manifest.rows == 0:
        raise InputError(f"{folder}: its preparation stopped after {manifest.rows:,} rows; run flowtt prepare again")
    if _stored_rows(folder) < manifest.rows:
        raise InputError(f"{folder / _ROWS}: cut short, at {_stored_rows(folder):,} of {manifest.rows:,} rows")
    return np.memmap(folder / _ROWS, ROW, mode="r", shape=manifest.rows)


def _read_manifest(folder: Path) -> _Manifest:
    try:
        return _Manifest(**read_record(folder / _MANIFEST, FORMAT_VERSION))
    except TypeError as error:
        raise InputError(f"{folder / _MANIFEST}: not the manifest of prepared rows") from error


def _stored_rows(folder: Path) -> int:
    return (folder / _ROWS).stat().st_size // ROW.itemsize if (folder / _ROWS).exists() else 0


def _read_rest(files: list[Path], manifest: _Manifest) -> Iterator[np.ndarray]:
    """Yield the rows that the manifest does not cover yet, moving it past each block."""
    for path in files[manifest.files_done :]:
        for rows, position, *_ in read_blocks(path, manifest.position):
            manifest.rows += len(rows)
            manifest.position = position
            yield rows
        manifest.files_done += 1
        manifest.position = 0
