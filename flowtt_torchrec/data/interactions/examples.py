"""Labelled examples in pairs: an item that a user took next, and one drawn by popularity in its place."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.data.hashing import uniform
from flowtt_torchrec.data.interactions.pairs import Pairs
from flowtt_torchrec.data.interactions.sequences import Sequences
from flowtt_torchrec.data.loader import Batching, ClickBatch

# A negative that the user has taken is drawn again, at most this often; only a user with most items runs out.
REDRAWS = 16


class Examples:
    """Example `2k` is the positive of the entry `targets[k]`, and `2k + 1` is its negative."""

    def __init__(self, sequences: Sequences, history: int, held_out: bool) -> None:
        users, items, training = sequences.users, sequences.items, ~sequences.held_out
        self._sequences, self._held_out = sequences, held_out
        self._lengths = np.minimum(np.arange(len(users)) - np.searchsorted(users, users), history)
        self.targets = np.flatnonzero((sequences.held_out == held_out) & (self._lengths > 0))
        self._popular = items[training]
        self._taken = np.sort(sequences.keys(users[training], self._popular))

    def __len__(self) -> int:
        return 2 * len(self.targets)

    def pairs(self, examples: np.ndarray, draw: int) -> tuple[Pairs, np.ndarray]:
        """The examples, and which of them are positive. Each `draw` has its own negatives."""
        entries, positive = self.targets[examples // 2], examples % 2 == 0
        items = self._sequences.items[entries]
        items[~positive] = self._negatives(entries[~positive], draw)
        return Pairs(self._sequences.users[entries], items, entries, self._lengths[entries]), positive

    def inputs(self, examples: np.ndarray, draw: int) -> tuple[Tensor, KeyedJaggedTensor, Tensor]:
        """The dense feature, the sparse features and the labels."""
        pairs, positive = self.pairs(examples, draw)
        return *pairs.inputs(self._sequences), torch.from_numpy(positive).float()

    def _negatives(self, entries: np.ndarray, draw: int) -> np.ndarray:
        users, positives = self._sequences.users[entries], self._sequences.items[entries]
        # Counted among the targets, so that what is held out does not even shift the random numbers.
        keys = np.searchsorted(self.targets, entries) * REDRAWS
        negatives, open_ = np.empty_like(entries), np.arange(len(entries))
        for attempt in range(REDRAWS):
            places = uniform(keys[open_] + attempt, salt=2 * draw + self._held_out) * len(self._popular)
            negatives[open_] = drawn = self._popular[places.astype(np.int64)]
            pairs = self._sequences.keys(users[open_], drawn)
            taken = self._taken.take(np.searchsorted(self._taken, pairs), mode="clip") == pairs
            if not len(open_ := open_[taken | (drawn == positives[open_])]):
                break
        return negatives


@dataclass
class ExampleLoader(Batching):
    """With a seed, each epoch has its own order of the pairs and its own negatives."""

    rows: Examples
    global_batch_size: int
    rank: int = 0
    world_size: int = 1
    limit: int | None = None
    drop_last: bool = False
    seed: int | None = None

    def __post_init__(self) -> None:
        self._epoch, self._draw, self._pairs = -1, 0, np.arange(len(self.rows) // 2)

    def builder(self, step: int) -> Callable[[], ClickBatch]:
        epoch = step // len(self)
        if self.seed is not None and epoch != self._epoch:
            random = np.random.default_rng([self.seed, epoch])
            self._epoch = epoch
            self._draw = int(random.integers(2**62))
            self._pairs = random.permutation(len(self._pairs))
        places, real = self.places(step)
        pairs, sides = np.divmod(places, 2)
        return functools.partial(self._build, 2 * self._pairs[pairs] + sides, self._draw, real)

    def _build(self, examples: np.ndarray, draw: int, real: int) -> ClickBatch:
        return ClickBatch(*self.rows.inputs(examples, draw), self.weights(len(examples), real))
