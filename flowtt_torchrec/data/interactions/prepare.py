"""Reads and orders a log once, for all ranks and for later runs.

A prepared folder holds `sequences.npz`, the row of each name in `users.parquet` and `items.parquet`, and
`manifest.json`, which is written last.
"""

import hashlib
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from filelock import FileLock

from flowtt_torchrec.data.interactions.reader import Interactions, check_file, read_interactions
from flowtt_torchrec.data.interactions.sequences import Sequences
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record

FORMAT_VERSION = 1


def prepare(
    data: Path, columns: str | None, cache: Path, settings: Any, convert: Callable[[Interactions], Sequences]
) -> tuple[Sequences, Path]:
    """The sequences of `data`, and their folder under `cache`. `settings` is all that `convert` depends on."""
    check_file(data)
    source = [str(data.resolve()), data.stat().st_size, data.stat().st_mtime_ns, columns]
    folder = cache / f"interactions-{hashlib.sha256(json.dumps([source, settings]).encode()).hexdigest()[:12]}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not (folder / "manifest.json").exists():
            log = read_interactions(data, columns)
            _write(folder, log, convert(log))
            write_record(folder / "manifest.json", FORMAT_VERSION, {"source": source, "settings": settings})
    read_record(folder / "manifest.json", FORMAT_VERSION)
    try:
        with np.load(folder / "sequences.npz", allow_pickle=False) as arrays:
            return Sequences(**arrays), folder
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{folder} is damaged; delete it, and it is prepared again: {error}") from error


def _write(folder: Path, log: Interactions, sequences: Sequences) -> None:
    folder.mkdir(exist_ok=True)
    np.savez(folder / "sequences.npz", **vars(sequences))
    for kind, names, rows in (
        ("users", log.user_names, sequences.user_rows),
        ("items", log.item_names, sequences.item_rows),
    ):
        pyarrow.parquet.write_table(pa.table({"name": names, "row": rows}), folder / f"{kind}.parquet")
