"""Random cores whose rebuilt table has a given mean and standard deviation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flowtt_torchrec.tt.shape import TTShape

INITS = ("gaussian", "sampled_gaussian", "grouped")
# TT-Rec's sampled Gaussian keeps only the draws at least this many deviations from 0.
TAIL_START = 2.0
# How far apart the slices of the last core start under "grouped", relative to what they share.
GROUP_SPREAD = 0.1


@torch.no_grad()
def init_cores(cores: Sequence[Tensor], shape: TTShape, std: float, mean: float = 0.0, init: str = "gaussian") -> None:
    """Fill `cores` with draws of the kind `init`, rescaled so that the table's deviation from `mean` is exactly `std`.

    A non-zero mean takes the first channel of each rank, which then holds a constant table.
    """
    if std < 0:
        raise ValueError(f"the standard deviation must not be negative, got {std}")
    if mean and std and min(shape.ranks) < 2:
        raise ValueError(f"an initial range that is not centred on 0 needs tt_ranks of 2 or more, got {shape.ranks}")
    for core in cores:
        _draw(core, init, is_last=core is cores[-1])
        if mean:
            core[:, 0].mul_(core is cores[0])
            core[..., 0].mul_(core is cores[-1])
    scale = (std / _mean_square(cores, shape).sqrt()) ** (1 / len(cores)) if std else 0.0
    for core in cores:
        core.mul_(scale)
        if mean:
            core[:, 0, :, 0] = math.copysign(abs(mean) ** (1 / len(cores)), mean if core is cores[0] else 1)


def _draw(core: Tensor, init: str, is_last: bool) -> None:
    core.normal_()
    if init == "sampled_gaussian":
        tail = math.erfc(TAIL_START / math.sqrt(2)) / 2
        core.copy_(torch.special.ndtri((1 - torch.rand_like(core)) * tail).copysign(core))
    elif init == "grouped" and is_last:
        # Signs, since one shared draw near 0 would leave only the spread.
        core.mul_(GROUP_SPREAD).add_(torch.ones_like(core[0]).copysign(torch.randn_like(core[0])))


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
