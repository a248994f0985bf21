"""A batch of bags, laid out as in a KeyedJaggedTensor."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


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


def pad_batches(offsets: Tensor, batch_sizes: Sequence[int]) -> Tensor:
    """Offsets in which each key is filled up with empty bags to the largest of `batch_sizes`."""
    bags = torch.arange(max(batch_sizes), device=offsets.device)
    ends = torch.tensor([0, *itertools.accumulate(batch_sizes)]).to(offsets.device, non_blocking=True)
    index = torch.minimum(ends[:-1, None] + bags, ends[1:, None])
    return offsets[torch.cat([index.flatten(), ends[-1:]])]
