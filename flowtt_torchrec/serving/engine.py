"""Serves a collection's batches with each table in one fixed form."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda.frozen import FrozenKernels
from flowtt_torchrec.ops.cuda.graph import REPLAY_LAUNCHES, Capacity, Graph
from flowtt_torchrec.ops.cuda.runtime import Gpu
from flowtt_torchrec.ops.stored import StoredTable
from flowtt_torchrec.serving.host import HostTables
from flowtt_torchrec.serving.tables import HOST, Form, FrozenTables, allocation_bytes


class Engine:
    """It never changes, so a request that has started on it is untouched by a rebalance."""

    def __init__(
        self,
        tables: FrozenTables,
        forms: Sequence[Form],
        stored: Sequence[StoredTable],
        capacity: Capacity | None = None,
    ) -> None:
        """With a `capacity`, batches within it are replayed as a CUDA graph where that spares the host work."""
        self.forms, self.stored = forms, stored
        self.added_bytes = sum(tables.bytes_of(table, form) for table, form in enumerate(forms))
        gpu, layout, reports = tables.gpu, tables.layout, tables.reports
        self._device, self._width = tables.device, layout.width
        on_gpu = {table: stored[table] for table, form in enumerate(forms) if gpu and form.kind != HOST}
        on_host = {table: stored[table] for table in range(len(forms)) if table not in on_gpu}
        self._host = HostTables(layout, on_host, reports, tables.device) if on_host else None
        self._kernels, self._graph, self.graph_bytes = None, None, 0
        if not (gpu and reports and on_gpu):
            return

        def kernels_on(gpu: Gpu) -> FrozenKernels:
            return FrozenKernels(gpu, layout, on_gpu, reports, tables.workspace_bytes)

        self._kernels = kernels_on(gpu)
        if capacity is None:
            return
        largest = capacity.empty_batch(lambda size: torch.empty(size, dtype=torch.uint8, device="meta"))
        if self._kernels.launches(largest) > REPLAY_LAUNCHES and not self._kernels.sorts(largest):
            self._graph = Graph(gpu, kernels_on, capacity, layout.width)
            self.graph_bytes = sum(allocation_bytes(len(buffer)) for buffer in self._graph.buffers)

    def __call__(self, batch: Batch) -> Tensor:
        """`batch` may be on the device or on the host."""
        if not batch.size or not batch.ids.numel():
            return torch.zeros(batch.size, self._width, dtype=torch.float32, device=self._device)
        if self._host is None:
            return self._launch(batch)
        on_host = self._host.fetch(batch)
        out = self._launch(batch)
        self._host.pool_into(out, on_host())
        return out

    def _launch(self, batch: Batch) -> Tensor:
        kernels, graph = self._kernels, self._graph
        if kernels and batch.ids.device != self._device:
            batch = batch.map(lambda tensor: tensor.to(self._device))
        if kernels and graph and graph.capacity.holds(batch) and kernels.launches(batch) > REPLAY_LAUNCHES:
            return graph(batch)
        out = torch.empty(batch.size, self._width, dtype=torch.float32, device=self._device)
        if kernels:
            kernels(batch, out)
        return out
