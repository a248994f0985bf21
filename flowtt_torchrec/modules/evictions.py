"""Drops the hot row of a slot that a managed-collision (ZCH) module gives to another id."""

from typing import Any

from torch import nn
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from flowtt_torchrec import internals
from flowtt_torchrec.modules.collection import tables_of
from flowtt_torchrec.modules.table import TTTable


def follow_evictions(model: nn.Module) -> None:
    """Make each unsharded managed-collision collection of `model` drop the hot rows of the slots that it evicts."""
    for wrapper in model.modules():
        if not isinstance(wrapper, BaseManagedCollisionEmbeddingCollection):
            continue
        remapper = internals.remapper(wrapper)
        internals.remove_forward_hooks(remapper, _DropEvicted)
        tables = tables_of(internals.wrapped_collection(wrapper))
        with_hot_rows = {name: table for name, table in tables.items() if isinstance(table, TTTable) and table.hot_rows}
        if with_hot_rows:
            remapper.register_forward_hook(_DropEvicted(with_hot_rows))


class _DropEvicted:
    """Runs once a batch's ids have their slots, and before those are looked up."""

    def __init__(self, tables: dict[str, TTTable]) -> None:
        self.tables = tables

    def __call__(self, remapper: nn.Module, _inputs: Any, _output: Any) -> None:
        if not remapper.training:
            return
        for name, table in self.tables.items():
            slots = internals.collision_modules(remapper)[name].evict()
            if slots is not None:
                table.drop_hot_rows(slots)
