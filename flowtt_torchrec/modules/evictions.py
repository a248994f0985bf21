"""Drops the hot row of a slot that an unsharded managed-collision (ZCH) module gives to another id.

TorchRec's wrapper tells its collection nothing of evictions, so a hook on the collision modules does.
"""

from typing import Any

from torch import nn
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from flowtt_torchrec import internals
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops.living import living


def follow_evictions(model: nn.Module) -> None:
    """Make each managed-collision wrapper in `model` drop the hot rows of the slots that it evicts."""
    for module in model.modules():
        if isinstance(module, BaseManagedCollisionEmbeddingCollection):
            _hook(module)


def follow_wrappers_of(collection: nn.Module) -> None:
    """The same from inside a call of `collection`, for a wrapper that the job has put around it itself.

    PyTorch gives a module no way to its parent, so this looks among the living objects.
    """
    for each in living(BaseManagedCollisionEmbeddingCollection, collection):
        if internals.wrapped_collection(each) is collection:
            hook = _hook(each)
            if hook is not None:
                hook(internals.remapper(each))


def _hook(wrapper: nn.Module) -> "_DropEvicted | None":
    if not isinstance(wrapper, BaseManagedCollisionEmbeddingCollection):
        return None
    remapper = internals.remapper(wrapper)
    internals.remove_forward_hooks(remapper, _DropEvicted)
    tables = {}
    for path, module in internals.wrapped_collection(wrapper).named_modules():
        if isinstance(module, TTTable) and module.hot_rows:
            tables[path.rpartition(".")[2]] = module
    if not tables:
        return None
    hook = _DropEvicted(tables)
    remapper.register_forward_hook(hook)
    return hook


class _DropEvicted:
    """Runs once a batch's ids have their slots, and before those are looked up."""

    def __init__(self, tables: dict[str, TTTable]) -> None:
        self.tables = tables

    def __call__(self, remapper: nn.Module, *_: Any) -> None:
        if not remapper.training:
            return
        for name, table in self.tables.items():
            slots = internals.collision_modules(remapper)[name].evict()
            if slots is not None:
                table.drop_hot_rows(slots)
