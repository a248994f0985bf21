"""Every use of a private name of torch."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, itemgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.optim.apply_optimizer_in_backward import param_to_acc_grad_map, param_to_optim_hook_handle_map
from torch.optim import Optimizer
from torch.optim.optimizer import _foreach_supported_types

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Tensor subclasses.

# Within this context, no call passes a subclass's `__torch_function__`.
without_subclasses = torch._C.DisableTorchFunctionSubclass
# The attribute by which a tensor of a subclass passes for an `nn.Parameter`.
PARAMETER_MARK = "_is_param"


def plain(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same memory, which neither autograd nor a subclass watches."""
    with without_subclasses():
        return tensor.data


def keep_out_of_graphs(kind: type[Tensor]) -> None:
    """Have `torch.compile` run outside its graphs whatever is done to an argument of exactly this class."""
    config: Any = torch._dynamo.config
    config.nontraceable_tensor_subclasses.add(kind)
    # Every other thread starts from a copy of the default.
    config._config["nontraceable_tensor_subclasses"].default.add(kind)


def allow_foreach(kind: type[Tensor]) -> None:
    """One parameter of a class that `torch.optim` does not know would make it step all others one by one too."""
    _foreach_supported_types.append(kind)


def allow_subclasses_among_fakes(operator: Any) -> None:
    """Let a custom operator's shapes be inferred from real tensors whose class has only a `__torch_function__`.

    Torch 2.11's AOTInductor passes a model's own parameters so, and its fake mode refuses every subclass.
    """

    def ordinary(tensor: Tensor) -> Tensor:
        if type(tensor) in (Tensor, nn.Parameter) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return tensor
        return plain(tensor)

    @operator.register_torch_dispatch(FakeTensorMode)
    def _(mode: FakeTensorMode, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = torch.utils._pytree.tree_map_only(Tensor, ordinary, (args, kwargs))
        return mode.__torch_dispatch__(function, types, args, kwargs)


def never_compiled_alone(function: _Function) -> _Function:
    """A decorator for what PyTorch calls back, such as a hook or a `__torch_function__`. It costs a call nothing.

    Between two graphs of `torch.compile`, such a function and all that it calls would be compiled as frames of their
    own. The compiler may still trace into it from a caller.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def function_name(function: Any) -> str:
    """Of what `__torch_function__` is given. A property's getter and setter have the property's name."""
    if function.__name__ in ("__get__", "__set__"):
        return str(getattr(function.__self__, "__name__", ""))
    return str(function.__name__)


# Autograd and streams.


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


def version_of(tensor: Tensor) -> int:
    """It grows with each change in place. A tensor that was made in inference mode has none."""
    return 0 if tensor.is_inference() else tensor._version


def with_version_of(clock: Tensor, tensor: Tensor) -> Tensor:
    """An alias of `tensor`, of its class, a change to which counts in the version of `clock`."""
    with without_subclasses():
        if tensor.is_inference() or not torch._has_compatible_shallow_copy_type(clock, tensor):
            return tensor
        alias = clock.detach()
        alias.data = tensor
    alias.__class__ = type(tensor)
    vars(alias).update(vars(tensor))
    return alias


def is_view_of(tensor: Tensor, base: Tensor) -> bool:
    return tensor._base is base


@torch.compiler.allow_in_graph
def read_only_in_graph(tensor: Tensor) -> Tensor:
    """A copy of `tensor`. Compiling a graph fails if it writes to the copy, or to a view of it."""
    copy = tensor.clone()
    if isinstance(copy, FunctionalTensor):
        torch._freeze_functional_tensor(copy.elem)  # type: ignore[attr-defined]
    # Only while the compiler reads the Python code does it have a current frame.
    frame = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if frame is not None and isinstance(copy, FakeTensor):
        frame.output.add_graph_finalizer(partial(_refuse_change, copy, version_of(copy)))
    return copy


def _refuse_change(tensor: Tensor, version: int, _graph: Any) -> None:
    """The compiler of torch 2.14 does not show an assignment to items to a `__torch_function__`."""
    if version_of(tensor) != version:
        raise RuntimeError("the weight of a TT table is read-only in a compiled or exported call")


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined, no-any-return]


def hook_count(tensor: Tensor) -> int:
    """The hooks on its gradient, before and after accumulation."""
    with without_subclasses():
        return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def raw_stream(device: torch.device) -> int:
    """The handle of the current CUDA stream, at a tenth of the cost of `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(device.index)


# In-backward optimizers.

apply_optimizer_in_backward = _apply_optimizer_in_backward
OPTIMIZERS_TAG = "_in_backward_optimizers"


def tagged_optimizers(parameters: Iterable[Tensor]) -> list[list[Optimizer]]:
    """Each parameter's own list of the optimizers that step it in backward."""
    return list(map(getattr, parameters, repeat(OPTIMIZERS_TAG), repeat([])))


def tag(parameter: Tensor, optimizer: Optimizer) -> None:
    """Keep `parameter` away from `in_backward_optimizer_filter`."""
    setattr(parameter, OPTIMIZERS_TAG, [optimizer])


def tagged_arguments(parameter: Tensor) -> list[tuple[type[Optimizer], dict[str, Any]]]:
    """The class and the arguments of each call of `apply_optimizer_in_backward` on `parameter`."""
    classes, arguments = (getattr(parameter, name, []) for name in ("_optimizer_classes", "_optimizer_kwargs"))
    return list(zip(classes, arguments, strict=True))


def copy_tags(source: Tensor, target: Tensor) -> None:
    for name in OPTIMIZERS_TAG, "_optimizer_classes", "_optimizer_kwargs":
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


def optimizer_hooks(parameter: Tensor) -> list[tuple[Any, int]]:
    """The dict and the key of each hook that steps `parameter` in backward. DDP removes them, and steps by itself."""
    handles = param_to_optim_hook_handle_map.get(parameter, [])
    hooks = [(handle.hooks_dict_ref(), handle.id) for handle in handles]
    return [(holder, key) for holder, key in hooks if holder is not None and key in holder]


def take_hooked_node(parameter: Tensor) -> Any:
    """The node that carries the hooks which step `parameter` in backward, or None. The caller must keep it alive.

    PyTorch keeps it in a weak dict by parameter, but the node holds the parameter, so neither would ever be freed.
    """
    return param_to_acc_grad_map.pop(parameter, None)


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """A wrapper may derive from `Optimizer` without having run its constructor."""
    return {"param_groups", "_optimizer_step_post_hooks"} <= vars(optimizer).keys()


# Modules.


def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward call is running, or None."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def ddp_parameters(ddp: Any) -> list[Tensor]:
    """Those that it keeps equal on all ranks."""
    return list(ddp._module_parameters)


def is_under_fsdp(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))


def wrap_members(module: nn.Module, wrap: Callable[[Any], Any]) -> None:
    """Replace the dicts in which `module` has its own parameters and its children by `wrap` of them."""
    for name in "_parameters", "_modules":
        vars(module)[name] = wrap(vars(module)[name])


def listed_children(modules: nn.ModuleDict, names: Iterable[str], attribute: str) -> Iterable[nn.Module]:
    """The child at `attribute` of each named module, without `nn.Module`'s slow getters."""
    return map(itemgetter(attribute), map(attrgetter("_modules"), map(modules._modules.__getitem__, names)))


def own_parameters(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Those that each of `modules` holds itself, as quickly."""
    return list(chain.from_iterable(map(dict.values, map(attrgetter("_parameters"), modules))))


def listed_parameters(modules: nn.ModuleDict, names: Iterable[str], attribute: str) -> list[Tensor]:
    """The entries of the `ParameterList` at `attribute` of each named module."""
    return own_parameters(listed_children(modules, names, attribute))


def first_parameter(modules: nn.ModuleDict, name: str, attribute: str) -> Tensor:
    """The first of `listed_parameters` for one module, without making the list."""
    holder: Any = modules
    parameters: dict[str, Tensor] = holder._modules[name]._modules[attribute]._parameters
    return next(iter(parameters.values()))


def every_child(module: nn.Module) -> list[nn.Module]:
    """Unlike `children()`, this lists a child once for each name that it has."""
    return [child for child in module._modules.values() if child is not None]


def module_dict(name: str, module: nn.Module) -> nn.ModuleDict:
    """One that holds just `module`. Unlike with its constructor, `name` may be a path with dots."""
    holder = nn.ModuleDict()
    holder._modules[name] = module
    return holder


class ModuleWithState(nn.Module):
    """A module that keeps more than its parameters in a state dict."""

    # If not, `save_state` adds what stands for them, unless the caller wants the parameters themselves.
    saves_parameters = True

    def converted(self, convert: Any, tensor: Tensor) -> Tensor:
        """What a parameter, a gradient or a buffer becomes when the module is moved or converted."""
        # PyTorch may wrap the result in a new `Parameter`, which takes no subclass of that.
        result: Tensor = convert(tensor)
        return plain(result) if result is tensor and isinstance(result, nn.Parameter) else result

    def save_state(self, state: dict[str, Any], prefix: str) -> None:
        """Add this module's entries."""

    def load_state(self, state: dict[str, Any], prefix: str, missing: list[str]) -> None:
        """Take this module's entries out of `state`, before its parameters are loaded."""

    def follow_parameters(self) -> None:
        """Called once the parameters have been moved, converted or loaded."""

    def follow_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Called with what `to`, `half` and the like have done to each parameter."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Whatever watches the module's parameters also learns of a new tensor beside them, and of a new mode."""
        is_watched = isinstance(value, Tensor) or (name == "training" and bool(self._parameters))
        is_new = is_watched and vars(self).get(name) is not value
        super().__setattr__(name, value)
        if is_new and hasattr(self._parameters, "on_change"):
            self._parameters.on_change()

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # The children get `fn` as it is, since each has its own `converted`.
        for child in self.children() if recurse else ():
            child._apply(fn if isinstance(child, ModuleWithState) else partial(self.converted, fn))  # type: ignore[no-untyped-call]
        module = super()._apply(partial(self.converted, fn), recurse=False)  # type: ignore[no-untyped-call]
        self.follow_conversion(fn)
        self.follow_parameters()
        return module

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.saves_parameters or keep_vars:
            super()._save_to_state_dict(destination, prefix, keep_vars)
        self.save_state(destination, prefix)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *args: Any
    ) -> None:
        self.load_state(state_dict, prefix, missing)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *args)
        self.follow_parameters()


def resize(parameter: Tensor, values: Tensor) -> None:
    """Give `parameter` values of another shape. Only a change of type makes autograd forget the old shape."""
    parameter.data = values.new_empty(0, dtype=torch.complex64)
    parameter.data = values


# The attributes under which `torch.compile`, FSDP and activation checkpointing keep the module that they wrap.
WRAPPED_MODULES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# The file, offset and length of a value in a distributed checkpoint, as torch's own reader expects them.
CheckpointPlace = _StorageInfo
# What the pickled index of a distributed checkpoint names, by module, beside public classes.
CHECKPOINT_INDEX_PARTS = {
    "torch.distributed.checkpoint.metadata": {"_MEM_FORMAT_ENCODING"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
}
