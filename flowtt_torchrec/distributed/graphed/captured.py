"""The forward and backward passes for batches of one form, on fixed buffers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.graphed.batches import Buffers, Staged
from flowtt_torchrec.distributed.graphed.device import NotCapturable, Recorder
from flowtt_torchrec.distributed.graphed.gradients import Gradients, average
from flowtt_torchrec.distributed.graphed.job import Job
from flowtt_torchrec.distributed.graphed.lookups import Collection, Reader
from flowtt_torchrec.distributed.graphed.trees import Leaf, Structure, put_together, take_apart
from flowtt_torchrec.distributed.graphed.watching import Call, replaced_forwards

# The share of spare ids with which padding starts. It doubles each time that a batch outgrows it.
FIRST_HEADROOM = 1 / 16
# A capacity also has this many standard deviations of a count of independent ids to spare.
SPARE_DEVIATIONS = 4


class Output(NamedTuple):
    """What a model returns beside its loss."""

    structure: Structure
    tensors: list[Tensor]

    @classmethod
    def of(cls, output: Any) -> "Output":
        leaves: list[Leaf] = []
        structure = take_apart(output, leaves)
        if not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise NotCapturable("the model returns sparse features")
        return cls(structure, [leaf.detach() for leaf in leaves])

    def copy(self) -> Any:
        return put_together(self.structure, (tensor.clone() for tensor in self.tensors))


class _Result(NamedTuple):
    output: Output
    gradients: Gradients
    # For the output of each lookup that runs outside the graph.
    outside_gradients: list[Tensor | None]


class Room(NamedTuple):
    """The ids that a step takes. Without `headroom` nothing is padded, and a batch must have exactly as many."""

    capacities: tuple[int, ...]
    headroom: float = 0

    def holds(self, counts: tuple[int, ...]) -> bool:
        if not self.headroom:
            return counts == self.capacities
        return all(count <= capacity for count, capacity in zip(counts, self.capacities, strict=True))

    def grown_for(self, counts: tuple[int, ...]) -> "Room":
        if self.holds(counts):
            return self
        headroom = min(2 * self.headroom, 1) or FIRST_HEADROOM
        wanted = [math.ceil(count * (1 + headroom) + SPARE_DEVIATIONS * math.sqrt(count + 1)) for count in counts]
        return Room(tuple(map(max, wanted, self.capacities)), headroom)


class Lookups:
    """The lookups of one step.

    Args:
        keeps_fbgemm_outside: leaves all operators that update dense tables out of the graph.

    Attributes:
        inside, outside: those that the graph holds, and those that run before and after it.
    """

    def __init__(self, calls: Sequence[Call], staged: Staged, keeps_fbgemm_outside: bool) -> None:
        self.by_call: dict[Call, list[Reader]] = {}
        for call in calls:
            features = staged.features[call.input_index]
            arguments = call.input_index, features.keys(), features.device()
            self.by_call[call] = [Reader(part, *arguments) for part in call.collection.parts]
        self.inside: list[Reader] = []
        self.outside: list[Reader] = []
        for reader in (reader for readers in self.by_call.values() for reader in readers):
            is_outside = not reader.part.can_be_captured() or (keeps_fbgemm_outside and reader.part.fused is not None)
            (self.outside if is_outside else self.inside).append(reader)

    def counts(self, staged: Staged) -> tuple[int, ...]:
        """The ids of each of the batch's features, and then of each lookup `inside`."""
        totals = [len(features.values()) for features in staged.features]
        return *totals, *(reader.count(staged.counts) for reader in self.inside)


class CapturedStep:
    """Call `warm_up`, which takes a real step, then `capture`, and from then on `replay`.

    The first and the last return the model's output, and the gradients that are not applied in backward.
    """

    def __init__(self, job: Job, lookups: Lookups, room: Room, staged: Staged) -> None:
        self._job = job
        self._lookups = lookups
        self._is_padded = bool(room.headroom)
        self._trains = job.trains
        features = len(staged.features)
        self._buffers = Buffers(staged, room.capacities[:features])
        self._capacities = dict(zip(lookups.inside, room.capacities[features:], strict=True))
        self._outside_outputs: dict[Reader, Tensor] = {}
        groups = dict.fromkeys(reader.part.module for reader in lookups.inside if reader.part.is_tt)
        self._stores = [group.store for group in groups]
        # The job's own optimizer steps these.
        self._cores: list[Tensor] = []
        for store in self._stores:
            self._cores += [core for core, own in zip(store.parameters, store.optimizers, strict=True) if not own]
        self._fbgemm = [reader.part.fused for reader in lookups.inside if reader.part.fused is not None]
        self._graph: Callable[[], _Result] | None = None
        self._has_stray_gradient = False

    def warm_up(self, staged: Staged, recorder: Recorder) -> tuple[Any, Gradients]:
        return self._run(staged, functools.partial(recorder.warm_up, self._compute))

    def capture(self, recorder: Recorder) -> None:
        if self._has_stray_gradient:
            raise NotCapturable("the model uses a parameter through a reference that is no attribute of a module")
        with internals.counting_fbgemm_calls(self._fbgemm, calls=0):
            self._graph = recorder.capture(self._compute)

    def replay(self, staged: Staged) -> tuple[Any, Gradients]:
        assert self._graph is not None
        with internals.counting_fbgemm_calls(self._fbgemm, calls=1):
            results = self._run(staged, self._graph)
        for store in self._stores if self._trains else ():
            store.after_replayed_step()
        return results

    def _run(self, staged: Staged, compute: Callable[[], _Result]) -> tuple[Any, Gradients]:
        self._buffers.fill(staged)
        outputs = [self._look_up_outside(reader, staged) for reader in self._lookups.outside]
        result = compute()
        for output, gradient in zip(outputs, result.outside_gradients, strict=True):
            if gradient is not None:
                # Handing so short a pass to autograd's thread would take about as long as the pass.
                with torch.autograd.set_multithreading_enabled(False):
                    output.backward(gradient)
        return result.output.copy(), result.gradients

    def _look_up_outside(self, reader: Reader, staged: Staged) -> Tensor:
        output = reader.look_up(staged.features[reader.input_index], reader.count(staged.counts))
        if reader not in self._outside_outputs:
            self._outside_outputs[reader] = torch.empty_like(output)
        self._outside_outputs[reader].copy_(output.detach())
        return output

    def _compute(self) -> _Result:
        """What a graph holds. It leaves every `.grad` as it was."""
        parameters = [*self._job.parameters, *self._cores]
        before = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        outside = {reader: out.detach().requires_grad_(self._trains) for reader, out in self._outside_outputs.items()}
        try:
            with self._job.on_fresh_leaves() as leaves:
                output = self._forward_and_backward(outside)
            gradients = self._collect_gradients(leaves)
        finally:
            for parameter, gradient in zip(parameters, before, strict=True):
                parameter.grad = gradient
        if self._trains and self._job.group is not None:
            average(gradients, self._job.averaged, self._job.group)
        return _Result(output, gradients, [leaf.grad for leaf in outside.values()])

    def _forward_and_backward(self, outside: dict[Reader, Tensor]) -> Output:
        given = list(map(internals.WatchedFeatures.of, self._buffers.features))

        def forward(collection: Collection, features: KeyedJaggedTensor) -> Any:
            index = next(index for index, own in enumerate(given) if own is features)
            readers = self._lookups.by_call[Call(collection, index)]
            outputs = [outside[each] if each in outside else self._look_up(each) for each in readers]
            return collection.output(self._buffers.features[index], outputs)

        called = {call.collection for call in self._lookups.by_call}
        with replaced_forwards({each.module: functools.partial(forward, each) for each in called}):
            losses, output = self._job.model(self._buffers.batch(given))
            detached = Output.of(output)
            if self._trains:
                torch.sum(losses, dim=0).backward()
        return detached

    def _look_up(self, reader: Reader) -> Tensor:
        look_up = reader.look_up_padded if self._is_padded else reader.look_up
        return look_up(self._buffers.features[reader.input_index], self._capacities[reader])

    def _collect_gradients(self, leaves: Sequence[Tensor]) -> Gradients:
        gradients = {core: core.grad for core in self._cores if core.grad is not None}
        for parameter, leaf in zip(self._job.parameters, leaves, strict=True):
            self._has_stray_gradient |= parameter.grad is not None
            found = [each.grad for each in (leaf, parameter) if each.grad is not None]
            if found:
                gradients[parameter] = functools.reduce(torch.add, found)
        return gradients
