"""Replays the lookups of frozen tables: many launches as a CUDA graph, for any batch up to a size, and few as they are.

The graph is built node by node. A stream capture would make a synchronization on any other thread fail.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch, Reports
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.backend import CudaBackend, DirectLaunch
from flowtt_torchrec.ops.cuda.runtime import BoundLaunch, Clear, Gpu, Kernel, Launch
from flowtt_torchrec.ops.cuda.tiling import THREADS, ceil_div
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.table import Tables

# A replay takes the host as long as this many launches: it also copies the batch in and the output out.
REPLAY_LAUNCHES = 4


class Capacity(NamedTuple):
    """The batches that a graph takes: those with these `keys`, and no more than this many rows and ids."""

    size: int
    lookups: int
    keys: tuple[int, ...]
    weighted: bool

    def holds(self, batch: Batch) -> bool:
        return 0 < batch.size <= self.size and batch.ids.numel() <= self.lookups and batch.keys == self.keys

    def empty_batch(self, allocate: Callable[[int], Tensor]) -> Batch:
        ids = allocate(8 * self.lookups).view(torch.int64)
        offsets = allocate(4 * ((max(self.keys) + 1) * self.size + 1)).view(torch.int32)
        weights = allocate(4 * self.lookups).view(torch.float32) if self.weighted else None
        return Batch(ids, offsets, weights, self.size, self.keys)


class _Recorder:
    """Stands in for a `Gpu`: notes launches and clears, and keeps the memory that they use."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.steps: list[Launch | Clear] = []
        self.buffers: list[Tensor] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gpu, name)

    def launch(self, kernel: Kernel, blocks: int, stream: Any, *arguments: Any) -> None:
        self.steps.append(Launch(kernel, blocks, list(map(copy.copy, arguments))))

    def bind(self, kernel: Kernel, blocks: int, *arguments: Any) -> BoundLaunch:
        return lambda stream: self.launch(kernel, blocks, stream, *arguments)

    def new_notice(self) -> None:
        """Every replay may find another count."""

    def clear(self, address: int, size: int, stream: Any) -> None:
        self.steps.append(Clear(address, size))

    def allocate(self, size: int) -> Tensor:
        self.buffers.append(self._gpu.allocate(size))
        return self.buffers[-1]


class Graph:
    """Its buffers serve one call at a time."""

    def __init__(
        self,
        gpu: Gpu,
        layout: Layout,
        tables: Tables,
        reports: Reports,
        workspace_bytes: int,
        capacity: Capacity,
    ) -> None:
        recorder, width = _Recorder(gpu), layout.width
        self._reports = reports
        self._gpu, self.capacity, self.buffers = gpu, capacity, recorder.buffers
        batch = capacity.empty_batch(recorder.allocate)
        self._out = recorder.allocate(4 * capacity.size * width).view(torch.float32).view(-1, width)
        self._backend = CudaBackend(cast(Gpu, recorder), layout, tables, reports, workspace_bytes, checks_offsets=False)
        self._backend.pool_into(self._out, tables, batch)
        # The last launch pools the dense tables, into columns of their own.
        of_cores = len(recorder.steps) - self._backend.has_dense
        self._replay = gpu.graph(recorder.steps[:of_cores], recorder.steps[of_cores:])
        weights = 0 if batch.weights is None else batch.weights.data_ptr()
        addresses = batch.ids.data_ptr(), batch.offsets.data_ptr(), weights
        to = structs.GraphInput(*addresses, max(capacity.keys) + 1, capacity.size)
        self._source = structs.describe_batch(batch)
        checks = structs.ReportsRecord(reports.address, True)
        kernel = gpu.kernel("forward/restage.cu", "restage", {"THREADS": THREADS}, THREADS)
        blocks = ceil_div(max(capacity.lookups, len(batch.offsets)), THREADS)
        self._restage = gpu.bind(kernel, blocks, self._source, checks, to)

    def __call__(self, batch: Batch) -> Tensor:
        self._source.describe(batch)
        with self._gpu.current_stream() as stream:
            self._restage(stream)
            self._replay(stream)
        return self._out[: batch.size].clone()


class Launches:
    """Those that a backend gave for `batch`. They serve one call at a time, on a batch of its form and no more ids."""

    def __init__(self, gpu: Gpu, launches: list[DirectLaunch], batch: Batch, width: int) -> None:
        self._gpu = gpu
        self._launches = launches
        self._shape = batch.size, width
        self.lookups = batch.ids.numel()
        self._batch = structs.describe_batch(batch)
        self._output = structs.Output(stride=width)
        self._bound = [launch.bind(gpu, self._batch, self._output) for launch in launches]

    def __call__(self, batch: Batch) -> Tensor:
        out = torch.empty(self._shape, dtype=torch.float32, device=self._gpu.device)
        self._batch.describe(batch)
        self._output.values = out.data_ptr()
        with self._gpu.current_stream() as stream:
            for launch in self._bound:
                launch(stream)
        return out
