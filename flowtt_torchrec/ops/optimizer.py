"""Applies `torch.optim` optimizers to many cores at once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from flowtt_torchrec.ops.layout import split_gradient


class CoreOptimizer:
    """Steps `optimizers[i]`, which holds `cores[i]`. A core without one keeps its gradient in `.grad`."""

    def __init__(self, cores: Sequence[Tensor], optimizers: Sequence[Optimizer | None]) -> None:
        self._cores, self._optimizers = list(cores), list(optimizers)

    @torch.no_grad()
    def step(self, flat_gradient: Tensor) -> None:
        for core, gradient in zip(self._cores, split_gradient(flat_gradient, self._cores), strict=True):
            if core.requires_grad:
                core.grad = gradient if core.grad is None else core.grad + gradient
        for optimizer in dict.fromkeys(filter(None, self._optimizers)):
            optimizer.step()
            optimizer.zero_grad()
