"""The dense table that a set of cores stands for."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from flowtt_torchrec.tt.shape import TTShape


def row_blocks(cores: Sequence[Tensor], shape: TTShape) -> Iterator[tuple[slice, Tensor]]:
    """Yield the rows that share each first digit, with their place. Float64 is safe from autocast and TF32."""
    first, middle, last = (core.detach().double() for core in cores)
    step = shape.p[1] * shape.p[2]
    for digit, start in enumerate(range(0, shape.rows, step)):
        prefixes = torch.einsum("xa,jayb->jxyb", first[digit, 0], middle)
        block = torch.einsum("jxyb,kbz->jkxyz", prefixes, last[..., 0]).reshape(step, -1)
        stop = min(start + step, shape.rows)
        yield slice(start, stop), block[: stop - start, : shape.dim]


def rebuild(cores: Sequence[Tensor], shape: TTShape, device: torch.device | None = None) -> Tensor:
    """The whole table, on `device` or beside the cores."""
    table = torch.empty(shape.rows, shape.dim, dtype=torch.float32, device=device or cores[0].device)
    if not table.is_meta:
        for place, block in row_blocks(cores, shape):
            table[place] = block
    return table


def relative_error(cores: Sequence[Tensor], shape: TTShape, table: Tensor) -> float:
    """The Frobenius norm of the cores' difference from `table`, over that of `table`."""
    error = size = 0.0
    for place, block in row_blocks(cores, shape):
        rows = table[place].detach().to(block)
        error += (block - rows).square().sum().item()
        size += rows.square().sum().item()
    return (error / size) ** 0.5 if size else error**0.5
