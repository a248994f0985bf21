"""Keeps a sample of the latest requests in host memory, and says what they tell of the next ones."""

import collections
import random
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch, bags_of, has_sound_offsets, hashed_ids
from flowtt_torchrec.ops.layout import Layout, PlacedFeature

# Latency is measured on this many of the largest requests.
PROBES = 4
# An id recurs a little less often than it was seen; the difference goes to ids that were never seen.
DISCOUNT = 0.75
# Up to this many rows, a byte for each is the quickest way to test ids for membership in a set.
MEMBERSHIP_TABLE_ROWS = 2**28


class Request(NamedTuple):
    # A copy in host memory.
    batch: Batch
    arrived_on: torch.device


class RequestLog:
    """Takes every request until `roll` is called, and then one in `every`, in place of the oldest.

    A request that is taken pays for one copy on its own device. From a GPU, that leaves on a stream of its own.
    """

    def __init__(self, device: torch.device) -> None:
        self.paused, self.size = False, 0
        self._requests: collections.deque[Request] = collections.deque()
        self.every, self._countdown, self._random = 1, 1, random.Random(0)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._taking = threading.Lock()

    @property
    def is_full(self) -> bool:
        return len(self._requests) >= self.size

    def roll(self, every: int, size: int | None = None) -> None:
        """From now on, keep `size` requests, or as many as there are. With an `every` of 0, no more are taken."""
        self.size = len(self._requests) if size is None else size
        self._requests = collections.deque(self._requests, max(self.size, 1))
        self.every = every
        self._draw()

    def wait(self) -> None:
        """Until the last request that was taken has left the device."""
        if self._stream:
            self._stream.synchronize()

    def requests(self) -> list[Request]:
        self.wait()
        return [request for request in list(self._requests) if has_sound_offsets(request.batch)]

    def offer(self, batch: Batch) -> None:
        """No thread waits here: a request that meets another one being taken is passed over."""
        self._countdown -= 1
        if self._countdown <= 0 and self.every and not self.paused and batch.size and self._taking.acquire(False):
            try:
                self._take(batch)
            finally:
                self._taking.release()

    def _take(self, batch: Batch) -> None:
        # The budget has room for one copy on the device.
        if self._stream and not self._stream.query():
            return
        self._draw()
        # First, so that its pinned memory is used again: pinning more would stall the request.
        if len(self._requests) == self._requests.maxlen:
            self._requests.popleft()
        self._requests.append(Request(self._to_host(batch.map(Tensor.clone)), batch.ids.device))

    def _draw(self) -> None:
        """A fixed gap could fall in step with the traffic."""
        self._countdown = self.every + self._random.randint(-(self.every // 2), self.every // 2)

    def _to_host(self, batch: Batch) -> Batch:
        if (stream := self._stream) is None or not batch.ids.is_cuda:
            return batch

        def send(tensor: Tensor) -> Tensor:
            tensor.record_stream(stream)
            return tensor.to("cpu", non_blocking=True)

        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            return batch.map(send)


class Counts(NamedTuple):
    """The valid ids that a table was asked for, the most frequent first."""

    ids: np.ndarray
    counts: np.ndarray
    requests: int

    def missed_rows(self) -> np.ndarray:
        """The distinct rows that a request is expected to rebuild, for each size of cache from 0 to all `ids`."""
        present = -np.expm1((DISCOUNT - self.counts) / self.requests)
        return present.sum() - np.append(0, present.cumsum()) + DISCOUNT * len(self.ids) / self.requests


def _ids_of(feature: PlacedFeature, batch: Batch) -> np.ndarray:
    """A feature's ids as its table's cache knows them."""
    ids = batch.ids[bags_of(batch, feature.key)[0]]
    return (hashed_ids(ids, len(feature.rows)) if feature.hashed else ids).numpy()


def count(layout: Layout, table: int, requests: Sequence[Request]) -> Counts:
    features = layout.features_in([table])
    parts = [_ids_of(feature, batch) for batch, _ in requests for feature in features]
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
    ids, rng = batch.ids.numpy().copy(), np.random.default_rng(0)
    rows = dict.fromkeys(batch.keys, np.iinfo(ids.dtype).max)
    for feature in layout.features:
        rows[batch.keys[feature.key]] = min(rows[batch.keys[feature.key]], len(feature.rows))
    for feature in layout.features:
        own, limit = ids[bags_of(batch, feature.key)[0]], rows[batch.keys[feature.key]]
        replaced = ((own < 0) | (own >= limit)) & (not feature.hashed)
        if (seen := counts.get(feature.table)) is not None:
            kind = "table" if len(feature.rows) <= MEMBERSHIP_TABLE_ROWS else None
            replaced |= np.isin(_ids_of(feature, batch), seen.ids[seen.counts == 1], kind=kind)  # type: ignore[arg-type]
        own[replaced] = rng.integers(limit, size=replaced.sum())
    return batch._replace(ids=torch.from_numpy(ids))
