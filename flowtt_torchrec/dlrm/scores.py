"""The quality of predicted clicks."""

from typing import NamedTuple

import torch
from torch import Tensor


class Scores(NamedTuple):
    # None where all labels are the same.
    auc: float | None
    logloss: float
    rows: int

    @classmethod
    def of(cls, logits: Tensor, labels: Tensor) -> "Scores":
        logloss = torch.nn.functional.binary_cross_entropy_with_logits(logits.double(), labels.double())
        return cls(_auc(logits, labels > 0), logloss.item(), len(labels))

    def __str__(self) -> str:
        auc = "undefined, as all labels are the same" if self.auc is None else f"{self.auc:.4f}"
        return f"AUC {auc}, log loss {self.logloss:.4f}, on {self.rows:,} rows"


def _auc(logits: Tensor, clicked: Tensor) -> float | None:
    """The exact share of (click, non-click) pairs that are in the right order; a tie counts half."""
    clicks, others = logits[clicked], logits[~clicked].sort().values
    if not len(clicks) or not len(others):
        return None
    twice_right = torch.searchsorted(others, clicks).sum() + torch.searchsorted(others, clicks, right=True).sum()
    return twice_right.item() / (2 * len(clicks) * len(others))
