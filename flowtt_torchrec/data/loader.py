"""Cuts rows into global batches and gives each rank its share.

A step sees the same rows, with the same weight each, on any number of ranks.
"""

import abc
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from flowtt_torchrec.data.features import dense_features


@dataclass
class ClickBatch(Pipelineable):
    dense: Tensor
    sparse: KeyedJaggedTensor
    labels: Tensor
    # Each row's weight in this rank's loss; 0 for the padding that gives all ranks the same number of rows.
    weights: Tensor

    def to(self, device: torch.device, non_blocking: bool = False) -> "ClickBatch":
        return ClickBatch(*(part.to(device, non_blocking=non_blocking) for part in vars(self).values()))

    def record_stream(self, stream: torch.Stream) -> None:
        for part in vars(self).values():
            part.record_stream(stream)

    def pin_memory(self) -> "ClickBatch":
        return ClickBatch(*(part.pin_memory() for part in vars(self).values()))


# The dense features, the sparse features and the labels of some rows.
Inputs = tuple[Tensor, KeyedJaggedTensor, Tensor]


class Batching(abc.ABC):
    """How a loader cuts its rows into steps, and each step into the ranks' shares."""

    rows: Sized
    global_batch_size: int
    rank: int
    world_size: int
    limit: int | None
    drop_last: bool

    def __len__(self) -> int:
        """The number of steps in an epoch."""
        whole, rest = divmod(len(self.rows), self.global_batch_size)
        steps = whole + (rest > 0 and not self.drop_last)
        return steps if self.limit is None else min(steps, self.limit)

    def rows_in(self, step: int) -> int:
        return min(self.global_batch_size, len(self.rows) - step % len(self) * self.global_batch_size)

    @property
    def row_weight(self) -> float:
        """Ranks average their gradients, so this gives the mean over a full global batch.

        Rows of a short batch weigh no more, or an epoch's last few rows would make its noisiest step.
        """
        return self.world_size / self.global_batch_size

    def places(self, step: int) -> tuple[np.ndarray, int]:
        """This rank's places in the epoch's order, and how many of them come before the padding."""
        count, start = self.rows_in(step), step % len(self) * self.global_batch_size
        share = -(-count // self.world_size)
        real = min(max(count - self.rank * share, 0), share)
        places = np.arange(start + self.rank * share, start + (self.rank + 1) * share)
        places[real:] = start + count - 1
        return places, real

    def weights(self, count: int, real: int) -> Tensor:
        return (torch.arange(count) < real) * self.row_weight

    @abc.abstractmethod
    def share(self, step: int) -> tuple[np.ndarray, int]:
        """The positions of this rank's rows in `step`, and how many of them come before the padding."""

    @abc.abstractmethod
    def inputs(self, positions: np.ndarray, epoch: int) -> Inputs:
        """Any thread may call this. No row depends on the others."""

    def batches(self, steps: range) -> Iterator[ClickBatch]:
        """This rank's batches for `steps`, which count on through the epochs."""
        for step in steps:
            positions, real = self.share(step)
            yield ClickBatch(*self.inputs(positions, step // len(self)), self.weights(len(positions), real))


@dataclass
class Loader(Batching):
    rows: np.ndarray
    sparse_features: Callable[[np.ndarray], KeyedJaggedTensor]
    global_batch_size: int
    rank: int = 0
    world_size: int = 1
    limit: int | None = None
    drop_last: bool = False
    shuffle_seed: int | None = None
    dense_features: Callable[[Tensor], Tensor] = dense_features

    def __post_init__(self) -> None:
        self._order: tuple[int, np.ndarray] | None = None

    def share(self, step: int) -> tuple[np.ndarray, int]:
        positions, real = self.places(step)
        return self._shuffled(positions, step // len(self)), real

    def inputs(self, positions: np.ndarray, epoch: int) -> Inputs:
        rows = self.rows[positions]
        labels, counts = (torch.from_numpy(rows[part].copy()) for part in ("label", "dense"))
        return self.dense_features(counts), self.sparse_features(rows), labels

    def _shuffled(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        if self.shuffle_seed is None:
            return positions
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self.shuffle_seed, epoch]).permutation(len(self.rows))
        return self._order[1][positions]
