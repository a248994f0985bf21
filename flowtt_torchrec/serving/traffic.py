"""What a sample of requests says about the next ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from flowtt_torchrec.ops.batch import Batch, bags_of
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.serving.log import Request

# Latency is measured on this many of the largest requests.
PROBES = 4
# An id recurs a little less often than it was seen; the difference goes to ids that were never seen.
DISCOUNT = 0.75
# Up to this many rows, a byte for each is the quickest way to test ids for membership in a set.
MEMBERSHIP_TABLE_ROWS = 2**28


class Counts(NamedTuple):
    """The valid ids that a table was asked for, the most frequent first."""

    ids: np.ndarray
    counts: np.ndarray
    requests: int

    def missed_rows(self) -> np.ndarray:
        """The distinct rows that a request is expected to rebuild, for each size of cache from 0 to all `ids`."""
        present = -np.expm1((DISCOUNT - self.counts) / self.requests)
        return present.sum() - np.append(0, present.cumsum()) + DISCOUNT * len(self.ids) / self.requests


def count(layout: Layout, table: int, requests: Sequence[Request]) -> Counts:
    keys = [layout.features[index].key for index in layout.features_of[table]]
    parts = [batch.ids[bags_of(batch, key)[0]].numpy() for batch, _ in requests for key in keys]
    ids, counts = np.unique(np.concatenate([np.empty(0, np.int64), *parts]), return_counts=True)
    valid = np.flatnonzero((ids >= 0) & (ids < layout.shapes[table].rows))
    order = valid[np.argsort(-counts[valid], kind="stable")]
    return Counts(ids[order], counts[order], max(len(requests), 1))


def largest(requests: Sequence[Request]) -> list[Request]:
    return sorted(requests, key=lambda request: request.batch.ids.numel())[-PROBES:]


def as_if_new(layout: Layout, batch: Batch, counts: dict[int, Counts]) -> Batch:
    """`batch` with random ids in place of the bad ones, and of those that the whole sample holds only once.

    A cache that was filled from the sample would never miss on it. A new request has about that share of new ids.
    """
    ids, random = batch.ids.numpy().copy(), np.random.default_rng(0)
    rows = dict.fromkeys(batch.keys, np.iinfo(ids.dtype).max)
    for feature in layout.features:
        rows[batch.keys[feature.key]] = min(rows[batch.keys[feature.key]], len(feature.rows))
    for feature in layout.features:
        own, limit = ids[bags_of(batch, feature.key)[0]], rows[batch.keys[feature.key]]
        replaced = (own < 0) | (own >= limit)
        if (seen := counts.get(feature.table)) is not None:
            kind = "table" if len(feature.rows) <= MEMBERSHIP_TABLE_ROWS else None
            replaced |= np.isin(own, seen.ids[seen.counts == 1], kind=kind)  # type: ignore[arg-type]
        own[replaced] = random.integers(limit, size=replaced.sum())
    return batch._replace(ids=torch.from_numpy(ids))
