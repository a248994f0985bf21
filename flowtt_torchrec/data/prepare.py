"""Converts a click log into memory-mapped rows, in bounded memory, resuming if interrupted.

The prepared folder holds `rows.bin`, and `manifest.json`, which says how much of it is valid. Criteo's rows are
`criteo.ROW`, in format 1. Those of any other table are `Schema.row`, in format 2, and their ids are in `hashes.bin`.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from flowtt_torchrec.data.criteo import ROW
from flowtt_torchrec.data.sources import list_files, parts_of, read_blocks
from flowtt_torchrec.data.table import Census, Schema, read_table
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record

CRITEO_VERSION, TABLE_VERSION = 1, 2
_MANIFEST, _ROWS, _HASHES, LOCK = "manifest.json", "rows.bin", "hashes.bin", ".flowtt-lock"
_HASH = np.dtype("<u8")
Progress = Callable[[int], None]


class PreparedTable(NamedTuple):
    schema: Schema
    rows: np.ndarray
    hashes: np.ndarray
    # For each sparse column, about how many different ids it has, and how many to a row.
    distinct: list[int]
    bag_sizes: list[float]

    def describe(self) -> str:
        """What was found in each sparse column, by which the user can tell that lists were read as lists."""
        found = zip(self.schema.sparse, self.distinct, self.bag_sizes, strict=True)
        return "\n".join(f"{name}: about {count:,} different ids, {size:.3g} to a row" for name, count, size in found)


@dataclasses.dataclass
class _Manifest:
    # Path, size and modification time of each file.
    sources: list[list[str | int]]
    rows: int = 0
    files_done: int = 0
    # Lines or rows done, in the next file.
    position: int = 0
    finished: bool = False
    # The fields of a table's `Schema`, and for each sparse column its number of ids and its `Census`.
    table: dict[str, Any] | None = None
    ids: list[int] = dataclasses.field(default_factory=list)
    censuses: list[str] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, folder: Path) -> "_Manifest":
        try:
            return cls(**read_record(folder / _MANIFEST, CRITEO_VERSION, TABLE_VERSION))
        except TypeError as error:
            raise InputError(f"{folder / _MANIFEST}: not the manifest of prepared rows") from error

    def write(self, folder: Path) -> None:
        fields = dataclasses.asdict(self)
        if self.table is None:
            del fields["table"], fields["ids"], fields["censuses"]
        write_record(folder / _MANIFEST, TABLE_VERSION if self.table else CRITEO_VERSION, fields)

    @property
    def schema(self) -> Schema | None:
        if self.table is None:
            return None
        table = self.table
        return Schema(table["label"], tuple(table["dense"]), tuple(table["sparse"]), table["separator"])

    @property
    def arrays(self) -> dict[str, tuple[np.dtype, int]]:
        """The type and the valid length of each file."""
        if self.schema is None:
            return {_ROWS: (ROW, self.rows)}
        return {_ROWS: (self.schema.row, self.rows), _HASHES: (_HASH, sum(self.ids))}

    def shortfall(self, folder: Path) -> str | None:
        for name, (kind, count) in self.arrays.items():
            stored = (folder / name).stat().st_size // kind.itemsize if (folder / name).exists() else 0
            if stored < count:
                return f"{folder / name}: cut short, at {stored:,} of {count:,} {name.removesuffix('.bin')}"
        return None


def prepare(data: Path, folder: Path, on_progress: Progress = lambda rows: None, overwrite: bool = True) -> np.ndarray:
    """The Criteo rows of the file or folder `data`, converted into `folder` unless they are there already.

    Any number of processes may call this at once; one converts while the others wait. `data` may itself be
    a prepared folder. Without `overwrite`, rows in `folder` that came from other paths are an error.
    """
    with _converted(data, None, folder, on_progress, overwrite) as ready:
        return open_prepared(ready)


def prepare_table(
    data: Path, schema: Schema, folder: Path, on_progress: Progress = lambda rows: None, overwrite: bool = True
) -> PreparedTable:
    """As `prepare`, for the columns that `schema` names."""
    with _converted(data, schema, folder, on_progress, overwrite) as ready:
        return open_table(ready, schema)


def is_prepared(folder: Path) -> bool:
    return (folder / _MANIFEST).is_file() and (folder / _ROWS).is_file()


def prepared_schema(folder: Path) -> Schema:
    if schema := _Manifest.read(folder).schema:
        return schema
    raise InputError(f"{folder} holds Criteo's rows, which need --dataset criteo")


def open_prepared(folder: Path) -> np.ndarray:
    if (manifest := _Manifest.read(folder)).schema:
        raise InputError(f"{folder} holds a table's rows, which need --dataset table")
    return _mapped(folder, manifest)[0]


def open_table(folder: Path, schema: Schema) -> PreparedTable:
    if (stored := prepared_schema(folder)) != schema:
        raise InputError(f"{folder} was prepared with {stored}, not with {schema}")
    manifest = _Manifest.read(folder)
    rows, hashes = _mapped(folder, manifest)
    distinct = [Census(saved).estimate() for saved in manifest.censuses]
    return PreparedTable(schema, rows, hashes, distinct, [count / manifest.rows for count in manifest.ids])


def _mapped(folder: Path, manifest: _Manifest) -> list[np.ndarray]:
    if not manifest.finished or manifest.rows == 0:
        raise InputError(f"{folder}: its preparation stopped after {manifest.rows:,} rows; run flowtt prepare again")
    if shortfall := manifest.shortfall(folder):
        raise InputError(shortfall)
    return [
        np.memmap(folder / name, kind, mode="r", shape=count) if count else np.empty(0, kind)
        for name, (kind, count) in manifest.arrays.items()
    ]


@contextlib.contextmanager
def _converted(
    data: Path, schema: Schema | None, folder: Path, on_progress: Progress, overwrite: bool
) -> Iterator[Path]:
    """Gives the prepared folder, which no other process changes until the block ends."""
    if is_prepared(data):
        yield data
        return
    files = list_files(data)
    if folder.resolve() == data.resolve():
        raise InputError(f"{data} is the data itself, so it cannot also hold the converted rows")
    parts = [part for file in files for part in parts_of(file)]
    wanted = _Manifest([[str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns] for part in parts])
    if schema:
        wanted.table, wanted.ids, wanted.censuses = vars(schema), [0] * len(schema.sparse), [""] * len(schema.sparse)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK):
        manifest = _starting_point(folder, wanted, overwrite)
        if not manifest.finished:
            _convert_rest(files, folder, manifest, on_progress)
        if manifest.rows == 0:
            raise InputError(f"{data}: there are no rows")
        yield folder


def _starting_point(folder: Path, wanted: _Manifest, overwrite: bool) -> _Manifest:
    """The folder's own manifest if it is that of the same work, or else `wanted`, once the old rows are gone."""
    found = _Manifest.read(folder) if (folder / _MANIFEST).exists() else None
    for name in wanted.arrays.keys() - (found.arrays.keys() if found else ()):
        if (folder / name).exists():
            raise InputError(f"{folder / name} was not written by flowtt, and would be replaced; choose another folder")
    if found and (found.sources, found.schema) == (wanted.sources, wanted.schema) and not found.shortfall(folder):
        return found
    if found and found.rows and not overwrite:
        paths = {source[0] for source in wanted.sources}
        other = next((f"the rows of {source[0]}" for source in found.sources if source[0] not in paths), None)
        if other or (found.finished and found.schema != wanted.schema):
            raise InputError(f"{folder} holds {other or 'other columns'}; choose another folder, or pass --overwrite")
    # Unlinked rather than truncated, since another job may have the old rows mapped.
    for name in found.arrays if found else ():
        (folder / name).unlink(missing_ok=True)
    wanted.write(folder)
    return wanted


def _convert_rest(files: list[Path], folder: Path, manifest: _Manifest, on_progress: Progress) -> None:
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context((folder / name).open("ab")) for name in manifest.arrays]
        for output, (kind, count) in zip(outputs, manifest.arrays.values(), strict=True):
            output.truncate(count * kind.itemsize)
        for path in files[manifest.files_done :]:
            for arrays, position in _blocks(path, manifest):
                for output, array in zip(outputs, arrays, strict=True):
                    output.write(array.view(np.uint8).data)
                    output.flush()
                    os.fsync(output.fileno())
                manifest.rows, manifest.position = manifest.rows + len(arrays[0]), position
                manifest.write(folder)
                on_progress(manifest.rows)
            manifest.files_done, manifest.position = manifest.files_done + 1, 0
    manifest.finished = True
    manifest.write(folder)


def _blocks(path: Path, manifest: _Manifest) -> Iterator[tuple[list[np.ndarray], int]]:
    """What to append to each file, and the position after it. A table's ids are counted into `manifest`."""
    if (schema := manifest.schema) is None:
        yield from (([block.rows], block.position) for block in read_blocks(path, manifest.position))
        return
    for block in read_table(path, schema, manifest.position):
        block.rows["start"] += sum(manifest.ids)
        for place, (count, hashes) in enumerate(zip(block.rows["lengths"].sum(axis=0), block.distinct, strict=True)):
            census = Census(manifest.censuses[place])
            census.add(hashes)
            manifest.ids[place], manifest.censuses[place] = manifest.ids[place] + int(count), str(census)
        yield [block.rows, block.hashes], block.position
