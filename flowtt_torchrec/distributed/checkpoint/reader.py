"""Reads and verifies a `torch.distributed.checkpoint` folder without running code from it."""

import collections
import contextlib
import pickle
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem

from flowtt_torchrec.distributed.checkpoint.folder import Folder
from flowtt_torchrec.distributed.checkpoint.index import INDEX_FILE, decode_index
from flowtt_torchrec.distributed.checkpoint.objects import decode_object
from flowtt_torchrec.distributed.checkpoint.pieces import Pieces
from flowtt_torchrec.errors import InputError

_READ_BYTES = 2**24


class Reader:
    """Each rank reads what it needs by itself. Keys are flat, as in `model.head.weight`."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        if not folder.holds(INDEX_FILE):
            raise InputError(f"{folder} holds no complete checkpoint: it has no {INDEX_FILE} file")
        content = folder.read(INDEX_FILE)
        try:
            index = decode_index(content)
        except EOFError as error:
            raise InputError(f"{folder / INDEX_FILE} cannot be read: it is cut short") from error
        except Exception as error:
            raise InputError(f"{folder / INDEX_FILE} cannot be read: {error}") from error
        self._metadata = index.metadata
        self._places: dict[MetadataIndex, Any] = index.metadata.storage_data
        self._pieces = Pieces(folder, index)
        # Earlier releases saved each leaf of a dict or a list under a key of its own. This has their paths in it.
        self._leaves: dict[str, dict[str, tuple[Any, ...]]] = collections.defaultdict(dict)
        self.entries: dict[str, Any] = dict(index.metadata.state_dict_metadata)
        for leaf, (key, *path) in (index.metadata.planner_data or {}).items():
            # Our keys have dots. A folder that torch wrote by itself has all of its model under one key without.
            if path and "." in key and leaf in self.entries:
                self._leaves[key][leaf] = tuple(path)
                del self.entries[leaf]
                self.entries[key] = dcp.BytesStorageMetadata()

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self._pieces.close()

    def size(self, key: str) -> tuple[int, ...] | None:
        """None for a value that is no tensor."""
        entry = self.entries[key]
        if not isinstance(entry, TensorStorageMetadata):
            return None
        return tuple(entry.size)

    def empty(self, key: str, device: torch.device | str = "cpu") -> torch.Tensor | None:
        """Something to read `key` into; None for a value that is no tensor."""
        return _empty(self.entries[key], device)

    def read(self, keys: Iterable[str]) -> dict[str, Any]:
        """The whole values of `keys`, verified, with tensors on the CPU."""
        keys = list(keys)
        stored = [leaf for key in keys for leaf in self._leaves.get(key, [key])]
        values = {key: _empty(self._metadata.state_dict_metadata[key], "cpu") for key in stored}
        self._verify(piece for piece in self._places if piece.fqn in values)
        self.fill({key: value for key, value in values.items() if value is not None})
        for piece, window in self._pieces.windows(MetadataIndex(key) for key in stored if values[key] is None):
            with self._reading(piece):
                values[piece.fqn] = decode_object(window.readall())
        for key in self._leaves.keys() & keys:
            values[key] = _nested({path: values.pop(leaf) for leaf, path in self._leaves[key].items()})
        return values

    def verify(self, tensors: dict[str, Any], rank: int, ranks: int) -> None:
        """Once every rank has called this with the `tensors` that it will fill, all of them are as they were saved.

        On a local disk the ranks share out the whole checkpoint. From a store, each fetches only what it needs.
        """
        _, needed = self._plan(tensors)
        if self.folder.is_local:
            by_size = sorted(self._places, key=lambda piece: self._places[piece].length)
            self._verify(by_size[rank::ranks])
        else:
            self._verify(needed)

    def fill(self, tensors: dict[str, Any]) -> None:
        """Read into `tensors`, which may be sharded in any way. Call `verify` first."""
        planner, needed = self._plan(tensors)
        for piece, window in self._pieces.windows(needed):
            with self._reading(piece):
                saved = torch.load(window, map_location="cpu", weights_only=True)  # type: ignore[arg-type]
            for item in needed[piece]:
                spans = zip(item.storage_offsets, item.lengths, strict=True)
                part = saved[tuple(slice(start, start + length) for start, length in spans)]
                target = planner.resolve_tensor(item).detach()
                target.copy_(part.view_as(target))

    def _plan(self, tensors: dict[str, Any]) -> tuple[dcp.DefaultLoadPlanner, dict[MetadataIndex, list[ReadItem]]]:
        """The pieces that this rank's shards of `tensors` overlap, each with what is to be copied from it."""
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(tensors, self._metadata)
        try:
            plan = planner.create_local_plan()
        except ValueError as error:
            raise InputError(f"the checkpoint in {self.folder} does not fit: {error}") from error
        needed = collections.defaultdict(list)
        for item in plan.items:
            needed[item.storage_index].append(item)
        return planner, needed

    def _verify(self, pieces: Iterable[MetadataIndex]) -> None:
        for piece, window in self._pieces.windows(pieces):
            with self._reading(piece):
                _check_archive(window)
                if isinstance(self._metadata.state_dict_metadata[piece.fqn], TensorStorageMetadata):
                    window.seek(0)
                    if torch.serialization.get_unsafe_globals_in_checkpoint(window):  # type: ignore[arg-type]
                        raise ValueError("it holds more than a tensor")

    @contextlib.contextmanager
    def _reading(self, piece: MetadataIndex) -> Iterator[None]:
        refusal = f"{self.folder / self._places[piece].relative_path} cannot be read"
        try:
            yield
        except pickle.UnpicklingError as error:
            raise InputError(f"{refusal}: {piece.fqn} is refused: {error}") from error
        except Exception as error:
            # The system's errors have a number. Those that a damaged archive causes have none.
            if isinstance(error, OSError) and error.errno:
                raise OSError(f"{refusal}: {error.strerror}") from error
            raise InputError(f"{refusal}: {piece.fqn} is damaged: {error}") from error


def _empty(entry: Any, device: torch.device | str) -> torch.Tensor | None:
    if not isinstance(entry, TensorStorageMetadata):
        return None
    return torch.empty(entry.size, dtype=entry.properties.dtype, device=device)


def _check_archive(file: Any) -> None:
    """Raise unless the zip archive that `torch.save` wrote is unchanged."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        # `torch.serialization.set_crc32_options(False)` leaves nothing to compare with.
        if any(member.CRC for member in members):
            for member in members:
                with archive.open(member) as content:
                    while content.read(_READ_BYTES):
                        pass
    # torch reads parts of the archive's directory that `zipfile` passes over. It would take a member with a stray
    # attribute for a folder, and leave its tensor unfilled.
    if any(member.external_attr or member.volume for member in members):
        raise ValueError("its archive's directory has changed")


def _nested(leaves: dict[tuple[Any, ...], Any]) -> Any:
    """The dicts and lists that have `leaves` at their paths. A number in a path is a place in a list."""
    if () in leaves:
        return leaves[()]
    branches: dict[Any, dict[tuple[Any, ...], Any]] = collections.defaultdict(dict)
    for path, value in leaves.items():
        branches[path[0]][path[1:]] = value
    if all(isinstance(step, int) for step in branches):
        return [_nested(branches[place]) for place in sorted(branches)]
    return {name: _nested(branch) for name, branch in branches.items()}
