"""Admits and evicts the hot rows that no store steps, right after the job's own optimizer has stepped them.

PyTorch gives a parameter no way to its optimizers. So when a hot weight has been given to one, the next backward pass
looks among the living objects for those that hold it, and puts step hooks on just these.
"""

import collections
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from flowtt_torchrec import internals
from flowtt_torchrec.modules.replicas import Counting
from flowtt_torchrec.ops import hot, packed
from flowtt_torchrec.ops.addends import slots_of
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.living import living_optimizers
from flowtt_torchrec.ops.lookup import Lookup
from flowtt_torchrec.ops.member import Group
from flowtt_torchrec.ops.peers import Peers
from flowtt_torchrec.ops.table import Tables

# A step counts at most this many of the latest batches. The bound matters for hot rows that nothing ever steps.
MAX_WAITING_BATCHES = 64


@dataclass
class _Waiting:
    """A batch whose gradient has reached the hot rows of `tables`, which are still to be stepped.

    One that `is_global` has the ids of all replicas, from `HotBackend.global_batch`.
    """

    batch: Batch
    tables: set[int]
    backward_pass: int
    is_global: bool


class OwnOptimizerUpkeep:
    """For the hot rows of one collection."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._list_tables: Callable[[], Tables]
        self._waiting: collections.deque[_Waiting] = collections.deque(maxlen=MAX_WAITING_BATCHES)
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def count_at_next_step(
        self, out: Tensor, batch: Batch, counting: Counting, list_tables: Callable[[], Tables]
    ) -> None:
        """Once backward has passed through `out`, let the next step of the `counting` tables count its `batch`."""
        self._list_tables = list_tables
        out.register_hook(functools.partial(self._note_gradient, batch._replace(weights=None), counting))

    def follow_steps_by_hand(self) -> None:
        """Before a training call: catch up with the steps that were made without an optimizer that has the hooks."""
        if not self._waiting or internals.backward_pass_id() >= 0:
            return
        tables = self._list_tables()
        stepped = set()
        for place, weight, _ in tables.hot_tensors:
            slots = slots_of(weight)
            if slots is not None and slots.was_stepped:
                stepped.add(place)
        self._keep_up(tables, stepped, stepped)

    @internals.never_compiled_alone
    def _note_gradient(self, batch: Batch, counting: Counting, _grad: Tensor) -> None:
        running = internals.backward_pass_id()
        if counting.is_under_fsdp:
            # Only by then has FSDP put the sharded weights back, which are those that the optimizers hold.
            internals.after_backward(functools.partial(self._note_sharded_gradient, batch, counting, running))
            return
        tables = self._list_tables()
        # The batches of a gradient that was cleared before any step do not count.
        cleared = {place for place, weight, _ in tables.hot_tensors if weight.grad is None}
        for waiting in self._waiting:
            if waiting.backward_pass != running:
                waiting.tables -= cleared
        self._drop_counted_batches()
        self._wait(tables, batch, counting, running)

        has_new_optimizer = False
        for slots in filter(None, (slots_of(weight) for _, weight, _ in tables.hot_tensors)):
            has_new_optimizer |= slots.may_have_new_optimizer
            slots.may_have_new_optimizer = False
            slots.was_stepped = False
        if has_new_optimizer:
            self._hook_optimizers(tables)

    @internals.never_compiled_alone
    def _note_sharded_gradient(self, batch: Batch, counting: Counting, running: int) -> None:
        tables = self._list_tables()
        weight = tables.each[counting.tables[0]].hot_weight
        if not isinstance(weight, DTensor):
            raise RuntimeError(
                "under FSDP, hot rows train only with fully_shard, and only if it reshards after backward. "
                "Use that, or give the tables no hot rows."
            )
        mesh = weight.device_mesh
        group: Any = mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
        self._wait(tables, batch, counting._replace(peers=Peers(group)), running)
        followed = {place for optimizer in self._optimizers for place in _groups_by_table(optimizer, tables)}
        if not followed.issuperset(counting.tables):
            self._hook_optimizers(tables)

    def _wait(self, tables: Tables, batch: Batch, counting: Counting, running: int) -> None:
        """Replicas exchange their ids here, since DDP may step on a thread that takes no collectives."""
        if counting.peers:
            with torch.no_grad(), internals.without_subclasses():
                batch = self._lookup.hot_backend(tables.device).global_batch(tables, batch, counting.peers)
        self._waiting.append(_Waiting(batch, set(counting.tables), running, counting.peers is not None))

    def _hook_optimizers(self, tables: Tables) -> None:
        for optimizer in living_optimizers(self, tables.cores[0]):
            if optimizer not in self._optimizers and _groups_by_table(optimizer, tables):
                self._optimizers.add(optimizer)
                optimizer.register_step_pre_hook(_step_hook(self._before_step))
                optimizer.register_step_post_hook(_step_hook(self._after_step))

    def _before_step(self, optimizer: Optimizer) -> None:
        tables = self._list_tables()
        groups = {each: _groups_by_table(each, tables) for each in self._optimizers}
        for place, weight, index in tables.hot_tensors:
            if place in groups[optimizer]:
                hot.restart_state(weight, index, [own[place] for own in groups.values() if place in own])

    def _after_step(self, optimizer: Optimizer) -> None:
        tables = self._list_tables()
        groups = _groups_by_table(optimizer, tables)
        stepped = {place for place, weight, _ in tables.hot_tensors if place in groups and weight.grad is not None}
        # A `GradScaler` leaves it to a fused optimizer to skip a step, by this flag on the device.
        overflow = getattr(optimizer, "found_inf", None)
        skipped = None
        if isinstance(overflow, Tensor):
            skipped = overflow.to(tables.device).bool().int().flatten().repeat(len(tables.each))
        self._keep_up(tables, stepped, {place for place in stepped if not groups[place].rests}, skipped)

    def _keep_up(self, tables: Tables, stepped: set[int], moved: set[int], skipped: Tensor | None = None) -> None:
        """The `stepped` tables are done with the waiting batches, and those that have `moved` count them."""
        with torch.no_grad(), internals.without_subclasses():
            backend = self._lookup.hot_backend(tables.device)
            # FSDP's working copies.
            copies: dict[Any, packed.Rows] = {
                weight: packed.Rows.of(tables.each[place].hot_codes, index)  # type: ignore[arg-type]
                for place, weight, index in tables.hot_tensors
                if place in moved and isinstance(weight, DTensor)
            }
            for weight, rows in copies.items():
                rows.write(weight.full_tensor())
            for waiting in self._waiting:
                chosen = tuple(sorted(waiting.tables & moved))
                if chosen:
                    counter = backend.joined if waiting.is_global else backend.local
                    counter.upkeep(tables, waiting.batch, chosen, skipped)
                waiting.tables -= stepped
            for weight, rows in copies.items():
                weight.copy_(hot.sharded_like(weight, rows.values()))
            for place, weight, index in tables.hot_tensors:
                if place in moved and weight.grad is not None:
                    # The job may go on accumulating into a gradient that evicted rows have a part in.
                    hot.fill_rows(weight.grad, hot.stale_slots(weight, index), 0)
        self._drop_counted_batches()

    def _drop_counted_batches(self) -> None:
        left = [waiting for waiting in self._waiting if waiting.tables]
        self._waiting = collections.deque(left, maxlen=MAX_WAITING_BATCHES)


def _groups_by_table(optimizer: Optimizer, tables: Tables) -> dict[int, Group]:
    """The group in `optimizer` of each table whose hot weight it holds."""
    places = {id(weight): place for place, weight, _ in tables.hot_tensors}
    return {
        places[id(parameter)]: Group(optimizer, position)
        for position, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
        if id(parameter) in places
    }


def _step_hook(method: Callable[[Optimizer], None]) -> Callable[..., None]:
    """A hook that does not keep the collection alive."""
    reference = weakref.WeakMethod(method)

    @torch.compiler.disable
    def hook(optimizer: Optimizer, *_: Any) -> None:
        live = reference()
        if live is not None:
            live(optimizer)

    return hook  # type: ignore[no-any-return]
