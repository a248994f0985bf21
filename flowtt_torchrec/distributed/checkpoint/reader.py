"""Reads a `torch.distributed.checkpoint` folder without running code from it."""

import io
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem

from flowtt_torchrec.errors import InputError

# Written last and by rename, so a folder that has it is complete.
INDEX_FILE = ".metadata"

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
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _INDEX_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is no part of a checkpoint")
        return super().find_class(module, name)


class _FlatPlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        self.original_state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


class Reader(dcp.FileSystemReader):
    """Each rank reads what it needs by itself. Keys are flat, as in `model.head.weight`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        if not (folder / INDEX_FILE).is_file():
            raise InputError(f"{folder} holds no complete checkpoint: it has no {INDEX_FILE} file")
        try:
            with (folder / INDEX_FILE).open("rb") as file:
                self._index: Metadata = _IndexUnpickler(file).load()
            self.entries = self._index.state_dict_metadata
        except Exception as error:
            raise InputError(f"{folder / INDEX_FILE} cannot be read: {error}") from error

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

    def read_into(self, values: dict[str, Any]) -> dict[str, Any]:
        """Fill the tensors of `values` in place, and replace its other values."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is")
                dcp.load(values, storage_reader=self, planner=_FlatPlanner(), no_dist=True)
        except dcp.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise InputError(f"the checkpoint in {self.path} cannot be read: {cause}") from cause
        return values
