"""The lookup through the CUDA kernels: chooses and launches them for a batch. Nothing here waits for the device."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowtt_torchrec.ops.batch import Batch, Reports
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.addresses import Locator
from flowtt_torchrec.ops.cuda.family import SORT, Family, by_family, planned_lookups
from flowtt_torchrec.ops.cuda.kernels import vector_of
from flowtt_torchrec.ops.cuda.pipeline import Grouping, Pipeline
from flowtt_torchrec.ops.cuda.plan import plan_batch
from flowtt_torchrec.ops.cuda.runtime import BoundLaunch, Gpu, Kernel
from flowtt_torchrec.ops.cuda.tiling import THREADS, WARP, ceil_div, team_lanes
from flowtt_torchrec.ops.cuda.wave import Described, Wave
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.table import Tables
from flowtt_torchrec.ops.torch_backend import TorchBackend

# The values of CORE_FORMAT in csrc/common/cores.cuh.
CORE_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
# Grouping by bitmap and one round of the forward stages, with their clear.
GROUPED_LAUNCHES = 10
# The sum of row gradients numbers the vectors of the output's gradient in 32 bits.
MAX_GRADIENT_VECTORS = 2**32 - 2**12
# Stepping in the kernels first reads the whole gradient of the output, to see that it is finite. A flat gradient moves
# about this many times its own size instead, and its extra launches take as long as the second number of floats.
FLAT_GRADIENT_TRAFFIC, FLAT_GRADIENT_FIXED_FLOATS = 7, 2**25
# Listing the tensors of this many tables takes the host longer than describing them to the device twice.
SLOWLY_LISTED_TABLES = 16
# The forms of batch whose plans are kept.
KEPT_PLANS = 16
# For a batch whose ids and offsets another kernel checks.
_NO_REPORTS = structs.ReportsRecord()


class _Pipelines(NamedTuple):
    """One for each span of a batch. If they `fit_together`, their groupings can last until the backward pass."""

    each: list[Pipeline]
    fit_together: bool

    def new_groupings(self) -> list[Grouping]:
        return list(map(Grouping, self.each))


class _Output:
    """Allocates a call's output when it is first asked for. By then the device is busy grouping."""

    def __init__(self, layout: Layout, batch: Batch) -> None:
        self._layout = layout
        self._batch = batch
        self._values: Tensor | None = None

    def __call__(self) -> Tensor:
        if self._values is None:
            ids = self._batch.ids
            shape = self._layout.output_shape(ids.numel(), self._batch.size)
            self._values = torch.empty(shape, dtype=torch.float32, device=ids.device)
        return self._values


class DirectLaunch(NamedTuple):
    """A kernel that needs no grouping, for batches of one form."""

    kernel: Kernel
    blocks: int
    wave: Described
    reports: structs.ReportsRecord

    def bind(self, gpu: Gpu, batch: structs.BatchRecord, output: structs.Output) -> BoundLaunch:
        """The result is valid for as long as this object is held."""
        return gpu.bind(self.kernel, self.blocks, self.wave.record, batch, self.reports, output)


class _DenseTables:
    """The uncompressed tables of a frozen model."""

    def __init__(self, gpu: Gpu, layout: Layout, tables: list[int]) -> None:
        self.wave = Wave(gpu, layout, tables)
        self._sequences = layout.sequences
        features = layout.features_in(tables)
        vector = vector_of(layout, features)
        constants = {"THREADS": THREADS, "VECTOR": vector, "HASHED": int(any(each.hashed for each in features))}
        self.kernel = gpu.kernel(
            "forward/gather.cu", "gather_rows" if layout.sequences else "gather", constants, THREADS
        )
        widest = max(layout.shapes[place].dim for place in tables)
        self._bags_per_block = THREADS // team_lanes(widest, vector, WARP)

    def blocks(self, batch: Batch) -> int:
        features = self.wave.num_features
        bags = ceil_div(batch.ids.numel(), features) if self._sequences else batch.size
        return features * ceil_div(bags, self._bags_per_block)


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
        checks_offsets: bool = True,
    ) -> None:
        self._gpu = gpu
        self._layout = layout
        self._reports = reports
        self._workspace_bytes = workspace_bytes
        self._all_checks = structs.ReportsRecord(reports.address, checks_offsets)
        self._id_checks = structs.ReportsRecord(reports.address, False)
        self.locate = Locator(gpu, layout, tables.in_operator)
        self._pipelines: dict[object, _Pipelines] = {}
        self.families = []
        for members in by_family(layout, [place for place, table in enumerate(tables.each) if table.cores]):
            cached = any(tables.each[place].cells is not None for place in members)
            core_format = CORE_FORMATS[tables.each[members[0]].cores[0].dtype] if tables.frozen else 0
            self.families.append(Family(gpu, layout, members, workspace_bytes, cached, core_format))
            if tables.frozen:
                self.families[-1].compile_inference()
        vector = min((family.plain_kernels.summing.vector for family in self.families), default=1)
        self._max_gradient_floats = MAX_GRADIENT_VECTORS * vector

        dense = [place for place, table in enumerate(tables.each) if table.is_present and not table.cores]
        dense = [place for place in dense if layout.features_of[place]]
        self._dense = _DenseTables(gpu, layout, dense) if dense else None
        self.has_dense = bool(dense)

    def group(self, tables: Tables, batch: Batch) -> list[Grouping] | None:
        if _is_empty(batch):
            return None
        pipelines = self._pipelines_for(batch, self.families)
        if not pipelines.fit_together:
            return None
        groupings = pipelines.new_groupings()
        self._run(tables, batch, groupings, lambda *_: None, checks=True)
        return groupings

    def forward(
        self, tables: Tables, batch: Batch, trains: bool, grouping: list[Grouping] | None = None
    ) -> tuple[Tensor, list[Grouping]]:
        if not tables.frozen:  # A frozen model polls for its requests, and not for its own timings.
            self._reports.poll()
        out = _Output(self._layout, batch)
        groupings = self._look_up(out, tables, batch, trains, grouping)
        return out(), groupings

    def pool_into(self, out: Tensor, tables: Tables, batch: Batch) -> None:
        self._look_up(lambda: out, tables, batch, False, None)

    def _look_up(
        self, out: Callable[[], Tensor], tables: Tables, batch: Batch, trains: bool, ahead: list[Grouping] | None
    ) -> list[Grouping]:
        if _is_empty(batch):
            out().zero_()
            self._check_offsets(batch)
            return []
        direct = [] if trains or ahead else [family for family in self.families if family.direct_kernel(batch)]
        grouped = [family for family in self.families if family not in direct]
        groupings = self._look_up_grouped(out, tables, batch, grouped, trains, ahead) if grouped else []
        if direct or self._dense:
            launches = self._direct_launches(tables, batch, direct, checks_offsets=not grouped)
            records = structs.describe_batch(batch), structs.describe_output(out())
            with self._gpu.current_stream() as stream:
                for launch in launches:
                    launch.bind(self._gpu, *records)(stream)
        return groupings

    def core_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: list[Grouping] | None) -> Tensor:
        if torch.are_deterministic_algorithms_enabled():
            return self._repeatable().core_gradient(tables, batch, grad, None)
        gradient = grad.new_zeros(self._layout.gradient_size)
        self._backward(tables, batch, grad, grouping, structs.UpdateRecord(gradient.data_ptr()))
        return gradient

    def core_gradient_stepping_rows(
        self,
        tables: Tables,
        batch: Batch,
        grad: Tensor,
        groupings: list[Grouping],
        row_rules: int,
        skipped: Tensor,
        before_step: Callable[[Wave], None],
    ) -> Tensor:
        """As `core_gradient`, but it also steps the packed hot rows, as `step_used_parts` does."""
        gradient = grad.new_zeros(self._layout.gradient_size)
        update = structs.UpdateRecord(gradient.data_ptr(), row_rules=row_rules, skipped=skipped.zero_().data_ptr())
        self._backward(tables, batch, grad, groupings, update, before_step)
        return gradient

    def can_step_rows(self, groupings: list[Grouping]) -> bool:
        """Whether the backward kernels meet each row and each slice in one span, and may add in any order."""
        return not torch.are_deterministic_algorithms_enabled() and not any(each.plan.span.begin for each in groupings)

    def can_step(self, groupings: list[Grouping]) -> bool:
        """Whether `step_used_parts` can take `groupings`, and is quicker than a flat gradient."""
        if not self.can_step_rows(groupings):
            return False
        checked_floats = sum(each.plan.output_floats for each in groupings)
        return checked_floats < FLAT_GRADIENT_TRAFFIC * self._layout.gradient_size + FLAT_GRADIENT_FIXED_FLOATS

    def step_used_parts(
        self,
        tables: Tables,
        batch: Batch,
        grad: Tensor,
        groupings: list[Grouping],
        rates: tuple[int, int, int],
        skipped: Tensor,
        before_step: Callable[[Wave], None],
    ) -> Tensor:
        """Step the used slices and hot rows, and return the flat gradient's start, which has the outer cores.

        Args:
            rates: the addresses of the middle cores' rates, of the fp32 hot rows' or 0, and of the row rules or 0.
            skipped: int32, with an entry for each table. It becomes nonzero for a table whose part of `grad`, or whose
                per-sample weights, are not finite, and which is then not stepped. It becomes 0 for the others.
            before_step: is called with each wave, once `skipped` is set for its tables and before they are stepped.
        """
        gradient = torch.empty(self._layout.outer_gradient_size, dtype=torch.float32, device=grad.device)
        with self._gpu.current_stream() as stream:
            self._gpu.clear(skipped.data_ptr(), skipped.nbytes, stream)
            self._gpu.clear(gradient.data_ptr(), gradient.nbytes, stream)
        update = structs.UpdateRecord(gradient.data_ptr(), *rates, skipped.data_ptr())
        self._backward(tables, batch, grad, groupings, update, before_step)
        return gradient

    def weight_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: list[Grouping] | None) -> Tensor:
        if torch.are_deterministic_algorithms_enabled():
            return self._repeatable().weight_gradient(tables, batch, grad, None)
        result = grad.new_zeros(len(batch.ids))
        grad = self._aligned(grad)
        self._run_again(tables, batch, grouping, lambda each, stream: each.differentiate_weights(grad, result, stream))
        return result

    def check_ids(self) -> None:
        self._gpu.synchronize()
        self.poll_reports()

    def poll_reports(self) -> None:
        """Report the bad ids and offsets that the kernels have found so far."""
        self._reports.poll()

    def launches(self, batch: Batch) -> int:
        """About as many as a call without gradients makes."""
        direct = sum(family.direct_kernel(batch) is not None for family in self.families)
        return direct + (len(self.families) - direct) * GROUPED_LAUNCHES + self.has_dense

    def direct_launches(self, tables: Tables, batch: Batch) -> list[DirectLaunch]:
        """Those of a pooled call without gradients, if it needs no grouping."""
        if self._layout.sequences or _is_empty(batch) or not all(each.direct_kernel(batch) for each in self.families):
            return []
        return self._direct_launches(tables, batch, self.families, checks_offsets=True)

    def sorts(self, batch: Batch) -> bool:
        """Whether a call without gradients uses PyTorch's sort."""
        return any(family.direct_kernel(batch) is None and family.method(batch) == SORT for family in self.families)

    def _pipelines_for(self, batch: Batch, families: Sequence[Family]) -> _Pipelines:
        form = planned_lookups(batch), batch.size, batch.weights is None, batch.keys, *families
        pipelines = self._pipelines.get(form)
        if pipelines is None:
            if len(self._pipelines) >= KEPT_PLANS:
                self._pipelines.clear()
            plans, fit_together = plan_batch(families, batch)
            pipelines = self._pipelines[form] = _Pipelines(list(map(Pipeline, plans)), fit_together)
        return pipelines

    def _look_up_grouped(
        self,
        out: Callable[[], Tensor],
        tables: Tables,
        batch: Batch,
        families: Sequence[Family],
        trains: bool,
        ahead: list[Grouping] | None,
    ) -> list[Grouping]:
        pipelines = self._pipelines_for(batch, families)
        groupings = ahead or pipelines.new_groupings()
        takes_long_to_list = not tables.stays and len(self._layout.shapes) >= SLOWLY_LISTED_TABLES
        if takes_long_to_list and not ahead and not tables.has_orders:
            # Without orders, grouping reads nothing of the tables. So it can run while the host lists their tensors.
            with self._gpu.current_stream() as stream:
                groupings[0].prepare(batch, self.locate.nowhere, self._all_checks, stream)
        keeps = trains and pipelines.fit_together

        def look_up(grouping: Grouping, stream: Any) -> None:
            grouping.look_up(out(), keeps, stream)

        self._run(tables, batch, groupings, look_up, checks=True, keeps=keeps)
        return groupings

    def _run(
        self,
        tables: Tables,
        batch: Batch,
        groupings: list[Grouping],
        stages: Callable[[Grouping, Any], None],
        checks: bool,
        keeps: bool = True,
    ) -> None:
        """Group each span, unless that is done, and launch `stages` on it.

        Args:
            checks: whether grouping reports what is wrong with the batch.
            keeps: whether the groupings keep their memory.
        """
        addresses = self.locate(tables)
        reports = self._all_checks if checks else _NO_REPORTS
        with self._gpu.current_stream() as stream:
            for grouping in groupings:
                grouping.prepare(batch, addresses, reports, stream)
                stages(grouping, stream)
                reports = self._id_checks if checks else _NO_REPORTS
                if not keeps:
                    grouping.memory = None

    def _run_again(
        self, tables: Tables, batch: Batch, groupings: list[Grouping] | None, stages: Callable[[Grouping, Any], None]
    ) -> None:
        """As `_run`, for a batch that a forward call has checked, with its `groupings` if it has left any."""
        if not _is_empty(batch):
            pipelines = self._pipelines_for(batch, self.families)
            groupings = groupings or pipelines.new_groupings()
            self._run(tables, batch, groupings, stages, checks=False, keeps=pipelines.fit_together)

    def _backward(
        self,
        tables: Tables,
        batch: Batch,
        grad: Tensor,
        groupings: list[Grouping] | None,
        update: structs.UpdateRecord,
        before_step: Callable[[Wave], None] | None = None,
    ) -> None:
        grad = self._aligned(grad)
        if len(grad) * grad.stride(0) > self._max_gradient_floats:
            raise ValueError(f"an output's gradient can span {self._max_gradient_floats} floats; split the batch")
        self._run_again(tables, batch, groupings, lambda each, stream: each.backward(grad, update, stream, before_step))

    def _direct_launches(
        self, tables: Tables, batch: Batch, families: Sequence[Family], checks_offsets: bool
    ) -> list[DirectLaunch]:
        """Those of `families`, and last that of the dense tables. Only the first checks the offsets."""
        parts = []
        for family in families:
            name = family.direct_kernel(batch)
            assert name is not None
            parts.append((family.plain_kernels[name], family.direct_blocks(name, batch), family.whole))
        if self._dense:
            parts.append((self._dense.kernel, self._dense.blocks(batch), self._dense.wave))
        addresses = self.locate(tables)
        launches: list[DirectLaunch] = []
        for kernel, blocks, wave in parts:
            reports = self._all_checks if checks_offsets and not launches else self._id_checks
            launches.append(DirectLaunch(kernel, blocks, wave.describe(batch, addresses), reports))
        return launches

    def _check_offsets(self, batch: Batch) -> None:
        """For a batch that no other kernel sees."""
        bags = batch.offsets.numel() - 1
        if not bags:
            return
        kernel = self._gpu.kernel("forward/restage.cu", "check_batch", {"THREADS": THREADS}, THREADS)
        with self._gpu.current_stream() as stream:
            self._gpu.launch(kernel, ceil_div(bags, THREADS), stream, structs.describe_batch(batch), self._all_checks)

    def _repeatable(self) -> TorchBackend:
        """The backward kernels add in whatever order blocks arrive."""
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


def _is_empty(batch: Batch) -> bool:
    return not batch.ids.numel() or not batch.size
