"""The index that packed hot rows will have in their next step, where the job's own optimizer makes that step.

A row that a batch admits is to get that batch's gradient, so the upkeep must precede `.grad`. Yet rows must stay as
they are if no step follows. So the upkeep runs on a copy of the index, `.grad` follows that copy, and the step
adopts it.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flowtt_torchrec import internals
from flowtt_torchrec.ops import packed


class _Pass:
    """The engine holds it until the running backward pass has ended or failed."""

    def __call__(self) -> None:
        pass


@dataclass
class _State:
    """Of one table's rows.

    Attributes:
        copy: the next index, or None.
        clock: that of the present index when it was copied.
        user: the backward pass whose gradients follow `copy`, and may still be on their way to `.grad`.
        reads: the nodes of the weight's uses other than lookups, whose gradients follow the present index.
    """

    copy: Tensor | None = None
    clock: Tensor | None = None
    user: "weakref.ref[_Pass] | None" = None
    reads: "weakref.WeakSet[Any]" = field(default_factory=weakref.WeakSet)


# By the storage of the present index.
_STATES: weakref.WeakKeyDictionary[Any, _State] = weakref.WeakKeyDictionary()


def _state_of(index: Tensor) -> _State:
    return _STATES.setdefault(index.untyped_storage(), _State())


def for_gradient(index: Tensor) -> Tensor:
    """The index whose slots a dense gradient of the rows with `index` is to follow."""
    copy = _state_of(index).copy
    return index if copy is None else copy


def read(values: Tensor, index: Tensor) -> Tensor:
    """`values`, which have a row for each slot of `index` and require a gradient, for a use other than a lookup."""
    return _Read.apply(values, [index])  # type: ignore[no-any-return]


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, index: list[Tensor]) -> Tensor:
        ctx.index = index[0]
        _state_of(ctx.index).reads.add(ctx)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """An earlier pass may have given some slots to other rows."""
        following = for_gradient(ctx.index)
        if following is ctx.index:
            return grad, None
        is_new = packed.Index.of(following).tags != packed.Index.of(ctx.index).tags
        return grad.masked_fill(is_new.reshape(-1, 1), 0), None


def is_in_use(index: Tensor) -> bool:
    user = _state_of(index).user
    return user is not None and user() is not None


def take(index: Tensor) -> Tensor | None:
    """In a backward pass, before any gradient of the rows: the copy for its upkeep. None if it must stay as it is."""
    state = _state_of(index)
    if is_in_use(index) or any(map(internals.backward_reaches, state.reads)):
        return None
    if state.copy is None:
        state.copy = index.clone()
        state.clock = packed.Index.of(index).clock.clone()
    user = _Pass()
    internals.after_backward(user)
    state.user = weakref.ref(user)
    return state.copy


def drop(index: Tensor) -> None:
    _state_of(index).copy = None


def adopt(index: Tensor, skips: Tensor | None = None) -> Tensor | None:
    """Before a step that does not skip. Returns whether each slot has a new row, or None if there is no copy."""
    state = _state_of(index)
    if state.copy is None:
        return None
    present = packed.Index.of(index)
    following = packed.Index.of(state.copy)
    state.copy = None
    # Other rows may have been copied in meanwhile.
    assert state.clock is not None
    holds = present.clock == state.clock
    if skips is not None:
        holds &= ~skips
    is_new = (present.tags != following.tags) & holds
    present.scales.masked_fill_(is_new, 0)
    for own, new in (
        (present.clock, following.clock),
        (present.tags, following.tags),
        (present.low_counts, following.low_counts),
        (present.high_counts, following.high_counts),
    ):
        torch.where(holds, new, own, out=own)
    return is_new.flatten()
