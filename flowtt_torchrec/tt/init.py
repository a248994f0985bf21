"""Random cores whose rebuilt table has a given mean and deviation, and the sizes under which cores learn well."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flowtt_torchrec.tt.shape import TTShape

INITS = ("gaussian", "capped_gaussian", "sampled_gaussian")
# TT-Rec's sampled Gaussian keeps only the draws at least this many deviations from 0.
TAIL_START = 2.0
# At the largest deviation of "capped_gaussian", the outer cores' steps add up to this many of the middle core's.
_MOST_OUTER_STEP = 1.0


@torch.no_grad()
def init_cores(cores: Sequence[Tensor], shape: TTShape, std: float, mean: float = 0.0, init: str = "gaussian") -> None:
    """Fill `cores` with draws of the kind `init`, rescaled so that the table's deviation from `mean` is exactly `std`.

    "capped_gaussian" takes `largest_deviation` if that is less. A non-zero mean takes the first channel of each rank,
    which then holds a constant table.
    """
    if std < 0:
        raise ValueError(f"the standard deviation must not be negative, got {std}")
    if mean and std and min(shape.ranks) < 2:
        raise ValueError(f"an initial range that is not centred on 0 needs tt_ranks of 2 or more, got {shape.ranks}")
    if init == "capped_gaussian":
        std = min(std, largest_deviation(shape))
    for core in cores:
        _draw(core, init)
    _size_outer_cores(cores, shape, std, orthonormal=init != "sampled_gaussian")
    if mean:
        # Empty the first channel, so that the rest of the table has the whole deviation.
        for core in cores[1:]:
            core[:, 0] = 0
        for core in cores[:-1]:
            core[..., 0] = 0
    if std:
        cores[-2].mul_(std / _mean_square(cores, shape).sqrt())
    else:
        cores[-2].zero_()
    if mean:
        for core in cores:
            core[:, 0, :, 0] = abs(mean) ** (1 / len(cores))
        cores[0][:, 0, :, 0] *= math.copysign(1, mean)


def outer_gain(shape: TTShape, std: float) -> float:
    """The multiple of orthonormal outer slices under which a gradient step moves a row most like a dense one.

    For a row `A B D`, a step on `B` changes the row by `A A^T G D^T D`, where a dense row changes by `G`. The two are
    equal if `A` and `D` are orthonormal. The steps on `A` and `D` add little while `B`, which carries `std`, is small.
    For a large `std` they would dominate. A gain `g` multiplies the step on `B` by `g^4` and divides theirs by `g^2`,
    so the outer cores grow to where the sum is least.

    Of two cores, the first takes the part of `B`, and its step grows with `g^2`.
    """
    outer_step = std**2 * _outer_step_per_variance(shape)
    if len(shape.p) == 2:
        return float(max(outer_step, 1) ** (1 / 4))
    return float(max(outer_step / 2, 1) ** (1 / 6))


def largest_deviation(shape: TTShape) -> float:
    """Up to this deviation of a table, a gradient step moves its rows at most about twice as far as dense ones.

    Beyond it no gain helps much: the steps of a product of three factors grow with the product's size.
    """
    return math.sqrt(_MOST_OUTER_STEP / _outer_step_per_variance(shape))


def _outer_step_per_variance(shape: TTShape) -> float:
    """How far the steps on orthonormal outer cores move a row of variance 1, over a dense row's step.

    A step on `A` multiplies `G` by the Gram matrix of `B D`. With `r` rows and `n` columns of variance 1, that has
    eigenvalues whose mean square is about `r (r + n)`. Likewise for `D`.
    """
    (q1, q2, q3), (r1, r2) = shape.reduced.q, shape.reduced.ranks
    of_last = math.sqrt(r2 * (r2 + q1 * q2))
    if len(shape.p) == 2:
        return of_last
    return math.sqrt(r1 * (r1 + q2 * q3)) + of_last


def _size_outer_cores(cores: Sequence[Tensor], shape: TTShape, std: float, orthonormal: bool) -> None:
    """Give the outer slices the size that `outer_gain` asks for. Of four cores, the first two together are `A`."""
    q1, r1 = shape.reduced.q[0], shape.reduced.ranks[0]
    gain = outer_gain(shape, std)
    outer = [cores[-1][..., 0].mT]
    if len(cores) > 2:
        outer.append(cores[0][:, 0])
    for core in cores[1:-2]:
        core.div_(core.square().mean().sqrt() * math.sqrt(max(q1, r1)))
    for slices in outer:
        if orthonormal:
            _orthonormalize(slices if slices.shape[1] <= slices.shape[2] else slices.mT)
        else:
            slices.div_(slices.square().mean().sqrt() * math.sqrt(max(slices.shape[1:])))
        slices.mul_(gain)


def _orthonormalize(slices: Tensor) -> None:
    """Gram-Schmidt on the rows of each slice. They are few, and `torch.linalg.qr` loops over the slices on a GPU."""
    for index, row in enumerate(slices.split(1, dim=1)):
        earlier = slices[:, :index]
        row.sub_(((earlier * row).sum(2, keepdim=True) * earlier).sum(1, keepdim=True))
        row.div_(row.norm(dim=2, keepdim=True).clamp(min=1e-12))


def _draw(core: Tensor, init: str) -> None:
    core.normal_()
    if init == "sampled_gaussian":
        tail = math.erfc(TAIL_START / math.sqrt(2)) / 2
        core.copy_(torch.special.ndtri((1 - torch.rand_like(core)) * tail).copysign(core))


def _mean_square(cores: Sequence[Tensor], shape: TTShape) -> Tensor:
    """The mean square of the table's first `shape.rows` rows, from Gram matrices, without rebuilding them."""

    def extend(gram: Tensor, slices: Tensor) -> Tensor:
        return torch.einsum("paqc,paqd->cd", torch.einsum("ab,pbqc->paqc", gram, slices), slices)

    # `below` sums over the prefixes that are less than the last row's; `last` follows the last row's own.
    below, last = cores[0].new_zeros(1, 1), cores[0].new_ones(1, 1)
    with torch.autocast(cores[0].device.type, enabled=False):
        for k, core in enumerate(cores):
            digit = (shape.rows - 1) // math.prod(shape.p[k + 1 :]) % shape.p[k]
            below, last = extend(below, core) + extend(last, core[:digit]), extend(last, core[digit : digit + 1])
    return (below + last).squeeze() / (shape.rows * math.prod(shape.q))
