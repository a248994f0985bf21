"""The lookup through the CUDA kernels: chooses and launches them for a batch. Nothing here waits for the device."""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtt_torchrec.ops import hot
from flowtt_torchrec.ops.batch import Batch, Reports
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.family import SORT, Family, by_family, planned_lookups, vector_of
from flowtt_torchrec.ops.cuda.grouping import Grouping, Plan
from flowtt_torchrec.ops.cuda.runtime import Gpu, Launch, check_operand
from flowtt_torchrec.ops.cuda.tiling import THREADS, WARP
from flowtt_torchrec.ops.cuda.upkeep import Upkeep
from flowtt_torchrec.ops.cuda.wave import ADDRESSES, Wave
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.table import Tables
from flowtt_torchrec.ops.torch_backend import TorchBackend

# The values of CORE_FORMAT in csrc/cores.cuh.
CORE_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
# Grouping by bitmap and the forward kernel, with their clear.
GROUPED_LAUNCHES = 6


class Addresses:
    """Keeps track of where the tables are. Unless they stay, their tensors may be replaced or moved between calls."""

    def __init__(self, gpu: Gpu, layout: Layout) -> None:
        self._gpu, self._layout = gpu, layout
        self._listed: list[int] = []
        self._by_table = np.zeros(len(layout.shapes), ADDRESSES)
        self._staying: Callable[[], Tables | None] = lambda: None
        self._storages: list[weakref.ref[object]] = []
        self._freed: list[object] = []

    def locate(self, tables: Tables) -> np.ndarray:
        """The `ADDRESSES` of each table; the same array for as long as they stay."""
        if tables is self._staying():
            return self._by_table
        listed = list(map(Tensor.data_ptr, tables.tensors))
        if listed != self._listed or self._freed:
            self._check(tables)
            self._by_table = np.array(
                [
                    (
                        [core.data_ptr() for core in cores] or [0] * 3,
                        *(0 if part is None else part.data_ptr() for part in parts),
                    )
                    for cores, *parts in tables.each
                ],
                ADDRESSES,
            )
            self._listed, self._freed = listed, []
            self._storages = [weakref.ref(each.untyped_storage(), self._freed.append) for each in tables.tensors]
        self._staying = weakref.ref(tables) if tables.stays else lambda: None
        return self._by_table

    def _check(self, tables: Tables) -> None:
        """Kernels take raw addresses. A frozen model has made its own tensors, so only the others are checked."""
        for place, shape in () if tables.frozen else self._layout.tt_shapes.items():
            name, (cores, order, *_, weight, index) = self._layout.names[place], tables.each[place]
            for k, (core, size) in enumerate(zip(cores, shape.core_shapes, strict=True)):
                check_operand(core, self._gpu, what := f"table {name!r}: core {k}")
                if core.shape != size:
                    raise RuntimeError(f"{what} must have the shape {size}, got {tuple(core.shape)}")
            found = order is not None and (order.dtype, order.shape, order.stride(), order.device)
            if found and found != (torch.int32, (shape.rows,), (1,), self._gpu.device):
                raise ValueError(f"table {name!r}: an order must be {shape.rows} contiguous int32 on {tables.device}")
            if slots := self._layout.hot_rows[place]:
                check_operand(weight, self._gpu, what := f"table {name!r}: its hot weight")  # type: ignore[arg-type]
                expected = (slots, shape.dim), (hot.index_words(slots),), torch.int64, self._gpu.device
                if (weight.shape, index.shape, index.dtype, index.device) != expected:  # type: ignore[union-attr]
                    raise RuntimeError(f"{what} must have the shape {expected[0]}, and an index that fits it")


def _hashes(layout: Layout, tables: list[int]) -> int:
    return int(any(feature.hashed for feature in layout.features_in(tables)))


class CudaBackend:
    """Serves the tables that are present in `tables`, and leaves the rest of the output unwritten.

    Without `checks_offsets`, a batch may have ids to spare, as that of a CUDA graph does.
    """

    def __init__(
        self,
        gpu: Gpu,
        layout: Layout,
        tables: Tables,
        reports: Reports,
        workspace_bytes: int,
        allow_tf32: bool = False,
        checks_offsets: bool = True,
    ) -> None:
        self._gpu, self._layout, self._reports, self._workspace_bytes = gpu, layout, reports, workspace_bytes
        self._addresses, self._checks_offsets = Addresses(gpu, layout), checks_offsets
        self.locate = self._addresses.locate
        self._upkeeps: dict[tuple[int, ...], Upkeep] = {}
        self._last_plans: tuple[object, list[Plan]] = None, []
        self.families = []
        for members in by_family(layout, [place for place, table in enumerate(tables.each) if table.cores]):
            variant = {
                "TF32_PRODUCTS": int(allow_tf32),
                "CACHED": int(any(tables.each[place].cells is not None for place in members)),
                "HASHED": _hashes(layout, members),
                "HOT": int(any(place in layout.hot_place for place in members)),
                "CORE_FORMAT": CORE_FORMATS[tables.each[members[0]].cores[0].dtype] if tables.frozen else 0,
            }
            self.families.append(Family(gpu, layout, members, workspace_bytes, variant))
            if tables.frozen:
                self.families[-1].compile_inference()

        dense = [place for place, table in enumerate(tables.each) if table.is_present and not table.cores]
        dense = [place for place in dense if layout.features_of[place]]
        self._dense, self.has_dense = Wave(gpu, layout, dense) if dense else None, bool(dense)
        if dense:
            vector = vector_of(layout, layout.features_in(dense))
            constants = {"THREADS": THREADS, "VECTOR": vector, "HASHED": _hashes(layout, dense)}
            self._gather = gpu.kernel("gather.cu", "gather_rows" if layout.sequences else "gather", constants)
            lanes = max(layout.shapes[place].dim for place in dense) // vector
            self._bags_per_block = THREADS // min(1 << (lanes - 1).bit_length(), WARP)

    def group(self, tables: Tables, batch: Batch) -> list[Grouping] | None:
        groupings = self._plan(batch, self.families) if batch.ids.numel() and batch.size else []
        if not self._can_keep(groupings):
            return None
        call, addresses = self._checking_call(batch, batch.ids), self.locate(tables)
        with self._gpu.current_stream() as stream:
            for grouping in groupings:
                grouping.prepare(call, batch, addresses, stream)
        return groupings

    def upkeep(self, tables: Tables, batch: Batch, chosen: tuple[int, ...], skipped: Tensor | None = None) -> None:
        if chosen not in self._upkeeps:
            self._upkeeps[chosen] = Upkeep(self._gpu, self._layout, chosen)
        self._upkeeps[chosen](batch, self.locate(tables), skipped)

    def forward(
        self, tables: Tables, batch: Batch, trains: bool, grouping: list[Grouping] | None = None
    ) -> tuple[Tensor, list[Grouping]]:
        if not tables.frozen:  # A frozen model polls for its requests, and not for its own timings.
            self._reports.poll()
        shape = self._layout.output_shape(batch.ids.numel(), batch.size)
        out = torch.empty(shape, dtype=torch.float32, device=tables.device)
        return out, self.pool_into(out, tables, batch, trains, grouping)

    def pool_into(
        self, out: Tensor, tables: Tables, batch: Batch, trains: bool = False, ahead: list[Grouping] | None = None
    ) -> list[Grouping]:
        call = self._checking_call(batch, out)
        if not batch.ids.numel() or not batch.size:
            out.zero_()
            if call.checked_bags:
                with self._gpu.current_stream() as stream:
                    kernel = self._gpu.kernel("restage.cu", "check_batch", {})
                    self._gpu.launch(kernel, -(-call.checked_bags // THREADS), THREADS, call, stream)
            return []
        direct = [None if trains or ahead else family.direct_kernel(batch) for family in self.families]
        grouped = [family for family, kernel in zip(self.families, direct, strict=True) if kernel is None]
        groupings = ahead or self._plan(batch, grouped)
        addresses = self.locate(tables)
        with self._gpu.current_stream() as stream:
            self._pool(call, batch, addresses, direct, groupings, trains, stream)
        return groupings

    def core_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: list[Grouping] | None) -> Tensor:
        if torch.are_deterministic_algorithms_enabled():
            return self._repeatable().core_gradient(tables, batch, grad, None)
        return self._gradient("backward", self._layout.gradient_size, self.locate(tables), batch, grad, grouping)

    def can_step(self, groupings: list[Grouping]) -> bool:
        """Whether `step_used_parts` can take `groupings`: it must meet each slice in one launch."""
        return not torch.are_deterministic_algorithms_enabled() and not any(each.span.first for each in groupings)

    def step_used_parts(
        self,
        tables: Tables,
        batch: Batch,
        grad: Tensor,
        groupings: list[Grouping],
        rates: tuple[int, int],
        skipped: Tensor,
    ) -> Tensor:
        """Step the used slices and hot rows, and return the flat gradient's start, which has the outer cores.

        Args:
            rates: the addresses of the middle cores' rates, and of the hot rows' or 0.
            skipped: int32, with an entry for each table. It becomes nonzero for a table whose part of `grad` is not
                finite, which is then not stepped, and 0 for the others.
        """
        skipped.zero_()
        size = self._layout.outer_gradient_size
        if not batch.ids.numel() or not batch.size:
            return grad.new_zeros(size)
        grad = self._without_skipped_tables(batch, grad, skipped)
        return self._gradient("backward", size, self.locate(tables), batch, grad, groupings, rates)

    @functools.cached_property
    def _table_of_column(self) -> Tensor:
        tables = [feature.table for feature in self._layout.features for _ in feature.columns]
        return torch.tensor(tables, dtype=torch.int64, device=self._gpu.device)

    def _without_skipped_tables(self, batch: Batch, grad: Tensor, skipped: Tensor) -> Tensor:
        """Fill in `skipped`, and return `grad` with zeros for those tables."""
        features = self._layout.features
        if self._layout.sequences:
            positions = torch.arange(len(grad), device=grad.device)
            starts = batch.offsets[:: batch.size]
            table_of = torch.zeros_like(positions)
            for feature in features:
                key = batch.keys[feature.key]
                table_of.masked_fill_((positions >= starts[key]) & (positions < starts[key + 1]), feature.table)
            skipped.index_add_(0, table_of, grad.isfinite().all(1).logical_not().int())
            return grad.masked_fill(skipped[table_of, None] > 0, 0)
        table_of = self._table_of_column
        skipped.index_add_(0, table_of, grad.isfinite().all(0).logical_not().int())
        return grad.masked_fill(skipped[table_of] > 0, 0)

    def weight_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: list[Grouping] | None) -> Tensor:
        if torch.are_deterministic_algorithms_enabled():
            return self._repeatable().weight_gradient(tables, batch, grad, None)
        return self._gradient("weight_gradient", len(batch.ids), self.locate(tables), batch, grad, grouping)

    def check_ids(self) -> None:
        self._gpu.synchronize()
        self._reports.poll()

    def launches(self, batch: Batch) -> int:
        """About as many as a call without gradients makes."""
        direct = sum(family.direct_kernel(batch) is not None for family in self.families)
        return direct + (len(self.families) - direct) * GROUPED_LAUNCHES + self.has_dense

    def direct_launches(self, tables: Tables, batch: Batch) -> list[Launch]:
        """Those of a pooled call without gradients, if it needs no grouping. Each is still to be given the output."""
        kernels = [family.direct_kernel(batch) for family in self.families]
        if not all(kernels) or self._layout.sequences or not batch.ids.numel() or not batch.size:
            return []
        call = self._checking_call(batch, batch.ids)
        call.pooled_stride = self._layout.width
        launches = self._ungrouped(call, batch, self.locate(tables), kernels)
        return [launch._replace(argument=structs.Call.from_buffer_copy(call)) for launch in launches]

    def sorts(self, batch: Batch) -> bool:
        """Whether a call without gradients uses PyTorch's sort."""
        return any(family.direct_kernel(batch) is None and family.method(batch) == SORT for family in self.families)

    def _pool(
        self,
        call: structs.Call,
        batch: Batch,
        addresses: np.ndarray,
        direct: list[str | None],
        groupings: list[Grouping],
        trains: bool,
        stream: Any,
    ) -> None:
        self._launch("forward", call, batch, addresses, groupings, stream, trains)
        for launch in self._ungrouped(call, batch, addresses, direct):
            self._gpu.launch(*launch, stream)

    def _ungrouped(
        self, call: structs.Call, batch: Batch, addresses: np.ndarray, direct: list[str | None]
    ) -> Iterator[Launch]:
        """The launches of the `direct` kernels, and last that of the dense tables. Each changes `call`."""
        for family, kernel in zip(self.families, direct, strict=True):
            if kernel:
                yield family.direct_launch(kernel, call, batch, addresses)
                call.checked_bags = 0
        if self._dense:
            self._dense.describe(call, batch, addresses)
            bags = -(-batch.ids.numel() // call.num_features) if self._layout.sequences else batch.size
            yield Launch(self._gather, call.num_features * -(-bags // self._bags_per_block), THREADS, call)

    def _gradient(
        self,
        kernel: str,
        size: int,
        addresses: np.ndarray,
        batch: Batch,
        grad: Tensor,
        groupings: list[Grouping] | None,
        rates: tuple[int, int] = (0, 0),
    ) -> Tensor:
        gradient = grad.new_zeros(size)
        if not batch.ids.numel() or not batch.size:
            return gradient
        grad = self._aligned(grad)
        call = structs.describe(batch, grad)
        call.gradient, (call.rates, call.hot_rates) = gradient.data_ptr(), rates
        with self._gpu.current_stream() as stream:
            self._launch(kernel, call, batch, addresses, groupings or self._plan(batch, self.families), stream, True)
        return gradient

    def _launch(
        self,
        kernel: str,
        call: structs.Call,
        batch: Batch,
        addresses: np.ndarray,
        groupings: list[Grouping],
        stream: Any,
        trains: bool,
    ) -> None:
        """Group each span, unless that is done, and run one of the fused kernels on it."""
        # Backward builds the groupings again unless they fit the workspace together.
        keep = trains and self._can_keep(groupings)
        for grouping in groupings:
            grouping.prepare(call, batch, addresses, stream)
            grouping.launch(kernel, call, stream)
            if not keep:
                grouping.memory = None

    def _can_keep(self, groupings: list[Grouping]) -> bool:
        return bool(groupings) and sum(each.size for each in groupings) <= self.families[0].grouping_bytes

    def _checking_call(self, batch: Batch, pooled: Tensor) -> structs.Call:
        """A call whose first kernel reports bad ids and offsets."""
        call = structs.describe(batch, pooled)
        call.reports = self._reports.address
        call.checked_bags = batch.offsets.numel() - 1 if self._checks_offsets else 0
        return call

    def _plan(self, batch: Batch, families: list[Family]) -> list[Grouping]:
        if (form := (planned_lookups(batch), batch.keys, families)) != (last := self._last_plans)[0]:
            plans = [Plan(family, span, batch) for family in families for span in family.spans(batch)]
            last = self._last_plans = form, plans
        return list(map(Grouping, last[1]))

    def _repeatable(self) -> TorchBackend:
        """The backward kernels add with atomics, in whatever order blocks arrive."""
        warnings.warn(
            "deterministic algorithms are on, so TT gradients come from PyTorch operators, which are far slower than "
            "the CUDA kernels and wait for the GPU",
            RuntimeWarning,
            stacklevel=1,
        )
        # Forward has reported what is wrong with the batch, so nobody reads these reports.
        return TorchBackend(self._layout, self._workspace_bytes, Reports(self._layout, "warn"))

    def _aligned(self, grad: Tensor) -> Tensor:
        """`grad` with rows that are aligned as those of the output are."""
        if grad.stride(1) == 1 and grad.data_ptr() % 16 == 0 and (grad.stride(0) - self._layout.width) % 4 == 0:
            return grad
        return grad.clone(memory_format=torch.contiguous_format)
