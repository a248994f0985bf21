"""Labelled examples in pairs: an item that a user took next, and one drawn by popularity in its place."""

from dataclasses import dataclass

import numpy as np
import torch

from flowtt_torchrec.data.hashing import uniform
from flowtt_torchrec.data.interactions.pairs import Pairs
from flowtt_torchrec.data.interactions.sequences import Sequences
from flowtt_torchrec.data.loader import Batching, Inputs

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

    def inputs(self, examples: np.ndarray, draw: int) -> Inputs:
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
        self._epoch = -1
        self._pairs = np.arange(len(self.rows) // 2)

    def share(self, step: int) -> tuple[np.ndarray, int]:
        epoch = step // len(self)
        if self.seed is not None and epoch != self._epoch:
            _, random = self._draw_of(epoch)
            self._epoch = epoch
            self._pairs = random.permutation(len(self._pairs))
        places, real = self.places(step)
        pairs, sides = np.divmod(places, 2)
        return 2 * self._pairs[pairs] + sides, real

    def inputs(self, positions: np.ndarray, epoch: int) -> Inputs:
        draw = 0 if self.seed is None else self._draw_of(epoch)[0]
        return self.rows.inputs(positions, draw)

    def _draw_of(self, epoch: int) -> tuple[int, np.random.Generator]:
        """The number that decides the epoch's negatives, and the generator that goes on to shuffle its pairs."""
        random = np.random.default_rng([self.seed or 0, epoch])
        return int(random.integers(2**62)), random
