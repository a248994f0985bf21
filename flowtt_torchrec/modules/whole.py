"""All rows of a table: at once and with a gradient, or a block at a time in bounded memory."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from flowtt_torchrec import internals
from flowtt_torchrec.modules.sizing import require_memory
from flowtt_torchrec.ops import next_index
from flowtt_torchrec.ops.hot import keys_of
from flowtt_torchrec.tt.shape import TTShape
from flowtt_torchrec.tt.stored_order import unpack_order

# `best_rows` passes over a block's scores once, for the highest of each run of this many.
_RUN = 64
# Forming a smaller weight takes a GPU less time than asking it for its free memory does.
_SURE_BYTES = 2**26


def check_whole(name: str, shape: TTShape, device: torch.device) -> None:
    """Raise if `multiply_out` would not fit: it holds each product of cores, and a copy of it in the rows' order."""
    ranks = (*shape.ranks, 1)
    floats = sum(_prefixes(shape, k) * math.prod(shape.q[: k + 1]) * ranks[k] for k in range(1, len(ranks)))
    size = 2 * 4 * floats
    if size < _SURE_BYTES:
        return
    try:
        require_memory(f"table {name!r}: its weight, with the products that form it,", size, device)
    except ValueError as error:
        raise ValueError(
            f"{error}. top_k and iter_rows go over all rows in bounded memory, and reset_parameters(std=...) draws them"
        ) from None


def multiply_out(cores: Sequence[Tensor], shape: TTShape) -> Tensor:
    """The cores' rows, in fp32 or the cores' wider type, by one matrix product for each core after the first."""
    rows = _widened(cores[0])[: _prefixes(shape, 0), 0]
    for k in range(1, len(cores)):
        core = _widened(cores[k])
        columns = math.prod(shape.q[: k + 1])
        rank = shape.core_shapes[k][3]
        rows = torch.einsum("ixa,jayb->ijxyb", rows, core).reshape(-1, columns, rank)[: _prefixes(shape, k)]
    return rows[:, : shape.dim, 0]


def whole_table(table: Any, cores: Sequence[Tensor], hot_weight: Tensor | None) -> Tensor:
    """The row of each id of a `TTTable` that has these parameters."""
    rows = multiply_out(cores, table.shape)
    if hot_weight is not None:
        rows = _with_hot_rows(rows, table.hot, hot_weight)
    if table.order is not None:
        rows = rows.index_select(0, unpack_order(table.order.to(rows.device)))
    return rows


def best_rows(queries: Tensor, blocks: Iterable[tuple[Tensor, Tensor]], k: int) -> tuple[Tensor, Tensor]:
    """The `k` highest dot products of each of `queries` with the rows of `blocks`, and the ids of those rows."""
    best_scores = queries.new_empty(len(queries), 0)
    best_ids = best_scores.long()
    for ids, rows in blocks:
        scores, places = _candidates(queries @ rows.to(queries.dtype).T, k)
        best_scores = torch.cat([best_scores, scores], dim=1)
        best_ids = torch.cat([best_ids, ids[places]], dim=1)
        best_scores, kept = best_scores.topk(min(k, best_scores.shape[1]))
        best_ids = best_ids.gather(1, kept)
    return best_scores, best_ids


def block_rows(queries: int, dim: int, workspace_bytes: int) -> int:
    """The rows of a block that fits in `workspace_bytes` with its scores."""
    runs = workspace_bytes // (4 * (queries + dim) * _RUN)
    return max(runs, 1) * _RUN


def _candidates(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Some scores of each line, with their places. The `k` highest lie in the `k` runs with the highest maxima."""
    lines, count = scores.shape
    runs = count // _RUN
    if runs < 4 * k:
        return scores.topk(min(k, count), sorted=False)
    maxima = scores[:, : runs * _RUN].unflatten(1, (runs, _RUN)).amax(2)
    starts = maxima.topk(k, sorted=False).indices * _RUN
    in_runs = (starts[:, :, None] + torch.arange(_RUN, device=scores.device)).flatten(1)
    after_runs = torch.arange(runs * _RUN, count, device=scores.device).expand(lines, -1)
    places = torch.cat([in_runs, after_runs], dim=1)
    return scores.gather(1, places), places


def _with_hot_rows(rows: Tensor, hot: Any, weight: Tensor) -> Tensor:
    """An empty slot adds zeros to the first row, which spares waiting for the number of hot rows."""
    is_differentiated = weight.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if is_differentiated and internals.is_under_fsdp(hot):
        # A packed weight does this itself, but FSDP's working copy is an ordinary tensor.
        weight = next_index.read(weight, hot.stored_index)
    keys = keys_of(hot.stored_index, hot.slots).to(rows.device)
    addends = torch.where((keys > 0)[:, None], weight.to(rows.dtype), 0.0)
    addends = torch.nn.functional.pad(addends, (0, rows.shape[1] - addends.shape[1]))
    return rows.index_add(0, (keys - 1).clamp(min=0), addends)


def _prefixes(shape: TTShape, k: int) -> int:
    """How many values the digits up to that of core `k` take among the table's rows."""
    return -(-shape.rows // math.prod(shape.p[k + 1 :]))


def _widened(core: Tensor) -> Tensor:
    return core.to(torch.promote_types(core.dtype, torch.float32))
