"""The dense table that a set of cores stands for. With an `order`, the table's row `i` is the cores' `order[i]`."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from flowtt_torchrec.tt.reduction import to_three
from flowtt_torchrec.tt.shape import TTShape
from flowtt_torchrec.tt.stored_order import unpack_order

# The most floats of middle slices that are gathered at a time.
_PIECE_FLOATS = 2**22


def ids_by_row(shape: TTShape, order: Tensor | None, device: torch.device) -> Tensor | None:
    """The table's id for each of the cores' rows, if they differ."""
    if order is None:
        return None
    rows = unpack_order(order.to(device))
    ids = torch.empty_like(rows)
    ids[rows] = torch.arange(shape.rows, dtype=rows.dtype, device=device)
    return ids


def _row_blocks(
    cores: Sequence[Tensor], shape: TTShape, order: Tensor | None
) -> Iterator[tuple[slice | Tensor, Tensor]]:
    """Yield the rows that share each first digit, with their ids. Float64 is safe from autocast and TF32."""
    (first, middle, last), shape = to_three([core.detach().double() for core in cores]), shape.reduced
    ids = ids_by_row(shape, order, first.device)
    step = shape.p[1] * shape.p[2]
    for digit, start in enumerate(range(0, shape.rows, step)):
        prefixes = torch.einsum("xa,jayb->jxyb", first[digit, 0], middle)
        block = torch.einsum("jxyb,kbz->jkxyz", prefixes, last[..., 0]).reshape(step, -1)
        stop = min(start + step, shape.rows)
        yield slice(start, stop) if ids is None else ids[start:stop], block[: stop - start, : shape.dim]


def rebuild(cores: Sequence[Tensor], shape: TTShape, order: Tensor | None = None) -> Tensor:
    """The whole table, on the device of the cores."""
    table = torch.empty(shape.rows, shape.dim, dtype=torch.float32, device=cores[0].device)
    if not table.is_meta:
        for place, block in _row_blocks(cores, shape, order):
            table[place] = block.float()
    return table


def chosen_rows(cores: Sequence[Tensor], shape: TTShape, rows: Tensor) -> Tensor:
    """Some of the cores' rows, in float64."""
    (first, middle, last), (_, p2, p3) = to_three([core.detach().double() for core in cores]), shape.reduced.p
    parts = [
        torch.einsum("nxa,nayb,nbz->nxyz", first[own // (p2 * p3), 0], middle[own // p3 % p2], last[own % p3, ..., 0])
        for own in rows.split(max(_PIECE_FLOATS // middle[0].numel(), 1))
    ]
    return torch.cat(parts).flatten(1)[:, : shape.dim]


def relative_error(
    cores: Sequence[Tensor], shape: TTShape, table: Tensor, order: Tensor | None = None, corrected: float = 0.0
) -> float:
    """The Frobenius norm of the cores' difference from `table`, over that of `table`.

    `corrected` is the part of the squared difference that hot rows make up for.
    """
    error, size = -corrected, 0.0
    for place, block in _row_blocks(cores, shape, order):
        rows = table[place].detach().to(block)
        error += (block - rows).square().sum().item()
        size += rows.square().sum().item()
    return float((max(error, 0) / (size or 1)) ** 0.5)
