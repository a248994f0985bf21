"""Keeps a sample of the latest requests in host memory."""

import collections
import random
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

    A request that is taken pays for one copy on its own device. From a GPU, that leaves on a stream of its own.
    """

    def __init__(self, device: torch.device) -> None:
        self.paused = False
        self._requests: collections.deque[Request] = collections.deque()
        self._every, self._countdown, self._random = 1, 1, random.Random(0)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def roll(self, every: int) -> None:
        """With 0, no more requests are taken."""
        self._requests = collections.deque(self._requests, max(len(self._requests), 1))
        self._every = every
        self._draw()

    def wait(self) -> None:
        """Until the last request that was taken has left the device."""
        if self._stream:
            self._stream.synchronize()

    def requests(self) -> list[Request]:
        self.wait()
        return list(self._requests)

    def offer(self, batch: Batch) -> None:
        self._countdown -= 1
        if self._countdown > 0 or not self._every or self.paused or not batch.size:
            return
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
        self._countdown = self._every + self._random.randint(-(self._every // 2), self._every // 2)

    def _to_host(self, batch: Batch) -> Batch:
        if (stream := self._stream) is None or not batch.ids.is_cuda:
            return batch

        def send(tensor: Tensor) -> Tensor:
            tensor.record_stream(stream)
            return tensor.to("cpu", non_blocking=True)

        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            return batch.map(send)
