"""Steps the cores once for each backward pass, from all that the pass found for them.

A lookup's backward only hands over its output's gradient. The work is done at the end of the pass, when every other use
of the cores, such as a regularizer, has had its turn. Autograd then needs no node for each core.
"""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from flowtt_torchrec import internals
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import runtime
from flowtt_torchrec.ops.cuda.backend import CudaBackend
from flowtt_torchrec.ops.cuda.optimizer import FusedOptimizerStep, Member
from flowtt_torchrec.ops.layout import HOT, MIDDLE, OUTER, gradient_offsets, kind_of, split_gradient
from flowtt_torchrec.ops.table import Tables
from flowtt_torchrec.tt.shape import NUM_CORES

# Cores that are also inputs of the lookup's autograd node let a pass that asks for their gradients by name reach it.
# On a GPU each costs the host 30 microseconds a step. So in a job that has stepped more than LINKED_CORES without ever
# naming one, they take turns. Once a pass may have missed the node, all are inputs for WARY_CALLS, to catch the next.
LINKED_CORES, WARY_CALLS = 12, 16
_CHANGED = (
    "the TT cores were modified by an inplace operation between a forward call and its backward, which needs their "
    "earlier values. Step the optimizer or load the weights after backward."
)


class Sharing(NamedTuple):
    """What a sharded collection adds to an update. The gradients of its cores cannot pass through autograd.

    Attributes:
        reduce: combines the flat gradients of the ranks that hold the same cores, in place; None for one rank.
        shares: for each core, what scales a gradient that did not come from a lookup, before `reduce`.
        if_unstepped: a warning to give when a core first gets a gradient that no optimizer here uses.
    """

    reduce: Callable[[Tensor], None] | None
    shares: Sequence[float]
    if_unstepped: str


@dataclass(eq=False)
class ForwardCall:
    """What a lookup's backward needs from its forward, apart from the batch."""

    backend: Any
    tables: Tables
    grouping: Any
    # Which cores required a gradient, and their versions.
    trained: list[bool] = field(default_factory=list)
    version: int | None = None
    addresses: object = None
    # Called if the graph is dropped before a backward pass has stepped from it.
    if_missed: Callable[[], None] | None = None

    def __del__(self) -> None:
        if self.if_missed:
            self.if_missed()


@dataclass
class _Pass:
    """What one backward pass has found so far: lookups with their output's gradient, and cores with a `.grad`."""

    lookups: list[tuple[ForwardCall, Batch, Tensor]] = field(default_factory=list)
    streams: dict[int, torch.cuda.Stream] = field(default_factory=dict)
    others: set[int] = field(default_factory=set)
    keeps_graph: bool = field(default_factory=internals.backward_keeps_graph)


class CoreUpdate:
    """Updates `cores[i]` by `optimizers[i]` in backward. A core that has none gets its gradient in `.grad`.

    `cores` are the tables' `parameters`: a hot weight counts as one here.
    """

    def __init__(
        self, cores: Sequence[Tensor], optimizers: Sequence[Sequence[Optimizer]], sharing: Sharing | None = None
    ) -> None:
        self.cores, self._optimizers, self._sharing = list(cores), optimizers, sharing
        self._if_unstepped = sharing.if_unstepped if sharing else ""
        self._device = cores[0].device
        # Either always requires a gradient, so that a rank whose cores are frozen still joins the others' collectives.
        self._leaf = torch.empty(0, device=self._device, requires_grad=True)
        # A pass that ends on the CPU runs its last callbacks on the caller's thread. That has just run the forward
        # call, so the update takes it half the time that it takes autograd's thread for the GPU.
        with torch.inference_mode(False), torch.enable_grad():
            self._from_host = torch.empty(0, device="cpu", requires_grad=True).to(self._device, copy=True)
        self._open: weakref.WeakSet[ForwardCall] = weakref.WeakSet()
        self._passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()
        self._delivering = self._takes_turns = False
        self._may_take_turns = len(cores) > LINKED_CORES and runtime.gpu_of(self._device) is not None
        self._calls = self._wary_until = 0
        self._streams: dict[int, torch.cuda.Stream] = {}  # by handle, as making one takes the host a while
        self._stepped_on: torch.cuda.Stream | None = None
        watched = [index for index, own in enumerate(optimizers) if own or sharing]
        self.hooks = {
            index: _hook(cores[index], functools.partial(_note, weakref.ref(self), index)) for index in watched
        }
        self._step = _Step(self.cores, optimizers, [True] * len(cores), [])
        self._had_only_own_hooks_at = -1

    def has_other_hooks(self) -> bool:
        registered = internals.hooks_ever_registered()
        if registered != self._had_only_own_hooks_at and internals.hook_count(self.cores) > len(self.hooks):
            return True
        self._had_only_own_hooks_at = registered
        return False

    def before_forward(self) -> None:
        """Wait for the stream on which the job's own optimizer may be stepping the cores."""
        if self._stepped_on is not None and (stream := torch.cuda.current_stream(self._device)) != self._stepped_on:
            stream.wait_stream(self._stepped_on)

    def watch(self, call: ForwardCall) -> Sequence[Tensor]:
        """Note a forward call, and return its autograd node's inputs: one that stands for this update, then cores."""
        call.trained = list(map(attrgetter("requires_grad"), self.cores))
        call.version = internals.version_sum(self.cores)
        if isinstance(call.backend, CudaBackend):
            call.addresses = call.backend.locate(call.tables)
        self._open.add(call)
        # A user's hook would be called with None; a captured pass must not touch the stream that a leaf was made on.
        captures = self._leaf.is_cuda and torch.cuda.is_current_stream_capturing()
        if captures or (self._sharing and self.has_other_hooks()):
            return [self._leaf]
        self._calls += 1
        # Activation checkpointing repeats a call in backward, and drops it.
        if self._takes_turns and internals.backward_pass_id() < 0:
            call.if_missed = self._be_wary
        if not self._takes_turns or self._calls <= self._wary_until:
            return [self._from_host, *self.cores]
        trained = list(itertools.compress(self.cores, call.trained)) or self.cores
        return [self._from_host, trained[self._calls % len(trained)]]

    def _be_wary(self) -> None:
        self._wary_until = self._calls + WARY_CALLS

    def check_unchanged(self, call: ForwardCall) -> None:
        """Raise if the cores are no longer those that `call` used."""
        if call.version is not None and call.version != internals.version_sum(self.cores):
            raise RuntimeError(_CHANGED)

    def check_named_gradients(self, linked: int) -> None:
        """Raise unless a pass that names the cores as its inputs can be served."""
        if self._sharing or self._takes_turns or linked < len(self.cores):
            raise RuntimeError(
                "these TT cores are updated by their collection, so torch.autograd.grad and backward(inputs=...) "
                "cannot take their gradients. Call backward() without inputs."
            )
        self._may_take_turns = False

    def receive(self, call: ForwardCall, batch: Batch, grad: Tensor) -> None:
        """From a lookup's backward: take its part of this pass's gradient."""
        found, self._takes_turns, call.if_missed = self._pass(), self._may_take_turns, None
        found.lookups.append((call, batch, grad))
        if grad.is_cuda:
            if (handle := internals.raw_stream(self._device)) not in self._streams:
                self._streams[handle] = torch.cuda.current_stream(self._device)
            found.streams[handle] = self._streams[handle]

    def note_other_gradient(self, index: int) -> None:
        if not self._delivering and self.cores[index].grad is not None:
            self._pass().others.add(index)

    def _pass(self) -> _Pass:
        """The engine holds it until the pass ends, so a pass that fails leaves nothing behind."""
        if (found := self._passes.get(key := internals.backward_pass_id())) is None:
            found = self._passes[key] = _Pass()
            internals.after_backward(functools.partial(self._finish, found))
        return found

    def _finish(self, found: _Pass) -> None:
        for call, *_ in () if found.keeps_graph else found.lookups:
            self._open.discard(call)
        # A pipeline may look up on a side stream. This work follows what that has queued, and precedes its next.
        if found.streams:
            found.streams.pop(internals.raw_stream(self._device), None)
        current = torch.cuda.current_stream(self._device) if found.streams else None
        for stream in found.streams.values():
            current.wait_stream(stream)  # type: ignore[union-attr]
        if found.others or any(any(call.trained) for call, *_ in found.lookups):
            with torch.no_grad():
                self._update(found)
        for stream in found.streams.values():
            stream.wait_stream(current)  # type: ignore[arg-type]
        self._stepped_on = current if self._step.unstepped else None
        for call, *_ in found.lookups:
            if call not in self._open:
                call.grouping = None

    def _update(self, found: _Pass) -> None:
        self._keep_cores_for_open_calls()
        if not self._step_in_backward_kernel(found):
            gradient, trained = self._gradient(found)
            if self._sharing and self._sharing.reduce:
                self._sharing.reduce(gradient)
            self._apply(gradient, trained)

    def _step_in_backward_kernel(self, found: _Pass) -> bool:
        """Step the cores with no gradient of their size, and return True, if one lookup's gradient is all there is."""
        if len(found.lookups) != 1 or found.others or (self._sharing and self._sharing.reduce):
            return False
        ((call, batch, grad),), backend = found.lookups, found.lookups[0][0].backend
        if not isinstance(backend, CudaBackend) or call.version is None or not backend.can_step(call.grouping):
            return False
        step = self._step_for(call.trained)
        if step.middle is None or step.has_plain:
            return False
        self.check_unchanged(call)
        used = backend.locate(call.tables)
        if used is not call.addresses:
            raise RuntimeError(_CHANGED)
        for fused in (inner := [step.middle, step.hot] if step.hot else [step.middle]):
            fused.begin(used)
        if in_kernel := all(fused.follows_gradient for fused in inner):
            rates = step.middle.rates.data_ptr(), step.hot.rates.data_ptr() if step.hot else 0
            skipped = grad.new_empty(len(call.tables.each), dtype=torch.int32)
            gradient = backend.step_used_parts(call.tables, batch, grad, call.grouping, rates, skipped)
        else:
            gradient = backend.core_gradient(call.tables, batch, grad, call.grouping)
        for fused in inner:
            fused.mark_changed() if in_kernel else fused.apply(gradient)
        if step.outer:
            step.outer.begin(used)
            step.outer.apply(gradient)
        return True

    def _gradient(self, found: _Pass) -> tuple[Tensor, list[bool]]:
        """The flat gradient of this pass, and which cores have one."""
        total, trained = None, [False] * len(self.cores)
        for call, batch, grad in found.lookups:
            self.check_unchanged(call)
            flat = call.backend.core_gradient(call.tables, batch, grad, call.grouping)
            if not all(call.trained):
                for part, trains in zip(split_gradient(flat, self.cores), call.trained, strict=True):
                    if not trains:
                        part.zero_()
            trained = call.trained if total is None else list(map(max, trained, call.trained))
            total = flat if total is None else total.add_(flat)
        if total is None:
            total = self.cores[0].new_zeros(gradient_offsets([core.shape for core in self.cores])[-1])
        if found.others:
            parts, trained = split_gradient(total, self.cores), list(trained)
            for index in found.others:
                core, trained[index] = self.cores[index], True
                parts[index].add_(core.grad, alpha=self._sharing.shares[index] if self._sharing else 1)  # type: ignore[arg-type]
                core.grad = None
        return total, trained

    def _keep_cores_for_open_calls(self) -> None:
        """A forward call whose backward is still to come gets a copy of the cores that it used."""
        calls = [call for call in self._open if call.version is not None] if self._open else []
        if not calls or not (calls := [call for call in calls if call.version == internals.version_sum(self.cores)]):
            return
        size = gradient_offsets([core.shape for core in self.cores])[-1]
        copies = split_gradient(self.cores[0].new_empty(size), self.cores)
        internals.copy_all(copies, self.cores)
        for call in calls:
            call.tables, call.version = call.tables.with_parameters(copies), None

    def _step_for(self, trained: list[bool]) -> "_Step":
        hooked = []
        if self._sharing and self.has_other_hooks():
            hooked = [index for index, core in enumerate(self.cores) if internals.hook_count([core]) > 1]
        if (trained, hooked) != self._step.key:
            self._step = _Step(self.cores, self._optimizers, trained, hooked)
        return self._step

    def _apply(self, gradient: Tensor, trained: list[bool]) -> None:
        self._step_for(trained)
        if self._step.unstepped and self._if_unstepped:
            message, self._if_unstepped = self._if_unstepped, ""
            warnings.warn(message, stacklevel=1)
        self._delivering = True
        try:
            self._step(gradient)
        finally:
            self._delivering = False


def refuse_compiled_autograd() -> None:
    if torch.compiler.is_compiling() or internals.compiles_autograd():
        raise RuntimeError(
            "compiled autograd, which TrainPipelineSparseDistCompAutograd uses, cannot trace the in-backward update of "
            "TT cores. Use TrainPipelineSparseDist."
        )


def _hook(core: Tensor, callback: Callable[[Tensor], None]) -> Any:
    """A hook after each accumulation into `core.grad`. PyTorch refuses one on a core that is frozen at present."""
    trains = core.requires_grad
    hook = core.requires_grad_().register_post_accumulate_grad_hook(callback)
    core.requires_grad_(trains)
    return hook


def _note(update: "weakref.ref[CoreUpdate]", index: int, _core: Tensor) -> None:
    if (live := update()) is not None:
        live.note_other_gradient(index)


class _Step:
    """Applies a flat gradient to the `trained` cores.

    On a GPU, SGD, Adagrad, Adam and AdamW take one launch each for the `outer` cores, the `middle` ones and the `hot`
    weights. Their state exists from the start, so that a checkpoint can load into it. Other optimizers take their own
    `step`, and `hooked` cores get their gradient through autograd.
    """

    def __init__(
        self, cores: list[Tensor], optimizers: Sequence[Sequence[Optimizer]], trained: list[bool], hooked: list[int]
    ) -> None:
        self.key = trained, hooked
        gpu, offsets = runtime.gpu_of(cores[0].device), gradient_offsets([core.shape for core in cores])
        groups = {
            id(parameter): place
            for optimizer in {optimizer for own in optimizers for optimizer in own}
            for place, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }
        kinds = [kind_of(index, core.shape) for index, core in enumerate(cores)]
        first_hot = len(cores) - kinds.count(HOT)
        members: dict[int, list[Member]] = {OUTER: [], MIDDLE: [], HOT: []}
        self._plain: list[tuple[Tensor, int, bool]] = []
        self._stepped: dict[Optimizer, None] = {}
        self.unstepped = False
        for index, (core, own, offset) in enumerate(zip(cores, optimizers, offsets, strict=False)):
            if not trained[index]:
                continue
            table = {OUTER: -1, MIDDLE: index // NUM_CORES, HOT: index - first_hot}[kinds[index]]
            has_hooks = index in hooked
            member = Member(core, own[0], groups[id(core)], table, offset) if len(own) == 1 else None
            if member and member.has_kernel:
                member.state()
                if gpu and not has_hooks:
                    members[kinds[index]].append(member)
                    continue
            self._plain.append((core, offset, has_hooks))
            self._stepped |= dict.fromkeys(own)
            self.unstepped |= not own
        self.outer, self.middle, self.hot = (
            FusedOptimizerStep(gpu, own, -(-len(cores) // NUM_CORES)) if gpu and own else None
            for own in members.values()
        )
        self.has_plain, self._cores, self._addresses = bool(self._plain), cores, [0]

    def __call__(self, flat_gradient: Tensor) -> None:
        if (addresses := list(map(Tensor.data_ptr, self._cores))) != self._addresses:
            self._addresses = addresses
        for fused in filter(None, (self.middle, self.outer, self.hot)):
            fused.begin(self._addresses)
            fused.apply(flat_gradient)
        for core, offset, has_hooks in self._plain:
            gradient = flat_gradient[offset : offset + core.numel()].view(core.shape)
            if has_hooks:
                core.backward(gradient)
            else:
                core.grad = gradient if core.grad is None else core.grad.add_(gradient)
        for optimizer in self._stepped:
            optimizer.step()
        for optimizer in self._stepped:
            optimizer.zero_grad()
