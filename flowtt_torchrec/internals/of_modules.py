"""The private names by which a module's hooks, buffers, initializers and wrappers are reached."""

from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

# The attribute under which `DistributedModelParallel` keeps the module that it wraps.
SHARDED_MODULE = "_dmp_wrapped_module"
# The hooks that run around a call, and the dicts that hold their options.
_FORWARD_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def forward_hooks(module: nn.Module) -> dict[str, dict[int, Any]]:
    """Those of the dicts of its forward hooks that are not empty, by name."""
    return {name: dict(vars(module)[name]) for name in _FORWARD_HOOKS if vars(module)[name]}


def add_forward_hooks(module: nn.Module, hooks: dict[str, dict[int, Any]]) -> None:
    """`hooks` come from `forward_hooks`."""
    for name, entries in hooks.items():
        vars(module)[name].update(entries)


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of its own buffers that a state dict leaves out."""
    return set(module._non_persistent_buffers_set)


class DrawTwice(TorchDispatchMode):
    """Within this context each random operator runs twice, so that even a seeded function gives other noise."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in function.tags:
            function(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))
