"""Takes one span of a batch through the kernels: its grouping, and then the stages of a forward or a backward call."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import stages, structs
from flowtt_torchrec.ops.cuda.addresses import Addresses
from flowtt_torchrec.ops.cuda.grouping import Arguments, Grouper
from flowtt_torchrec.ops.cuda.notices import Notice
from flowtt_torchrec.ops.cuda.plan import Plan
from flowtt_torchrec.ops.cuda.wave import Wave


class Pipeline(threading.local):
    """The launches for one plan, each made when it is first needed. Calls change them, so each thread has its own."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.arguments = Arguments(plan)

    @functools.cached_property
    def group(self) -> Grouper:
        return Grouper(self.arguments)

    @functools.cached_property
    def look_up(self) -> stages.Pooling | stages.Sequences:
        kind = stages.Sequences if self.plan.family.variant.sequences else stages.Pooling
        return kind(self.arguments)

    @functools.cached_property
    def differentiate_weights(self) -> stages.WeightGradient:
        return stages.WeightGradient(self.arguments)

    @functools.cached_property
    def differentiate(self) -> stages.Backward:
        return stages.Backward(self.arguments, steps=False, steps_rows=False)

    @functools.cached_property
    def step_rows(self) -> stages.Backward:
        return stages.Backward(self.arguments, steps=False, steps_rows=True)

    @functools.cached_property
    def step(self) -> stages.Backward:
        return stages.Backward(self.arguments, steps=True, steps_rows=True)


class Grouping:
    """The unique rows of one span of one batch. Each of the stages must follow a call of `prepare`.

    Attributes:
        memory: holds the grouping. Once it is set to None, `prepare` builds that again.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.plan = pipeline.plan
        self.memory: Tensor | None = None
        self._slots: Tensor | None = None
        self._notice: Notice | None = None
        self._has_tiles = False
        self._addresses: Addresses | None = None

    def prepare(self, batch: Batch, addresses: Addresses, reports: structs.ReportsRecord, stream: Any) -> None:
        """Point the launches at the batch and the tables, and group the batch unless that has been done."""
        plan, arguments = self.plan, self._pipeline.arguments
        # The device clears while the host does the rest.
        _scratch = self._pipeline.group.clear_scratch(stream) if self.memory is None else None
        self._wave = plan.span.wave.describe(batch, addresses)
        structs.assign(arguments.wave, self._wave.record)
        arguments.batch.describe(batch)
        if self.memory is not None:
            arguments.point_to(self.memory, self._slots)
            # The records of the tiles hold the middle cores' addresses.
            self._has_tiles &= addresses is self._addresses
            self._addresses = addresses
            return
        self._addresses = addresses
        self._has_tiles = False
        structs.assign(arguments.reports, reports)
        self._pipeline.group.start(stream)
        self.memory = plan.family.gpu.allocate(plan.kept.size)
        self._slots = None
        arguments.point_to(self.memory, None)
        self._notice = plan.family.gpu.new_notice() if plan.rounds > 1 else None
        arguments.schedule.notice = self._notice.address if self._notice else 0
        arguments.schedule.serial = self._notice.serial if self._notice else 0
        self._pipeline.group.finish(stream)

    def look_up(self, output: Tensor, trains: bool, stream: Any) -> None:
        if trains and self.plan.lists_slots:
            assert self.memory is not None
            self._slots = self.plan.family.gpu.allocate(4 * self.plan.keys)
            self._pipeline.arguments.point_to(self.memory, self._slots)
        self._pipeline.look_up(output, stream, self._notice)
        self._has_tiles = self.plan.keeps_tiles

    def differentiate_weights(self, gradient: Tensor, result: Tensor, stream: Any) -> None:
        self._pipeline.differentiate_weights(gradient, result, stream, self._notice, self._has_tiles)

    def backward(
        self, gradient: Tensor, update: structs.UpdateRecord, stream: Any, before_step: Callable[[Wave], None] | None
    ) -> None:
        if update.rates:
            backward = self._pipeline.step
        elif update.row_rules:
            backward = self._pipeline.step_rows
        else:
            backward = self._pipeline.differentiate
        backward(gradient, update, stream, self._notice, self._has_tiles, before_step)
