"""TT-SVD (Oseledets, 2011) of a dense table, without a copy of it.

The table is a tensor with axes `(p1 q1, p2 q2, p3 q3)`. The outer cores are leading singular vectors of its unfoldings,
found from their small Gram matrices, and the middle core is its projection on them. The table is read in slabs, one for
each middle digit. Gram matrices square the condition number, so they are float64.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from flowtt_torchrec.tt.init import init_cores, largest_deviation, outer_gain
from flowtt_torchrec.tt.rebuild import ids_by_row
from flowtt_torchrec.tt.reduction import from_three, to_three
from flowtt_torchrec.tt.shape import TTShape

# As a share of the largest eigenvalue, this is just above the rounding of float32 weights, squared.
_LEAST_EIGENVALUE = 1e-13
# Cores that hold less of a table's squared norm than this are a poor fit. Their relative error is above 0.87.
_POOR_FIT = 1 / 4


@torch.no_grad()
def tt_svd(table: Tensor, shape: TTShape, order: Tensor | None = None) -> list[Tensor]:
    """Float32 cores of `shape` whose row `order[i]` approximates row `i` of `table`, on its device.

    They are sized like fresh cores, so that the learning rate of a dense table suits them.
    """
    if table.shape != (shape.rows, shape.dim):
        raise ValueError(f"the weights have shape {tuple(table.shape)}, not {(shape.rows, shape.dim)}")
    cores, held = _three_cores(table, shape.reduced, order)
    if held < _POOR_FIT:
        _ease_poor_fit(cores, largest_deviation(shape))
    return _sized(from_three(cores, shape), shape)


def _ease_poor_fit(cores: list[Tensor], most_deviation: float) -> None:
    """Give up a little of the fit of three cores, so that every row steps as in a fresh table.

    A poor fit is all that cores can hold of noise, as in an untrained model. Its outer slices are as uneven as random
    ones, so each becomes the nearest orthonormal one. A large deviation would make the steps too long.
    """
    first, middle, last = cores
    for core, slices in (first, first[:, 0]), (last, last[..., 0].mT):
        middle.mul_(_normalize(core, slices))
        left, _, right = torch.linalg.svd(slices, full_matrices=False)
        slices.copy_(left @ right)
    middle.div_(max(_deviation(cores) / most_deviation, 1))


def _three_cores(table: Tensor, shape: TTShape, order: Tensor | None) -> tuple[list[Tensor], float]:
    """The cores, and the share of the table's squared norm that they hold."""
    (p1, _, p3), (q1, q2, q3), (r1, r2) = shape.p, shape.q, shape.ranks
    ids = ids_by_row(shape, order, table.device)
    gram, fill = _first_gram(table, shape, ids)
    left = _leading(gram, r1)
    if not left.numel():
        return _zero_cores(table, shape), 1.0
    squared_norm = gram.trace()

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
    held = float((right * (gram @ right)).sum() / squared_norm)
    return [first.view(p1, 1, q1, r1), middle, last.view(p3, q3, r2, 1).transpose(1, 2)], held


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
        ridge = spectrum[: max(above - shape.ranks[0], 1)].mean().clamp(min=_LEAST_EIGENVALUE * spectrum[-1])
        fill = torch.linalg.solve(whole[:above, :above] + ridge * identity, whole[:above, above:]).T
    filled = torch.cat([identity, fill])
    return whole + filled @ partial[:above, :above] @ filled.T, fill


def _leading(gram: Tensor, count: int) -> Tensor:
    """At most `count` eigenvectors. Those that span none of the table are left out: most of their slices may be 0."""
    values, vectors = torch.linalg.eigh(gram)
    spanning = int((values > _LEAST_EIGENVALUE * values[-1]).sum())
    return vectors.flip(1)[:, : min(count, spanning)]


def _zero_cores(table: Tensor, shape: TTShape) -> list[Tensor]:
    cores = [table.new_empty(size, dtype=torch.float32) for size in shape.core_shapes]
    init_cores(cores, shape, std=0.0)
    return cores


def _widened(basis: Tensor, rows: int, columns: int) -> Tensor:
    """`basis` in the corner of a larger matrix, whose other entries are random and of the same scale."""
    wide = basis.new_empty(rows, columns).normal_(std=len(basis) ** -0.5)
    wide[: basis.shape[0], : basis.shape[1]] = basis
    return wide


def _sized(cores: list[Tensor], shape: TTShape) -> list[Tensor]:
    """The same table from cores whose outer slices have the size that `outer_gain` asks for."""
    cores = [core.float().contiguous() for core in cores]
    middle = cores[-2]
    if len(cores) == 4:
        cores[1].mul_(_normalize(cores[0], cores[0][:, 0]))
    if len(cores) > 2:
        middle.mul_(_normalize(cores[-3], to_three(cores)[0][:, 0]))
    middle.mul_(_normalize(cores[-1], cores[-1][..., 0].mT))

    gain = outer_gain(shape, _deviation(cores))
    for outer in cores[-3::2] if len(cores) > 2 else cores[-1:]:
        outer.mul_(gain)
        middle.div_(gain)
    return cores


def _normalize(core: Tensor, slices: Tensor) -> float:
    """Scale `core` so that the eigenvalues of its `slices`' Gram matrices have a mean square of 1, as if orthonormal.

    Returns what it was divided by.
    """
    grams = slices.double() @ slices.double().mT
    size = float(grams.square().sum(2).mean() ** (1 / 4)) or 1.0
    core.div_(size)
    return size


def _deviation(cores: list[Tensor]) -> float:
    """The root mean square of the cores' table, with its padding."""
    gram = cores[0].new_ones(1, 1, dtype=torch.float64)
    for core in map(Tensor.double, cores):
        gram = torch.einsum("paqc,paqd->cd", torch.einsum("ab,pbqc->paqc", gram, core), core)
        gram /= core.shape[0] * core.shape[2]
    return math.sqrt(max(float(gram), 0))
