"""Labelled examples in pairs: an item that a user took next, and one drawn by popularity in its place."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.data.hashing import uniform
from flowtt_torchrec.data.interactions.sequences import Sequences
from flowtt_torchrec.data.loader import Batching, ClickBatch

FEATURES = ("user", "item", "history")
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
        self._taken = np.sort(self._pair_keys(users[training], self._popular))

    def __len__(self) -> int:
        return 2 * len(self.targets)

    def inputs(self, examples: np.ndarray, draw: int) -> tuple[Tensor, KeyedJaggedTensor, Tensor]:
        """The dense feature, the sparse features and the labels. Each `draw` has its own negatives."""
        sequences, entries, positive = self._sequences, self.targets[examples // 2], examples % 2 == 0
        items = sequences.items[entries]
        items[~positive] = self._negatives(entries[~positive], draw)
        lengths = self._lengths[entries]
        history = sequences.items[np.repeat(entries - np.cumsum(lengths), lengths) + np.arange(lengths.sum())]
        rows = [sequences.user_rows[sequences.users[entries]], sequences.item_rows[items], sequences.item_rows[history]]
        sparse = KeyedJaggedTensor(
            keys=list(FEATURES),
            values=torch.from_numpy(np.concatenate(rows)),
            lengths=torch.from_numpy(np.concatenate([np.ones(2 * len(entries)), lengths]).astype(np.int32)),
            stride=len(entries),
            length_per_key=[len(part) for part in rows],
        )
        return torch.from_numpy(lengths)[:, None].log1p(), sparse, torch.from_numpy(positive).float()

    def _negatives(self, entries: np.ndarray, draw: int) -> np.ndarray:
        users, positives = self._sequences.users[entries], self._sequences.items[entries]
        # Counted among the targets, so that what is held out does not even shift the random numbers.
        keys = np.searchsorted(self.targets, entries) * REDRAWS
        negatives, open_ = np.empty_like(entries), np.arange(len(entries))
        for attempt in range(REDRAWS):
            places = uniform(keys[open_] + attempt, salt=2 * draw + self._held_out) * len(self._popular)
            negatives[open_] = drawn = self._popular[places.astype(np.int64)]
            pairs = self._pair_keys(users[open_], drawn)
            taken = self._taken.take(np.searchsorted(self._taken, pairs), mode="clip") == pairs
            if not len(open_ := open_[taken | (drawn == positives[open_])]):
                break
        return negatives

    def _pair_keys(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        return users * len(self._sequences.item_rows) + items  # type: ignore[no-any-return]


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

    def batches(self, steps: range) -> Iterator[ClickBatch]:
        for step in steps:
            epoch = step // len(self)
            if self.seed is not None and epoch != self._epoch:
                random = np.random.default_rng([self.seed, epoch])
                self._epoch, self._draw = epoch, int(random.integers(2**62))
                self._pairs = random.permutation(len(self._pairs))
            places, real = self.places(step)
            pairs, sides = np.divmod(places, 2)
            weights = self.weights(len(places), real)
            yield ClickBatch(*self.rows.inputs(2 * self._pairs[pairs] + sides, self._draw), weights)
