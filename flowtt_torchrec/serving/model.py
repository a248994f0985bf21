"""The frozen model: it keeps to a memory budget, and moves its tables when traffic shifts."""

import functools
import math
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.serving import traffic
from flowtt_torchrec.serving.balancer import Balancer
from flowtt_torchrec.serving.budget import plan_graph, reserved_bytes, scratch_bytes
from flowtt_torchrec.serving.collection import FrozenCollection
from flowtt_torchrec.serving.placement import Placement, describe_tables
from flowtt_torchrec.serving.timing import latencies_ms, synchronize

# The whole model is timed this often, over all samples, or for this long.
P99_CALLS, P99_SECONDS = 500, 1.0


class FrozenModel(nn.Module):
    """Called as the trained model is, from any number of threads. `placement` says where its tables are."""

    placement: Placement

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module, self.device = module.to(device).requires_grad_(False), device
        self._collections = {path: each for path, each in module.named_modules() if isinstance(each, FrozenCollection)}
        self._rebalancing = threading.Lock()
        self.eval()

    def forward(self, *arguments: Any, **named: Any) -> Any:
        named = named and {name: self._moved(value) for name, value in named.items()}
        return self.module(*map(self._moved, arguments), **named)

    def train(self, mode: bool = True) -> "FrozenModel":
        """It stays in evaluation mode."""
        return super().train(False)

    def check_ids(self) -> None:
        """Wait for the GPU and report the bad ids that have not been reported yet."""
        synchronize(self.device)
        for collection in self._collections.values():
            with collection.lock:
                if collection.tables.reports:
                    collection.tables.reports.poll()

    def rebalance(self) -> Placement:
        """Place the tables again, for the latest requests that were counted. Requests may go on meanwhile."""
        with self._rebalancing:
            self._pause_logs(True)
            try:
                self._report(self._balancer.balance(self._room))
            finally:
                self._pause_logs(False)
            if self.placement.p99_ms > self._p99_ms:
                warnings.warn(self._missed_objective(), RuntimeWarning, stacklevel=2)
            return self.placement

    def _place(
        self,
        samples: Sequence[tuple[Any, ...]],
        gpu_bytes: int,
        p99_ms: float | None,
        graph_batch_size: int | None,
        count_every: int,
    ) -> None:
        """The first placement, which also learns what the rest of the model takes in memory and time."""
        collections = list(self._collections.values())
        self._gpu_bytes, self._p99_ms = gpu_bytes, math.inf if p99_ms is None else p99_ms
        calls = [functools.partial(self, *sample) for sample in samples]
        scratch = scratch_bytes(calls, collections, self.device)
        self._pause_logs(True)
        for collection in collections:
            collection.log.roll(count_every)
        logs = [collection.log.requests() for collection in collections]
        capacities, graph_bytes = zip(*(plan_graph(each, graph_batch_size) for each in collections), strict=True)
        self._reserved = scratch + sum(graph_bytes) + reserved_bytes(self.module, collections)
        if gpu_bytes < self._reserved:
            raise ValueError(
                f"gpu_bytes={gpu_bytes:,} cannot be met: the model needs at least {self._reserved:,} bytes, with every "
                f"dense table in host memory and no cache. Of those, {scratch:,} are a request's scratch memory"
            )
        self._room = min(gpu_bytes - self._reserved, max(_free_bytes(self.device) - scratch, 0))
        self._balancer = Balancer(collections, capacities)
        tables_ms = self._balancer.balance(self._room)

        # The samples themselves never miss a cache, so they give only the time of all but the tables.
        share = (-(-P99_CALLS // len(calls)), P99_SECONDS / len(calls))
        times = [ms for call in calls for ms in latencies_ms(call, self.device, *share)]
        on_samples = self._balancer.median_ms([each.engine for each in collections], list(map(traffic.largest, logs)))
        self._other_ms = max(float(np.percentile(times, 99)) - on_samples, 0.0)
        self.check_ids()
        self._report(tables_ms)
        if self.placement.p99_ms > self._p99_ms:
            raise ValueError(self._missed_objective())
        self._pause_logs(False)

    def _report(self, tables_ms: float) -> None:
        added = sum(collection.engine.added_bytes for collection in self._collections.values())
        tables = describe_tables(self._collections)
        self.placement = Placement(tables, self._reserved + added, self._other_ms + tables_ms)

    def _missed_objective(self) -> str:
        return (
            f"p99_ms={self._p99_ms:g} cannot be met: the best placement within {self._gpu_bytes:,} bytes has a "
            f"predicted P99 of {self.placement.p99_ms:.3g} ms"
        )

    def _pause_logs(self, paused: bool) -> None:
        for collection in self._collections.values():
            with collection.lock:
                collection.log.paused = paused

    def _moved(self, value: Any) -> Any:
        """Sparse features stay where they are: tables in host memory would only have to fetch them back."""
        if isinstance(value, KeyedJaggedTensor):
            return value
        if isinstance(value, Tensor) or hasattr(value, "record_stream"):
            return value.to(self.device)
        return value


def _free_bytes(device: torch.device) -> int:
    """With a tenth to spare."""
    if device.type != "cuda":
        return 2**62
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(0.9 * (torch.cuda.mem_get_info(device)[0] + idle))
