"""The launches of csrc/forward/ and csrc/backward/ on a grouped span, round by round."""

from collections.abc import Callable, Iterator
from ctypes import c_int, c_uint64
from typing import Any

from torch import Tensor

from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.buffers import Buffers, Pointers
from flowtt_torchrec.ops.cuda.grouping import Arguments
from flowtt_torchrec.ops.cuda.notices import Notice
from flowtt_torchrec.ops.cuda.runtime import BoundLaunch
from flowtt_torchrec.ops.cuda.tiling import THREADS, ceil_div
from flowtt_torchrec.ops.cuda.wave import Wave

# A round's tiles are cut into at least this many runs for each multiprocessor.
RUNS_PER_PROCESSOR = 12
# A thread packs about this many bytes of the outer cores.
PACKED_BYTES_PER_THREAD = 64
# A block checks about this many floats of the output's gradient.
CHECKED_FLOATS_PER_BLOCK = 16 * 1024
DESCRIBE_WARPS = 4


class _Stages:
    """What every pass over the rounds of a span has. Each call allocates `buffers`."""

    def __init__(self, arguments: Arguments, buffers: Buffers) -> None:
        plan = arguments.plan
        self._arguments = arguments
        self._plan = plan
        self._gpu = plan.family.gpu
        self._scratch = Pointers(buffers)
        for_tiles = arguments.kept if plan.keeps_tiles else self._scratch
        self._tiles = for_tiles.record(structs.Tiles, rows="listed_rows")
        self._tiles.wide_rows = plan.family.listed_row_bytes == 8
        self._tiles.described_rounds = plan.described_rounds
        self._tiles.wanted_runs = self._gpu.processors * RUNS_PER_PROCESSOR
        self._packed = self._scratch.record(structs.PackedCores, a="packed_a", d="packed_d")
        self._row_buffer = self._scratch.record(structs.Output, values="rows")
        self._row_buffer.stride = plan.family.row_floats
        # The output, or its gradient.
        self._output = structs.Output()
        # The rounds that the next launches take.
        self._rounds = structs.Range()
        self._kept_rounds = c_int()
        element_bytes = 2 if plan.family.variant.core_format else 4
        slice_bytes = c_int(plan.family.tiling.slice_floats * element_bytes)
        blocks = ceil_div(plan.tiles, DESCRIBE_WARPS)
        self._describe = self._stage("describe_tiles", blocks, *self._for_tiles(), slice_bytes, self._kept_rounds)

    def _begin(self, output: Tensor) -> Tensor:
        """Returns the call's memory, which the caller holds until its last launch."""
        self._output.values = output.data_ptr()
        self._output.stride = output.stride(0)
        memory = self._gpu.allocate(self._scratch.buffers.size)
        self._scratch.point_to(memory)
        return memory

    def _for_tiles(self) -> tuple[Any, ...]:
        return self._arguments.wave, self._arguments.unique, self._arguments.schedule, self._tiles

    def _stage(self, kernel: str, work: int, *arguments: Any) -> BoundLaunch:
        """A launch for the present rounds, on a grid that is resident at once, with at most `work` blocks."""
        blocks = min(work, self._plan.kernels[kernel].resident_blocks)
        return self._arguments.bind(kernel, blocks, *arguments, self._rounds)

    def _tile_stage(self, kernel: str, passes: int, *arguments: Any) -> BoundLaunch:
        """A stage whose blocks draw runs of tiles, in `passes` that are independent of each other."""
        common = self._arguments.unique, self._arguments.schedule, self._tiles, self._packed
        return self._stage(kernel, self._plan.tiles * passes, *common, *arguments)

    def _hot_stage(self, kernel: str, *arguments: Any) -> BoundLaunch:
        """A stage that gives a thread to each slot."""
        blocks = ceil_div(self._plan.keys, self._plan.kernels[kernel].threads)
        return self._stage(kernel, blocks, *self._for_tiles(), *arguments)

    def _pack_blocks(self) -> int:
        """The same number for each table, and enough to fill the GPU with the work on shared slices."""
        wave, sizes = self._plan.span.wave, self._plan.family.tiling
        size = wave.extent.first_matrices * sizes.packed_a_bytes + wave.extent.last_matrices * sizes.packed_d_bytes
        blocks = max(size // (THREADS * PACKED_BYTES_PER_THREAD), 8 * self._gpu.processors)
        return len(wave.tables) * ceil_div(blocks, len(wave.tables))

    def _each_round(self, stream: Any, notice: Notice | None, has_tiles: bool, step: int = 1) -> Iterator[None]:
        """Select the rounds `step` at a time, with their tiles described.

        It stops early once `notice` has arrived to say how many rounds there are. With `has_tiles`, an earlier pass has
        described the rounds, and left the last of them in the records.
        """
        plan, rounds = self._plan, self._rounds
        count = plan.rounds
        self._kept_rounds.value = plan.described_rounds if has_tiles else 0
        for index in range(0, plan.rounds, step):
            if notice is not None:
                count = notice.read() or count
            if index >= count:
                return
            rounds.begin = index
            if index % plan.described_rounds == 0 and count > self._kept_rounds.value:
                rounds.end = index + plan.described_rounds
                self._describe(stream)
            rounds.end = index + step
            yield


class _Rebuilding(_Stages):
    """Rebuilds the unique rows into `rows`, or for a sequence into the output."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments, arguments.plan.forward)
        family = self._plan.family
        if family.variant.sequences:
            rows = self._output
            zero_row = c_uint64()
        else:
            rows = self._row_buffer
            zero_row = self._scratch.pointer("rows", 4 * family.row_floats * self._plan.round_rows)
        self._pack = arguments.bind("pack_for_forward", self._pack_blocks(), arguments.wave, self._packed, zero_row)
        addends = self._scratch.record(structs.Addends)
        self._per_round = []
        if family.variant.packed_width:
            self._per_round.append(self._hot_stage("gather_packed_rows", addends))
        self._per_round.append(self._tile_stage("rebuild_rows", family.tiling.j_passes, rows, addends))
        if family.variant.hot_vector:
            self._per_round.append(self._hot_stage("add_hot_rows", rows))

    def _read_rows_with(self, kernel: str, *arguments: Any) -> None:
        """End each round with a kernel of csrc/forward/pool.cu."""
        common = *self._arguments.grouped, self._scratch.pointer("rows"), self._output
        self._per_round.append(self._stage(kernel, self._plan.forward_tasks, *common, *arguments))

    def _run(self, output: Tensor, stream: Any, notice: Notice | None, has_tiles: bool, step: int = 1) -> None:
        _memory = self._begin(output)
        self._pack(stream)
        for _ in self._each_round(stream, notice, has_tiles, step):
            for launch in self._per_round:
                launch(stream)


class Pooling(_Rebuilding):
    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self._read_rows_with("pool")

    def __call__(self, output: Tensor, stream: Any, notice: Notice | None) -> None:
        self._run(output, stream, notice, has_tiles=False)


class Sequences(_Rebuilding):
    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        listed = arguments.wave, arguments.batch, arguments.unique, self._output
        self._copy_repeats = arguments.bind("copy_repeats", arguments.id_blocks(THREADS), *listed)

    def __call__(self, output: Tensor, stream: Any, notice: Notice | None) -> None:
        # Without a row buffer and addends, all rounds that are described can go at once.
        step = 1 if self._plan.family.variant.packed_width else self._plan.described_rounds
        self._run(output, stream, notice, has_tiles=False, step=step)
        self._copy_repeats(stream)


class WeightGradient(_Rebuilding):
    """Adds the gradient of the per-sample weights to `result`."""

    def __init__(self, arguments: Arguments) -> None:
        super().__init__(arguments)
        self._result = c_uint64()
        self._read_rows_with("weight_gradient", self._result)

    def __call__(self, gradient: Tensor, result: Tensor, stream: Any, notice: Notice | None, has_tiles: bool) -> None:
        self._result.value = result.data_ptr()
        self._run(gradient, stream, notice, has_tiles)


class Backward(_Stages):
    """Sums the unique rows' gradients, and adds to the cores' gradients.

    If it `steps`, it steps the middle cores and fp32 hot rows. If it `steps_rows`, it steps the packed hot rows.
    """

    def __init__(self, arguments: Arguments, steps: bool, steps_rows: bool) -> None:
        plan = arguments.plan
        super().__init__(arguments, plan.stepping if steps else plan.differentiating)
        self._update = structs.UpdateRecord()
        work = self._scratch.record(structs.GradientBuffers)
        wave, schedule, blocks = arguments.wave, arguments.schedule, self._pack_blocks()
        self._check = self._checking() if steps_rows else None
        self._pack = arguments.bind("pack_for_backward", blocks, wave, schedule, self._packed, self._update, work)

        self._sum = self._summing()
        self._after_sum = []
        if plan.family.variant.hot_vector:
            hot = self._row_buffer, self._scratch.pointer("targets")
            self._after_sum.append(self._hot_stage("update_hot_rows", *hot))
        sizes = plan.family.tiling
        passes = sizes.j_passes * sizes.r_passes * sizes.s_passes
        self._after_sum.append(self._tile_stage("core_gradients", passes, work, wave, self._update, c_int(steps)))
        self._finish = arguments.bind("finish_cores", blocks, wave, schedule, work, c_int(steps))

    def __call__(
        self,
        gradient: Tensor,
        update: structs.UpdateRecord,
        stream: Any,
        notice: Notice | None,
        has_tiles: bool,
        before_step: Callable[[Wave], None] | None,
    ) -> None:
        _memory = self._begin(gradient)
        structs.assign(self._update, update)
        self._gpu.clear(self._scratch.start, self._plan.backward_cleared_bytes, stream)
        if self._check:
            self._check(stream)
        self._pack(stream)
        for _ in self._each_round(stream, notice, has_tiles):
            self._sum(stream)
            # `before_step` takes the host a while, so it comes behind a launch that keeps the device busy.
            if before_step and self._rounds.begin == 0:
                before_step(self._plan.span.wave)
            for launch in self._after_sum:
                launch(stream)
        self._finish(stream)

    def _checking(self) -> BoundLaunch:
        own = self._arguments
        features = self._plan.span.wave.num_features
        blocks = features * (self._plan.output_floats // features // CHECKED_FLOATS_PER_BLOCK + 1)
        return own.bind("check_gradient", blocks, own.wave, own.batch, self._output, self._update)

    def _summing(self) -> BoundLaunch:
        plan = self._plan
        buckets = self._scratch.record(structs.Buckets)
        buckets.keys, buckets.min_slots, buckets.window, buckets.stretch_tasks = plan.bucket_sizes
        work = plan.backward_tasks + buckets.keys + plan.keys // buckets.window
        own = self._arguments
        arguments = (
            own.wave,
            own.batch,
            own.for_slots,
            own.schedule,
            buckets,
            self._output,
            self._scratch.pointer("rows"),
        )
        return self._stage("sum_row_gradients", work, *arguments)
