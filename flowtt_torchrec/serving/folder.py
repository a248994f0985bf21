"""The folder of a saved frozen model: `manifest.json`, and a file with the raw bytes of its tensors.

The manifest has a format version, the CRC-32 of its own content, the name of that file, and each tensor's type, shape
and CRC-32. The tensors follow one another in its order, little-endian. Creating the manifest commits the save.
"""

import json
import math
import os
import re
import zlib
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from flowtt_torchrec.distributed.checkpoint.folder import SAVE_ID, CommitInDoubt, Folder, new_save_id
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import decode_record, encode_record

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
# Version 1 had one name for the file of tensors, and no extra state.
_TENSORS_OF_VERSION_1 = "tensors.bin"
# The files of a save, apart from its manifest.
_SAVED_FILE = re.compile(rf"tensors-{SAVE_ID}\.bin|{re.escape(MANIFEST)}\.{SAVE_ID}\.tmp")
# The most that is read or written at once. A store's client holds a copy of it.
_BLOCK_BYTES = 2**26


class Contents(NamedTuple):
    record: dict[str, Any]
    # Of every tensor, whether it was read or not.
    sizes: dict[str, list[int]]
    tensors: dict[str, Tensor]


def write_folder(folder: Folder, record: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """`folder` may hold only what killed saves have left, which is removed."""
    leftovers = folder.names()
    if not all(_SAVED_FILE.fullmatch(name) for name in leftovers):
        raise InputError(f"{folder} exists and is not an empty folder; save to a new one")
    name = f"tensors-{new_save_id()}.bin"
    with folder.create(name) as file:
        entries = {key: _write_tensor(file, tensor) for key, tensor in tensors.items()}
    content = {"model": record, "file": name, "tensors": entries}
    manifest = encode_record(FORMAT_VERSION, {"crc32": _crc_of(content), **content})
    try:
        if not folder.commit(MANIFEST, manifest.encode()):
            raise InputError(f"{folder} is not an empty folder: another save to it finished first")
    except CommitInDoubt:
        raise
    except (InputError, OSError):
        folder.remove([name])
        raise
    folder.remove(leftovers)


def read_folder(folder: Folder, wanted: Callable[[str], bool] = lambda key: True) -> Contents:
    """Reads and verifies the manifest, and the tensors whose keys are `wanted`."""
    if not folder.holds(MANIFEST):
        raise InputError(f"{folder} is not a saved frozen model: it has no {MANIFEST}")
    content = decode_record(folder.read(MANIFEST), folder / MANIFEST, 1, FORMAT_VERSION)
    if content.pop("crc32", None) != _crc_of(content):
        raise InputError(f"{folder / MANIFEST} is damaged: its checksum is wrong")
    name = content.get("file", _TENSORS_OF_VERSION_1)
    if name != _TENSORS_OF_VERSION_1 and not _SAVED_FILE.fullmatch(name):
        raise InputError(f"{folder / MANIFEST} is damaged: no save writes a file {name!r}")
    entries = {key: (getattr(torch, dtype), shape, crc) for key, (dtype, shape, crc) in content["tensors"].items()}
    size = sum(dtype.itemsize * math.prod(shape) for dtype, shape, _ in entries.values())
    found = folder.size(name)
    if found is None:
        raise InputError(f"{folder} is not a saved frozen model: it has no {name}")
    if found != size:
        raise InputError(f"{folder / name} is damaged: it has {found:,} bytes, and should have {size:,}")
    tensors = {}
    with folder.open(name) as file:
        for key, (dtype, shape, crc) in entries.items():
            if not wanted(key):
                file.seek(dtype.itemsize * math.prod(shape), os.SEEK_CUR)
                continue
            tensors[key] = _read_tensor(file, dtype, shape)
            if zlib.crc32(_bytes_of(tensors[key])) != crc:
                raise InputError(f"{folder / name} is damaged: the checksum of {key} is wrong")
    sizes = {key: shape for key, (_, shape, _) in entries.items()}
    return Contents(content["model"], sizes, tensors)


def _write_tensor(file: IO[bytes], tensor: Tensor) -> list[Any]:
    """Returns its entry in the manifest."""
    data = _bytes_of(tensor.detach().cpu().contiguous())
    for start in range(0, len(data), _BLOCK_BYTES):
        file.write(data[start : start + _BLOCK_BYTES])
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), zlib.crc32(data)]


def _read_tensor(file: Any, dtype: torch.dtype, shape: list[int]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    data = _bytes_of(tensor)
    done = 0
    while done < len(data):
        count = file.readinto(data[done : done + _BLOCK_BYTES])
        if not count:
            raise OSError("the store's answer was cut short")
        done += count
    return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _crc_of(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())
