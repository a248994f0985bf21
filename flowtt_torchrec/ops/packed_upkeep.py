"""Counts a batch for packed hot rows, and admits the frequent rows that missed. csrc/hot/upkeep.cu does the same.

The result depends only on how often each row occurs, and not on the order of the ids. So it is the same however a batch
is split over ranks. The work follows the batch, and never the number of slots.
"""

import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import hashed_ids
from flowtt_torchrec.ops.packed import MAX_COUNT, MAX_TAG, WAYS, Index, at

# Of a table with more ids than this in a batch, only a window of the buckets takes part, which has about as many.
SAMPLE = 16_384
# 2^32 over the golden ratio. Its multiples spread a window evenly, so that a run of ids has only its share in it.
SPREAD = 0x9E3779B9
# Each bucket's counts are halved once while this many ids for each bucket are counted.
HALF_LIFE = 32 * WAYS
# A nomination is a priority, a tag, a count and a draw. The highest in a bucket wins.
PRIORITY_BITS, FIELD_BITS, DRAW_BITS = 19, 15, 14
# The kernels take the above from here, as macros.
CONSTANTS = {
    "SAMPLE": SAMPLE,
    "SPREAD": SPREAD,
    "HALF_LIFE": HALF_LIFE,
    "PRIORITY_BITS": PRIORITY_BITS,
    "FIELD_BITS": FIELD_BITS,
    "DRAW_BITS": DRAW_BITS,
}


def window_size(buckets: int, lookups: int) -> int:
    return buckets if lookups <= SAMPLE else max(buckets * SAMPLE // lookups, 1)


def upkeep(index: Index, rows: Tensor, lookups: int) -> None:
    """`rows` are those of the valid ones among the table's `lookups` ids in a batch."""
    clock = int(index.clock)
    total = len(index.tags)
    window = window_size(total, lookups)
    later = clock + min(lookups, SAMPLE, HALF_LIFE * window)
    aging = torch.arange(clock // HALF_LIFE, later // HALF_LIFE, device=rows.device) % total
    index.set_counts(aging, index.counts_at(aging) >> 1)

    if window < total:
        places = index.place_of(rows)[0] * SPREAD + hashed_ids(index.clock, 2**32) & 2**32 - 1
        rows = rows[places < 2**32 * window // total]
    rows, votes = rows.unique(return_counts=True)
    votes.clamp_(max=MAX_COUNT)
    buckets, tags = index.place_of(rows)
    found, slots = index.ways_with(buckets, tags)
    hits = at(slots[found])
    index.set_counts(hits, (index.counts_at(hits) + votes[found]).clamp_(max=MAX_COUNT))

    missed = ~found
    hashes = hashed_ids(rows[missed] + hashed_ids(index.clock, 2**62), 2**62)
    _admit(index, buckets[missed], _nominations(hashes, tags[missed], votes[missed]))
    index.clock.fill_(later)


def _nominations(hashes: Tensor, tags: Tensor, votes: Tensor) -> Tensor:
    """The least of `random / votes` wins, so a row's chance grows with its votes."""
    top = 2**PRIORITY_BITS - 1
    priorities = top - (hashes >> DRAW_BITS & top) // votes
    return ((priorities << FIELD_BITS | tags) << FIELD_BITS | votes) << DRAW_BITS | hashes & 2**DRAW_BITS - 1


def _admit(index: Index, buckets: Tensor, nominations: Tensor) -> None:
    """Each bucket's winner takes an empty slot, or the least used one with the probability (votes / (count + 1))^2."""
    buckets, own = buckets.unique(return_inverse=True)
    winners = torch.zeros_like(buckets).scatter_reduce_(0, own, nominations, "amax")
    draws = winners & 2**DRAW_BITS - 1
    votes = winners >> DRAW_BITS & MAX_COUNT
    tags = winners >> DRAW_BITS + FIELD_BITS & MAX_TAG
    held = index.tags[buckets]
    least, ways = torch.where(held > 0, index.counts_at(buckets) + 1, 0).min(1)
    admitted = (2 * draws + 1) * least**2 < 2 ** (DRAW_BITS + 1) * votes**2
    # Another process that shares the index may have admitted the winner meanwhile.
    admitted &= (held != tags[:, None]).all(1)
    taken = buckets[admitted], ways[admitted]
    index.tags[taken] = tags[admitted].short()
    index.scales[taken] = 0
    index.set_counts(taken, votes[admitted])
