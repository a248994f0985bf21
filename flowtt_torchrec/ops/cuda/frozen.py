"""Pools stored tables through the kernels. The tables never move, so a call does little but launch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtt_torchrec.ops.bad_ids import BadIdReports
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.family import Family, by_family, vector_of
from flowtt_torchrec.ops.cuda.grouping import Grouping
from flowtt_torchrec.ops.cuda.runtime import Gpu
from flowtt_torchrec.ops.cuda.tiling import THREADS, WARP
from flowtt_torchrec.ops.cuda.wave import Wave
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.stored import StoredTable
from flowtt_torchrec.tt.shape import NUM_CORES

# The values of CORE_FORMAT in csrc/cores.cuh.
CORE_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
# Grouping by bitmap and the forward kernel, with their two clears.
GROUPED_LAUNCHES = 7


class FrozenKernels:
    """Fills the output columns of `tables`, which may be only some of the layout's. All kernels are compiled here."""

    def __init__(
        self, gpu: Gpu, layout: Layout, tables: Mapping[int, StoredTable], reports: BadIdReports, workspace_bytes: int
    ) -> None:
        self._gpu, self._tables, self._reports = gpu, tables, reports
        orders = [tables[table].order if table in tables else None for table in range(len(layout.shapes))]
        self._orders = orders if any(order is not None for order in orders) else ()
        self._addresses = [0] * len(layout.core_shapes)
        for table, stored in tables.items():
            for k, core in enumerate(stored.cores):
                self._addresses[NUM_CORES * table + k] = core.data_ptr()
        self._caches: dict[Wave, Tensor] = {}

        self._families = []
        for members in by_family(layout, [table for table in tables if tables[table].cores]):
            variant = {
                "CACHED": int(any(tables[table].cells is not None for table in members)),
                "CORE_FORMAT": CORE_FORMATS[tables[members[0]].cores[0].dtype],
            }
            self._families.append(Family(gpu, layout, members, workspace_bytes, variant))
            self._families[-1].compile_inference()

        dense = [table for table in tables if not tables[table].cores and layout.features_of[table]]
        self._dense = Wave(gpu, layout, dense) if dense else None
        if dense:
            vector = vector_of(layout, dense)
            self._gather = gpu.kernel("gather.cu", "gather", {"THREADS": THREADS, "VECTOR": vector})
            lanes = max(layout.shapes[table].dim for table in dense) // vector
            self._bags_per_block = THREADS // min(1 << (lanes - 1).bit_length(), WARP)

    def launches(self, batch: Batch) -> int:
        """About as many as a call makes."""
        direct = sum(family.direct_kernel(batch) is not None for family in self._families)
        return direct + (len(self._families) - direct) * GROUPED_LAUNCHES + (self._dense is not None)

    def sorts(self, batch: Batch) -> bool:
        """Whether a call uses PyTorch's sort."""
        return any(family.direct_kernel(batch) is None and family.spans(batch)[0].sorts for family in self._families)

    def __call__(self, batch: Batch, out: Tensor) -> None:
        """`batch` has at least one id and one bag."""
        if self._orders:
            batch = batch._replace(orders=self._orders)
        call = structs.describe(batch, out)
        call.bad_ids = self._reports.address
        with self._gpu.current_stream() as stream:
            for family in self._families:
                self._pool(family, call, batch, stream)
            if self._dense:
                self._describe(self._dense, call, batch)
                blocks = call.num_features * math.ceil(batch.size / self._bags_per_block)
                self._gpu.launch(self._gather, blocks, THREADS, call, stream)

    def _pool(self, family: Family, call: structs.Call, batch: Batch, stream: Any) -> None:
        if kernel := family.direct_kernel(batch):
            self._describe(family.whole, call, batch)
            family.launch_direct(kernel, call, stream)
            return
        for span in family.spans(batch):
            self._describe(span.wave, call, batch)
            grouping = Grouping(family, span, batch)
            grouping.prepare(call, stream)
            grouping.launch("forward", call, stream)

    def _describe(self, wave: Wave, call: structs.Call, batch: Batch) -> None:
        if wave not in self._caches:
            wave.locate(self._addresses)
            self._caches[wave] = self._gpu.upload(_cache_records([self._tables[table] for table in wave.tables]))
        wave.describe(call, batch)
        call.caches = self._caches[wave].data_ptr()


def _cache_records(tables: Sequence[StoredTable]) -> bytes:
    parts = [part for table in tables for part in (table.cells, table.rows)]
    return np.array([0 if part is None else part.data_ptr() for part in parts], np.uint64).tobytes()
