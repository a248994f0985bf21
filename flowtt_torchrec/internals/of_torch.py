"""Every use of a private name of torch."""

import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.optim.apply_optimizer_in_backward import param_to_optim_hook_handle_map
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

# Autograd and streams. The functions that take many cores run on every step, so they avoid loops in Python.


def backward_pass_id() -> int:
    """Names the running backward pass; a nested one has its own."""
    return torch._C._current_graph_task_id()


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]


def backward_reaches(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that flows to `node`."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]
    except RuntimeError:  # It refuses just those leaves whose gradient `torch.autograd.grad` returns.
        return True


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` at the end of the running backward pass, on the stream from which that was started."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def compiles_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and (module.compiled_autograd_enabled or module.in_compiled_autograd_region)


def version_sum(tensors: Iterable[Tensor]) -> int:
    """It grows with each change in place to any of `tensors`."""
    return sum(map(attrgetter("_version"), tensors))


def hook_count(tensors: Sequence[Tensor]) -> int:
    """The hooks on the gradients of `tensors`, before and after accumulation."""
    hooks = map(attrgetter("_backward_hooks"), tensors), map(attrgetter("_post_accumulate_grad_hooks"), tensors)
    return sum(map(len, filter(None, chain(*hooks))))


def hooks_ever_registered() -> int:
    """It grows with each hook that is put on any tensor, node or module, and so with each in-backward optimizer."""
    return RemovableHandle.next_id


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def raw_stream(device: torch.device) -> int:
    """The handle of the current CUDA stream, at a tenth of the cost of `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device.index)


# In-backward optimizers.

apply_optimizer_in_backward = _apply_optimizer_in_backward
_OPTIMIZERS = "_in_backward_optimizers"


def tagged_optimizers(parameters: Iterable[Tensor]) -> list[list[Optimizer]]:
    """Each parameter's own list of the optimizers that step it in backward."""
    return list(map(getattr, parameters, repeat(_OPTIMIZERS), repeat([])))


def tag(parameter: Tensor, optimizer: Optimizer) -> None:
    """Keep `parameter` away from `in_backward_optimizer_filter`."""
    setattr(parameter, _OPTIMIZERS, [optimizer])


def tagged_arguments(parameter: Tensor) -> list[tuple[type[Optimizer], dict[str, Any]]]:
    """The class and the arguments of each call of `apply_optimizer_in_backward` on `parameter`."""
    classes, arguments = (getattr(parameter, name, []) for name in ("_optimizer_classes", "_optimizer_kwargs"))
    return list(zip(classes, arguments, strict=True))


def copy_tags(source: Tensor, target: Tensor) -> None:
    for name in _OPTIMIZERS, "_optimizer_classes", "_optimizer_kwargs":
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


def optimizer_hooks(parameter: Tensor) -> list[Any]:
    """The handles of the hooks that step `parameter` in backward. DDP removes those in this list, and steps itself."""
    return param_to_optim_hook_handle_map.get(parameter, [])


# Modules.


def in_ddp_forward() -> bool:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def ddp_world_size() -> int:
    """The ranks of the `DistributedDataParallel` whose forward call is running, or 1."""
    ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return 1 if ddp is None else int(ddp.process_group.size())


def listed_children(modules: nn.ModuleDict, names: Iterable[str], attribute: str) -> Iterable[nn.Module]:
    """The child at `attribute` of each named module, without `nn.Module`'s slow getters."""
    return map(itemgetter(attribute), map(attrgetter("_modules"), map(modules._modules.__getitem__, names)))


def own_parameters(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Those that each of `modules` holds itself, as quickly."""
    return list(chain.from_iterable(map(dict.values, map(attrgetter("_parameters"), modules))))


def listed_parameters(modules: nn.ModuleDict, names: Iterable[str], attribute: str) -> list[Tensor]:
    """The entries of the `ParameterList` at `attribute` of each named module."""
    return own_parameters(listed_children(modules, names, attribute))


def every_child(module: nn.Module) -> list[nn.Module]:
    """Unlike `children()`, this lists a child once for each name that it has."""
    return [child for child in module._modules.values() if child is not None]


class ModuleWithState(nn.Module):
    """A module that keeps more than its parameters in a state dict."""

    def save_state(self, state: dict[str, Any], prefix: str) -> None:
        """Add this module's entries."""

    def load_state(self, state: dict[str, Any], prefix: str, missing: list[str]) -> None:
        """Take this module's entries out of `state`, before its parameters are loaded."""

    def follow_parameters(self) -> None:
        """Called once the parameters have been moved or converted."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        module = super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self.follow_parameters()
        return module

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self.save_state(destination, prefix)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *args: Any
    ) -> None:
        self.load_state(state_dict, prefix, missing)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *args)


def resize(parameter: Tensor, values: Tensor) -> None:
    """Give `parameter` values of another shape. Only a change of type makes autograd forget the old shape."""
    parameter.data = values.new_empty(0, dtype=torch.complex64)
    parameter.data = values
