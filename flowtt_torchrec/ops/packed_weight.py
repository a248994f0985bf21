"""The parameter of packed hot rows, which looks like an fp32 matrix but has no memory of that size.

Its own memory is a single zero. A function of PyTorch that reads it gets the unpacked values in its place, and what a
function writes into those is rounded back into the codes. So any optimizer can step it, and it can be averaged.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flowtt_torchrec import internals
from flowtt_torchrec.ops import addends, next_index, packed
from flowtt_torchrec.ops.addends import Addends, HotWeight, Slots, slots_of

# The functions that need no values, beside properties and those with the following in their names.
_WITHOUT_VALUES = {
    *("size", "dim", "ndimension", "numel", "nelement", "__len__", "stride", "storage_offset", "element_size"),
    *("data_ptr", "untyped_storage", "get_device", "has_names", "__hash__", "__dir__", "record_stream"),
    *("requires_grad_", "retain_grad", "backward", "grad", "share_memory_"),
}
_PREFIXES_WITHOUT_VALUES = "is_", "new_", "register_", "_is_", "_has_"
_PROPERTIES_WITH_VALUES = {"T", "mT", "H", "mH", "real"}
# By these, PyTorch finds a parameter's node in the graph.
_IDENTITIES = "view_as", "expand_as"
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}


class PackedValues(Addends):
    """Stands for the values of the packed rows that its `slots` have."""

    # `Addends` leaves a call with both kinds of tensor to this class.
    takes_calls_of_addends = True

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return call_while_compiling(function, args, kwargs)
        if any(hasattr(kind, "reports_to_store") for kind in types):
            return NotImplemented
        with internals.without_subclasses():
            return call(function, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return rows_of(self).values().to(self.dtype).__reduce_ex__(protocol)


class PackedWeight(PackedValues, HotWeight):
    """The parameter `hot.weight` of packed rows. A copy or a pickle of it is packed too."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        index, codes = copy.deepcopy((self.slots.index, self.slots.codes), memo)
        return memo.setdefault(id(self), weight_of(index, codes, self.dtype, self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        own = {name: value for name, value in vars(self).items() if name not in addends.NOT_PICKLED}
        return weight_of, (self.slots.index, self.slots.codes, self.dtype, self.requires_grad, own)


internals.allow_foreach(PackedWeight)


def stand_in(shape: Sequence[int], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def is_stand_in(tensor: Tensor) -> bool:
    return not any(tensor.stride())


# Pickled models name this function.
def weight_of(
    index: Tensor, codes: Any, dtype: torch.dtype, requires_grad: bool, attributes: dict[str, Any] | None = None
) -> nn.Parameter:
    weight = nn.Parameter(stand_in(codes.shape, dtype, codes.device), requires_grad)
    vars(weight).update(attributes or {})
    attach(weight, index, codes)
    return weight


def attach(weight: Tensor, index: Tensor, codes: Tensor) -> None:
    """Make `weight` stand for these rows. An ordinary parameter first gives them its values, and loses its memory."""
    if type(weight) is nn.Parameter and weight.shape == codes.shape:
        values = internals.plain(weight)
        if not is_stand_in(values) and not values.is_meta:
            packed.Rows.of(codes, index).write(values)
        with internals.without_subclasses():
            weight.data = stand_in(codes.shape, values.dtype, values.device)
        weight.__class__ = PackedWeight
    slots = slots_of(weight)
    if isinstance(weight, PackedWeight) and (slots is None or slots.index is not index or slots.codes is not codes):
        weight.slots = Slots(index, len(codes), is_live=True, codes=codes)


def rows_of(tensor: Tensor) -> packed.Rows:
    slots = vars(tensor)["slots"]
    return packed.Rows.of(slots.codes, slots.index)


@contextlib.contextmanager
def working_copy(weight: Tensor) -> Iterator[None]:
    """Within this, `weight` has memory with its values, for code that runs with subclasses switched off."""
    rows = rows_of(weight)
    empty = weight.data
    weight.data = rows.values().to(empty.dtype)
    try:
        yield
        rows.write(weight.data)
    finally:
        weight.data = empty


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a function of PyTorch on arguments among which are any `Addends`. Subclasses must be switched off."""
    name = internals.function_name(function)
    operands = {id(each): each for each in _packed_among([*args, *kwargs.values()])}
    if not operands:
        return addends.call(function, args, kwargs)
    is_on_packed = bool(args) and id(args[0]) in operands
    if is_on_packed and name == "data" and function.__name__ == "__set__":
        return _assign(*args)
    if is_on_packed and name in ("data", "detach"):
        # With memory of its own, since C++ code such as DDP's broadcast passes no `__torch_function__`.
        return _as(PackedValues, _unpacked(args[0]), args[0].slots)
    if is_on_packed and name in _IDENTITIES and args[1] is args[0]:
        return _as(PackedValues, function(*args), args[0].slots)
    if is_on_packed and name == "full_like" and len(args) == 2:
        return _as(Unfilled, function(args[0][:1, :1], args[1], **kwargs).expand(args[0].shape))
    if name == "copy_" and is_on_packed and id(args[1]) in operands and args[0].slots.codes is args[1].slots.codes:
        return args[0]
    if name == "is_contiguous":
        return True  # As its values are. FSDP takes no other parameter.
    if not _needs_values(function):
        if name == "requires_grad_" and not isinstance(args[0], PackedWeight):
            # It is now a parameter in its own right, with the values that it was made with.
            args[0].__class__ = Addends
        return addends.call(function, args, kwargs)
    return _call_with_values(function, args, kwargs, operands)


def call_while_compiling(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A graph may pass the parameter to this package's operators. Any other use of its values is made outside."""
    if _needs_values(function):
        return _outside_graph(function, args, kwargs)
    with internals.without_subclasses():
        return function(*args, **kwargs)


@torch.compiler.disable(reason="8-bit hot rows are unpacked outside the graph; pass fullgraph=False")
def _outside_graph(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with internals.without_subclasses():
        return call(function, args, kwargs)


def _needs_values(function: Any) -> bool:
    # By identity, since the compiler of torch 2.14 cannot read an operator's name.
    for operator in torch.ops.flowtt.lookup, torch.ops.flowtt.lookup_backward:
        if function is operator or function is operator.default:
            return False
    name = internals.function_name(function)
    if function.__name__ in ("__get__", "__set__"):
        return name in _PROPERTIES_WITH_VALUES
    return not (name in _WITHOUT_VALUES or name.startswith(_PREFIXES_WITHOUT_VALUES) or name.endswith("_like"))


def _call_with_values(function: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: dict[int, Tensor]) -> Any:
    working = {}
    for key, operand in operands.items():
        values = _unpacked(operand)
        if operand.requires_grad and torch.is_grad_enabled():
            working[key] = next_index.read(values + operand, vars(operand)["slots"].index)
        else:
            working[key] = _as(Addends, values, slots_of(operand))
    versions = {key: internals.version_of(values) for key, values in working.items()}

    def substitute(value: Any) -> Any:
        return working.get(id(value), value)

    given = {name: _mapped(substitute, value) for name, value in kwargs.items()}
    result = addends.call(function, _mapped(substitute, args), given)

    # A fused optimizer writes without adding to the version.
    targets = set(map(id, _packed_among(args[:1]))) if _writes(function) else set()
    for key, values in working.items():
        if key in targets or internals.version_of(values) != versions[key]:
            _write(operands[key], values.data)
            torch.autograd.graph.increment_version(operands[key])
    originals = {id(values): operands[key] for key, values in working.items()}

    def restore(value: Any) -> Any:
        if id(value) in originals:
            return originals[id(value)]
        if type(value) is Tensor and any(internals.is_view_of(value, each) for each in working.values()):
            return _as(UnpackedView, value)
        return value

    return _mapped(restore, result)


def _write(tensor: Any, values: Tensor) -> None:
    rows = rows_of(tensor)
    index = tensor.slots.index
    if tensor.slots.was_stepped and next_index.for_gradient(index) is not index:
        # A step by hand. A newly admitted row gets that step, but not the values of the row that it replaces.
        before = rows.values()
        is_new = next_index.adopt(index)
        assert is_new is not None
        values = values - before.mul_(is_new[:, None]).to(values.device)
    rows.write(values)


def _writes(function: Any) -> bool:
    name = internals.function_name(function)
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _assign(weight: Any, values: Tensor) -> None:
    """`weight.data = values`"""
    if values.shape != weight.slots.codes.shape:
        weight.data = values
        return
    given = _unpacked(values) if isinstance(values, PackedValues) else values.data
    if not is_stand_in(given) and not values.is_meta:
        addends.note_new_data(weight, values)
        _write(weight, given)
    if isinstance(weight, PackedWeight) and (values.device, values.dtype) != (weight.device, weight.dtype):
        weight.data = stand_in(values.shape, values.dtype, values.device)


def _unpacked(tensor: Tensor) -> Tensor:
    # An inference tensor has no version.
    with torch.inference_mode(False):
        return rows_of(tensor).values().to(tensor.device, tensor.dtype)


def _as(kind: type[Tensor], tensor: Tensor, slots: Slots | None = None) -> Tensor:
    tensor.__class__ = kind
    if slots is not None:
        vars(tensor)["slots"] = slots
    return tensor


def _packed_among(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _packed_among(value)
        elif isinstance(value, PackedValues) and value.shape == vars(value)["slots"].codes.shape:
            yield value


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, each) for each in value)
    return function(value)


class UnpackedView(Tensor):
    """A view of unpacked values. A write to it would not reach the rows, so it is refused."""

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _writes(function) and _needs_values(function) and isinstance(args[0], UnpackedView):
            raise RuntimeError("8-bit hot rows cannot be changed through a view. Write to hot.weight itself.")
        with internals.without_subclasses():
            return function(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), internals.plain(self).clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return internals.plain(self).__reduce_ex__(protocol)


class Unfilled(Tensor):
    """What `full_like` gives: it takes its memory when it is first used, and is then an ordinary tensor.

    Adagrad makes its state at once. In backward a row rule takes its place, and that state is never used.
    """

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # TorchRec's RowWiseAdagrad takes the mean of each row.
        if function.__name__ == "mean":
            with internals.without_subclasses():
                return function(*args, **kwargs)
        _mapped(_fill, [*args, *kwargs.values()])
        return function(*args, **kwargs)


def _fill(value: Any) -> None:
    if type(value) is Unfilled:
        _as(Tensor, value)
        value.data = value.clone(memory_format=torch.contiguous_format)
