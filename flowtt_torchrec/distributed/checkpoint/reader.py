"""Reads and verifies a `torch.distributed.checkpoint` folder without running code from it."""

import collections
import contextlib
import enum
import io
import math
import pickle
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.checkpoint.folder import INDEX_FILE, Folder, index_seal
from flowtt_torchrec.errors import InputError

_READ_BYTES = 2**24

# All that an index is made of: plain records, sizes, types and the path that it was saved under.
_INDEX_PARTS = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
    },
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


def _enum_member(kind: Any, name: str) -> enum.Enum:
    """Stands in for `getattr`, through which Python 3.11.2 pickles an enum's members."""
    if not isinstance(kind, enum.EnumMeta):
        raise pickle.UnpicklingError(f"it asks for the attribute {name!r}, which is no part of a checkpoint")
    return kind[name]  # type: ignore[no-any-return]


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        if name not in _INDEX_PARTS.get(module, ()) and name not in internals.CHECKPOINT_INDEX_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is no part of a checkpoint")
        return super().find_class(module, name)


class _FlatPlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.original_state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


class _Window(io.RawIOBase):
    """The bytes of one value in a data file: a zip archive, as `torch.save` writes it."""

    def __init__(self, file: IO[bytes], record: Any) -> None:
        self._file, self._start, self._length, self._at = file, record.offset, record.length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max((0, self._at, self._length)[whence] + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._at)
        count: int = self._file.readinto(memoryview(buffer)[: max(self._length - self._at, 0)])  # type: ignore[attr-defined]
        self._at += count
        return count


class Reader(dcp.FileSystemReader):
    """Each rank reads what it needs by itself. Keys are flat, as in `model.head.weight`."""

    def __init__(self, folder: Folder) -> None:
        super().__init__("")
        self.folder = folder
        if not folder.holds(INDEX_FILE):
            raise InputError(f"{folder} holds no complete checkpoint: it has no {INDEX_FILE} file")
        try:
            with folder.open(INDEX_FILE) as file:
                content = file.read()
            self._index: Metadata = _IndexUnpickler(stream := io.BytesIO(content)).load()
            self.entries = self._index.state_dict_metadata
            self._records: dict[MetadataIndex, Any] = self._index.storage_data
            index, seal = content[: stream.tell()], content[stream.tell() :]
            if seal and seal != index_seal(index):
                raise ValueError("it is damaged: its checksum does not match")
            self._data_seal = self._index.storage_meta.save_id.encode() if seal else b""  # type: ignore[union-attr]
            self._file_ends = self._checked_layout()
        except Exception as error:
            cause = "it is cut short" if isinstance(error, EOFError) else error
            raise InputError(f"{folder / INDEX_FILE} cannot be read: {cause}") from error

    def _checked_layout(self) -> dict[str, int]:
        """Where each file's values end. They must fill it, as each tensor's pieces must fill the tensor."""
        for key, entry in self.entries.items():
            if isinstance(entry, TensorStorageMetadata):
                volume = sum(math.prod(chunk.sizes) for chunk in entry.chunks)
                for chunk in entry.chunks:
                    spans = zip(chunk.offsets, chunk.sizes, entry.size, strict=True)
                    inside = all(0 <= start <= size - length for start, length, size in spans)
                    if not inside or volume != math.prod(entry.size):
                        raise ValueError(f"it is damaged: the pieces of {key} do not make up its shape")
        ends: dict[str, int] = collections.defaultdict(int)
        for index, record in sorted(self._records.items(), key=lambda pair: pair[1].offset):
            if record.offset != ends[record.relative_path] or "/" in record.relative_path:
                raise ValueError(f"it is damaged: {index.fqn} is out of place")
            ends[record.relative_path] += record.length
        return ends

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Raise unless one of `parts` shares of the values is as it was saved."""
        by_size = sorted(self._records, key=lambda index: self._records[index].length)
        self._verify(by_size[part::parts])

    def _verify(self, indices: Iterable[MetadataIndex]) -> None:
        for index, window in self._windows(indices):
            with self._reading(index), zipfile.ZipFile(window) as archive:
                # `torch.serialization.set_crc32_options(False)` leaves nothing to compare with.
                for member in archive.infolist() if any(each.CRC for each in archive.infolist()) else ():
                    with archive.open(member) as content:
                        while content.read(_READ_BYTES):
                            pass
                # torch reads parts of the archive's directory that `zipfile` passes over. It would take a member with
                # a stray attribute for a folder, and leave its tensor unfilled.
                if any(member.external_attr or member.volume for member in archive.infolist()):
                    raise ValueError("its archive's directory has changed")
                window.seek(0)
                if torch.serialization.get_unsafe_globals_in_checkpoint(window) and self.size(index.fqn) is not None:
                    raise ValueError("it holds more than a tensor")

    def _windows(self, indices: Iterable[MetadataIndex]) -> Iterator[tuple[MetadataIndex, Any]]:
        by_file = collections.defaultdict(list)
        for index in sorted(indices, key=lambda index: self._records[index].offset):
            by_file[self._records[index].relative_path].append(index)
        for name, own in by_file.items():
            if not self.folder.holds(name):
                raise InputError(f"{self.folder / name} cannot be read: it is missing")
            with self.folder.open(name) as file:
                self._check_file(name, file)
                yield from ((index, _Window(file, self._records[index])) for index in own)

    def _check_file(self, name: str, file: IO[bytes]) -> None:
        file.seek(0, io.SEEK_END)
        if (size := file.tell()) < (expected := self._file_ends[name] + len(self._data_seal)):
            raise InputError(f"{self.folder / name} cannot be read: it is cut short, at {size:,} of {expected:,} bytes")
        file.seek(self._file_ends[name])
        if file.read(len(self._data_seal)) != self._data_seal:
            raise InputError(f"{self.folder / name} cannot be read: it is damaged, or belongs to another checkpoint")

    @contextlib.contextmanager
    def _reading(self, index: MetadataIndex) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            file = self.folder / self._records[index].relative_path
            state = "is refused" if isinstance(error, pickle.UnpicklingError) else "is damaged"
            raise InputError(f"{file} cannot be read: {index.fqn} {state}: {error}") from error

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        wanted = collections.defaultdict(list)
        for item in plan.items:
            wanted[item.storage_index].append(item)
        for index, window in self._windows(wanted):
            with self._reading(index):
                if wanted[index][0].type == LoadItemType.BYTE_IO:
                    planner.load_bytes(wanted[index][0], io.BytesIO(window.read()))
                    continue
                saved = torch.load(window, map_location="cpu", weights_only=True)
                for item in wanted[index]:
                    spans = zip(item.storage_offsets, item.lengths, strict=True)
                    target = planner.resolve_tensor(item).detach()
                    target.copy_(saved[tuple(slice(start, start + length) for start, length in spans)].view_as(target))
                    planner.commit_tensor(item, target)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._index

    def size(self, key: str) -> tuple[int, ...] | None:
        """None for a value that is no tensor."""
        entry = self.entries[key]
        return tuple(entry.size) if isinstance(entry, TensorStorageMetadata) else None

    def empty(self, key: str, device: torch.device | str = "cpu") -> torch.Tensor | None:
        """Something to read `key` into."""
        entry = self.entries[key]
        if not isinstance(entry, TensorStorageMetadata):
            return None
        return torch.empty(entry.size, dtype=entry.properties.dtype, device=device)

    def read(self, keys: Iterable[str]) -> dict[str, Any]:
        """The whole values of `keys`, verified."""
        values = {key: self.empty(key) for key in keys}
        self._verify(index for index in self._records if index.fqn in values)
        return self.read_into(values)

    def read_into(self, values: dict[str, Any]) -> dict[str, Any]:
        """Fill the tensors of `values` in place, and replace its other values. Call `verify` first."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")
                dcp.load(values, storage_reader=self, planner=_FlatPlanner(), no_dist=True)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            if isinstance(cause, InputError):
                raise cause from None
            raise InputError(f"the checkpoint in {self.folder} cannot be read: {cause}") from cause
        return values
