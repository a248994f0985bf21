"""Turns what was written to a table's `weight` into a change of its cores: new draws, a scaling or a fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flowtt_torchrec import internals
from flowtt_torchrec.tt.rebuild import rebuild
from flowtt_torchrec.tt.svd import tt_svd

# What fills a tensor with independent draws or with one value, as a method or as a function of `torch.nn.init`.
_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "kaiming_normal_", "trunc_normal_", "zero_", "fill_", "constant_"}
_SCALINGS = {"mul_", "div_"}
# What turns independent draws into those of another distribution, given only numbers.
_ELEMENTWISE = {*_SCALINGS, "add_", "sub_", "erfinv_", "clamp_", "fmod_"}
# Cores hold given rows if no entry is further off than this share of the largest.
_TOLERANCE = 1e-4


@dataclass(eq=False)
class Source:
    """What a weight and its aliases share, if they can be written to.

    Attributes:
        table: the `PlainTable` that takes their writes.
        rows: an ordinary tensor on their memory.
        cores: a copy of the table's cores from when the two last agreed.
        holds_draws: whether `rows` are an initializer's own draws, of which the table has only the mean and deviation.
    """

    table: Any
    rows: Tensor
    cores: list[Tensor]
    holds_draws: bool = False

    @classmethod
    def of(cls, rows: Tensor, table: Any) -> "Source":
        return cls(table, rows.data, _copy_of_cores(table))


@torch.no_grad()
def pass_on(source: Source, written: Tensor, name: str, operands: Sequence[Any]) -> None:
    """Give the table what the function `name` has written to the alias `written`, with these other operands."""
    table, rows = source.table, source.rows
    if rows.is_meta:
        return
    is_whole = written.numel() == rows.numel()
    is_uniform = is_whole and not any(isinstance(each, Tensor) and each.numel() > 1 for each in operands)
    padding = table.padding_idx
    if is_uniform and (name in _FILLS or (source.holds_draws and name in _ELEMENTWISE)):
        _draw_like(table, rows)
        source.holds_draws = True
    elif padding is not None and _is_within_row(written, name, operands, rows, padding):
        pass
    elif not all(map(torch.equal, source.cores, _copy_of_cores(table))):
        raise RuntimeError(f"table {table.name!r} has changed since this weight was read. Write to table.weight anew")
    elif is_uniform and name in _SCALINGS and len(operands) == 1:
        _scale(table, float(operands[0]) if name == "mul_" else 1 / float(operands[0]))
    else:
        _fit(table, rows, name)
        source.holds_draws = False
    if padding is not None:
        table.padding_row.copy_(rows[padding])
    source.cores = _copy_of_cores(table)


def _is_within_row(written: Tensor, name: str, operands: Sequence[Any], rows: Tensor, row: int) -> bool:
    if name == "__setitem__" and isinstance(operands[0], int):
        written = written[operands[0]]
    return written.is_set_to(rows[row])


def _draw_like(table: Any, rows: Tensor) -> None:
    low, high = map(float, rows.aminmax())
    if low == high:
        table.draw(mean=low, std=0.0)
        return
    std, mean = map(float, torch.std_mean(rows.float()))
    # A mean within the draws' own noise would take up a channel of each rank for nothing.
    is_centred = abs(mean) < 5 * std / rows.numel() ** 0.5
    table.draw(mean=0.0 if is_centred else mean, std=std)


def _scale(table: Any, factor: float) -> None:
    """The last core but one carries a table's scale."""
    table.cores[-2].mul_(factor)
    if table.hot_rows:
        table.hot.weight.mul_(factor)


def _fit(table: Any, rows: Tensor, name: str) -> None:
    if torch.equal(_without_padding(table, rows), _without_padding(table, table.all_rows())):
        return
    target = rows.float().clone()
    if table.padding_idx is not None:
        # The cores' own row there is never read, and is the likeliest to keep the ranks.
        target[table.padding_idx] = rebuild(list(table.cores), table.shape, table.order)[table.padding_idx]
    cores = tt_svd(target, table.shape, table.order)
    error = _without_padding(table, rebuild(cores, table.shape, table.order) - target).abs().max()
    if not error <= _TOLERANCE * target.abs().max():
        raise RuntimeError(
            f"table {table.name!r}: cores of the ranks {table.shape.ranks} cannot hold what {name} wrote to its "
            "weight, so the table stays as it was. To approximate given rows, use from_pretrained or compress"
        )
    table.set_cores(cores)


def _without_padding(table: Any, rows: Tensor) -> Tensor:
    if table.padding_idx is None:
        return rows
    return rows.index_fill(0, torch.tensor(table.padding_idx, device=rows.device), 0)


def _copy_of_cores(table: Any) -> list[Tensor]:
    return [internals.plain(core).clone() for core in table.cores]
