"""The folder of a saved frozen model: `manifest.json`, and the raw bytes of its tensors in `tensors.bin`.

The manifest has a format version, the CRC-32 of its own content, and each tensor's type, shape and CRC-32. The tensors
follow one another in its order, little-endian.
"""

import json
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record

FORMAT_VERSION = 1
MANIFEST, TENSORS = "manifest.json", "tensors.bin"


class Contents(NamedTuple):
    record: dict[str, Any]
    # Of every tensor, whether it was read or not.
    sizes: dict[str, list[int]]
    tensors: dict[str, Tensor]


def write_folder(folder: Path, record: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """`folder` appears only once it is whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder; save to a new one")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        (partial := Path(scratch, "model")).mkdir()
        entries = {}
        with (partial / TENSORS).open("wb") as file:
            for key, tensor in tensors.items():
                file.write(data := _bytes_of(tensor.detach().cpu().contiguous()))
                entries[key] = [str(tensor.dtype).removeprefix("torch."), list(tensor.shape), zlib.crc32(data)]
            file.flush()
            os.fsync(file.fileno())
        content = {"model": record, "tensors": entries}
        write_record(partial / MANIFEST, FORMAT_VERSION, {"crc32": _crc_of(content), **content})
        partial.replace(folder)


def read_folder(folder: Path, wanted: Callable[[str], bool] = lambda key: True) -> Contents:
    """Reads and verifies the manifest, and the tensors whose keys are `wanted`."""
    for name in MANIFEST, TENSORS:
        if not (folder / name).is_file():
            raise InputError(f"{folder} is not a saved frozen model: it has no {name}")
    content = read_record(folder / MANIFEST, FORMAT_VERSION)
    if content.pop("crc32", None) != _crc_of(content):
        raise InputError(f"{folder / MANIFEST} is damaged: its checksum is wrong")
    entries = {key: (getattr(torch, dtype), shape, crc) for key, (dtype, shape, crc) in content["tensors"].items()}
    size = sum(dtype.itemsize * math.prod(shape) for dtype, shape, _ in entries.values())
    if (found := (folder / TENSORS).stat().st_size) != size:
        raise InputError(f"{folder / TENSORS} is damaged: it has {found:,} bytes, and should have {size:,}")
    tensors = {}
    with (folder / TENSORS).open("rb") as file:
        for key, (dtype, shape, crc) in entries.items():
            if not wanted(key):
                file.seek(dtype.itemsize * math.prod(shape), os.SEEK_CUR)
                continue
            tensors[key] = torch.empty(shape, dtype=dtype, device="cpu")
            data = _bytes_of(tensors[key])
            file.readinto(data)
            if zlib.crc32(data) != crc:
                raise InputError(f"{folder / TENSORS} is damaged: the checksum of {key} is wrong")
    sizes = {key: shape for key, (_, shape, _) in entries.items()}
    return Contents(content["model"], sizes, tensors)


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.view(-1).view(torch.uint8).numpy()


def _crc_of(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())
