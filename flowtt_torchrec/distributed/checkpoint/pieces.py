"""Gets at the bytes of a checkpoint's pieces: in place on a local disk, and else in a copy that is fetched once."""

import collections
import io
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

from torch.distributed.checkpoint.metadata import MetadataIndex

from flowtt_torchrec.distributed.checkpoint.folder import Folder
from flowtt_torchrec.distributed.checkpoint.index import Index
from flowtt_torchrec.errors import InputError

# The most that one request fetches.
_REQUEST_BYTES = 2**26


class Window(io.RawIOBase):
    """A part of a local file, as a file of its own."""

    def __init__(self, file: Any, start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._length}[whence]
        self._at = max(origin + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._length:
            return 0
        self._file.seek(self._start + self._at)
        count: int = self._file.readinto(memoryview(buffer)[: self._length - self._at])
        self._at += count
        return count


class Pieces:
    """A piece is a value or a shard of one, as `torch.save` writes it. Each is read to verify it, and to load it."""

    def __init__(self, folder: Folder, index: Index) -> None:
        self._folder = folder
        self._index = index
        self._places: dict[MetadataIndex, Any] = index.metadata.storage_data
        self._checked_files: set[str] = set()
        # A temporary file without a name, and where it has each piece that was fetched.
        self._copy: IO[bytes] | None = None
        self._copied: dict[MetadataIndex, int] = {}

    def close(self) -> None:
        if self._copy is not None:
            self._copy.close()

    def windows(self, pieces: Iterable[MetadataIndex]) -> Iterator[tuple[MetadataIndex, Window]]:
        """Each window serves until the next is asked for."""
        by_file = collections.defaultdict(list)
        for piece in sorted(set(pieces), key=lambda piece: self._places[piece].offset):
            by_file[self._places[piece].relative_path].append(piece)
        for name, own in by_file.items():
            self._check_file(name)
            if self._folder.is_local:
                with self._folder.open(name) as file:
                    for piece in own:
                        yield piece, Window(file, self._places[piece].offset, self._places[piece].length)
            else:
                self._fetch(name, [piece for piece in own if piece not in self._copied])
                for piece in own:
                    yield piece, Window(self._copy, self._copied[piece], self._places[piece].length)

    def _check_file(self, name: str) -> None:
        if name in self._checked_files:
            return
        refusal = f"{self._folder / name} cannot be read"
        seal = self._index.data_seal
        end = self._index.file_ends[name]
        size = self._folder.size(name)
        if size is None:
            raise InputError(f"{refusal}: it is missing")
        if size < end + len(seal):
            raise InputError(f"{refusal}: it is cut short, at {size:,} of {end + len(seal):,} bytes")
        with self._folder.open(name) as file:
            file.seek(end)
            if file.read(len(seal)) != seal:
                raise InputError(f"{refusal}: it is damaged, or belongs to another checkpoint")
        self._checked_files.add(name)

    def _fetch(self, name: str, pieces: list[MetadataIndex]) -> None:
        """Add `pieces` of the file `name`, which are in its order, to the copy. Neighbours share their requests."""
        if not pieces:
            return
        if self._copy is None:
            self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        copy_end = self._copy.seek(0, io.SEEK_END)
        starts = {}
        spans: list[range] = []
        for piece in pieces:
            place = self._places[piece]
            starts[piece] = copy_end
            copy_end += place.length
            start = place.offset
            if spans and spans[-1].stop == start:
                start = spans.pop().start
            spans.append(range(start, place.offset + place.length))
        for block in self._blocks(name, spans):
            try:
                self._copy.write(block)
                self._copy.flush()
            except OSError as error:
                raise OSError(
                    f"{self._folder / name} cannot be copied to {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with room for this rank's part of the checkpoint"
                ) from error
        self._copied |= starts

    def _blocks(self, name: str, spans: list[range]) -> Iterator[bytes]:
        with self._folder.open(name) as file:
            for span in spans:
                file.seek(span.start)
                while file.tell() < span.stop:
                    block = file.read(min(span.stop - file.tell(), _REQUEST_BYTES))
                    if not block:
                        raise OSError("the store's answer was cut short")
                    yield block
