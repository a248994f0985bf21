"""Makes a store's one step from all that a backward pass has found."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from flowtt_torchrec import internals
from flowtt_torchrec.ops.backward_pass import BackwardPass, Found
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda.backend import CudaBackend
from flowtt_torchrec.ops.cuda.wave import Wave
from flowtt_torchrec.ops.lookup import Lookup
from flowtt_torchrec.ops.peers import Peers
from flowtt_torchrec.ops.table import Tables
from flowtt_torchrec.ops.update import Update, members_of


class Sharing(NamedTuple):
    """What a sharded collection adds to a store. The gradients of its cores cannot pass through autograd.

    Attributes:
        reduce: combines the flat gradients of the ranks that hold the same cores, in place; None for one rank.
        shares: for each parameter, what scales a gradient that did not come from a lookup, before `reduce`.
        on_new_optimizer: is called with a parameter that the job seems to be giving to an optimizer.
        peers: the ranks that look up replicas of the same hot rows, or None.
    """

    reduce: Callable[[Tensor], None] | None
    shares: Sequence[float]
    on_new_optimizer: Callable[[Tensor], None] | None = None
    peers: Peers | None = None


class Stepper:
    """Steps each of `parameters` by its `optimizers`, and admits and evicts hot rows.

    Args:
        clock: the store's. Each step adds to its version.

    Attributes:
        is_delivering: whether it is putting gradients into `.grad` itself.
        delivered_on: the CUDA stream on which it last left gradients for the job's own optimizer, or None.
    """

    def __init__(
        self,
        lookup: Lookup,
        parameters: Sequence[Tensor],
        optimizers: Sequence[Sequence[Optimizer]],
        sharing: Sharing | None,
        clock: Tensor,
    ) -> None:
        self._lookup = lookup
        self._parameters = parameters
        self._optimizers = optimizers
        self._sharing = sharing
        self._peers = sharing.peers if sharing else None
        self._clock = clock
        self._stepped: frozenset[int] | None = None
        self.is_delivering = False
        self.delivered_on: torch.cuda.Stream | None = None
        self._update: Update | None = None
        # The parameters that `_update` was made for, and those among them that have no optimizer.
        self._trained: frozenset[int] = frozenset()
        self._unstepped: frozenset[int] = frozenset()
        self._version_after_step = -1

    @property
    def stepped(self) -> frozenset[int]:
        """The indexes of the parameters that have an optimizer."""
        if self._stepped is None:
            self._stepped = frozenset(index for index, own in enumerate(self._optimizers) if own)
        return self._stepped

    def follow_optimizers(self) -> None:
        """An entry of `optimizers` has been replaced."""
        self._stepped = None
        self._update = None

    def forget_addresses(self) -> None:
        self._update = None

    def update_for(self, tables: Tables, trained: frozenset[int]) -> Update:
        """What steps those of the `trained` parameters that have an optimizer. Making it creates their state."""
        is_same = trained is self._trained or trained == self._trained
        if self._update is None or not is_same or not self._update.refresh():
            with internals.without_subclasses():
                members = members_of(self._lookup.layout, tables, self._parameters, self._optimizers)
                chosen = [member for index, member in members.items() if index in trained]
                self._update = Update(self._lookup.layout, tables.device, chosen)
            self._unstepped = trained - self.stepped
            self._version_after_step = -1
        self._trained = trained
        return self._update

    def step(self, running: BackwardPass, tables: Tables, hooked: Collection[int]) -> None:
        """`hooked` has the indexes of the parameters on whose gradient the job has a hook."""
        in_kernels = self._step_in_backward_kernel, self._step_rows_in_backward_kernel
        if hooked or not any(step(running, tables) for step in in_kernels):
            self._step_from_flat_gradient(running, tables, hooked)
        self.count_step()

    def prepare_replay(self, tables: Tables, trained: frozenset[int]) -> Update:
        """Do what a captured step leaves out: follow the optimizers' options, and what was loaded since the last."""
        update = self._begin(tables, trained)
        if update.kernels:
            update.kernels.prepare()
        return update

    def count_step(self) -> None:
        if self.stepped:
            torch.autograd.graph.increment_version(self._clock)
        self._version_after_step = internals.version_of(self._clock)

    def _begin(self, tables: Tables, trained: frozenset[int]) -> Update:
        update = self.update_for(tables, trained)
        if self._version_after_step != internals.version_of(self._clock):
            # Hot rows that were loaded or filled in may still have the optimizer state of other rows.
            update.restart_state()
        return update

    def _count(self, update: Update, tables: Tables, batch: Batch, chosen: tuple[int, ...]) -> None:
        if chosen:
            self._lookup.hot_backend(tables.device).upkeep(tables, batch, chosen, update.skipped, self._peers)

    def _count_late(self, update: Update, running: BackwardPass, tables: Tables, delayed: Collection[int]) -> None:
        has_counted = False
        for call, batch, _, _ in running.lookups:
            chosen = update.moving_hot_tables(call.counted).delaying(delayed).late
            self._count(update, tables, batch, chosen)
            has_counted |= bool(chosen)
        if has_counted:
            update.restart_state()

    def _step_in_backward_kernel(self, running: BackwardPass, tables: Tables) -> bool:
        """Step with no gradient of the cores' size, if one lookup's gradient is all there is. Returns False if not."""
        if not self._has_one_gpu_lookup(running, tables):
            return False
        call, batch, grad, _ = running.lookups[0]
        backend = call.backend
        if not backend.can_step(call.grouping):
            return False
        update = self._begin(tables, running.trained_by(call))
        if update.kernels is None or not update.suits_backward_kernel or self._unstepped:
            return False
        update.kernels.prepare()
        row_rules = update.packed.records if update.packed else None
        rates = *update.kernels.rates, row_rules.address if row_rules else 0
        count_early = self._counting_by_wave(update, tables, running.lookups[0])
        outer = backend.step_used_parts(tables, batch, grad, call.grouping, rates, update.skipped, count_early)
        update.kernels.update_outer_cores(outer)
        if row_rules:
            row_rules.count_step(update.skipped)
        self._count_late(update, running, tables, ())
        return True

    def _step_rows_in_backward_kernel(self, running: BackwardPass, tables: Tables) -> bool:
        """Where the cores need a flat gradient, step the packed rows while forming it. Returns False if it cannot."""
        if not self._lookup.layout.packed_parameters or not self._has_one_gpu_lookup(running, tables):
            return False
        (found,) = running.lookups
        call, batch, grad, _ = found
        if not call.backend.can_step_rows(call.grouping):
            return False
        update = self._begin(tables, running.trained_by(call))
        if update.packed is None or update.packed.records is None or update.needs_dense_gradient or self._unstepped:
            return False
        rules = update.packed.records
        arguments = rules.address, update.skipped, self._counting_by_wave(update, tables, found)
        flat = call.backend.core_gradient_stepping_rows(tables, batch, grad, call.grouping, *arguments)
        rules.count_step(update.skipped)
        update.apply(flat)
        self._count_late(update, running, tables, ())
        return True

    def _has_one_gpu_lookup(self, running: BackwardPass, tables: Tables) -> bool:
        """Whether the whole gradient is that of one lookup in the present tables, which kernels are still to form."""
        if len(running.lookups) != 1 or running.others or (self._sharing and self._sharing.reduce):
            return False
        call, _, _, flat = running.lookups[0]
        return flat is None and call.tables is tables and isinstance(call.backend, CudaBackend)

    def _counting_by_wave(self, update: Update, tables: Tables, found: Found) -> Callable[[Wave], None]:
        early = update.moving_hot_tables(found.call.counted).early
        return lambda wave: self._count(update, tables, found.batch, wave.among(early))

    def _step_from_flat_gradient(self, running: BackwardPass, tables: Tables, hooked: Collection[int]) -> None:
        layout = self._lookup.layout
        gradient, trained = running.gradient_of_lookups(layout, tables)
        if gradient is None:
            gradient = tables.cores[0].new_zeros(layout.gradient_size)
        backend = self._lookup.hot_backend(tables.device) if layout.packed_parameters else None
        entries = None
        if backend and not layout.packed_parameters.isdisjoint(trained):
            entries = running.entries_of_lookups(layout, backend, tables)
        # The gradients of the packed weights that need a dense one, by index.
        dense = {}
        for index in running.others:
            parameter = self._parameters[index]
            share = self._sharing.shares[index] if self._sharing else 1
            assert parameter.grad is not None
            if index in layout.packed_parameters:
                dense[index] = parameter.grad * share
            else:
                self._part(gradient, index).add_(parameter.grad, alpha=share)
            parameter.grad = None
        if running.others:
            trained |= running.others
        update = self._begin(tables, trained)
        delivered = trained.intersection(hooked) if self._sharing else frozenset()
        wanted = layout.packed_parameters & update.needs_dense_gradient.union(dense, delivered, self._unstepped)
        if backend and entries and wanted:
            for index, part in backend.dense_gradients(tables, entries.sorted(), wanted).items():
                dense[index] = part.add_(dense[index]) if index in dense else part
        if self._sharing and self._sharing.reduce:
            for each in gradient, *map(dense.get, sorted(dense)):
                self._sharing.reduce(each)  # type: ignore[arg-type]
        if self._sharing:
            self._deliver(gradient, dense, delivered)
        update.apply(gradient)
        if dense:
            update.apply_to_packed(dense)
        with_dense = [layout.parameter_tables[index] for index in dense]
        if backend and entries and update.packed:
            entries = (entries.of_all(self._peers) if self._peers else entries).sorted()
            # The entries of a single lookup have each id of the global batch once, so they serve the upkeep too.
            has_all_ids = len(running.lookups) == 1 and self._peers and not self._peers.split_columns
            for call, batch, _, _ in running.lookups:
                early = update.moving_hot_tables(call.counted).delaying(with_dense).early
                if early and has_all_ids:
                    backend.joined.upkeep(tables, backend.batch_of(entries.keys), early, update.skipped)
                else:
                    self._count(update, tables, batch, early)
            update.packed.apply(backend, tables, entries, update.skipped, with_dense)
        self._count_late(update, running, tables, with_dense)

    def _deliver(self, gradient: Tensor, dense: dict[int, Tensor], hooked: frozenset[int]) -> None:
        """Do for sharded cores what autograd does for others: run hooks, and fill the `.grad` of unstepped ones."""
        self.is_delivering = True
        try:
            for index in sorted(hooked | self._unstepped):
                parameter = self._parameters[index]
                part = dense[index] if index in dense else self._part(gradient, index)
                if index in hooked:
                    parameter.backward(part.clone())
                elif parameter.grad is None:
                    parameter.grad = part
                else:
                    parameter.grad.add_(part)
                if index in self.stepped and parameter.grad is not None:
                    part.copy_(parameter.grad)
                    parameter.grad = None
        finally:
            self.is_delivering = False
        if self._unstepped and gradient.is_cuda:
            self.delivered_on = torch.cuda.current_stream(gradient.device)

    def _part(self, flat_gradient: Tensor, index: int) -> Tensor:
        shape = self._parameters[index].shape
        start = self._lookup.layout.gradient_offsets[index]
        return flat_gradient[start : start + shape.numel()].view(shape)
