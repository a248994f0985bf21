"""FBGEMM's `gradient_clipping`: each element of the gradient of a table's output is clamped."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.layout import Layout


def clamp_gradient(output: Tensor, bound: float | Tensor) -> None:
    """Clamp the gradient that `output` will get to the magnitude `bound`."""
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient.clamp(-bound, bound))


class Clipping:
    """For a lookup whose tables have these `bounds`. A table whose bound is None is not clipped."""

    def __init__(self, layout: Layout, bounds: Sequence[float | None], device: torch.device) -> None:
        by_table = [math.inf if bound is None else bound for bound in bounds]
        self._sequences = layout.sequences
        # A sequence lookup has a bound for each key of its batch, and a pooled one for each column of its output.
        if layout.sequences:
            values = [math.inf] * (1 + max(feature.key for feature in layout.features))
            for feature in layout.features:
                values[feature.key] = by_table[feature.table]
        else:
            values = [by_table[feature.table] for feature in layout.features for _ in feature.columns]
        self._bounds = torch.tensor(values, device=device)

    def apply(self, output: Tensor, batch: Batch) -> None:
        """Clip the gradient of the lookup's `output` for `batch`."""
        bounds = self._bounds.to(output.dtype)
        if self._sequences and batch.size:
            ends = batch.offsets[batch.size :: batch.size].contiguous()
            places = torch.arange(len(output), dtype=ends.dtype, device=ends.device)
            keys = torch.searchsorted(ends, places, right=True).clamp_(max=len(bounds) - 1)
            clamp_gradient(output, bounds[keys, None])
        elif not self._sequences:
            clamp_gradient(output, bounds)
