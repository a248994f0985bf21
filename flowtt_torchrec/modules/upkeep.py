"""Admits and evicts the hot rows that no store steps, when the job's own optimizer steps them.

Packed rows count a batch before its gradient is formed, as ops/next_index.py says. fp32 rows count it after the step.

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
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from flowtt_torchrec import internals
from flowtt_torchrec.modules.replicas import Counting
from flowtt_torchrec.ops import hot, next_index, packed
from flowtt_torchrec.ops.addends import slots_of
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.living import living_optimizers
from flowtt_torchrec.ops.lookup import Lookup
from flowtt_torchrec.ops.member import Group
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


@dataclass(eq=False)
class _Call:
    """A lookup whose backward may still come, and the pass that has counted it last."""

    batch: Batch
    counting: Counting
    node: "weakref.ref[Any]"
    counted_in: int = -1


class OwnOptimizerUpkeep:
    """For the hot rows of one collection."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._list_tables: Callable[[], Tables]
        self._waiting: collections.deque[_Waiting] = collections.deque(maxlen=MAX_WAITING_BATCHES)
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # In the order in which they were made. The hook on its output keeps each alive.
        self._calls: weakref.WeakKeyDictionary[_Call, None] = weakref.WeakKeyDictionary()

    def count_at_next_step(
        self, out: Tensor, batch: Batch, counting: Counting, list_tables: Callable[[], Tables]
    ) -> None:
        """Once backward has passed through `out`, let the next step of the `counting` tables count its `batch`."""
        self._list_tables = list_tables
        call = _Call(batch._replace(weights=None), counting, weakref.ref(out.grad_fn))
        self._calls[call] = None
        out.register_hook(functools.partial(self._note_gradient, call))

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
    def _note_gradient(self, call: _Call, _grad: Tensor) -> None:
        """The first lookup that a pass reaches counts for all that it will reach."""
        running = internals.backward_pass_id()
        if call.counted_in == running:
            return
        tables = self._list_tables()
        self._forget_cleared_gradients(tables, running)
        calls = [each for each in reversed(list(self._calls)) if each is call or _is_still_to_come(each, running)]
        with torch.no_grad(), internals.without_subclasses():
            self._count(tables, calls, running)

        has_new_optimizer = False
        for place, weight, _ in tables.stepped_hot_tensors():
            slots = slots_of(weight)
            if slots is not None:
                has_new_optimizer |= slots.may_have_new_optimizer
                slots.may_have_new_optimizer = False
                slots.was_stepped = False
            elif isinstance(weight, DTensor) and place in call.counting.tables:
                # FSDP's working copy does not say when an optimizer takes it.
                has_new_optimizer |= not any(place in _groups_by_table(each, tables) for each in self._optimizers)
        if has_new_optimizer:
            self._hook_optimizers(tables)

    def _forget_cleared_gradients(self, tables: Tables, running: int) -> None:
        """The batches of a gradient that was cleared before any step do not count."""
        cleared = set()
        for (place, weight, index), shown in zip(tables.stepped_hot_tensors(), tables.hot_tensors, strict=True):
            if weight.grad is None and shown[1].grad is None:
                cleared.add(place)
                if not next_index.is_in_use(index):
                    next_index.drop(index)
        for waiting in self._waiting:
            if waiting.backward_pass != running:
                waiting.tables -= cleared
        self._drop_counted_batches()

    def _count(self, tables: Tables, calls: list[_Call], running: int) -> None:
        """Count `calls` into the next indexes of the tables that can have one, and let them wait for the others."""
        backend = self._lookup.hot_backend(tables.device)
        counted = {place for call in calls for place in call.counting.tables}
        following = {}
        for place, _, index in tables.hot_tensors:
            copy = next_index.take(index) if place in counted and place in self._lookup.layout.packed_place else None
            if copy is not None:
                following[place] = copy
        earlier_tags = {place: packed.Index.of(copy).tags.clone() for place, copy in following.items()}
        next_tables = tables.with_hot_indexes(following)
        for call in calls:
            call.counted_in = running
            places, peers = call.counting
            # Replicas exchange their ids here, since DDP may step on a thread that takes no collectives.
            batch = backend.global_batch(tables, call.batch, peers) if peers else call.batch
            early = tuple(place for place in places if place in following)
            if early:
                (backend.joined if peers else backend.local).upkeep(next_tables, batch, early, None)
            if len(early) < len(places):
                self._waiting.append(_Waiting(batch, set(places).difference(early), running, peers is not None))
        for place, weight, _ in *tables.hot_tensors, *tables.stepped_hot_tensors():
            if place in following and weight.grad is not None:
                # Evicted rows have a part in the gradient that has been accumulated so far.
                is_new = packed.Index.of(following[place]).tags != earlier_tags[place]
                hot.fill_rows(weight.grad, is_new.flatten(), 0)

    def _hook_optimizers(self, tables: Tables) -> None:
        for optimizer in living_optimizers(self, tables.cores[0]):
            if optimizer not in self._optimizers and _groups_by_table(optimizer, tables):
                self._optimizers.add(optimizer)
                optimizer.register_step_pre_hook(_step_hook(self._before_step_or_closure))
                optimizer.register_step_post_hook(_step_hook(self._after_step))

    def _before_step_or_closure(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """A step with a closure gets its gradients only from that. `args` start with the optimizer."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_step(optimizer)
            return None

        def followed() -> Any:
            loss = closure()
            self._before_step(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], followed, *args[2:]), kwargs
        return args, kwargs | {"closure": followed}

    @torch.no_grad()
    def _before_step(self, optimizer: Optimizer) -> None:
        tables = self._list_tables()
        groups = {each: _groups_by_table(each, tables) for each in self._optimizers}
        for place, weight, index in tables.stepped_hot_tensors():
            if place not in groups[optimizer]:
                continue
            if weight.grad is None or groups[optimizer][place].rests:
                next_index.drop(index)
            is_new = next_index.adopt(index, _overflow_of(optimizer, tables.device))
            if is_new is not None and isinstance(weight, DTensor):
                hot.fill_rows(weight, is_new, 0)
            hot.restart_state(weight, index, [own[place] for own in groups.values() if place in own])

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        tables = self._list_tables()
        groups = _groups_by_table(optimizer, tables)
        weights = tables.stepped_hot_tensors()
        stepped = {place for place, weight, _ in weights if place in groups and weight.grad is not None}
        overflow = _overflow_of(optimizer, tables.device)
        skipped = None if overflow is None else overflow.int().repeat(len(tables.each))
        self._keep_up(tables, stepped, {place for place in stepped if not groups[place].rests}, skipped)

    def _keep_up(self, tables: Tables, stepped: set[int], moved: set[int], skipped: Tensor | None = None) -> None:
        """The `stepped` tables are done with the waiting batches, and those that have `moved` count them."""
        weights = tables.stepped_hot_tensors()
        with torch.no_grad(), internals.without_subclasses():
            backend = self._lookup.hot_backend(tables.device)
            working_copies: dict[Any, packed.Rows] = {
                weight: packed.Rows.of(tables.each[place].hot_codes, index)  # type: ignore[arg-type]
                for place, weight, index in weights
                if place in moved and isinstance(weight, DTensor)
            }
            for weight, rows in working_copies.items():
                rows.write(weight.full_tensor())
            counted: set[int] = set()
            for waiting in self._waiting:
                chosen = tuple(sorted(waiting.tables & moved))
                if chosen:
                    counter = backend.joined if waiting.is_global else backend.local
                    counter.upkeep(tables, waiting.batch, chosen, skipped)
                counted.update(chosen)
                waiting.tables -= stepped
            for weight, rows in working_copies.items():
                weight.copy_(hot.sharded_like(weight, rows.values()))
            for place, weight, index in weights:
                if place in counted and weight.grad is not None:
                    # The job may go on accumulating into a gradient that evicted rows have a part in.
                    hot.fill_rows(weight.grad, hot.stale_slots(weight, index), 0)
        self._drop_counted_batches()

    def _drop_counted_batches(self) -> None:
        left = [waiting for waiting in self._waiting if waiting.tables]
        self._waiting = collections.deque(left, maxlen=MAX_WAITING_BATCHES)


def _is_still_to_come(call: _Call, running: int) -> bool:
    return call.counted_in != running and internals.backward_reaches(call.node())


def _overflow_of(optimizer: Optimizer, device: torch.device) -> Tensor | None:
    """A `GradScaler` leaves it to a fused optimizer to skip a step, by a flag on the device."""
    overflow = getattr(optimizer, "found_inf", None)
    return overflow.to(device).any() if isinstance(overflow, Tensor) else None


def _groups_by_table(optimizer: Optimizer, tables: Tables) -> dict[int, Group]:
    """The group in `optimizer` of each table whose hot weight it holds."""
    places = {id(weight): place for place, weight, _ in tables.stepped_hot_tensors()}
    return {
        places[id(parameter)]: Group(optimizer, position)
        for position, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
        if id(parameter) in places
    }


def _step_hook(method: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that does not keep the collection alive."""
    reference = weakref.WeakMethod(method)

    @torch.compiler.disable
    def hook(*arguments: Any) -> Any:
        live = reference()
        return None if live is None else live(*arguments)

    return hook  # type: ignore[no-any-return]
