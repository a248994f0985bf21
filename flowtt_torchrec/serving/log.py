"""Keeps a sample of the latest requests in host memory."""

import collections
import random
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch


class Request(NamedTuple):
    # A copy in host memory.
    batch: Batch
    arrived_on: torch.device


class RequestLog:
    """Takes every request until `roll` is called, and then one in `every`, in place of the oldest.

    A request that is taken pays for one copy on its own device; another thread brings that to the host.
    """

    def __init__(self) -> None:
        self.paused = False
        self._requests: collections.deque[Request] = collections.deque()
        self._every, self._countdown, self._random = 1, 1, random.Random(0)
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._stream: torch.cuda.Stream | None = None

    def roll(self, every: int) -> None:
        """With 0, no more requests are taken."""
        self._requests = collections.deque(self.requests(), len(self._requests))
        self._every = every
        self._draw()

    def wait(self) -> None:
        """Until the last request that was taken has left the device."""
        if self._pending:
            self._pending.result()

    def requests(self) -> list[Request]:
        self.wait()
        return list(self._requests)

    def offer(self, batch: Batch) -> None:
        self._countdown -= 1
        if self._countdown > 0 or not self._every or self.paused or not batch.size:
            return
        # The budget has room for one copy on the device.
        if self._pending and not self._pending.done():
            return
        self._draw()
        copy = batch.map(Tensor.clone)
        if batch.ids.is_cuda:
            self._pending = self._thread.submit(
                self._keep, copy, torch.cuda.current_stream(copy.ids.device).record_event()
            )
        else:
            self._requests.append(Request(copy, batch.ids.device))

    def _draw(self) -> None:
        """A fixed gap could fall in step with the traffic."""
        self._countdown = self._every + self._random.randint(-(self._every // 2), self._every // 2)

    def _keep(self, copy: Batch, copied: torch.cuda.Event) -> None:
        self._stream = self._stream or torch.cuda.Stream(copy.ids.device)
        self._stream.wait_event(copied)
        torch.cuda.set_stream(self._stream)
        self._requests.append(Request(copy.map(Tensor.cpu), copy.ids.device))
