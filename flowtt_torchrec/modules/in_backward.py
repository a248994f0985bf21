"""Turns the per-core optimizers of `apply_optimizer_in_backward` into one update of all cores."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.optim.apply_optimizer_in_backward import param_to_optim_hook_handle_map
from torch.optim import Adagrad, Optimizer
from torchrec.optim import RowWiseAdagrad

from flowtt_torchrec.ops.optimizer import CoreOptimizer
from flowtt_torchrec.ops.sink import GradientSink


def in_backward_optimizers(parameter: Tensor) -> list[Optimizer]:
    """The optimizers that `parameter` is tagged with. A core has no rows, so its `RowWiseAdagrad` becomes `Adagrad`."""
    optimizers: list[Optimizer] = parameter.__dict__.get("_in_backward_optimizers", [])
    for place, optimizer in enumerate(optimizers):
        if type(optimizer) is RowWiseAdagrad and parameter.dim() == 4:
            # Both hold the same group, so a scheduler that already has the old optimizer keeps working.
            optimizers[place] = Adagrad(optimizer.param_groups, **optimizer.defaults)
    return optimizers


class InBackwardUpdate:
    def __init__(self) -> None:
        self._key: tuple[Any, ...] = ()
        self._sink: GradientSink | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return InBackwardUpdate, ()

    def sink(self, cores: Sequence[Tensor]) -> GradientSink | None:
        """The sink that updates `cores`, or None where their gradients must pass through autograd.

        PyTorch's own hooks then do the update. They are needed where something else may want the gradients:
        `DistributedDataParallel`, a tensor hook, or a second optimizer.
        """
        optimizers = [in_backward_optimizers(core) for core in cores]
        if not all(optimizers) or (dist.is_initialized() and dist.get_world_size() > 1):
            return None
        if any(not core.requires_grad or core._backward_hooks for core in cores):
            return None
        key = (cores[0].device, cores[0].dtype, [optimizer for each in optimizers for optimizer in each])
        if key != self._key:
            fused = len(key[2]) == len(cores) and all(core in param_to_optim_hook_handle_map for core in cores)
            self._sink = GradientSink(cores, CoreOptimizer(cores, key[2]).step) if fused else None
            self._key = key
        return self._sink
