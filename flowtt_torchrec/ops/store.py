"""The owner of tables that are updated in backward.

Autograd sees a store's lookup as a node with one placeholder for an input, however many tables there are. That node
only hands over its output's gradient. The store steps at the end of the pass, when every other use of the cores, such
as a regularizer, has had its turn.

A step looks at no table. Instead everything that a step relies on reports its changes to the store: the parameters
(stored.py), the modules that hold them, and the optimizers (watch.py).
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from flowtt_torchrec import internals
from flowtt_torchrec.ops import stored
from flowtt_torchrec.ops.backward_pass import BackwardPass, ForwardCall, Found, Named
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.lookup import Lookup
from flowtt_torchrec.ops.stepper import Sharing, Stepper
from flowtt_torchrec.ops.table import Tables
from flowtt_torchrec.ops.watch import weak_listener

_CHANGED = (
    "the TT cores were modified by an inplace operation, or moved, between a forward call and its backward, which "
    "needs their earlier values. Step the optimizer or load the weights after backward."
)


class Store:
    """Looks up tables, and steps their parameters once for each backward pass.

    Args:
        list_tables: lists the tables as they are at present, which takes a time that grows with their number.
        optimizers: those of each of the tables' `parameters`. A parameter without any gets its gradient in `.grad`.

    Attributes:
        clock: a tensor whose version grows with each change to any parameter.
        unstepped_hot_tables: the tables whose hot rows are in training mode, but have no optimizer here.
        changes: grows with each event after which the tables must be listed again.
    """

    def __init__(
        self,
        lookup: Lookup,
        list_tables: Callable[[], Tables],
        optimizers: Sequence[Sequence[Optimizer]],
        sharing: Sharing | None = None,
    ) -> None:
        self.lookup = lookup
        self.optimizers = list(optimizers)
        self.parameters = list_tables().parameters
        self.changes = 0
        self._list_tables = list_tables
        self._sharing = sharing
        with torch.inference_mode(False):
            self.clock = torch.empty(0, device="cpu")
        self._stepper = Stepper(lookup, self.parameters, self.optimizers, sharing, self.clock)

        # `_follow` sets these.
        self._followed_changes = -1
        self._tables: Tables | None = None
        self._trained: frozenset[int] = frozenset()
        self._hooked: list[int] = []
        self._linked: list[int] = []
        self._counted: tuple[int, ...] = ()
        self.unstepped_hot_tables: list[int] = []

        self._used: set[int] = set()
        self._open: weakref.WeakSet[ForwardCall] = weakref.WeakSet()
        self._passes: weakref.WeakValueDictionary[int, BackwardPass] = weakref.WeakValueDictionary()
        self._named: Named | None = None
        self._streams: dict[int, torch.cuda.Stream] = {}

        watched = range(len(self.parameters)) if sharing else self._stepper.stepped
        self._hooks = {
            index: _hook(self.parameters[index], weak_listener(self._note_gradient, index)) for index in watched
        }
        for index, parameter in enumerate(self.parameters):
            stored.hold(parameter, self, index)
        self._finalizer = weakref.finalize(self, _let_go, self.parameters, list(self._hooks.values()))
        self._finalizer.atexit = False
        try:
            with torch.inference_mode(False), torch.no_grad():
                # The optimizer state of frozen parameters exists too, so that a checkpoint can be loaded into it.
                self._stepper.update_for(self.tables, self._stepper.stepped)
        except BaseException:
            self.release()
            raise

    # What changes between steps.

    def outdate(self) -> None:
        self.changes += 1

    def note_move(self) -> None:
        """A parameter has new memory. The old one is let go at once."""
        self._tables = None
        self._stepper.forget_addresses()
        torch.autograd.graph.increment_version(self.clock)
        self.outdate()

    def note_use(self, index: int) -> None:
        """Autograd may have saved this parameter, so it must learn of the next step."""
        self._used.add(index)

    def note_new_optimizer(self, index: int) -> None:
        if self._sharing and self._sharing.on_new_optimizer:
            self._sharing.on_new_optimizer(self.parameters[index])

    def set_optimizers(self, parameter: Tensor, optimizers: Sequence[Optimizer]) -> None:
        """Change those of one parameter of a sharded collection, from the next step on."""
        self.optimizers[stored.place_of(parameter)] = optimizers
        self._stepper.follow_optimizers()
        self.outdate()

    def holds(self, parameters: Sequence[Tensor]) -> bool:
        """Whether these are its parameters still."""
        if len(parameters) != len(self.parameters) or not all(map(is_, parameters, self.parameters)):
            return False
        return all(stored.store_of(parameter) is self for parameter in parameters)

    def release(self) -> None:
        """Make the parameters ordinary ones again. The store is of no use afterwards."""
        self._finalizer()
        self.note_move()

    @property
    def tables(self) -> Tables:
        if self._followed_changes != self.changes:
            self._follow()
        assert self._tables is not None
        return self._tables

    def _follow(self) -> None:
        """Look at every table anew."""
        listed = self._list_tables()
        if not self.holds(listed.parameters):
            raise RuntimeError(_CHANGED)
        with torch.inference_mode(False), internals.without_subclasses():
            if self._tables is None or _addresses(self._tables) != _addresses(listed):
                self._tables = listed.with_tensors(internals.plain, stays=True)
                self._stepper.forget_addresses()
                self._create_placeholders(listed.device)
            trains = {index for index, parameter in enumerate(self.parameters) if parameter.requires_grad}
            self._hooked = [index for index in sorted(trains) if self._has_other_hooks(index)]
        if not self._sharing:
            # A hook or the job's own optimizer wants the gradient when and as autograd gives it.
            self._linked = sorted(trains.difference(self._stepper.stepped).union(self._hooked))
        trained = frozenset(trains.difference(self._linked))
        if trained != self._trained:
            self._trained = trained
        layout = self.lookup.layout
        # A rank with no shard of a table still counts the other ranks' ids.
        has_peers = bool(self._sharing and self._sharing.peers)
        self._counted = tuple(table for table in listed.training_hot_tables() if has_peers or layout.features_of[table])
        self.unstepped_hot_tables = [
            table for table in self._counted if layout.hot_parameter(table) not in self._stepper.stepped
        ]
        listed.watch(weak_listener(self.outdate))
        self._followed_changes = self.changes

    def _has_other_hooks(self, index: int) -> bool:
        return internals.hook_count(self.parameters[index]) > (index in self._hooks)

    def _create_placeholders(self, device: torch.device) -> None:
        """They require a gradient even if all cores are frozen, so that a rank still joins the others' collectives."""
        self._device_leaf = torch.empty(0, device=device, requires_grad=True)
        self._host_leaf = torch.empty(0, device="cpu", requires_grad=True)
        # A pass that ends on the CPU runs its last callbacks on the caller's thread. That has just run the forward
        # call, so the update takes it half the time that it takes autograd's thread for the GPU.
        with torch.enable_grad():
            self._from_host = self._host_leaf.to(device, copy=True)

    # Forward.

    def __call__(self, batch: Batch, grouping: Any = None) -> Tensor:
        """The output for `batch`. `grouping` comes from `Lookup.group`, or is None."""
        # PyTorch does not tell when a hook is removed.
        if self._hooked and not all(map(self._has_other_hooks, self._hooked)):
            self.outdate()
        tables = self.tables
        if self._stepper.delivered_on is not None and not torch.cuda.is_current_stream_capturing():
            # The job's own optimizer may be stepping the cores there.
            current = torch.cuda.current_stream(tables.device)
            if current != self._stepper.delivered_on:
                current.wait_stream(self._stepper.delivered_on)
        trains = torch.is_grad_enabled()
        backend = self.lookup.backend_for(tables, batch)
        out, grouping = backend.forward(tables, batch, trains, grouping)
        if not trains:
            return out
        if len(self._stepper.stepped) < len(self.parameters):
            self.lookup.decay.follow_optimizers(tables)
        version = internals.version_of(self.clock)
        learns = batch.weights is not None and batch.weights.requires_grad
        call = ForwardCall(backend, tables, grouping, self._trained, self._linked, self._counted, version, learns)
        self._open.add(call)
        placeholder = self._from_host
        if placeholder.is_cuda and torch.cuda.is_current_stream_capturing():
            # A captured pass must not touch the stream on which `_from_host` was made.
            placeholder = self._device_leaf
        linked = [self.parameters[index] for index in self._linked]
        return _StoredLookup.apply([out], self, call, batch, batch.weights, placeholder, *linked)

    # Around the replay of a CUDA graph that holds a lookup, and perhaps its step.

    def before_replay(self, steps: bool) -> object:
        """Do the host's part of a call. The graph is valid while the result equals that from before its capture."""
        tables = self.tables
        backend: Any = self.lookup.backends.get(tables.device)
        if backend is not None:
            backend.poll_reports()
        if not steps:
            return tables
        with torch.no_grad():
            update = self._stepper.prepare_replay(tables, self._trained)
        return tables, self._trained, self._counted, update

    def why_not_capturable(self) -> str | None:
        """What needs the host in every step, if anything does."""
        if not self._stepper.update_for(self.tables, self._trained).uses_only_kernels:
            return "the optimizer of some TT tables has no kernel"
        if self._hooked:
            return "a TT core has a hook"
        if self.unstepped_hot_tables:
            return "hot rows have no in-backward optimizer"
        return None

    def after_replayed_step(self) -> None:
        self._stepper.count_step()

    # During a backward pass.

    @contextlib.contextmanager
    def naming(self, indexes: frozenset[int], steps: bool) -> Iterator[Named]:
        """Within this, a pass takes the gradients of just these parameters."""
        if self._sharing:
            raise RuntimeError(
                "these TT cores are sharded, so torch.autograd.grad and backward(inputs=...) cannot take their "
                "gradients. Call backward() without inputs."
            )
        self._named = Named(indexes, steps, (self._host_leaf, self._device_leaf))
        try:
            yield self._named
        finally:
            self._named = None

    def check_unchanged(self, call: ForwardCall) -> None:
        """Raise if the cores are no longer those that `call` used."""
        if call.version is not None and call.version != internals.version_of(self.clock):
            raise RuntimeError(_CHANGED)

    def receive(self, found: Found) -> None:
        """Take a lookup's part of the running pass."""
        running = self._pass()
        running.lookups.append(found)
        if found.grad.is_cuda:
            # Making a stream object takes the host a while, so they are kept.
            handle = internals.raw_stream(found.grad.device)
            if handle not in self._streams:
                self._streams[handle] = torch.cuda.current_stream(found.grad.device)
            running.streams[handle] = self._streams[handle]

    def _note_gradient(self, index: int) -> None:
        if not self._stepper.is_delivering and self.parameters[index].grad is not None:
            self._pass().others.add(index)

    def _pass(self) -> BackwardPass:
        """The engine holds it until the pass ends, so a pass that fails leaves nothing behind."""
        key = internals.backward_pass_id()
        running = self._passes.get(key)
        if running is None:
            running = BackwardPass(self._named)
            self._passes[key] = running
            internals.after_backward(functools.partial(self._finish, running))
        return running

    # At the end of a backward pass.

    @internals.never_compiled_alone
    def _finish(self, running: BackwardPass) -> None:
        calls = [found.call for found in running.lookups]
        for call in calls:
            self.check_unchanged(call)
            if not running.keeps_graph:
                self._open.discard(call)
        with running.in_turn_with_other_streams(self.tables.device), torch.no_grad():
            if running.named and not running.named.steps:
                self._return_gradients(running, running.named)
            elif running.others or any(map(running.trained_by, calls)):
                self._step(running)
        if not running.keeps_graph:
            for call in calls:
                call.grouping = None

    def _return_gradients(self, running: BackwardPass, named: Named) -> None:
        layout = self.lookup.layout
        tables = self.tables
        gradient, indexes = running.gradient_of_lookups(layout, tables)
        if gradient is None:
            return
        parts = layout.split_gradient(gradient)
        named.gradients.update({index: parts[index] for index in indexes})
        packed = indexes & layout.packed_parameters
        if packed:
            backend = self.lookup.hot_backend(tables.device)
            entries = running.entries_of_lookups(layout, backend, tables).sorted()
            named.gradients.update(backend.dense_gradients(tables, entries, packed))

    def _step(self, running: BackwardPass) -> None:
        self._copy_tables_for_open_calls()
        self._stepper.step(running, self.tables, self._hooked)
        if self._used or running.others:
            saved = (self._used | running.others) & self._stepper.stepped
            torch.autograd.graph.increment_version([self.parameters[index] for index in saved])
            self._used.clear()

    def _copy_tables_for_open_calls(self) -> None:
        """A forward call whose backward is still to come gets a copy of what this step or the job's will change."""
        if not self._open:
            return
        version = internals.version_of(self.clock)
        calls = [call for call in self._open if call.version == version]
        if not calls:
            return
        copy = self.tables.copy(with_packed_rows=any(call.has_learned_weights for call in calls))
        for call in calls:
            call.tables = copy
            call.version = None


class _StoredLookup(torch.autograd.Function):
    """Attaches a store's output to the graph."""

    @staticmethod
    def forward(
        ctx: Any,
        out: list[Tensor],
        store: Store,
        call: ForwardCall,
        batch: Batch,
        weights: Tensor | None,
        placeholder: Tensor,
        *linked: Tensor,
    ) -> Tensor:
        ctx.store = store
        ctx.call = call
        ctx.form = batch.size, batch.keys
        ctx.save_for_backward(batch.ids, batch.offsets, weights)
        return out[0]

    @staticmethod
    @internals.never_compiled_alone
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return torch.autograd.function.once_differentiable(_StoredLookup.backward)(ctx, grad)  # type: ignore[no-any-return]
        refuse_compiled_autograd()
        batch = Batch(*ctx.saved_tensors, *ctx.form)
        store, call = ctx.store, ctx.call
        store.check_unchanged(call)
        arguments = call.tables, batch, grad, call.grouping
        d_weights = call.backend.weight_gradient(*arguments) if ctx.needs_input_grad[4] else None
        flat = None
        d_linked = []
        if call.linked:
            flat = call.backend.core_gradient(*arguments)
            parts = store.lookup.layout.split_gradient(flat)
            packed = store.lookup.packed_gradients(store.tables, batch, grad, call.linked)
            d_linked = [packed[index] if index in packed else parts[index].clone() for index in call.linked]
        placeholder, _ = ctx.next_functions[-1 - len(call.linked)]
        if internals.backward_reaches(placeholder):
            store.receive(Found(call, batch, grad, flat))
        return None, None, None, None, d_weights, None, *d_linked


def refuse_compiled_autograd() -> None:
    if torch.compiler.is_compiling() or internals.compiles_autograd():
        raise RuntimeError(
            "compiled autograd, which TrainPipelineSparseDistCompAutograd uses, cannot trace the in-backward update of "
            "TT cores. Use TrainPipelineSparseDist."
        )


def _addresses(tables: Tables) -> list[int]:
    return [tensor.data_ptr() for tensor in tables.tensors]


def _hook(parameter: Tensor, callback: Callable[[Tensor], None]) -> Any:
    """A hook after each accumulation into `parameter.grad`. PyTorch refuses one on a parameter that is frozen."""
    trains = parameter.requires_grad
    hook = parameter.requires_grad_().register_post_accumulate_grad_hook(callback)
    parameter.requires_grad_(trains)
    return hook


def _let_go(parameters: Sequence[Tensor], hooks: Sequence[Any]) -> None:
    stored.release(parameters)
    for hook in hooks:
        hook.remove()
