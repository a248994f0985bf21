"""Streams the bags of MLPerf's `*_sparse_multi_hot.npz`, which holds a `[rows, bag size]` array for each feature."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from flowtt_torchrec.data.criteo import SPARSE_NAMES
from flowtt_torchrec.errors import InputError


class _Member(NamedTuple):
    # Open at the first row that has not been read.
    file: IO[bytes]
    rows: int
    bag_size: int
    dtype: np.dtype


class Bags:
    """The arrays of an archive, read side by side. One of them may be larger than the memory."""

    def __init__(self, path: Path, members: list[_Member]) -> None:
        self._path = path
        self._members = members
        self.rows = members[0].rows
        self.sizes = tuple(member.bag_size for member in members)
        self._done = 0

    def skip(self, count: int) -> None:
        with _reading(self._path):
            for member in self._members:
                member.file.seek(count * member.bag_size * member.dtype.itemsize, 1)
        self._done += count

    def read(self, count: int) -> list[np.ndarray]:
        """Each feature's bags in the next `count` rows."""
        bags = []
        for name, member in zip(SPARSE_NAMES, self._members, strict=True):
            with _reading(self._path):
                data = member.file.read(count * member.bag_size * member.dtype.itemsize)
                ids = np.frombuffer(data, member.dtype).reshape(count, member.bag_size)
            if int(ids.min()) < 0 or int(ids.max()) >= 2**32:
                row, slot = np.argwhere((ids < 0) | (ids.astype(np.float64) >= 2**32))[0]
                raise InputError(
                    f"{self._path}, row {self._done + row + 1}: an id of {name} must be from 0 to {2**32 - 1}, "
                    f"not {ids[row, slot]}"
                )
            bags.append(ids)
        self._done += count
        return bags


@contextlib.contextmanager
def open_bags(path: Path) -> Iterator[Bags]:
    with contextlib.ExitStack() as stack:
        with _reading(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
            names = [f"{number}.npy" for number in range(len(SPARSE_NAMES))]
            if sorted(archive.namelist()) != sorted(names):
                raise InputError(f"{path}: expected the arrays 0 to 25, found {archive.namelist()!r:.200}")
            members = [_member(stack.enter_context(archive.open(name)), f"{path}, {name}") for name in names]
        if len({member.rows for member in members}) > 1:
            raise InputError(f"{path}: the arrays differ in their numbers of rows")
        yield Bags(path, members)


def _member(file: IO[bytes], where: str) -> _Member:
    read_header = np.lib.format.read_array_header_2_0
    if np.lib.format.read_magic(file) == (1, 0):
        read_header = np.lib.format.read_array_header_1_0
    shape, is_by_column, dtype = read_header(file)
    if len(shape) != 2 or shape[1] == 0 or dtype.kind not in "iu":
        raise InputError(f"{where}: expected integers of shape (rows, bag size), found {dtype} of {shape}")
    if is_by_column:
        raise InputError(f"{where}: it is stored column by column; save it after numpy.ascontiguousarray")
    return _Member(file, shape[0], shape[1], dtype)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, EOFError, ValueError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: unreadable, damaged or cut short: {error}") from error
