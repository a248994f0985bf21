"""A batch of bags, laid out as in a KeyedJaggedTensor."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The kernels hold a position in the ids, and a bag's index, in 32 bits.
MAX_LOOKUPS = 2**31 - 2**16


class Batch(NamedTuple):
    """Bag `b` of a feature is `ids[offsets[i] : offsets[i + 1]]`, with `i = keys[feature.key] * size + b`.

    `orders` is empty, or has an entry per table: None, or the row that each id names.
    """

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    size: int
    keys: tuple[int, ...]
    orders: Sequence[Tensor | None] = ()

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        weights = None if self.weights is None else function(self.weights)
        return self._replace(ids=function(self.ids), offsets=function(self.offsets), weights=weights)


def check_batch(batch: Batch, device: torch.device) -> None:
    """Kernels take raw addresses, so what they assume about a batch is checked here."""
    ids, offsets, weights, size, keys, _ = batch
    for name, tensor in ("ids", ids), ("offsets", offsets), ("weights", weights):
        if tensor is None:
            continue
        if tensor.device != device:
            raise RuntimeError(f"the tables are on {device}, but the {name} are on {tensor.device}")
        if tensor is not weights and (tensor.dtype not in (torch.int32, torch.int64) or tensor.dim() != 1):
            raise TypeError(f"{name} must be a 1-D int32 or int64 tensor, got {tensor.dim()}-D {tensor.dtype}")
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous")
        if tensor.numel() > MAX_LOOKUPS:
            raise ValueError(f"a batch holds at most {MAX_LOOKUPS} {name}, got {tensor.numel()}")
    if weights is not None and weights.numel() != ids.numel():
        raise ValueError(f"the batch has {ids.numel()} ids but {weights.numel()} weights")
    if offsets.numel() <= (bags := (max(keys, default=-1) + 1) * size):
        raise ValueError(f"{bags} bags need {bags + 1} offsets, got {offsets.numel()}")


def bags_of(batch: Batch, key: int) -> tuple[slice, Tensor]:
    """The positions of a feature's ids, and its bags' int64 offsets among them. This waits for the batch's device."""
    first_bag = batch.keys[key] * batch.size
    offsets = batch.offsets[first_bag : first_bag + batch.size + 1].long()
    positions = slice(int(offsets[0]), int(offsets[-1]))
    if positions.stop > len(batch.ids):
        raise ValueError(f"the bag lengths add up to more than the batch's {len(batch.ids)} ids")
    return positions, offsets - positions.start


def pad_batches(offsets: Tensor, batch_sizes: Sequence[int]) -> Tensor:
    """Offsets in which each key is filled up with empty bags to the largest of `batch_sizes`."""
    bags = torch.arange(max(batch_sizes), device=offsets.device)
    ends = torch.tensor([0, *itertools.accumulate(batch_sizes)]).to(offsets.device, non_blocking=True)
    index = torch.minimum(ends[:-1, None] + bags, ends[1:, None])
    return offsets[torch.cat([index.flatten(), ends[-1:]])]
