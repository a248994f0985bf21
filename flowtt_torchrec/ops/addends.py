"""Hot weights, and what is computed from them, keep the index that says which row each slot belongs to.

A moving average of a model blends its parameters slot by slot, while training gives the slots to other rows. So where
two tensors of addends meet, both are first arranged by one index, in which a row that a tensor lacks has the addend 0.
A copy takes the index of its source. Arithmetic takes the index that has counted more ids.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flowtt_torchrec import internals
from flowtt_torchrec.ops import hot

# The functions through which the index is followed. Each stands for its in-place and `foreach` forms too.
_CONVERSIONS = {"detach", "data", "clone", "contiguous", "to", "cpu", "cuda", "float", "double", "half", "bfloat16"}
_ARITHMETIC = {"add", "sub", "mul", "div", "true_divide", "neg", "lerp", "copy"}
_REDUCTIONS = {"mean", "sum"}
# The in-place functions by which a hand-written update steps a parameter.
_STEPS = {"add", "sub", "addcdiv", "addcmul"}
# The attributes of a parameter that its pickle leaves out. A store sets the second.
NOT_PICKLED = "slots", "held_by_store"


@dataclass(eq=False)
class Slots:
    """The index of a tensor of addends, which its aliases share.

    Attributes:
        is_live: whether `index` is a table's own, which changes in place. Any other never changes.
        is_blended: whether the addends were computed from several tensors, so that `index` may be a new one.
        codes: the values of a table's own packed rows; else None.
        may_have_new_optimizer, was_stepped: what modules/upkeep.py needs to know about a table's own.
    """

    index: Tensor
    count: int
    is_live: bool = False
    is_blended: bool = False
    codes: Tensor | None = None
    may_have_new_optimizer: bool = True
    was_stepped: bool = False

    def snapshot(self) -> "Slots":
        index = self.index.clone() if self.is_live else self.index
        return Slots(index, self.count, is_blended=self.is_blended)

    def adopt(self, other: "Slots") -> None:
        if other is self:
            return
        if self.is_live:
            self.index.data.copy_(other.index)
        else:
            self.index = other.snapshot().index
            self.is_blended = True


class Addends(Tensor):
    """A tensor with a row for each of the `slots`. It is saved as an ordinary tensor."""

    slots: Slots

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            with internals.without_subclasses():
                return function(*args, **kwargs)
        if any(hasattr(kind, "takes_calls_of_addends") for kind in types):
            return NotImplemented
        with internals.without_subclasses():
            return call(function, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return internals.plain(self).__reduce_ex__(protocol)


class HotWeight(Addends, nn.Parameter):
    """The parameter `hot.weight`. A copy or a pickle of it is an ordinary parameter, until its module adopts it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), nn.Parameter(internals.plain(self).clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        ordinary = nn.Parameter(internals.plain(self), self.requires_grad)
        vars(ordinary).update({name: value for name, value in vars(self).items() if name not in NOT_PICKLED})
        return ordinary.__reduce_ex__(protocol)


internals.allow_foreach(HotWeight)


def attach(weight: Tensor, index: Tensor) -> None:
    """Make `index` the one of a table's `weight`. Another library's kind of parameter is left as it is."""
    if type(weight) in (nn.Parameter, Addends):
        weight.__class__ = HotWeight
    slots = slots_of(weight)
    if isinstance(weight, HotWeight) and (slots is None or slots.index is not index):
        weight.slots = Slots(index, len(weight), is_live=True)


def slots_of(value: Any) -> Slots | None:
    return vars(value).get("slots") if isinstance(value, Addends) else None


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a function of PyTorch on arguments among which are `Addends`. Subclasses must be switched off."""
    name = internals.function_name(function).removeprefix("_foreach_")
    in_place = name.endswith("_")
    name = name.removesuffix("_")
    if not args or "out" in kwargs:
        return function(*args, **kwargs)
    if function.__name__ == "__set__":
        if name == "data" and args[0].data_ptr() != args[1].data_ptr():
            note_new_data(*args)
        return function(*args)
    if name == "stack":
        return _stack(function, args, kwargs)
    if in_place and name in _STEPS and len(args) > 1:
        _note_steps(args[0], args[1])
    if name in _ARITHMETIC:
        return _arithmetic(function, name, in_place, args, kwargs)

    result = function(*args, **kwargs)
    slots = slots_of(args[0])
    if name == "requires_grad" and in_place and not isinstance(result, HotWeight):
        # It is now a parameter in its own right, whose slots mean what its user takes them to.
        vars(result).pop("slots", None)
    if slots is None or result is args[0]:
        return result
    if name == "is_leaf":
        # Every optimizer asks this of a parameter that it is given.
        slots.may_have_new_optimizer = True
    elif name in _CONVERSIONS:
        is_alias = result.data_ptr() == args[0].data_ptr()
        _carry(result, slots if is_alias else slots.snapshot())
    elif name in _REDUCTIONS and args[0].dim() == 3 and result.shape == args[0].shape[1:]:
        _carry(result, slots)
    return result


def _carry(result: Any, slots: Slots | None) -> None:
    if slots is not None and type(result) is Tensor and not result.requires_grad and not result.is_meta:
        result.__class__ = Addends
        vars(result)["slots"] = slots


def note_new_data(target: Tensor, values: Tensor) -> None:
    own = slots_of(target)
    given = slots_of(values)
    if own is not None and given is None:
        own.was_stepped = True
    elif own is not None and given is not None and own.count == given.count:
        own.adopt(given)


def _note_steps(targets: Any, operands: Any) -> None:
    for target, operand in _pairs(targets, operands):
        slots = slots_of(target)
        if slots is not None and slots_of(operand) is None:
            slots.was_stepped = True


def _pairs(first: Any, second: Any) -> list[tuple[Any, Any]]:
    """The operands of each of the calls that a `foreach` function stands for, or those of a single call."""
    if not isinstance(first, list | tuple):
        return [(first, second)]
    if isinstance(second, list | tuple):
        return list(zip(first, second, strict=True))
    return [(each, second) for each in first]


def _arithmetic(function: Any, name: str, in_place: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    second = args[1] if len(args) > 1 else None
    aligned = [_align(*pair, name, in_place) for pair in _pairs(args[0], second)]
    firsts, seconds, slots = map(list, zip(*aligned, strict=True))
    is_foreach = isinstance(args[0], list | tuple)
    if not is_foreach:
        operands = [firsts[0], seconds[0]]
    elif isinstance(second, list | tuple):
        operands = [firsts, seconds]
    else:
        operands = [firsts, second]
    result = function(*operands[: len(args)], *args[2:], **kwargs)
    if not in_place:
        for each, own in zip(result if is_foreach else [result], slots, strict=True):
            _carry(each, own)
    return result


def _align(first: Any, second: Any, name: str, in_place: bool) -> tuple[Any, Any, Slots | None]:
    """The two operands by one index, and the slots of a result that is not in place."""
    ours = slots_of(first)
    theirs = slots_of(second)
    if ours is None or theirs is None:
        slots = ours or theirs
        is_scaled = all(slots_of(each) or not torch.is_tensor(each) or not each.dim() for each in (first, second))
        return first, second, slots.snapshot() if slots and is_scaled and not in_place else None
    is_differentiated = torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)
    if first.shape != second.shape or first.dim() != 2 or is_differentiated:
        return first, second, None
    if name == "copy":
        ours.adopt(theirs)
        return first, second, None
    slots = _later(ours, theirs)
    second = _arranged(second, theirs, slots)
    if not in_place:
        return _arranged(first, ours, slots), second, slots
    first.data.copy_(_arranged(first, ours, slots))
    ours.adopt(slots)
    return first, second, None


def _stack(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = args[0]
    each = [slots for slots in map(slots_of, tensors) if slots is not None]
    is_along_first = not any([*args[1:], kwargs.get("dim")])
    is_uniform = len(each) == len(tensors) and len({tensor.shape for tensor in tensors}) == 1
    if not is_along_first or not is_uniform or any(tensor.requires_grad for tensor in tensors):
        return function(*args, **kwargs)
    slots = each[0]
    for other in each:
        slots = _later(slots, other)
    result = function([_arranged(tensor, own, slots) for tensor, own in zip(tensors, each, strict=True)])
    _carry(result, slots)
    return result


def _later(first: Slots, second: Slots) -> Slots:
    """The index that has counted more ids, or else the second. It is chosen without waiting for the device."""
    other = second.index.to(first.index.device)
    is_first = hot.clock_of(first.index, first.count) > hot.clock_of(other, first.count)
    return Slots(torch.where(is_first, first.index, other), first.count, is_blended=True)


def _arranged(values: Tensor, source: Slots, target: Slots) -> Tensor:
    """The addends `values`, which lie in the slots of `source`, in those of `target`."""
    held = hot.keys_of(source.index, source.count).to(values.device)
    wanted = hot.keys_of(target.index, target.count).to(values.device)
    ascending, by_key = held.sort()
    found = by_key[torch.searchsorted(ascending, wanted).clamp_(max=source.count - 1)]
    found = torch.where(held == wanted, torch.arange(source.count, device=values.device), found)
    return values[found].masked_fill_((held[found] != wanted)[:, None], 0)
