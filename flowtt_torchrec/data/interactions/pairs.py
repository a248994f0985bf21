"""Users with candidate items and histories, and the model's inputs for them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.data.interactions.sequences import Sequences

FEATURES = ("user", "item", "history")


class Pairs(NamedTuple):
    """Users and items have the reader's numbers. A history is the `lengths` entries before the entry `ends`."""

    users: np.ndarray
    items: np.ndarray
    ends: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, users: np.ndarray, items: np.ndarray, sequences: Sequences, history: int) -> "Pairs":
        """A history is the user's latest items; if the candidate is among their items, the latest before it."""
        logged, wanted = sequences.keys(sequences.users, sequences.items), sequences.keys(users, items)
        by_key = np.argsort(logged)
        entries = by_key.take(np.searchsorted(logged, wanted, sorter=by_key), mode="clip")
        ends = np.where(logged[entries] == wanted, entries, np.searchsorted(sequences.users, users, side="right"))
        return cls(users, items, ends, np.minimum(ends - np.searchsorted(sequences.users, users), history))

    def inputs(self, sequences: Sequences) -> tuple[Tensor, KeyedJaggedTensor]:
        """The dense feature and the sparse features."""
        users, items, ends, lengths = self
        history = sequences.items[np.repeat(ends - np.cumsum(lengths), lengths) + np.arange(lengths.sum())]
        rows = [sequences.user_rows[users], sequences.item_rows[items], sequences.item_rows[history]]
        sparse = KeyedJaggedTensor(
            keys=list(FEATURES),
            values=torch.from_numpy(np.concatenate(rows)),
            lengths=torch.from_numpy(np.concatenate([np.ones(2 * len(users)), lengths]).astype(np.int32)),
            stride=len(users),
            length_per_key=[len(part) for part in rows],
        )
        return torch.from_numpy(lengths)[:, None].log1p(), sparse
