"""The inputs of `nn.Embedding` and `nn.EmbeddingBag` as the parts of a `Batch`, and their outputs.

These functions keep to TorchScript, and FX leaves their calls whole, so that graphs take this way too.
"""

from typing import Any, cast

import torch
from torch import Tensor


def flat_ids(ids: Tensor) -> Tensor:
    if not torch.jit.is_scripting() and ids.is_nested:
        return ids.values().reshape(-1).contiguous()
    return ids.reshape(-1).contiguous()


def single_bag(ids: Tensor) -> Tensor:
    """The offsets of one bag with all `ids`. They are made on the device, so the host does not wait for a copy."""
    count = ids.size(0)
    if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript would compile a joined condition whole.
        # One launch fewer, where the count is no symbol.
        if not torch.compiler.is_compiling() and type(count) is int and count > 0:
            return torch.arange(0, 2 * count, count, device=ids.device)
    return torch.arange(2, device=ids.device) * count


def first_columns(rows: Tensor, count: int) -> Tensor:
    """A sequence lookup's rows without the padding of their columns."""
    return rows if rows.size(1) == count else rows[:, :count].contiguous()


def shaped_like(ids: Tensor, rows: Tensor) -> Tensor:
    """`rows` has a row for each of `ids`."""
    if not torch.jit.is_scripting() and ids.is_nested:
        values = rows.view(*ids.values().shape, rows.size(1))
        return torch.nested.nested_tensor_from_jagged(values, ids.offsets(), ids.lengths())  # type: ignore[attr-defined]
    if ids.dim() == 1:
        return rows
    shape = list(ids.shape)
    shape.append(rows.size(1))
    return rows.view(shape)


def in_output_type(rows: Tensor, core: Tensor, dtype: torch.dtype) -> Tensor:
    """Cores that are not fp32 have been converted with their module, and their type is the stock weight's."""
    return rows.to(dtype if core.dtype == torch.float32 else core.dtype)


def bag_input(
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    include_last_offset: bool,
    is_mean: bool,
    padding_idx: int | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The ids, offsets and weights of the batch. `padding_idx` gets the weight 0."""
    if weights is not None:
        if is_mean:
            raise NotImplementedError("per_sample_weights is only supported for mode='sum', got mode='mean'")
        if not torch.jit.is_tracing() and weights.shape != ids.shape:
            raise ValueError(f"per_sample_weights must have the input's shape {ids.shape}, got {weights.shape}")
        weights = flat_ids(weights)
        if weights.dtype != torch.float64:
            weights = weights.float()
    ends = _bag_ends(ids, offsets, include_last_offset)
    ids = flat_ids(ids)
    if padding_idx is not None:
        counts = ids != padding_idx
        weights = counts.float() if weights is None else torch.where(counts, weights, 0.0)
    return ids, ends, weights


def counted_ids(ids: Tensor, offsets: Tensor, padding_idx: int) -> Tensor:
    """What divides each bag's sum for its mean: the number of its ids that are not `padding_idx`, or 1 if none."""
    before = torch.nn.functional.pad((ids != padding_idx).cumsum(0), [1, 0])
    # The lookup reports offsets that are out of range.
    counts = before[offsets.long().clamp(min=0).clamp(max=ids.size(0))].diff()
    return counts.clamp(min=1)


def _bag_ends(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    """0, and where each bag ends."""
    if ids.dim() == 2:
        if offsets is not None:
            raise ValueError("if input is 2D, then offsets has to be None, as each of its rows is a bag")
        if not torch.jit.is_scripting() and ids.is_nested:
            return cast(Any, ids).offsets()
        return torch.arange(ids.size(0) + 1, device=ids.device) * ids.size(1)
    if ids.dim() != 1:
        raise ValueError(f"input has to be a 1D or 2D Tensor, but got one of dimension {ids.dim()}")
    if offsets is None or offsets.dim() != 1:
        raise ValueError("if input is 1D, then offsets has to be a 1D Tensor")
    if include_last_offset:
        return offsets.contiguous()
    return torch.cat([offsets, offsets.new_ones([1]) * ids.size(0)])
