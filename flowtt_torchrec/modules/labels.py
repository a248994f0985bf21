"""The integer entries of a state dict, which name rows. An average of them would name other rows, or none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flowtt_torchrec import internals

_ARITHMETIC = {"add", "sub", "mul", "div", "true_divide", "floor_divide", "ifloordiv", "lerp", "addcdiv", "addcmul"}
# An average in float32 leaves equal values within this share of their size.
_ROUNDING = 1e-6


def averaging_error(key: str) -> ValueError:
    return ValueError(
        f"{key} must be integers that name or encode rows, so it cannot be averaged. Average only the "
        "floating-point entries of a state dict, and copy the others from the latest one."
    )


def is_average_of_equals(values: Tensor, labels: Tensor) -> bool:
    """Whether the floating-point `values` are `labels`, up to the rounding of an average."""
    if values.shape != labels.shape:
        return False
    return torch.allclose(values.to(labels.device, torch.float64), labels.double(), rtol=_ROUNDING, atol=0)


class Labels(Tensor):
    """An entry that shares its table's memory, as a buffer's does, and refuses the writes that would damage it.

    What is computed from it, copied or saved is an ordinary tensor.
    """

    key: str
    check: Callable[[Tensor], Any]

    @classmethod
    def of(cls, key: str, tensor: Tensor, check: Callable[[Tensor], Any]) -> Tensor:
        """`check` raises for values that the table cannot take."""
        entry = tensor.detach()
        if type(entry) is Tensor and not entry.is_meta:
            entry.__class__ = cls
            vars(entry).update(key=key, check=check)
        return entry

    @classmethod
    @internals.never_compiled_alone
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = internals.function_name(function).removeprefix("_foreach_")
        with internals.without_subclasses():
            if name.endswith("_") and name.strip("_") in _ARITHMETIC:
                for target in _listed(args[0]):
                    if isinstance(target, Labels):
                        raise averaging_error(target.key)
            if name == "copy_" and len(args) > 1:
                sources = list(map(_checked_source, _listed(args[0]), _listed(args[1])))
                args = args[0], sources[0] if isinstance(args[1], Tensor) else sources, *args[2:]
            return function(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), internals.plain(self).clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return internals.plain(self).__reduce_ex__(protocol)


def _listed(operand: Any) -> list[Any]:
    return list(operand) if isinstance(operand, list | tuple) else [operand]


def _checked_source(target: Tensor, source: Any) -> Any:
    """What may be copied into `target` for `source`."""
    if not isinstance(target, Labels) or isinstance(source, Labels) or not isinstance(source, Tensor):
        return source
    if not source.is_floating_point():
        target.check(source.to(target.dtype))
        return source
    if is_average_of_equals(source, target):
        return target
    raise averaging_error(target.key)
