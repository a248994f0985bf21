"""Values that are no tensors, such as a module's extra state, as bytes that load without running code."""

import io
import pickle
from typing import Any

import torch

from flowtt_torchrec.errors import InputError


def encode_object(key: str, value: Any) -> bytes:
    """Raises for a value that could not be loaded again."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        stream.seek(0)
        torch.load(stream, map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise InputError(
            f"{key} cannot be saved so that it loads without running code. Keep it to tensors, numbers, strings and "
            "Python's containers, or allow its classes with torch.serialization.add_safe_globals"
        ) from error
    return stream.getvalue()


def decode_object(content: bytes) -> Any:
    """A tensor that was on any GPU comes to this process's own, if it has one."""

    def place(storage: Any, location: str) -> Any:
        if location.startswith("cuda") and torch.cuda.is_available():
            return storage.cuda()
        return storage

    return torch.load(io.BytesIO(content), map_location=place, weights_only=True)
