"""What the modules of a frozen model hold beside the tensors of a state dict.

That is what they return from `get_extra_state`, which its folder has as tensors of bytes, and non-persistent buffers.
"""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.modules.mc_modules import ManagedCollisionModule

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.checkpoint.objects import decode_object, encode_object
from flowtt_torchrec.errors import InputError

_PREFIX = "extra/"
# The entry of a folder's record that lists the non-persistent buffers. Early folders lack it.
UNSAVED = "non_persistent"


def extra_state(model: nn.Module) -> dict[str, Tensor]:
    tensors = {}
    for path, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            content = encode_object(f"the extra state of {path or 'the model'}", module.get_extra_state())
            tensors[_PREFIX + path] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    return tensors


def restore_extra_state(model: nn.Module, tensors: Mapping[str, Tensor], folder: object) -> None:
    """Give the modules of `model` the extra state among the `tensors` that were read from `folder`."""
    modules = dict(model.named_modules())
    for key, tensor in tensors.items():
        if not key.startswith(_PREFIX):
            continue
        path = key.removeprefix(_PREFIX)
        name = path or "the model"
        if path not in modules or type(modules[path]).set_extra_state is nn.Module.set_extra_state:
            raise InputError(f"{folder} holds extra state for {name}, which has no set_extra_state")
        try:
            state = decode_object(tensor.numpy().tobytes())
        except pickle.UnpicklingError as error:
            raise InputError(f"{folder}: the extra state of {name} is refused: {error}") from error
        modules[path].set_extra_state(state)


def unsaved_buffers(model: nn.Module) -> set[str]:
    """The paths of the non-persistent buffers."""
    modules = model.named_modules()
    return {f"{path}.{name}".lstrip(".") for path, module in modules for name in internals.unsaved_buffers(module)}


def saved_as_unsaved(record: Mapping[str, Any], saved: Iterable[str], model: nn.Module) -> set[str]:
    """Those of the `saved` tensors that were non-persistent buffers of a module which `model` has too."""
    modules = dict(model.named_modules())
    found = set()
    for path in saved:
        parent, _, name = path.rpartition(".")
        module = modules.get(parent)
        # Without the list, only what a collision module adds while it trains is known to be such a buffer.
        is_history = isinstance(module, ManagedCollisionModule) and not hasattr(module, name)
        if module is not None and (path in record[UNSAVED] if UNSAVED in record else is_history):
            found.add(path)
    return found


def add_buffers(model: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    """Give `model` non-persistent buffers that it has not made yet, by their paths."""
    for path, tensor in buffers.items():
        parent, _, name = path.rpartition(".")
        module = model.get_submodule(parent)
        vars(module).pop(name, None)
        module.register_buffer(name, tensor, persistent=False)
