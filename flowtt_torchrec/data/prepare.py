"""Converts a click log into a memory-mapped array of rows, in bounded memory, resuming if interrupted.

The prepared folder holds `rows.bin`, an array of `criteo.ROW`, and `manifest.json`, which says how much of it is valid.
"""

import csv
import dataclasses
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock

from flowtt_torchrec.data.criteo import ROW
from flowtt_torchrec.data.parquet import read_parquet
from flowtt_torchrec.data.text import read_text
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record

FORMAT_VERSION = 1


@dataclasses.dataclass
class _Manifest:
    # Path, size and modification time of each file.
    sources: list[list[str | int]]
    rows: int = 0
    files_done: int = 0
    # Lines or rows done, in the next file.
    position: int = 0


def prepare(data: Path, folder: Path, on_progress: Callable[[int], None] = lambda rows: None) -> np.ndarray:
    """The rows of the file or folder `data`, converted into `folder` unless they are there already.

    Any number of processes may call this at once; one converts while the others wait.
    """
    files = list_files(data)
    if folder.resolve() == data.resolve():
        raise InputError(f"{data} is the data itself, so it cannot also hold the converted rows")
    sources: list[list[str | int]] = [[str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns] for f in files]
    folder.mkdir(parents=True, exist_ok=True)
    manifest_path, rows_path = folder / "manifest.json", folder / "rows.bin"
    with FileLock(folder / "lock"):
        manifest = _Manifest(**read_record(manifest_path, FORMAT_VERSION)) if manifest_path.exists() else None
        stored_rows = rows_path.stat().st_size // ROW.itemsize if rows_path.exists() else 0
        if manifest is None or manifest.sources != sources or stored_rows < manifest.rows:
            manifest = _Manifest(sources)
            write_record(manifest_path, FORMAT_VERSION, dataclasses.asdict(manifest))
            # Unlinked rather than truncated, since another job may have the old rows mapped.
            rows_path.unlink(missing_ok=True)
        if manifest.files_done < len(files):
            with rows_path.open("ab") as output:
                output.truncate(manifest.rows * ROW.itemsize)
                for rows in _read_rest(files, manifest):
                    output.write(rows.tobytes())
                    output.flush()
                    os.fsync(output.fileno())
                    write_record(manifest_path, FORMAT_VERSION, dataclasses.asdict(manifest))
                    on_progress(manifest.rows)
            write_record(manifest_path, FORMAT_VERSION, dataclasses.asdict(manifest))
        if manifest.rows == 0:
            raise InputError(f"{data}: there are no rows")
        return np.memmap(rows_path, ROW, mode="r", shape=manifest.rows)


def list_files(data: Path) -> list[Path]:
    """`data` itself, or a folder's files with numbers in order (day_2 before day_10), less markers like _SUCCESS."""
    if data.is_file():
        return [data]
    if not data.is_dir():
        raise InputError(
            f"{data}: " + ("not a regular file or a folder" if data.exists() else "no such file or folder")
        )
    files = [path for path in data.iterdir() if not path.is_dir() and not path.name.startswith((".", "_"))]
    if not files:
        raise InputError(f"{data}: the folder holds no data files")
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _read_rest(files: list[Path], manifest: _Manifest) -> Iterator[np.ndarray]:
    """Yield the rows that the manifest does not cover yet, moving it past each block."""
    for path in files[manifest.files_done :]:
        read = read_parquet if path.suffix.lower() in (".parquet", ".pq") else read_text
        try:
            for rows, position in read(path, manifest.position):
                manifest.rows += len(rows)
                manifest.position = position
                yield rows
        except (OSError, EOFError, zlib.error, csv.Error, pa.ArrowException) as error:
            raise InputError(f"{path}: unreadable, damaged or cut short: {error}") from error
        manifest.files_done += 1
        manifest.position = 0
