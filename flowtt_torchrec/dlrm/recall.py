"""Recall@K of a model of users and items: how often a user's held-out item is among its best K of all items."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.models.dlrm import DLRM

from flowtt_torchrec.data.hashing import uniform
from flowtt_torchrec.data.interactions.examples import Examples
from flowtt_torchrec.data.interactions.pairs import FEATURES, Pairs
from flowtt_torchrec.data.interactions.sequences import Sequences
from flowtt_torchrec.dlrm.world import World

# A larger log is scored on this many of its users, who are the same in every run.
MOST_USERS = 4096
# Items are looked up in blocks that double from the first size to the second.
_FIRST_BLOCK, _LARGEST_BLOCK = 128, 2**14
# The most pairs of a user and an item that the MLP scores at a time.
_PAIRS = 2**15
_ITEM = FEATURES.index("item")


@torch.no_grad()
def recall_at(top: int, dlrm: DLRM, sequences: Sequences, history: int, world: World) -> float:
    """Every rank calls this, with the sharded `dlrm` in evaluation mode and out of its pipeline.

    The model was trained against negatives drawn by popularity, so an item's score is its logit plus the log of its
    popularity. A user's other items are left out, and a tie counts against the held-out one. Popular items go first,
    and a user is dropped once `top` of them have won, so most users cost only a few blocks.
    """
    device = world.device
    users = _scored_users(sequences, history)
    numbers, features = users.inputs(sequences)
    dense = dlrm.dense_arch(numbers.to(device))
    rows = dlrm.sparse_arch(features.to(device))
    counts = np.bincount(sequences.items[~sequences.held_out], minlength=len(sequences.item_rows))
    priors = torch.from_numpy(np.log1p(counts)).float().to(device)
    targets = _logits(dlrm, dense, rows) + priors[users.items]
    taken = np.sort(sequences.keys(sequences.users, sequences.items))

    ahead = np.zeros(len(users.users), np.int64)
    hopeful = np.arange(world.rank, len(ahead), world.size)
    for items in _blocks(np.argsort(-counts, kind="stable")):
        # A sharded lookup needs every rank, whether or not it has users left.
        nobody = np.zeros_like(items)
        item_features = Pairs(nobody, items, nobody, nobody).inputs(sequences)[1]
        item_rows = dlrm.sparse_arch(item_features.to(device))[:, _ITEM]
        step = max(_PAIRS // len(items), 1)
        for start in range(0, len(hopeful), step):
            own = hopeful[start : start + step]
            paired = rows[own, None].repeat(1, len(items), 1, 1)
            paired[:, :, _ITEM] = item_rows
            logits = _logits(dlrm, dense[own].repeat_interleave(len(items), dim=0), paired.flatten(0, 1))
            wins = logits.view(len(own), -1) + priors[items] >= targets[own, None]
            keys = sequences.keys(users.users[own, None], items)
            is_new = taken.take(np.searchsorted(taken, keys), mode="clip") != keys
            ahead[own] += (wins.cpu().numpy() & is_new).sum(axis=1)
        hopeful = hopeful[ahead[hopeful] < top]
    hits = torch.tensor(len(hopeful), device=device)
    dist.all_reduce(hits)
    return int(hits) / len(ahead)


def _scored_users(sequences: Sequences, history: int) -> Pairs:
    """Each with their held-out item."""
    examples = Examples(sequences, history, held_out=True)
    chosen = np.argsort(uniform(np.arange(len(examples.targets)), salt=0))[:MOST_USERS]
    return examples.pairs(2 * chosen, draw=0)[0]


def _blocks(items: np.ndarray) -> Iterator[np.ndarray]:
    size = _FIRST_BLOCK
    while len(items):
        yield items[:size]
        items = items[size:]
        size = min(2 * size, _LARGEST_BLOCK)


def _logits(dlrm: DLRM, dense: Tensor, rows: Tensor) -> Tensor:
    logits: Tensor = dlrm.over_arch(dlrm.inter_arch(dense_features=dense, sparse_features=rows))
    return logits[:, 0]
