"""The private names of torch and TorchRec that only the graphed pipeline uses."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.utils import _python_dispatch, _pytree
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

DispatchMode = _python_dispatch.TorchDispatchMode


def tensors_in(arguments: Any) -> list[Tensor]:
    """Those among an operator's arguments or results."""
    return [leaf for leaf in _pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def add_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(targets), list(sources))


def attribute_dicts(module: nn.Module) -> list[dict[Any, Any]]:
    """The dicts that hold what a module's forward call can depend on."""
    members = module._parameters, module._buffers, module._modules
    return [vars(module), *members, module._forward_pre_hooks, module._forward_hooks, module._backward_hooks]


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def data_parallel_wrapper(model: Any) -> nn.Module:
    """The child of a `DistributedModelParallel`: its DDP or FSDP wrapper, or else the job's own module."""
    return model._dmp_wrapped_module  # type: ignore[no-any-return]


@contextlib.contextmanager
def without_data_parallel_wrapper(model: Any) -> Iterator[None]:
    wrapper = model._dmp_wrapped_module
    model._dmp_wrapped_module = model.module
    try:
        yield
    finally:
        model._dmp_wrapped_module = wrapper


def has_communication_hook(ddp: Any) -> bool:
    return bool(ddp._comm_hooks)


class _ShutDownFirst:
    """Poses as a process group. `destroy_process_group` shuts those down in falling order of their names."""

    NAME = "~flowtt"

    def __init__(self, callback: Callable[[], None]) -> None:
        self.shutdown = self.abort = callback


def before_destroying_process_groups(callback: Callable[[], None]) -> None:
    """Have the next `destroy_process_group()` call `callback` first. PyTorch has no hook for that."""
    names: Any = distributed_c10d._world.pg_names
    if all(getattr(group, "shutdown", None) is not callback for group in names):
        names[_ShutDownFirst(callback)] = _ShutDownFirst.NAME


def shardings_with_lookups(collection: Any) -> list[tuple[Any, Any]]:
    """Of a sharded pooled collection, in the order in which its `output_dist` takes their outputs."""
    return list(zip(collection._embedding_shardings, collection._lookups, strict=True))


def divides_for_means(collection: Any) -> bool:
    """Whether a stock collection pools some row-wise tables by mean, which needs its input distribution."""
    return bool(collection._has_mean_pooling_callback)


def group_of(collection: Any) -> Any:
    """The process group of a sharded collection."""
    return collection._env.process_group


def fbgemm_kernels(lookup: Any) -> list[Any]:
    """A stock lookup's module for each of its `grouped_configs`."""
    return list(lookup._emb_modules)


@contextlib.contextmanager
def counting_fbgemm_calls(operators: Sequence[Any], calls: int) -> Iterator[None]:
    """Have the block add exactly `calls` to the count that each of FBGEMM's operators keeps on the host.

    FBGEMM counts its calls on the device too. A capture would count only on the host, and a replay only on the device.
    """
    counts = [int(operator.iter_cpu) for operator in operators]
    try:
        yield
    finally:
        for operator, count in zip(operators, counts, strict=True):
            # It stays 0 under the rules that do not count, and until it is next read from the device.
            operator.iter_cpu.fill_(count + calls if count else 0)


class WatchedFeatures(KeyedJaggedTensor):
    """A copy of a `KeyedJaggedTensor` that notes whether anything reads its ids or weights, or how many there are.

    Attributes:
        original: what it was made from. Reading that is not noted.
    """

    original: KeyedJaggedTensor
    was_read: bool

    @classmethod
    def of(cls, features: KeyedJaggedTensor) -> "WatchedFeatures":
        watched: WatchedFeatures = object.__new__(cls)
        watched.__dict__.update(vars(features), original=features, was_read=False)
        return watched

    def __getattribute__(self, name: str) -> Any:
        if name in ("_values", "_weights", "_length_per_key", "_offset_per_key", "_jt_dict"):
            self.was_read = True
        return super().__getattribute__(name)

    def device(self) -> torch.device:
        return self.original.device()  # type: ignore[no-any-return]

    def to(self, device: torch.device, non_blocking: bool = False, dtype: torch.dtype | None = None) -> Any:
        ids = self.original.values()
        if dtype is None and ids.to(device) is ids:
            return self
        return super().to(device, non_blocking, dtype)
