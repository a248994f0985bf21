"""Random cores whose rebuilt table has a given mean and standard deviation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flowtt_torchrec.tt.shape import NUM_CORES, TTShape

INITS = ("gaussian", "sampled_gaussian", "grouped", "smooth")
# TT-Rec's sampled Gaussian keeps only the draws at least this many deviations from 0.
TAIL_START = 2.0
# The noise on a core that "grouped" or "smooth" gives a pattern, relative to that pattern.
SPREAD = 0.1
# The first core's size under "smooth", relative to the others'. Its draws are soon overwritten; the patterns last.
FIRST_CORE_SCALE = 0.05


@torch.no_grad()
def init_cores(cores: Sequence[Tensor], shape: TTShape, std: float, mean: float = 0.0, init: str = "gaussian") -> None:
    """Fill `cores` with draws of the kind `init`, rescaled so that the table's deviation from `mean` is exactly `std`.

    A non-zero mean takes the first channel of each rank, which then holds a constant table.
    """
    if std < 0:
        raise ValueError(f"the standard deviation must not be negative, got {std}")
    if mean and std and min(shape.ranks) < 2:
        raise ValueError(f"an initial range that is not centred on 0 needs tt_ranks of 2 or more, got {shape.ranks}")
    if init == "smooth" and len(cores) != NUM_CORES:
        raise ValueError(f"tt_init='smooth' needs {NUM_CORES} cores, got {len(cores)}")
    first, last = cores[0], cores[-1]
    _draw(cores, init)
    # The patterns of "grouped" and "smooth" set the cores' relative sizes themselves.
    scaled = cores if std and init in ("grouped", "smooth") else [cores[-2]]
    if len(scaled) == 1:
        _size_outer_cores(cores, shape, std, orthonormal=init == "gaussian")
    if mean:
        for core in cores:
            core[:, 0].mul_(core is first)
            core[..., 0].mul_(core is last)
    scale = (std / _mean_square(cores, shape).sqrt()) ** (1 / len(scaled)) if std else 0.0
    for core in scaled:
        core.mul_(scale)
    for core in cores if mean else ():
        core[:, 0, :, 0] = math.copysign(abs(mean) ** (1 / len(cores)), mean if core is first else 1)


def _size_outer_cores(cores: Sequence[Tensor], shape: TTShape, std: float, orthonormal: bool) -> None:
    """Size the outer cores so that a gradient step moves a row as far as it would move a dense one.

    For a row `A B D`, a step on `B` changes the row by `A A^T G D^T D`, where a dense row changes by `G`. The two are
    equal if `A` and `D` are orthonormal. The steps on `A` and `D` add little while `B`, which carries `std`, is small.
    For a large `std` they would dominate, and the outer cores grow to where the three steps' sum is least.

    Of two cores, the first takes the part of `B`. Of four, the first two together take that of `A`.
    """
    (q1, q2, q3), (r1, r2) = shape.reduced.q, shape.reduced.ranks
    gain = max(std**2 * q2 * (q3 * r1 + q1 * r2) / 2, 1) ** (1 / 6)
    outer = [cores[0][:, 0], cores[-1][..., 0].mT]
    if len(cores) == 2:
        outer, gain = outer[1:], max(std**2 * q3 * r2, 1) ** (1 / 4)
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


def _draw(cores: Sequence[Tensor], init: str) -> None:
    for core in cores:
        core.normal_()
        if init == "sampled_gaussian":
            tail = math.erfc(TAIL_START / math.sqrt(2)) / 2
            core.copy_(torch.special.ndtri((1 - torch.rand_like(core)) * tail).copysign(core))
    first, middle, last = cores[0], cores[-2], cores[-1]
    if init in ("grouped", "smooth"):
        # Signs, since one shared draw near 0 would leave only the spread.
        last.mul_(SPREAD).add_(_signs_like(last[0]))
    if init == "smooth":
        first.mul_(FIRST_CORE_SCALE)
        middle.mul_(SPREAD).add_(_cosine_basis(middle) * _signs_like(middle[0]))


def _signs_like(tensor: Tensor) -> Tensor:
    return torch.ones_like(tensor).copysign(torch.randn_like(tensor))


def _cosine_basis(core: Tensor) -> Tensor:
    """`[p, rank, q, 1]` with a mean square of 1: channel `a` is the `a // q`-th cosine of the digit, in column `a % q`.

    The core before it then holds cosine coefficients, so a step for one prefix group also moves its neighbours.
    Channels are not mixed, so that Adagrad finds a rate for each frequency.
    """
    digits, channels, columns = (torch.arange(size, device=core.device) for size in core.shape[:3])
    frequencies = channels // len(columns)
    waves = torch.cos(math.pi * (digits[:, None] + 0.5) / len(digits) * frequencies)
    amplitudes = (torch.where(frequencies > 0, 2, 1) / (1 + frequencies)).sqrt()
    basis = (waves * amplitudes)[:, :, None] * (channels[:, None] % len(columns) == columns)
    return (basis / basis.square().mean().sqrt())[..., None]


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
