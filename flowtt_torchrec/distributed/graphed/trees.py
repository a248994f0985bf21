"""Takes a batch or a model's output apart into its tensors and the rest, and puts it together around other tensors."""

import collections
import dataclasses
import enum
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torchrec.distributed.types import Awaitable
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Multistreamable

from flowtt_torchrec.distributed.graphed.device import NotCapturable

Leaf: TypeAlias = Tensor | KeyedJaggedTensor
CONSTANTS = type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size
_DICTS = dict, collections.OrderedDict


class Constant(NamedTuple):
    kind: type
    value: Hashable


class Container(NamedTuple):
    """`names` has the keys of a dict, or the attributes of an object. A sequence has None."""

    kind: Any
    names: tuple[Any, ...] | None
    children: tuple[Any, ...]


# None stands for a leaf. Values of one structure differ only in their leaves.
Structure = Constant | Container | None


def take_apart(value: Any, leaves: list[Leaf]) -> Structure:
    """The structure of `value`, whose leaves are appended to `leaves`."""
    kind = type(value)
    if isinstance(value, Tensor | KeyedJaggedTensor):
        leaves.append(value)
        return None
    if isinstance(value, CONSTANTS):
        return Constant(kind, value)
    if isinstance(value, Awaitable):
        return take_apart(value.wait(), leaves)
    if kind in (list, tuple) or hasattr(kind, "_fields"):
        return Container(kind, None, tuple(take_apart(item, leaves) for item in value))
    members = value if kind in _DICTS else _attributes_of(value)
    return Container(kind, tuple(members), tuple(take_apart(item, leaves) for item in members.values()))


def put_together(structure: Structure, leaves: Iterator[Leaf]) -> Any:
    if structure is None:
        return next(leaves)
    if isinstance(structure, Constant):
        return structure.value
    kind = structure.kind
    children = [put_together(child, leaves) for child in structure.children]
    if structure.names is None:
        return kind(children) if kind in (list, tuple) else kind(*children)
    members = zip(structure.names, children, strict=True)
    if kind in _DICTS:
        return kind(members)
    value = object.__new__(kind)
    for name, child in members:
        object.__setattr__(value, name, child)
    return value


def _attributes_of(value: Any) -> dict[str, Any]:
    is_record = dataclasses.is_dataclass(value) or isinstance(value, Multistreamable)
    if not is_record or isinstance(value, dict | list | tuple):
        raise NotCapturable(f"a batch or an output holds a value of the class {type(value).__name__}")
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {field.name: getattr(value, field.name) for field in fields} | getattr(value, "__dict__", {})
