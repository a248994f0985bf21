"""Hands a step's gradients to the job's optimizer, as backward under DDP would."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from flowtt_torchrec import internals

# A gradient for each parameter that has one.
Gradients = dict[Tensor, Tensor]


def average(gradients: Gradients, parameters: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """Replace the gradients of `parameters` by their means over the ranks, with one all-reduce for each dtype."""
    by_type: dict[torch.dtype, list[Tensor]] = {}
    for parameter in parameters:
        if parameter.requires_grad:
            by_type.setdefault(parameter.dtype, []).append(parameter)
    for own in by_type.values():
        parts = [gradients[each] if each in gradients else torch.zeros_like(each) for each in own]
        flat = torch.cat([part.flatten() for part in parts]).div_(group.size())
        dist.all_reduce(flat, group=group)
        for parameter, mean in zip(own, flat.split([each.numel() for each in own]), strict=True):
            if parameter in gradients:
                gradients[parameter] = mean.view(parameter.shape)


class Loans:
    """The gradients that parameters hold as their `.grad`, although the next replay overwrites them."""

    def __init__(self) -> None:
        self._lent: Gradients = {}

    def accumulate(self, gradients: Gradients) -> None:
        """Add to each parameter's `.grad`."""
        added = []
        for parameter, gradient in gradients.items():
            if parameter.grad is None:
                parameter.grad = gradient
            else:
                added.append(parameter)
        if added:
            internals.add_all([each.grad for each in added], [gradients[each] for each in added])  # type: ignore[misc]
        self._lent = gradients

    def take_back(self) -> None:
        """Give a copy to each parameter whose gradient the job has not dropped."""
        for parameter, gradient in self._lent.items():
            if parameter.grad is gradient:
                with torch.inference_mode(False):
                    parameter.grad = gradient.clone()
        self._lent = {}
