"""A folder that is saved to once, on a local disk or behind an fsspec URL.

Each save gives its data files names of their own, so that it can damage no other save. It then commits: it creates
the one file that lists them, on the condition that there is none yet. So of several saves one wins, and a folder that
has that file is complete.
"""

import contextlib
import errno
import io
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from flowtt_torchrec.errors import InputError, looks_like_url

# The pattern of what `new_save_id` returns.
SAVE_ID = "[0-9a-f]{32}"
# What `link` answers on a file system that has no hard links, such as a mounted bucket.
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EMLINK)


def new_save_id() -> str:
    return uuid.uuid4().hex


class CommitInDoubt(OSError):
    """The store may have taken the commit, or may yet, so the save's data files must stay."""


class Folder:
    """Whatever goes wrong in the store is an `OSError` that names the file, and is never taken for a missing file."""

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
            self._system = LocalFileSystem()
            self._path = str(Path(location).absolute())
        self.is_local = isinstance(self._system, LocalFileSystem)

    def __str__(self) -> str:
        return self._shown

    def __truediv__(self, name: str) -> str:
        """The file `name` as messages show it."""
        return f"{self._shown.rstrip('/')}/{name}"

    def size(self, name: str) -> int | None:
        """None if the store says that there is no such file."""
        with self._access(name, "read"):
            try:
                details = self._system.info(self._inside(name))
            except (FileNotFoundError, NotADirectoryError):
                return None
        if details["type"] != "file":
            return None
        return int(details["size"])

    def holds(self, name: str) -> bool:
        return self.size(name) is not None

    def names(self) -> list[str]:
        """Of everything in the folder, which need not exist."""
        with self._access("", "listed"):
            try:
                paths = self._system.ls(self._path, detail=False)
            except FileNotFoundError:
                return []
        # Some object stores list the folder itself, with a slash at its end.
        inside = [path.rstrip("/") for path in paths if path != self._inside("")]
        return [path.rpartition("/")[2] for path in inside]

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Nothing is fetched ahead, so each `read` may be a request. An `InputError` from the block passes."""
        with self._access(name, "read"), self._system.open(self._inside(name), "rb", cache_type="none") as file:
            yield file

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """A file that is stored for good once the block ends. A failure removes it, so `name` must be this save's."""
        try:
            with self._access(name, "written"), self._open_new(name) as file:
                yield file
                _sync(file)
        except BaseException:
            self.remove([name])
            raise

    def commit(self, name: str, content: bytes) -> bool:
        """Create `name`, whole or not at all. Returns False if another save has created it first."""
        if self.holds(name):
            return False
        failure = None
        try:
            if self.is_local:
                self._commit_on_disk(name, content)
            else:
                with self._access(name, "written"):
                    self._system.pipe_file(self._inside(name), content, mode="create")
        except OSError as error:
            failure = error
        # A request can succeed and lose its answer, so only what the store now holds tells who has won.
        try:
            if self.holds(name):
                return self.read(name) == content
        except OSError as error:
            raise CommitInDoubt(f"{self} may or may not have been saved: {error}") from error
        if failure and self.is_local:
            raise failure
        raise CommitInDoubt(str(failure or f"{self / name} was written, but the store does not have it"))

    def remove(self, names: Iterable[str]) -> None:
        """For files that nothing refers to: one that cannot be removed does no harm."""
        for name in names:
            with contextlib.suppress(OSError), self._access(name, "removed"):
                self._system.rm_file(self._inside(name))

    def _commit_on_disk(self, name: str, content: bytes) -> None:
        """A hard link appears whole, as a renamed file does, but replaces nothing."""
        draft = f"{name}.{new_save_id()}.tmp"
        with self.create(draft) as file:
            file.write(content)
        try:
            with self._access(name, "written"):
                _link_or_create(self._inside(draft), self._inside(name), content)
                _sync_folder(self._path)
        finally:
            self.remove([draft])

    def _open_new(self, name: str) -> IO[bytes]:
        try:
            return self._system.open(self._inside(name), "wb")  # type: ignore[no-any-return]
        except FileNotFoundError:
            # Only stores with real folders get here. On S3, `makedirs` would create a mistyped bucket.
            self._system.makedirs(self._path, exist_ok=True)
            return self._system.open(self._inside(name), "wb")  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _access(self, name: str, action: str) -> Iterator[None]:
        """Forgets what fsspec has cached of the folder, and turns any client's errors into an `OSError`."""
        try:
            self._system.invalidate_cache(self._path)
            yield
        except InputError:
            raise
        except Exception as error:
            raise OSError(f"{self / name} cannot be {action}: {_reason(error)}") from error

    def _inside(self, name: str) -> str:
        return f"{self._path.rstrip('/')}/{name}"


def _link_or_create(draft: str, path: str, content: bytes) -> None:
    try:
        os.link(draft, path)
        return
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            _sync(file)
    except BaseException:
        os.unlink(path)
        raise


def _sync(file: IO[bytes]) -> None:
    file.flush()
    # A file in an object store has no descriptor, and is stored when it is closed.
    with contextlib.suppress(AttributeError, io.UnsupportedOperation):
        os.fsync(file.fileno())


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _reason(error: BaseException) -> str:
    """`torch.save` answers a failed write with an error of its own, which does not give the cause."""
    cause = error
    while isinstance(cause, RuntimeError) and cause.__context__:
        cause = cause.__context__
    return getattr(cause, "strerror", None) or str(cause) or type(cause).__name__
