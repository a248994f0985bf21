"""Steps any of the compared tables. This package's are fused, and all other rows keep one float of state each."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.accuracy.rivals import Rows
from flowtt_torchrec import TTEmbeddingCollection
from flowtt_torchrec.internals import apply_optimizer_in_backward, tagged_optimizers

# The share of its state that a row keeps in each step of row-wise Adam, which has no momentum.
DECAY = 0.99


class TableOptimizer:
    """`kind` is `torch.optim.Adam` or `torch.optim.Adagrad`, and `options` has its arguments."""

    def __init__(self, tables: nn.Module, kind: type, rate: float, **options: Any) -> None:
        collections = [module for module in tables.modules() if isinstance(module, TTEmbeddingCollection)]
        self._fused = [each for module in collections for each in module.parameters() if each.requires_grad]
        apply_optimizer_in_backward(kind, self._fused, {"lr": rate, **options})
        start = options.get("initial_accumulator_value", 0)
        rivals = [module for module in tables.modules() if isinstance(module, Rows)]
        self._states = {rows: rows.weight.new_full((len(rows.weight),), start) for rows in rivals}
        self._kind = kind
        self._rate = rate
        self._steps = 0

    def set_rate(self, rate: float) -> None:
        self._rate = rate
        for (optimizer,) in tagged_optimizers(self._fused):
            for group in optimizer.param_groups:
                group["lr"] = rate

    @torch.no_grad()
    def step(self) -> None:
        """After backward, which has stepped the fused tables."""
        self._steps += 1
        for rows, state in self._states.items():
            gradient = rows.weight.grad
            rows.weight.grad = None
            width = gradient.shape[1]
            squares = gradient.square() @ gradient.new_full((width,), 1 / width)
            used = squares.nonzero()[:, 0]
            divisors = self._divisors(state, squares, used)
            steps = gradient.index_select(0, used) / divisors[:, None]
            stepped = rows.weight.index_select(0, used) - self._rate * steps
            rows.weight.index_copy_(0, used, rows.rounded(stepped))

    def _divisors(self, state: Tensor, squares: Tensor, used: Tensor) -> Tensor:
        """Add `squares` to the state of all rows. Returns what divides the gradients of the `used` ones."""
        if self._kind is torch.optim.Adagrad:
            return state.add_(squares)[used].sqrt() + 1e-10
        return (state.lerp_(squares, 1 - DECAY)[used] / (1 - DECAY**self._steps)).sqrt() + 1e-10
