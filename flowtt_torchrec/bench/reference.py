"""A float64 lookup, one row at a time, against which results are checked before they are timed."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCE = 1e-5
# The float64 copies of the middle core's slices take about this many bytes at a time.
STEP_BYTES = 2**29


def _rebuild(cores: Sequence[Tensor], ids: Tensor, dim: int) -> Tensor:
    first, middle, last = cores
    d1, d2, d3 = ids // (len(middle) * len(last)), ids // len(last) % len(middle), ids % len(last)
    return torch.einsum("nia,najb,nbk->nijk", first[d1, 0], middle[d2], last[d3, ..., 0]).flatten(1)[:, :dim]


def pool(rows: Tensor, slots: Tensor, lengths: Tensor, weights: Tensor | None) -> Tensor:
    looked_up = rows[slots].double() if weights is None else rows[slots].double() * weights[:, None]
    return looked_up.new_zeros(len(lengths), rows.shape[1]).index_add(0, torch.repeat_interleave(lengths), looked_up)


def tt_lookup(
    cores: Sequence[Tensor], ids: Tensor, lengths: Tensor, weights: Tensor | None, grad: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The pooled output of one table, and its cores' gradients for the output gradient `grad`."""
    cores = [core.detach().double().requires_grad_() for core in cores]
    unique, slots = ids.unique(return_inverse=True)
    step, dim = max(STEP_BYTES // cores[1][0].nbytes, 1), grad.shape[1]
    with torch.no_grad():
        rows = torch.cat([_rebuild(cores, part, dim) for part in unique.split(step)])
    out = pool(rows.requires_grad_(), slots, lengths, weights)
    (d_rows,) = torch.autograd.grad(out, rows, grad.double())
    for part, d_part in zip(unique.split(step), d_rows.split(step), strict=True):
        _rebuild(cores, part, dim).backward(d_part)
    return out.detach(), [core.grad for core in cores if core.grad is not None]


def check(what: str, actual: Tensor, expected: Tensor, tolerance: float = TOLERANCE) -> float:
    """The relative error of `actual`, which must be within the tolerance."""
    error = float((actual.detach().double() - expected).norm() / expected.norm().clamp(min=1e-300))
    if not error <= tolerance:
        raise RuntimeError(f"{what} is wrong: its relative error is {error:.2e}, above {tolerance:.0e}")
    return error
