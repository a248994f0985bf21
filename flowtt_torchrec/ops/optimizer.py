"""Applies `torch.optim` optimizers to many cores at once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from flowtt_torchrec.ops.cuda import runtime
from flowtt_torchrec.ops.cuda.update import FusedUpdate, Member
from flowtt_torchrec.ops.layout import gradient_offsets


class CoreOptimizer:
    """Steps `optimizers[i]`, which holds `cores[i]`. A core without one keeps its gradient in `.grad`.

    On a GPU, one launch serves SGD, Adagrad, Adam and AdamW; their state exists from the start, so that a checkpoint
    can load into it. Any other optimizer takes its own `step`. Frozen cores are left alone.
    """

    def __init__(self, cores: Sequence[Tensor], optimizers: Sequence[Optimizer | None]) -> None:
        gpu = runtime.gpu_of(cores[0].device) if cores else None
        fused: list[Member] = []
        self._plain: list[tuple[Tensor, int]] = []
        self._stepped: dict[Optimizer, None] = {}
        offsets = gradient_offsets(core.numel() for core in cores)
        for core, optimizer, offset in zip(cores, optimizers, offsets[:-1], strict=True):
            if not core.requires_grad:
                continue
            member = optimizer and Member(core, optimizer, _group_of(core, optimizer), offset)
            if member and member.has_kernel:
                member.state()
                if gpu:
                    fused.append(member)
                    continue
            self._plain.append((core, offset))
            if optimizer:
                self._stepped[optimizer] = None
        self._fused = FusedUpdate(gpu, fused) if gpu and fused else None

    def step(self, flat_gradient: Tensor) -> None:
        if self._fused:
            self._fused.step(flat_gradient)
        if self._plain:
            self._step_plain(flat_gradient)

    @torch.no_grad()
    def _step_plain(self, flat_gradient: Tensor) -> None:
        for core, offset in self._plain:
            gradient = flat_gradient[offset : offset + core.numel()].view(core.shape)
            core.grad = gradient if core.grad is None else core.grad + gradient
        for optimizer in self._stepped:
            optimizer.step()
            optimizer.zero_grad()


def _group_of(core: Tensor, optimizer: Optimizer) -> int:
    return next(i for i, group in enumerate(optimizer.param_groups) if any(core is held for held in group["params"]))
