"""The class that a parameter has while a store holds it. It tells the store of whatever is done to the parameter."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from flowtt_torchrec import internals
from flowtt_torchrec.ops import addends, packed_weight

_HOLD = "held_by_store"
_ALIASING = "detach", "T", "mT"
_HOOKS = "register_hook", "register_post_accumulate_grad_hook"


class Owner(Protocol):
    """What a parameter needs of its store."""

    clock: Tensor

    def outdate(self) -> None: ...

    def note_move(self) -> None: ...

    def note_use(self, index: int) -> None: ...

    def note_new_optimizer(self, index: int) -> None: ...

    def naming(self, indexes: frozenset[int], steps: bool) -> contextlib.AbstractContextManager[Any]: ...


class _Hold(NamedTuple):
    store: "weakref.ref[Any]"
    place: int
    earlier_class: type


def hold(parameter: Tensor, store: Owner, index: int) -> None:
    """Make `parameter` report to `store`. It stays the same object, with the same memory."""
    vars(parameter)[_HOLD] = _Hold(weakref.ref(store), index, type(parameter))
    if isinstance(parameter, packed_weight.PackedWeight):
        parameter.__class__ = StoredPackedWeight
    elif isinstance(parameter, addends.HotWeight):
        parameter.__class__ = StoredHotWeight
    else:
        parameter.__class__ = StoredParameter


def release(parameters: Sequence[Tensor]) -> None:
    """Make them ordinary parameters again."""
    for parameter in parameters:
        held = vars(parameter).pop(_HOLD, None)
        if held is not None:
            parameter.__class__ = held.earlier_class


def place_of(parameter: Tensor) -> int:
    """The index of a held `parameter` among those of its store."""
    return int(vars(parameter)[_HOLD].place)


def store_of(parameter: Tensor) -> Any:
    """The store that holds `parameter`, or None."""
    held = vars(parameter).get(_HOLD)
    return None if held is None else held.store()


class StoredParameter(nn.Parameter):
    """An ordinary leaf of autograd, whose every use through PyTorch passes `__torch_function__`."""

    # `Addends` and `PackedValues` leave a call with both kinds of tensor to this class.
    takes_calls_of_addends = True
    reports_to_store = True

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() and StoredPackedWeight in types:
            return packed_weight.call_while_compiling(function, args, kwargs)
        with internals.without_subclasses():
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            if function is torch.autograd.backward:
                return _backward(*args, **kwargs)
            if function is torch.autograd.grad:
                return _grad(*args, **kwargs)
            has_addends = any(issubclass(kind, addends.Addends) for kind in types)
            return _report(packed_weight.call if has_addends else _call, function, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        store = store_of(self)
        super().__setattr__(name, value)
        if store is not None and name in (internals.OPTIMIZERS_TAG, "__class__"):
            store.outdate()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), nn.Parameter(internals.plain(self).clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        ordinary = nn.Parameter(internals.plain(self), self.requires_grad)
        vars(ordinary).update({name: value for name, value in vars(self).items() if name not in addends.NOT_PICKLED})
        return ordinary.__reduce_ex__(protocol)


class StoredHotWeight(StoredParameter, addends.HotWeight):
    """A hot weight that a store holds."""


class StoredPackedWeight(StoredParameter, packed_weight.PackedWeight):
    """The weight of packed hot rows that a store holds."""

    __deepcopy__ = packed_weight.PackedWeight.__deepcopy__  # type: ignore[assignment]
    __reduce_ex__ = packed_weight.PackedWeight.__reduce_ex__  # type: ignore[assignment]


internals.allow_foreach(StoredParameter)
internals.allow_foreach(StoredPackedWeight)
internals.allow_foreach(StoredHotWeight)


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def _stored_among(values: Sequence[Any]) -> Iterator[StoredParameter]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _stored_among(value)
        elif isinstance(value, StoredParameter) and store_of(value) is not None:
            yield value


class _Facts(NamedTuple):
    """What a store relies on."""

    version: int
    address: int
    requires_grad: bool

    @classmethod
    def of(cls, parameter: Tensor) -> "_Facts":
        return cls(internals.version_of(parameter), parameter.data_ptr(), parameter.requires_grad)


def _report(call: Callable[..., Any], function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `function`, and tell the stores what it has done to their parameters."""
    name = internals.function_name(function)
    if name == "is_leaf" and store_of(args[0]) is not None:
        # Every optimizer asks this of a parameter that it is given.
        store_of(args[0]).note_new_optimizer(place_of(args[0]))
    if function.__name__ == "__get__" and name not in _ALIASING:
        return call(function, args, kwargs)
    parameters = list(_stored_among([*args, *kwargs.values()]))
    earlier = list(map(_Facts.of, parameters))
    result = call(function, args, kwargs)
    for parameter, before in zip(parameters, earlier, strict=True):
        store = store_of(parameter)
        after = _Facts.of(parameter)
        if after.address != before.address:
            store.note_move()
        if after.version != before.version:
            torch.autograd.graph.increment_version(store.clock)
        if after.requires_grad != before.requires_grad or name in _HOOKS:
            store.outdate()
        if isinstance(result, Tensor) and result.grad_fn is not None:
            store.note_use(place_of(parameter))
        elif isinstance(result, Tensor) and (name == "detach" or internals.is_view_of(result, parameter)):
            # The store must see a change that is made through the result, too.
            result = internals.with_version_of(store.clock, result)
    return result


def _places_by_store(inputs: Sequence[Any]) -> dict[Any, frozenset[int]]:
    places: dict[Any, set[int]] = {}
    for parameter in _stored_among(inputs):
        places.setdefault(store_of(parameter), set()).add(place_of(parameter))
    return {store: frozenset(own) for store, own in places.items()}


def _backward(tensors: Any, *, inputs: Sequence[Any] | None = None, **kwargs: Any) -> None:
    """`torch.autograd.backward`. Its `inputs` reach a lookup only through the placeholders of their stores."""
    with contextlib.ExitStack() as stack:
        for store, places in _places_by_store(inputs or ()).items():
            named = stack.enter_context(store.naming(places, steps=True))
            inputs = [*(inputs or ()), *named.placeholders]
        torch.autograd.backward(tensors, inputs=inputs, **kwargs)


def _grad(outputs: Any, inputs: Sequence[Any], *, allow_unused: bool, materialize_grads: bool, **kwargs: Any) -> Any:
    """`torch.autograd.grad`, with the stores' part of the gradients added."""
    with contextlib.ExitStack() as stack:
        named = {
            store: stack.enter_context(store.naming(places, steps=False))
            for store, places in _places_by_store(inputs).items()
        }
        placeholders = [placeholder for each in named.values() for placeholder in each.placeholders]
        direct = torch.autograd.grad(outputs, [*inputs, *placeholders], allow_unused=True, **kwargs)
    if kwargs.get("create_graph") and any(each.gradients for each in named.values()):
        raise RuntimeError("TT tables have no second derivatives. Take their gradients without create_graph.")
    gradients = []
    for place, (tensor, gradient) in enumerate(zip(inputs, direct, strict=False)):
        for parameter in _stored_among([tensor]):
            of_lookups = named[store_of(parameter)].gradients.get(place_of(parameter))
            if of_lookups is not None:
                gradient = of_lookups if gradient is None else gradient + of_lookups
        if gradient is None and materialize_grads:
            gradient = torch.zeros_like(tensor)
        if gradient is None and not allow_unused:
            raise RuntimeError(f"input {place} appears not to have been used in the graph. Set allow_unused=True.")
        gradients.append(gradient)
    return tuple(gradients)
