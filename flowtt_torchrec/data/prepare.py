"""Converts a click log into memory-mapped rows, in bounded memory, resuming if interrupted.

The prepared folder holds `rows.bin` and its manifest. Criteo's rows are those of `criteo.row_type`. Those of any other
table are `Schema.row`, and their ids are in `hashes.bin`.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flowtt_torchrec.data.census import Census
from flowtt_torchrec.data.criteo import stored_bag_sizes
from flowtt_torchrec.data.criteo_reader import read_criteo
from flowtt_torchrec.data.manifest import MANIFEST, ROWS, Manifest
from flowtt_torchrec.data.sources import list_files, stamps
from flowtt_torchrec.data.table import Schema, read_table
from flowtt_torchrec.data.tabular import DEFAULT_READING, Reading
from flowtt_torchrec.errors import InputError, warn
from flowtt_torchrec.locks import locked

LOCK = ".flowtt-lock"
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


def prepare(
    data: Path,
    folder: Path,
    on_progress: Progress = lambda rows: None,
    overwrite: bool = True,
    reading: Reading = DEFAULT_READING,
) -> np.ndarray:
    """The Criteo rows of the file or folder `data`, converted into `folder` unless they are there already.

    Any number of processes may call this at once; one converts while the others wait. `data` may itself be
    a prepared folder. Without `overwrite`, rows in `folder` that came from other paths are an error.
    """
    with _converted(data, None, folder, on_progress, overwrite, reading) as ready:
        return open_prepared(ready)


def prepare_table(
    data: Path,
    schema: Schema,
    folder: Path,
    on_progress: Progress = lambda rows: None,
    overwrite: bool = True,
    reading: Reading = DEFAULT_READING,
) -> PreparedTable:
    """As `prepare`, for the columns that `schema` names."""
    with _converted(data, schema, folder, on_progress, overwrite, reading) as ready:
        return open_table(ready, schema)


def is_prepared(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / ROWS).is_file()


def prepared_schema(folder: Path) -> Schema:
    schema = Manifest.read(folder).schema
    if schema is None:
        raise InputError(f"{folder} holds Criteo's rows, which need --dataset criteo")
    return schema


def check_reader_version(folder: Path, version: int) -> None:
    """Raise if the prepared rows may have other ids than a run whose reader has `version` would give their values."""
    manifest = Manifest.read(folder)
    if manifest.suits(version):
        return
    problem = f"{folder} was prepared by version {manifest.reader_version} of the reader, and the run has {version}"
    remedy = f"Give the source files, or prepare them again with --reader-version {version}"
    if manifest.checksums is not None:
        raise InputError(f"{problem}, which may give some of its values other ids. {remedy}")
    # The earlier formats do not say whether any value is one of the few that the versions disagree on.
    warn(f"{problem}. If it had ids such as NA, True or 31.00, they are not the run's. {remedy}")


def open_prepared(folder: Path) -> np.ndarray:
    manifest = Manifest.read(folder)
    if manifest.schema:
        raise InputError(f"{folder} holds a table's rows, which need --dataset table")
    return _mapped(folder, manifest)[0]


def open_table(folder: Path, schema: Schema) -> PreparedTable:
    stored = prepared_schema(folder)
    if stored != schema:
        raise InputError(f"{folder} was prepared with {stored}, not with {schema}")
    manifest = Manifest.read(folder)
    rows, hashes = _mapped(folder, manifest)
    distinct = [Census(saved).estimate() for saved in manifest.censuses]
    return PreparedTable(schema, rows, hashes, distinct, [count / manifest.rows for count in manifest.ids])


def _mapped(folder: Path, manifest: Manifest) -> list[np.ndarray]:
    if not manifest.finished or manifest.rows == 0:
        raise InputError(f"{folder}: its preparation stopped after {manifest.rows:,} rows; run flowtt prepare again")
    damage = manifest.damage(folder)
    if damage:
        raise InputError(damage)
    return [
        np.memmap(folder / name, kind, mode="r", shape=count) if count else np.empty(0, kind)
        for name, (kind, count) in manifest.arrays.items()
    ]


@contextlib.contextmanager
def _converted(
    data: Path, schema: Schema | None, folder: Path, on_progress: Progress, overwrite: bool, reading: Reading
) -> Iterator[Path]:
    """Gives the prepared folder, which no other process changes until the block ends."""
    if is_prepared(data):
        yield data
        return
    files = list_files(data)
    if folder.resolve() == data.resolve():
        raise InputError(f"{data} is the data itself, so it cannot also hold the converted rows")
    wanted = Manifest(stamps(files), columns=reading.columns, reader_version=reading.version)
    wanted.is_plain = True
    wanted.checksums = {}
    if schema:
        wanted.table = vars(schema)
        wanted.ids = [0] * len(schema.sparse)
        wanted.censuses = [""] * len(schema.sparse)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / LOCK):
        manifest = _starting_point(folder, wanted, overwrite)
        if not manifest.finished:
            _convert_rest(files, folder, manifest, on_progress, dataclasses.replace(reading, root=data))
        if manifest.rows == 0:
            raise InputError(f"{data}: there are no rows")
        yield folder


def _starting_point(folder: Path, wanted: Manifest, overwrite: bool) -> Manifest:
    """The folder's own manifest if it is that of the same work, or else `wanted`, once the old rows are gone."""
    found = None
    own_files: list[str] = []
    if (folder / MANIFEST).exists():
        found = Manifest.read(folder)
        own_files = list(found.arrays)
    for name in wanted.arrays:
        if name not in own_files and (folder / name).exists():
            raise InputError(f"{folder / name} was not written by flowtt, and would be replaced; choose another folder")
    if found and _is_reusable(found, wanted, folder, overwrite):
        return found
    if found and found.rows and not overwrite:
        _refuse_loss(found, wanted, folder)
    # Unlinked rather than truncated, since another job may have the old rows mapped.
    for name in own_files:
        (folder / name).unlink(missing_ok=True)
    wanted.write(folder)
    return wanted


def _is_reusable(found: Manifest, wanted: Manifest, folder: Path, overwrite: bool) -> bool:
    if (found.sources, found.schema, found.columns) != (wanted.sources, wanted.schema, wanted.columns):
        return False
    if found.damage(folder):
        return False
    # An earlier format counts its `position` in lines.
    if not found.finished:
        return found.checksums is not None and found.suits(wanted.reader_version)
    if found.suits(wanted.reader_version):
        return True
    if overwrite:
        return False
    # A stored run may have these rows as its data.
    warn(f"{folder} keeps the rows of version {found.reader_version} of the reader; --overwrite converts them again")
    return True


def _refuse_loss(found: Manifest, wanted: Manifest, folder: Path) -> None:
    """Raise unless `wanted` is the work that was `found`, on files that have changed or been added to."""
    remedy = "choose another folder, or pass --overwrite"
    paths = {source[0] for source in wanted.sources}
    for source in found.sources:
        if source[0] not in paths:
            raise InputError(f"{folder} holds the rows of {source[0]}; {remedy}")
    if found.finished and (found.schema, found.columns) != (wanted.schema, wanted.columns):
        raise InputError(f"{folder} holds other columns; {remedy}")


def _convert_rest(files: list[Path], folder: Path, manifest: Manifest, on_progress: Progress, reading: Reading) -> None:
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context((folder / name).open("ab")) for name in manifest.arrays]
        for output, (kind, count) in zip(outputs, manifest.arrays.values(), strict=True):
            output.truncate(count * kind.itemsize)
        blocks = _table_blocks if manifest.schema else _criteo_blocks
        for path in files[manifest.files_done :]:
            for arrays in blocks(path, manifest, reading):
                for output, array in zip(outputs, arrays, strict=True):
                    output.write(array.view(np.uint8).data)
                    output.flush()
                    os.fsync(output.fileno())
                manifest.rows += len(arrays[0])
                manifest.position += len(arrays[0])
                manifest.write(folder)
                on_progress(manifest.rows)
            manifest.files_done += 1
            manifest.position = 0
    manifest.finish(folder)


def _criteo_blocks(path: Path, manifest: Manifest, reading: Reading) -> Iterator[list[np.ndarray]]:
    """What to append to each file. The first rows decide the sizes of the bags in `manifest`."""
    for block in read_criteo(path, manifest.position, reading=reading):
        sizes = stored_bag_sizes(block.rows)
        bag_sizes = list(sizes) if sizes else None
        if manifest.rows and bag_sizes != manifest.bag_sizes:
            raise InputError(f"{path}: its bags have other sizes than those of the files before it")
        manifest.bag_sizes = bag_sizes
        manifest.is_plain &= block.is_plain
        yield [block.rows]


def _table_blocks(path: Path, manifest: Manifest, reading: Reading) -> Iterator[list[np.ndarray]]:
    """What to append to each file. The ids are counted into `manifest`."""
    assert manifest.schema is not None
    for block in read_table(path, manifest.schema, manifest.position, reading=reading):
        block.rows["start"] += sum(manifest.ids)
        for place, count in enumerate(block.rows["lengths"].sum(axis=0)):
            census = Census(manifest.censuses[place])
            census.add(block.distinct[place])
            manifest.censuses[place] = str(census)
            manifest.ids[place] += int(count)
        manifest.is_plain &= block.is_plain
        yield [block.rows, block.hashes]
