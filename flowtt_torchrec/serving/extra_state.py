"""What the modules of a frozen model return from `get_extra_state`, as tensors of bytes for its folder."""

import pickle
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from flowtt_torchrec.distributed.checkpoint.objects import decode_object, encode_object
from flowtt_torchrec.errors import InputError

_PREFIX = "extra/"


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
