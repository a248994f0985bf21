"""Drops the hot row of a slot that a managed-collision (ZCH) module gives to another id."""

from typing import Any

import torch
from torch import Tensor, nn
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from flowtt_torchrec import internals
from flowtt_torchrec.modules.collection import tables_of
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops import hot


@torch.compiler.disable
@torch.no_grad()
def drop_hot_rows(table: TTTable, ids: Tensor) -> None:
    """Leave `ids` with their cores' rows alone, and free their hot slots. The host does not wait for the device."""
    if not table.hot_rows or not ids.numel():
        return
    index = table.hot.parts
    weight = table.hot.weight
    keys = (table.rows_of(ids.to(weight.device)) + 1).sort().values
    nearest = torch.searchsorted(keys, index.keys).clamp_(max=len(keys) - 1)
    dropped = keys[nearest] == index.keys
    index.keys.masked_fill_(dropped, 0)
    index.counts.masked_fill_(dropped, 0)
    index.flags.masked_fill_(dropped, hot.STALE)
    weight.data.masked_fill_(dropped[:, None], 0)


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
                drop_hot_rows(table, slots)
