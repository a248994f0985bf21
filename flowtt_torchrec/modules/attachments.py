"""What a job has attached to a collection, and a copy of its model in which another module takes that over."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from flowtt_torchrec import internals
from flowtt_torchrec.modules.bare import EMBEDDINGS, BareTable
from flowtt_torchrec.modules.collection import TTCollection, configs_of, meta_twin, tables_of

Model = TypeVar("Model", bound=nn.Module)


class Attachments(NamedTuple):
    """A collection's forward hooks, and by name the members that it was not built with."""

    hooks: dict[str, dict[int, Any]]
    members: dict[str, Any]
    # Those of the members that are buffers, and whether a state dict holds each.
    buffers: dict[str, bool]

    @classmethod
    def of(cls, collection: Any) -> "Attachments":
        """Raises a `ValueError` for what only a collection of this kind would run."""
        if isinstance(collection, EMBEDDINGS):
            bare = BareTable("", collection)
            return cls.beyond(collection, bare.empty(bare.config, "meta"))
        _refuse_other_lookups(collection)
        return cls.of_collection_alone(collection)

    @classmethod
    def of_collection_alone(cls, collection: Any) -> "Attachments":
        """Without a look at its tables."""
        as_built = meta_twin(collection, configs_of(collection), tt=isinstance(collection, TTCollection))
        return cls.beyond(collection, as_built)

    @classmethod
    def beyond(cls, collection: Any, as_built: nn.Module) -> "Attachments":
        """`as_built` is a new module of the same kind."""
        members = dict(collection.named_children()) | dict(collection.named_parameters(recurse=False))
        buffers = dict(collection.named_buffers(recurse=False))
        members |= buffers | vars(collection)
        unsaved = internals.unsaved_buffers(collection)
        return cls(
            internals.forward_hooks(collection),
            {name: value for name, value in members.items() if not hasattr(as_built, name)},
            {name: name not in unsaved for name in buffers if not hasattr(as_built, name)},
        )

    def give_to(self, module: nn.Module) -> None:
        internals.add_forward_hooks(module, self.hooks)
        for name, value in self.members.items():
            if hasattr(module, name):
                raise ValueError(f"a collection has the attribute {name!r}, which its copy needs for itself; rename it")
            if name in self.buffers:
                module.register_buffer(name, value, persistent=self.buffers[name])
            else:
                setattr(module, name, value)

    def names_only(self) -> "Attachments":
        """What `now_on` needs, which keeps nothing of the collection alive."""
        return Attachments({}, dict.fromkeys(self.members), self.buffers)

    def now_on(self, module: nn.Module) -> "Attachments":
        """The same members as `module` has them now, with its present hooks."""
        members = {name: getattr(module, name) for name in self.members}
        return Attachments(internals.forward_hooks(module), members, self.buffers)


def copy_with(model: Model, twins: Mapping[Any, nn.Module], known: Mapping[int, Any] | None = None) -> Model:
    """A deep copy of `model` that has each twin in the place of its collection, with that collection's attachments.

    `known` gives the copies of other objects, by their `id`.
    """
    attached = {collection: Attachments.of(collection) for collection in twins}
    memo = {**(known or {}), **{id(collection): twin for collection, twin in twins.items()}}
    for collection, twin in twins.items():
        copy.deepcopy(attached[collection], memo).give_to(twin)
    return copy.deepcopy(model, memo)


def _refuse_other_lookups(collection: Any) -> None:
    """A copy reads the tables' weights, and calls neither the collection nor its tables."""
    if "forward" in vars(collection):
        raise ValueError("a collection's forward was replaced, and its copy would not run that; use a forward hook")
    for name, table in tables_of(collection).items():
        refuse_table_hooks(name, table)


def refuse_table_hooks(name: str, table: nn.Module) -> None:
    """For a collection's table that will no longer be called as a module."""
    if internals.forward_hooks(table) or "forward" in vars(table):
        raise ValueError(
            f"table {name!r} has a forward hook or a forward of its own, which its replacement would not run; "
            "put a hook on the collection instead"
        )
    if parametrize.is_parametrized(table):
        raise ValueError(f"table {name!r} is parametrized; first call parametrize.remove_parametrizations on it")
