"""A checkpoint's index, which says where each value is, and the seals that tie its files together.

The index and the data files are those of `torch.distributed.checkpoint`, each followed by a seal that it ignores: the
index by its own SHA-256, and a data file by the id of the save. The first release wrote no seals.
"""

import collections
import enum
import hashlib
import io
import math
import pickle
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from flowtt_torchrec import internals

# Its creation commits a save.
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
    },
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class Index(NamedTuple):
    metadata: Metadata
    # Where the values of each data file end, and what follows them there.
    file_ends: dict[str, int]
    data_seal: bytes


def encode_index(metadata: Metadata) -> bytes:
    pickled = pickle.dumps(metadata, protocol=4)
    return pickled + hashlib.sha256(pickled).digest()


def decode_index(content: bytes) -> Index:
    """Runs no code from `content`. Damage can raise any kind of error."""
    stream = io.BytesIO(content)
    metadata = _IndexUnpickler(stream).load()
    pickled = content[: stream.tell()]
    seal = content[stream.tell() :]
    data_seal = b""
    if seal:
        if seal != hashlib.sha256(pickled).digest():
            raise ValueError("it is damaged: its checksum does not match")
        data_seal = metadata.storage_meta.save_id.encode()
    _check_pieces(metadata)
    return Index(metadata, _file_ends(metadata), data_seal)


def _check_pieces(metadata: Metadata) -> None:
    """Each tensor's pieces must fill it."""
    for key, entry in metadata.state_dict_metadata.items():
        if not isinstance(entry, TensorStorageMetadata):
            continue
        volume = sum(math.prod(chunk.sizes) for chunk in entry.chunks)
        for chunk in entry.chunks:
            spans = zip(chunk.offsets, chunk.sizes, entry.size, strict=True)
            inside = all(0 <= start <= size - length for start, length, size in spans)
            if not inside or volume != math.prod(entry.size):
                raise ValueError(f"it is damaged: the pieces of {key} do not make up its shape")


def _file_ends(metadata: Metadata) -> dict[str, int]:
    """A file's values must follow one another without a gap."""
    ends: dict[str, int] = collections.defaultdict(int)
    for piece, place in sorted(metadata.storage_data.items(), key=lambda pair: pair[1].offset):
        if place.offset != ends[place.relative_path] or "/" in place.relative_path:
            raise ValueError(f"it is damaged: {piece.fqn} is out of place")
        ends[place.relative_path] += place.length
    return ends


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
