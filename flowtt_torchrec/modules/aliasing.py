"""Tells from a function's name and arguments what it writes to, and whether its result is a view.

A compiler or a symbolic trace has no memory to watch. The compiler traces this code, so it keeps to plain Python.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Proxy

_IN_PLACE_OPERATORS = frozenset({"setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"})
VIEW_PROPERTIES = frozenset({"H", "T", "data", "mH", "mT", "real"})
_VIEWS = VIEW_PROPERTIES | {
    *("adjoint", "alias", "as_strided", "broadcast_to", "chunk", "detach", "diagonal", "expand", "expand_as"),
    *("flatten", "hsplit", "moveaxis", "movedim", "narrow", "permute", "ravel", "reshape", "reshape_as", "select"),
    *("split", "split_with_sizes", "squeeze", "swapaxes", "swapdims", "t", "tensor_split", "transpose", "unbind"),
    *("unflatten", "unfold", "unsqueeze", "view", "view_as", "vsplit"),
}
# These return their first argument if it already has the type, device and layout that they ask for.
_CONVERSIONS = frozenset({"bfloat16", "contiguous", "cpu", "cuda", "double", "float", "half", "to", "type", "type_as"})


def written_by(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that the function `name` writes to."""
    operands = [*args, *kwargs.values()]
    # An operator's name ends with that of its overload.
    name = name.split(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if is_in_place or name.strip("_") in _IN_PLACE_OPERATORS or kwargs.get("inplace"):
        # The functions of `torch.nn.init` pass their tensor on by name.
        return _each_of(kwargs.get("tensor", operands[0]))
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return [operands[1]]
    return _each_of(kwargs.get("out"))


def gives_view(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> bool:
    """Whether `result`, or each part of it, may lie on the memory of the first argument."""
    if name == "__getitem__":
        indexes = args[1] if isinstance(args[1], tuple) else (args[1],)
        return all(each is None or each is Ellipsis or isinstance(each, (int, slice)) for each in indexes)
    if name not in _CONVERSIONS or kwargs.get("copy"):
        return name in _VIEWS
    if not isinstance(result, Tensor):
        # A symbolic trace does not know whether there is anything to convert.
        return isinstance(result, Proxy)
    given = args[0]
    return bool((result.dtype, result.device, result.stride()) == (given.dtype, given.device, given.stride()))


def _each_of(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]
