"""A checkpoint's folder, on a local disk or behind an fsspec URL, and the checksums that tie its files together.

The index and the data files are those of `torch.distributed.checkpoint`, each followed by a seal that it ignores: the
index by its own SHA-256, and a data file by the id of the save. The first release wrote no seals.
"""

import contextlib
import hashlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import fsspec

from flowtt_torchrec.errors import InputError, looks_like_url

# Written last and by rename, so a folder that has it is complete.
INDEX_FILE = ".metadata"


def index_seal(index: bytes) -> bytes:
    return hashlib.sha256(index).digest()


class Folder:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._shown = os.fspath(location)
        if "://" in self._shown:
            try:
                self._system, self._path = fsspec.core.url_to_fs(self._shown)
            except (ImportError, ValueError) as error:
                raise InputError(f"{self} cannot be opened: {error}") from error
        elif looks_like_url(self._shown):
            raise InputError(f"{self} is a URL that has been through pathlib; pass it as a str, with its //")
        else:
            self._system, self._path = fsspec.filesystem("file"), str(Path(location).absolute())

    def __str__(self) -> str:
        return self._shown

    def __truediv__(self, name: str) -> str:
        """The file `name` as messages show it."""
        return f"{self._shown.rstrip('/')}/{name}"

    def holds(self, name: str) -> bool:
        self._system.invalidate_cache(self._path)
        return bool(self._system.isfile(self._inside(name)))

    def open(self, name: str) -> IO[bytes]:
        return self._system.open(self._inside(name), "rb")  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """A new file, on the disk for good once the block ends. A failure removes it, and raises an `OSError`."""
        try:
            self._system.makedirs(self._path, exist_ok=True)
            with self._system.open(self._inside(name), "wb") as file:
                yield file
                file.flush()
                with contextlib.suppress(AttributeError, io.UnsupportedOperation):
                    os.fsync(file.fileno())
        except Exception as error:
            self.remove(name)
            # `torch.save` answers a failed write with an error of its own, which does not give the cause.
            cause: BaseException = error
            while not isinstance(cause, OSError) and cause.__context__:
                cause = cause.__context__
            raise OSError(f"{self / name} cannot be written: {getattr(cause, 'strerror', None) or error}") from error

    def rename(self, name: str, new_name: str) -> None:
        self._system.mv(self._inside(name), self._inside(new_name))

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._system.rm_file(self._inside(name))

    def _inside(self, name: str) -> str:
        return f"{self._path.rstrip('/')}/{name}"
