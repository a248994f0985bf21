"""The lookup over tables that no longer change: some on the device, and some that the CPU pools meanwhile."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch, Reports
from flowtt_torchrec.ops.cuda import runtime
from flowtt_torchrec.ops.cuda.backend import CudaBackend
from flowtt_torchrec.ops.cuda.graph import REPLAY_LAUNCHES, Capacity, Graph, Launches
from flowtt_torchrec.ops.layout import Feature, Layout
from flowtt_torchrec.ops.table import Table, Tables
from flowtt_torchrec.ops.torch_backend import TorchBackend

# Up to this many ids, copying all of them to the host is quicker than first learning where the needed ones are.
FEW_IDS = 2**16
# The forms of batch whose launches are kept, at about 1 KB of host memory each.
KEPT_FORMS = 1024


class FrozenLookup:
    """Pools `tables` into an output on `device`. All kernels are compiled when it is made.

    Args:
        on_host: the tables that are in host memory although `device` is a GPU.
        reports: where a GPU's bad ids go; None for the CPU, which raises.
        capacity: batches within it are replayed as a CUDA graph, where that spares the host work.
    """

    def __init__(
        self,
        layout: Layout,
        tables: Sequence[Table],
        device: torch.device,
        reports: Reports | None,
        workspace_bytes: int,
        on_host: Collection[int] = (),
        capacity: Capacity | None = None,
    ) -> None:
        gpu, self._device, self._layout = runtime.gpu_of(device), device, layout
        on_host = on_host if gpu else range(len(tables))
        self._tables = Tables([Table() if at in on_host else each for at, each in enumerate(tables)], device, True)
        self._host = _HostTables(layout, tables, on_host, reports, workspace_bytes, device) if on_host else None
        self._kernels, self.graph, self._launches = None, None, dict[object, Launches]()
        if not (gpu and reports and self._tables.tensors):
            return
        self._gpu = gpu = gpu.for_requests()
        self._kernels = CudaBackend(gpu, layout, self._tables, reports, workspace_bytes)
        if capacity is None:
            return
        largest = capacity.empty_batch(lambda size: torch.empty(size, dtype=torch.uint8, device="meta"))
        if self._kernels.launches(largest) > REPLAY_LAUNCHES and not self._kernels.sorts(largest):
            self.graph = Graph(gpu, layout, self._tables, reports, workspace_bytes, capacity)

    def __call__(self, batch: Batch) -> Tensor:
        """The pooled output. `batch` may be on the device or on the host."""
        if self._host is None or not batch.size:
            return self._launch(batch)
        fetched = self._host.fetch(batch)
        return self._host.pool_into(self._launch(batch) if self._kernels else None, fetched())

    def _launch(self, batch: Batch) -> Tensor:
        kernels, graph = self._kernels, self.graph
        if kernels is None:
            return torch.empty(
                self._layout.output_shape(len(batch.ids), batch.size), dtype=torch.float32, device=self._device
            )
        if batch.ids.device != self._device:
            batch = batch.map(lambda tensor: tensor.to(self._device))
        ids, offsets, _, size, keys = batch
        lookups, ends = ids.numel(), offsets.numel()
        form = size, keys, ends, lookups < ends, ids.dtype, offsets.dtype
        if (kept := self._launches.get(form)) and 0 < lookups <= kept.lookups:
            return kept(batch)
        if graph and graph.capacity.holds(batch) and kernels.launches(batch) > REPLAY_LAUNCHES:
            return graph(batch)
        if not (launches := kernels.direct_launches(self._tables, batch)):
            return kernels.forward(self._tables, batch, False)[0]
        if len(self._launches) >= KEPT_FORMS:
            self._launches.clear()
        kept = self._launches[form] = Launches(self._gpu, launches, batch, self._layout.width)
        return kept(batch)


class _HostTables:
    """Pools the `chosen` tables on the CPU, into their part of the output."""

    def __init__(
        self,
        layout: Layout,
        tables: Sequence[Table],
        chosen: Collection[int],
        reports: Reports | None,
        workspace_bytes: int,
        device: torch.device,
    ) -> None:
        self._features = [feature for feature in layout.features if feature.table in chosen]
        # The others keep their numbers, under which bad ids are reported, but have no columns.
        features = [
            Feature(each.table, each.key, each.mean, each.rows, each.columns[: None if own else 0], each.hashed)
            for each in layout.features
            for own in [each.table in chosen]
        ]
        self._layout = Layout(layout.names, layout.shapes, features, layout.sequences)
        self._backend = TorchBackend(self._layout, workspace_bytes, reports)
        held = [table if place in chosen else Table() for place, table in enumerate(tables)]
        self._tables, self._device = Tables(held, torch.device("cpu"), True), device
        columns = [feature.output + column for feature in self._features for column in range(len(feature.columns))]
        self._columns = torch.tensor(columns, dtype=torch.int64, device=device)

    def fetch(self, batch: Batch) -> Callable[[], Batch]:
        """Start copying these tables' ids to the host. The result waits for them; other ids are left unset."""
        if not batch.ids.is_cuda:
            return lambda: batch
        host = batch.map(lambda tensor: torch.empty_like(tensor, device="cpu", pin_memory=True))
        few = batch.ids.numel() <= FEW_IDS
        host.offsets.copy_(batch.offsets, non_blocking=few)
        for span in [slice(None)] if few else self._spans(host):
            host.ids[span].copy_(batch.ids[span], non_blocking=True)
            if batch.weights is not None and host.weights is not None:
                host.weights[span].copy_(batch.weights[span], non_blocking=True)
        copied = torch.cuda.current_stream(batch.ids.device).record_event()
        return lambda: copied.synchronize() or host

    def _spans(self, batch: Batch) -> list[slice]:
        starts = batch.offsets[:: batch.size].tolist()
        places = {batch.keys[feature.key] for feature in self._features}
        return [slice(starts[place], starts[place + 1]) for place in places]

    def pool_into(self, out: Tensor | None, batch: Batch) -> Tensor:
        """Fill these tables' part of `out`. Without `out` they are the whole output."""
        shape = self._layout.output_shape(len(batch.ids), batch.size)
        pooled = torch.empty(shape, dtype=torch.float32, device="cpu", pin_memory=self._device.type == "cuda")
        self._backend.pool_into(pooled, self._tables, batch)
        if out is None:
            return pooled.to(self._device, non_blocking=True)
        if not self._layout.sequences:
            return out.index_copy_(1, self._columns, pooled.to(self._device, non_blocking=True))
        for span in self._spans(batch):
            out[span].copy_(pooled[span], non_blocking=True)
        return out
