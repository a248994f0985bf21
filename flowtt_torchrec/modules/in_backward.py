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

_TAG = "_in_backward_optimizers"


def in_backward_optimizers(parameter: Tensor) -> list[Optimizer]:
    """The optimizers that `parameter` is tagged with. A core has no rows, so its `RowWiseAdagrad` becomes `Adagrad`."""
    optimizers: list[Optimizer] = parameter.__dict__.get(_TAG, [])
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
        if dist.is_initialized() and dist.get_world_size() > 1:
            return None
        # This runs on every step, so only a change in these leads to a closer look.
        tags = [(core.requires_grad, not core._backward_hooks, *core.__dict__.get(_TAG, ())) for core in cores]
        if (key := (cores[0].device, cores[0].dtype, tags)) != self._key:
            optimizers = [in_backward_optimizers(core) for core in cores]
            fused = all(tag[0] and tag[1] and len(tag) == 3 for tag in tags)
            fused = fused and all(core in param_to_optim_hook_handle_map for core in cores)
            self._sink = (
                GradientSink(cores, CoreOptimizer(cores, [each[0] for each in optimizers]).step) if fused else None
            )
            self._key = key
        return self._sink
