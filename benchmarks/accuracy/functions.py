"""The costly parts of the retrieval loss, with gradients that a CPU forms in a fraction of autograd's time."""

from typing import Any

import torch
from torch import Tensor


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


class LogPartition(torch.autograd.Function):
    """`(queries @ keys.T).logsumexp(1)` for bounded products, in bf16 and with one pass over them."""

    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor) -> Tensor:
        powers = (queries.bfloat16() @ keys.bfloat16().T).exp_()
        totals = powers.sum(1).float()
        context.save_for_backward(queries, keys, powers, totals)
        return totals.log()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys, powers, totals = context.saved_tensors
        weights = (gradient / totals)[:, None]
        return (powers @ keys.bfloat16()).float() * weights, (powers.T @ (queries * weights).bfloat16()).float()
