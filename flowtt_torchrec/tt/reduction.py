"""Tables of two and of four cores as the three cores that the kernels take. `TTShape.reduced` is their shape.

Two cores get an identity between them. Of four, the first two are multiplied out. The products are float64, which is
safe from autocast and TF32, and small beside a lookup.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from flowtt_torchrec.tt.shape import NUM_CORES, TTShape


def to_three(cores: Sequence[Tensor]) -> list[Tensor]:
    """Three cores of the same table. Those that need no change are not copied."""
    first, second, *rest = cores
    if len(cores) == NUM_CORES:
        return list(cores)
    if not rest:
        return [first, torch.eye(first.shape[3], dtype=first.dtype, device=first.device)[None, :, None], second]
    merged = torch.einsum("ixa,jayb->ijxyb", first[:, 0].double(), second.double()).to(first.dtype)
    return [merged.reshape(len(first) * len(second), 1, -1, second.shape[3]), *rest]


def gradients_from_three(cores: Sequence[Tensor], gradients: Sequence[Tensor]) -> list[Tensor]:
    """The gradients of `cores`, given those of `to_three(cores)`."""
    first, second, *rest = cores
    if len(cores) == NUM_CORES:
        return list(gradients)
    if not rest:
        return [gradients[0], gradients[2]]
    merged = gradients[0].double().view(len(first), len(second), first.shape[2], *second.shape[2:])
    d_first = torch.einsum("ijxyb,jayb->ixa", merged, second.double())[:, None]
    d_second = torch.einsum("ijxyb,ixa->jayb", merged, first[:, 0].double())
    return [d_first.to(first.dtype), d_second.to(second.dtype), *gradients[1:]]


def from_three(cores: Sequence[Tensor], shape: TTShape) -> list[Tensor]:
    """Cores of `shape` that come nearest to three of `shape.reduced`, whose last has about orthogonal channels."""
    first, middle, last = cores
    if len(shape.p) == NUM_CORES:
        return list(cores)
    first, middle = first.double(), middle.double()
    if len(shape.p) == 2:
        return [(first @ middle[0, :, 0]).float(), last]
    (p1, p2, p3, p4), (q1, q2, *_), (r1, r2, _) = shape.p, shape.q, shape.ranks
    # Slices that no row uses, and channels that the middle core ignores, must not take up the first rank.
    used = torch.arange(len(first), device=first.device) * (p3 * p4) < shape.rows
    unfolded = (first * used[:, None, None, None]).view(p1, p2, q1, q2, r2).transpose(1, 2).reshape(p1 * q1, -1, r2)
    weighted = unfolded @ torch.einsum("pazc,pbzc->ab", middle, middle)
    basis = torch.linalg.eigh(weighted.flatten(1) @ unfolded.flatten(1).T).eigenvectors[:, -r1:]
    # Channels beyond the full rank are zero in the second core alone, so that they change nothing but still learn.
    spare = basis.new_empty(len(basis), r1 - basis.shape[1]).normal_(std=len(basis) ** -0.5)
    second = torch.cat([basis, torch.zeros_like(spare)], dim=1).T @ unfolded.flatten(1)
    pair = torch.cat([basis, spare], dim=1).view(p1, 1, q1, r1), second.view(r1, p2, q2, r2).transpose(0, 1)
    return [*(core.float() for core in pair), *cores[1:]]
