"""TT-SVD (Oseledets, 2011) of a dense table, without a copy of it.

The table is a tensor with axes `(p1 q1, p2 q2, p3 q3)`. The outer cores are leading singular vectors of its unfoldings,
found from their small Gram matrices, and the middle core is its projection on them. The table is read in slabs, one for
each middle digit. Gram matrices square the condition number, so they are float64.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from flowtt_torchrec.tt.rebuild import ids_by_row
from flowtt_torchrec.tt.reduction import from_three
from flowtt_torchrec.tt.shape import TTShape

# The least ridge, as a share of the largest eigenvalue: just above the rounding of float32 weights, squared.
_LEAST_RIDGE = 1e-13


@torch.no_grad()
def tt_svd(table: Tensor, shape: TTShape, order: Tensor | None = None) -> list[Tensor]:
    """Float32 cores of `shape` whose row `order[i]` approximates row `i` of `table`, on its device."""
    if table.shape != (shape.rows, shape.dim):
        raise ValueError(f"the weights have shape {tuple(table.shape)}, not {(shape.rows, shape.dim)}")
    return _balanced(from_three(_three_cores(table, shape.reduced, order), shape))


def _three_cores(table: Tensor, shape: TTShape, order: Tensor | None) -> list[Tensor]:
    (p1, _, p3), (q1, q2, q3), (r1, r2) = shape.p, shape.q, shape.ranks
    ids = ids_by_row(shape, order, table.device)
    gram, fill = _first_gram(table, shape, ids)
    left = _leading(gram, r1)

    def projections() -> Iterator[Tensor]:
        for slab, known in _slabs(table, shape, ids):
            slab[-q1:, known:] = fill @ slab[:-q1, known:]
            yield (left.T @ slab).view(-1, p3, q2, q3).transpose(1, 2).reshape(-1, p3 * q3)

    gram = gram.new_zeros(p3 * q3, p3 * q3)
    for part in projections():
        gram.addmm_(part.T, part)
    right = _leading(gram, r2)

    # Channels beyond the full rank are zero in the middle core alone, so that they change nothing but still learn.
    first, last = _widened(left, p1 * q1, r1), _widened(right, p3 * q3, r2)
    middle = table.new_zeros(shape.core_shapes[1], dtype=torch.float32)
    for digit, part in enumerate(projections()):
        middle[digit, : left.shape[1], :, : right.shape[1]] = (part @ right).view(-1, q2, right.shape[1])
    return [first.view(p1, 1, q1, r1), middle, last.view(p3, q3, r2, 1).transpose(1, 2)]


def _slabs(table: Tensor, shape: TTShape, ids: Tensor | None) -> Iterator[tuple[Tensor, int]]:
    """Yield, for each middle digit, its columns of the first unfolding: `[(p1 q1), (p3 q2 q3)]`, padded with zeros.

    The table may end part of the way through its last first digit. With each slab comes the number of columns in which
    that digit's `q1` rows are known.
    """
    (_, p2, p3), (q1, q2, q3) = shape.p, shape.q
    starts = torch.arange(0, shape.rows, p2 * p3, device=table.device)
    for digit in range(p2):
        places = (starts[:, None] + torch.arange(digit * p3, (digit + 1) * p3, device=table.device)).flatten()
        present = places[places < shape.rows]
        rows = table.new_zeros(len(places), q1 * q2 * q3, dtype=torch.float64)
        rows[: len(present), : shape.dim] = table[present if ids is None else ids[present]]
        slab = rows.view(-1, p3, q1, q2 * q3).transpose(1, 2).reshape(len(starts) * q1, -1)
        yield slab, (p3 - len(places) + len(present)) * q2 * q3


def _first_gram(table: Tensor, shape: TTShape, ids: Tensor | None) -> tuple[Tensor, Tensor]:
    """The first unfolding's Gram matrix, and the matrix that fills its padded rows from the rows above.

    Zeros there would raise the table's ranks. A ridge regression keeps them, and tends to zeros on a noisy table.
    """
    q1 = shape.q[0]
    size = -(-shape.rows // (shape.p[1] * shape.p[2])) * q1
    whole, partial = table.new_zeros(2, size, size, dtype=torch.float64)
    for slab, known in _slabs(table, shape, ids):
        whole.addmm_(slab[:, :known], slab[:, :known].T)
        partial.addmm_(slab[:, known:], slab[:, known:].T)
    if not (whole.trace() + partial.trace()).isfinite():
        raise ValueError("the weights hold NaN or infinite values")
    above = size - q1
    identity = torch.eye(above, dtype=whole.dtype, device=whole.device)
    fill = whole.new_zeros(q1, above)
    if whole[:above].any():
        spectrum = torch.linalg.eigvalsh((whole + partial)[:above, :above])
        ridge = spectrum[: max(above - shape.ranks[0], 1)].mean().clamp(min=_LEAST_RIDGE * spectrum[-1])
        fill = torch.linalg.solve(whole[:above, :above] + ridge * identity, whole[:above, above:]).T
    filled = torch.cat([identity, fill])
    return whole + filled @ partial[:above, :above] @ filled.T, fill


def _leading(gram: Tensor, count: int) -> Tensor:
    return torch.linalg.eigh(gram).eigenvectors[:, -count:].flip(1)


def _widened(basis: Tensor, rows: int, columns: int) -> Tensor:
    """`basis` in the corner of a larger matrix, whose other entries are random and of the same scale."""
    wide = basis.new_empty(rows, columns).normal_(std=len(basis) ** -0.5)
    wide[: basis.shape[0], : basis.shape[1]] = basis
    return wide


def _balanced(cores: list[Tensor]) -> list[Tensor]:
    """The same table from cores of equal root mean square, as fresh ones are, so that one learning rate suits all."""
    scales = [torch.linalg.vector_norm(core).item() / math.sqrt(core.numel()) for core in cores]
    if common := math.prod(scales) ** (1 / len(cores)):
        cores = [core.mul_(common / scale) for core, scale in zip(cores, scales, strict=True)]
    return [core.float().contiguous() for core in cores]
