"""A table's `weight` is computed anew for each reader, so a write to it must be passed on to the table, or raise."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flowtt_torchrec import internals
from flowtt_torchrec.modules import aliasing
from flowtt_torchrec.modules.writes import Source, pass_on

_HOOKS = {"register_hook", "register_post_accumulate_grad_hook"}
# These functions of `torch.distributed` write to their first argument, and leave its version as it is.
_RECEIVING = {
    *("all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce", "all_reduce_coalesced", "all_to_all"),
    *("all_to_all_single", "broadcast", "irecv", "recv", "reduce", "reduce_scatter", "reduce_scatter_single"),
    *("reduce_scatter_tensor", "scatter"),
}
# Several collectives of torch 2.11 do not call `__torch_function__`. Most do call `is_complex` on their tensor.
_COLLECTIVES_BYPASS_SUBCLASSES = torch.__version__ < "2.12"
_READ_ONLY = (
    "the weight of a TT table is read-only in a portable copy, and in a compiled, traced or exported call. "
    "Write to table.weight of the trainable table, outside such a call"
)


def _view_property(name: str, by_methods: Callable[[Tensor], Tensor]) -> Any:
    """The tensor's property `name`, for which the compiler calls `by_methods`.

    That of torch 2.11 would read the property itself, and then fail its own check of the result's class.
    """
    inherited = getattr(Tensor, name)

    def read(weight: Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return by_methods(weight)
        return inherited.__get__(weight)

    @torch.compiler.disable(reason="a graph cannot write to the weight of a TT table")
    def write(weight: Tensor, value: Tensor) -> None:
        inherited.__set__(weight, value)

    return property(read, write)


class Weight(Tensor):
    """The whole table, or an alias of some of it. What is computed from it, copied or saved is an ordinary tensor.

    Attributes:
        source: None if it is read-only. One that leaves a compiled graph keeps only its class, and so is.
        is_alias: whether it was made from the tensor that `table.weight` gave.
        is_released: whether it has become a leaf in its own right, which has nothing more to do with the table.
    """

    source: Source | None = None
    is_alias = False
    is_released = False

    data = _view_property("data", lambda weight: weight.detach())
    real = _view_property("real", lambda weight: weight.view_as(weight))
    T = _view_property("T", lambda weight: weight.permute(list(range(weight.dim()))[::-1]))
    H = _view_property("H", lambda weight: weight.t())
    mT = _view_property("mT", lambda weight: weight.transpose(-2, -1))
    mH = _view_property("mH", lambda weight: weight.transpose(-2, -1))

    @classmethod
    def of(cls, rows: Tensor, table: Any) -> Tensor:
        """Turn the new tensor `rows` into the weight of `table`."""
        source = Source.of(rows, table)
        rows.__class__ = cls
        # `torch.utils.swap_tensors` refuses a tensor to which there is a weak reference.
        vars(rows).update(source=source, against_swaps=weakref.ref(rows))
        return rows

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.without_subclasses():
            if torch.compiler.is_dynamo_compiling():
                return _call_in_graph(function, args, kwargs or {})
            changes: list[Callable[[], object]] = []
            result = _call(function, args, kwargs or {}, changes)
        # The table's own parameters may be of subclasses, which must see what is done to them.
        for change in changes:
            change()
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        if name == internals.PARAMETER_MARK and self.is_released:
            # `nn.Parameter` has kept the class of what it was given, and would only mark it.
            self.__class__ = nn.Parameter  # type: ignore[assignment]
            vars(self).clear()
        else:
            super().__setattr__(name, value)

    # The compiler of torch 2.13 would trace the inherited operators without end.

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.add_(other)

    def __isub__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.sub_(other)

    def __imul__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.mul_(other)

    def __itruediv__(self, other: Any) -> Tensor:  # type: ignore[misc]
        return self.div_(other)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch does not pass this method to `__torch_function__`."""
        if not self.is_released:
            raise RuntimeError("the weight of a TT table cannot be set to other memory. Use copy_")
        return super().set_(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self._ordinary(internals.plain(self).clone()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._ordinary(internals.plain(self)).__reduce_ex__(protocol)

    def _ordinary(self, values: Tensor) -> Tensor:
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values


# A graph would take the weight for an ordinary input, and assign to its `data` unseen.
internals.keep_out_of_graphs(Weight)


class _SymbolicWeight(torch.fx.Proxy):
    """A read-only weight, or an alias of it, while `torch.fx` traces a model."""

    def __getattr__(self, name: str) -> Any:
        attribute = super().__getattr__(name)
        if name in aliasing.VIEW_PROPERTIES:
            return read_only(attribute)
        if not callable(getattr(Tensor, name, None)):
            return attribute
        return lambda *args, **kwargs: self._record(name, attribute, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("data", "grad", "requires_grad"):
            raise RuntimeError(_READ_ONLY)
        super().__setattr__(name, value)

    def __getitem__(self, index: Any) -> Any:
        return self._record("__getitem__", super().__getitem__, (index,), {})  # type: ignore[misc]

    def _refuse(self, *_: Any) -> Any:
        raise RuntimeError(_READ_ONLY)

    __setitem__ = __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _refuse

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = None, kwargs: Any = None) -> Any:
        args = args or ()
        kwargs = kwargs or {}
        result = torch.fx.Proxy.__torch_function__(function, types, args, kwargs)
        return _checked(internals.function_name(function), args, kwargs, result)

    def _record(self, name: str, method: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return _checked(name, (self, *args), kwargs, method(*args, **kwargs))


def read_only(rows: Any) -> Tensor:
    """The new tensor or proxy `rows`, as a weight that raises when it or a view of it is written to."""
    if torch.compiler.is_dynamo_compiling():
        return internals.read_only_in_graph(rows).as_subclass(Weight)
    if isinstance(rows, torch.fx.Proxy):
        return _SymbolicWeight(rows.node, rows.tracer)  # type: ignore[return-value]
    kind: type = type(rows)
    rows.__class__ = _weight_class(kind)
    return rows


def is_weight_of(table: nn.Module, value: Any) -> bool:
    if not isinstance(value, Weight) or value.source is None:
        return False
    return value.source.table is table and not value.is_alias


@functools.cache
def _weight_class(kind: type[Tensor]) -> type[Tensor]:
    """An export computes on tensors of its own classes, which they must keep."""
    return Weight if kind is Tensor else type("Weight", (Weight, kind), {})


def _is_weight(value: Any) -> bool:
    return isinstance(value, (Weight, _SymbolicWeight))


def _weights_among(values: Sequence[Any]) -> Iterator[Weight]:
    for value in values:
        if isinstance(value, Weight) and not value.is_released:
            yield value
        elif isinstance(value, list | tuple):
            yield from _weights_among(value)


# Without memory to watch.


def _call_in_graph(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An error here ends the graph. The call is then made again outside it, unless `fullgraph` forbids that."""
    name = _constant_name(function)
    # The compiler would pass a method that is written in Python, such as `**`, to `__torch_function__` again.
    ordinary = _without_weights(args)
    if not _binds_method(function):
        return _checked(name, args, kwargs, function(*ordinary, **kwargs))

    def method(*others: Any, **options: Any) -> Any:
        result = getattr(ordinary[0], name)(*_without_weights(others), **options)
        return _checked(name, (args[0], *others), options, result)

    return method


def _without_weights(args: Sequence[Any]) -> list[Any]:
    return [each.view_as(each) if isinstance(each, Weight) else each for each in args]


@torch.compiler.assume_constant_result
def _constant_name(function: Any) -> str:
    return internals.function_name(function)


@torch.compiler.assume_constant_result
def _binds_method(function: Any) -> bool:
    """The compiler asks for a method that is written in Python, such as `split`, as it does for a property."""
    return function.__name__ == "__get__" and inspect.isfunction(function.__self__)


def _checked(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """Raise if the traced function `name` has changed a weight. Else return `result`, whose views are weights too."""
    if any(_is_weight(each) for each in aliasing.written_by(name, args, kwargs)):
        raise RuntimeError(_READ_ONLY)
    if not args or not _is_weight(args[0]):
        return result
    if name in _HOOKS or name == "requires_grad_":
        raise RuntimeError(_READ_ONLY)
    if not aliasing.gives_view(name, args, kwargs, result):
        return result
    if isinstance(result, torch.fx.Proxy):
        return read_only(result)
    if isinstance(result, Tensor):
        return _alias_in_graph(result)
    return tuple(map(_alias_in_graph, result))


def _alias_in_graph(view: Tensor) -> Tensor:
    """The compiler gives another class only to a tensor that an operator has just made."""
    return view.view_as(view).as_subclass(Weight)


# With memory.


def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any], changes: list[Callable[[], object]]) -> Any:
    """Call `function`, and add to `changes` what is then to be done to the tables."""
    operands = [*args, *kwargs.values()]
    weights = list(_weights_among(operands))
    if not weights:
        return function(*args, **kwargs)
    name = internals.function_name(function)
    first = weights[0]
    is_setter = function.__name__ == "__set__"
    if name in _HOOKS or (is_setter and name == "grad" and args[1] is not None):
        raise RuntimeError("the weight of a TT table is no parameter, so it keeps no gradient. Use table.parameters()")
    if name == "requires_grad_" or (is_setter and name == "requires_grad"):
        return _set_requires_grad(changes, first, *operands[1:])
    if is_setter and name == "data" and first is args[0]:
        return _set_data(changes, first, args[1])
    for written in _weights_among(aliasing.written_by(name, args, kwargs)):
        # One that a graph has made in inference mode has no version that would show the write.
        _writable_source(written)
    if name == "data" and not is_setter and type(first) is not Weight:
        # An export cannot follow `data`.
        function = Tensor.detach
    if name == "__dlpack__":
        raise RuntimeError("a TT table would not see a write to its weight through DLPack. Export weight.clone()")
    if name == "is_complex" and _COLLECTIVES_BYPASS_SUBCLASSES and torch.distributed.is_initialized():
        raise RuntimeError(
            "under torch 2.11, a TT table would not see what a collective writes to its weight, and their only sign "
            "is a call of is_complex(). Pass each of table.parameters(), or weight.clone()"
        )

    versions = list(map(internals.version_of, weights))
    if name in _RECEIVING and getattr(function, "__module__", "") == "torch.distributed.distributed_c10d":
        _count_as_written(list(_weights_among(operands[:1])), is_late=name == "irecv" or kwargs.get("async_op", False))
    result = function(*args, **kwargs)
    for weight, version in zip(weights, versions, strict=True):
        if internals.version_of(weight) != version:
            others = [each for each in operands if each is not weight]
            changes.append(functools.partial(pass_on, _writable_source(weight), weight.data, name, others))
    if name in ("numpy", "__array__") and result.base is not None:
        result.flags.writeable = False
    for each in result if isinstance(result, list | tuple) else [result]:
        _follow_alias(each, weights)
    return result


def _count_as_written(weights: list[Weight], is_late: bool) -> None:
    if weights and is_late:
        raise RuntimeError("a TT table would not see what an asynchronous collective writes to its weight")
    torch.autograd.graph.increment_version(weights)


def _writable_source(weight: Weight) -> Source:
    if weight.source is None:
        raise RuntimeError(_READ_ONLY)
    return weight.source


def _follow_alias(result: Any, weights: Sequence[Weight]) -> None:
    if not isinstance(result, Tensor) or isinstance(result, Weight) or result.layout != torch.strided:
        return
    for weight in weights:
        if isinstance(weight, type(result)) and internals.shares_memory(result, weight):
            result.__class__ = type(weight)
            vars(result).update(source=weight.source, is_alias=True)
            return


def _set_requires_grad(changes: list[Any], weight: Weight, requires_grad: bool = True) -> Tensor:
    if weight.is_alias:
        # It becomes a leaf in its own right, as in `nn.Parameter(table.weight.detach())`.
        vars(weight).update(source=None, is_released=True)
        return weight.requires_grad_(requires_grad)
    changes.append(functools.partial(_writable_source(weight).table.requires_grad_, requires_grad))
    return weight


def _set_data(changes: list[Any], weight: Weight, values: Tensor) -> None:
    source = _writable_source(weight)
    if values.is_set_to(weight):
        return
    if values.shape != weight.shape:
        raise ValueError(f"the weight of a TT table keeps its shape {tuple(weight.shape)}, got {tuple(values.shape)}")
    weight.data.copy_(values.detach())
    changes.append(functools.partial(pass_on, source, weight.data, "copy_", [values]))
