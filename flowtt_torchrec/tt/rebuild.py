"""The dense table that a set of cores stands for. With an `order`, the table's row `i` is the cores' `order[i]`."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from flowtt_torchrec.tt.reduction import to_three
from flowtt_torchrec.tt.shape import TTShape


def ids_by_row(shape: TTShape, order: Tensor | None, device: torch.device) -> Tensor | None:
    """The table's id for each of the cores' rows, if they differ."""
    if order is None:
        return None
    ids = torch.empty(shape.rows, dtype=order.dtype, device=device)
    ids[order.to(device)] = torch.arange(shape.rows, dtype=order.dtype, device=device)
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


def relative_error(cores: Sequence[Tensor], shape: TTShape, table: Tensor, order: Tensor | None = None) -> float:
    """The Frobenius norm of the cores' difference from `table`, over that of `table`."""
    error = size = 0.0
    for place, block in _row_blocks(cores, shape, order):
        rows = table[place].detach().to(block)
        error += (block - rows).square().sum().item()
        size += rows.square().sum().item()
    return (error / size) ** 0.5 if size else error**0.5
