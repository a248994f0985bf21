"""The costly parts of the retrieval loss, with gradients that a CPU forms in a fraction of autograd's time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

# A smaller squared length is rounding error.
_LEAST_SQUARE = 1e-5


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        inverse = rows.norm(dim=1, keepdim=True).clamp_(min=1e-12).reciprocal_()
        units = rows * inverse
        context.save_for_backward(units, inverse)
        return units

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        units, inverse = context.saved_tensors
        along = (gradient * units).sum(1, keepdim=True)
        return gradient.addcmul(units, along, value=-1).mul_(inverse)


def normalize(rows: Tensor) -> Tensor:
    return _Normalize.apply(rows)


class _SumsAndDots(torch.autograd.Function):
    """The sum of each bag's rows, and each row's product with its bag's sum."""

    @staticmethod
    def forward(context: Any, rows: Tensor, bags: Tensor, count: int) -> tuple[Tensor, Tensor]:
        places = torch.arange(len(rows), device=rows.device)
        starts = torch.searchsorted(bags, torch.arange(count, device=rows.device))
        sums = embedding_bag(places, rows.detach(), starts, mode="sum")
        context.save_for_backward(rows, bags, places, starts, sums)
        return sums, sums.index_select(0, bags).mul_(rows).sum(1)

    @staticmethod
    def backward(context: Any, d_sums: Tensor, d_dots: Tensor) -> tuple[Tensor, None, None]:
        rows, bags, places, starts, sums = context.saved_tensors
        d_sums = d_sums + embedding_bag(places, rows.detach(), starts, mode="sum", per_sample_weights=d_dots)
        # Each row gets `d_sums[bag] + d_dot * sums[bag]`, which is a weighted bag of two.
        pairs = torch.stack([bags, bags + len(sums)], dim=1)
        weights = torch.stack([torch.ones_like(d_dots), d_dots], dim=1)
        return embedding_bag(pairs, torch.cat([d_sums, sums]), mode="sum", per_sample_weights=weights), None, None


def sums_and_cosines(units: Tensor, bags: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The sums of `count` bags, and each row's cosine with the rest of its bag. The rows have length 1; `bags` rise."""
    sums, dots = _SumsAndDots.apply(units, bags, count)
    squared_rest = sums.square().sum(1).index_select(0, bags) - 2 * dots + 1
    # A row that is alone in its bag has no rest.
    cosines = (dots - 1) * squared_rest.clamp(min=_LEAST_SQUARE).rsqrt()
    return sums, cosines * (squared_rest > _LEAST_SQUARE)


class LogPartition(torch.autograd.Function):
    """`(queries @ keys.T).logsumexp(1)` for bounded products, with one pass over them."""

    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor) -> Tensor:
        powers = (queries @ keys.T).exp_()
        totals = powers.sum(1)
        context.save_for_backward(queries, keys, powers, totals)
        return totals.log()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys, powers, totals = context.saved_tensors
        weights = (gradient / totals)[:, None]
        return (powers @ keys) * weights, powers.T @ (queries * weights)
