"""Tables that the CPU pools, while the GPU works on the others."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from flowtt_torchrec.ops.bad_ids import BadIdReports
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.frozen_torch import FrozenTorch
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.stored import StoredTable

# Up to this many ids, copying all of them to the host is quicker than first learning where the needed ones are.
FEW_IDS = 2**16


class HostTables:
    def __init__(
        self, layout: Layout, tables: Mapping[int, StoredTable], reports: BadIdReports | None, device: torch.device
    ) -> None:
        self._pool = FrozenTorch(layout, tables, reports)
        columns = [feature.output + column for feature in self._pool.features for column in feature.columns]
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
        places = {batch.keys[feature.key] for feature in self._pool.features}
        return [slice(starts[place], starts[place + 1]) for place in places]

    def pool_into(self, out: Tensor, batch: Batch) -> None:
        """All features go to the device in one transfer."""
        merged = torch.empty(batch.size, len(self._columns), dtype=out.dtype, device="cpu", pin_memory=out.is_cuda)
        torch.cat(self._pool(batch), dim=1, out=merged)
        out.index_copy_(1, self._columns, merged.to(out.device, non_blocking=True))
