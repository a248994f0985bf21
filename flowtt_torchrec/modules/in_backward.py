"""Applies the in-backward optimizers of unsharded tables."""

import weakref
from collections.abc import Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn, optim

from flowtt_torchrec import internals
from flowtt_torchrec.modules.optimizer_rule import fitted
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops.update import CoreUpdate


def fit_optimizers(model: nn.Module) -> None:
    """Replace each in-backward optimizer of the model's unsharded cores that cannot step a core."""
    for path, table in model.named_modules():
        for core in table.parameters() if isinstance(table, TTTable) else ():
            fitted(path.rpartition(".")[2], table, core)  # type: ignore[arg-type]


class _Hook:
    """Stands among PyTorch's handles for the hook by which `update` steps a core, and keeps `update` alive."""

    def __init__(self, owner: "InBackwardUpdate", update: CoreUpdate, index: int) -> None:
        self.owner, self._update, handle = weakref.ref(owner), update, update.hooks[index]
        self.id, self.hooks_dict_ref, self.remove = handle.id, handle.hooks_dict_ref, handle.remove


class InBackwardUpdate:
    """Replaces the hooks that `apply_optimizer_in_backward` puts on each core with one update of all.

    `tables` names each core's table in `modules`. Pickled models name this class, and make it without arguments.
    """

    def __init__(self, tables: Sequence[str] = (), modules: Any = None) -> None:
        self._tables, self._modules = tables, modules
        self._cores: list[Tensor] = []
        self._hooks_seen = -1
        self._setting: tuple[Any, ...] = ()
        self._optimizers: list[optim.Optimizer] = []
        self._update: CoreUpdate | None = None
        self._untagged: list[Tensor] = []

    def of(self, cores: list[Tensor]) -> CoreUpdate | None:
        """The update that takes the gradient of `cores` from a lookup, or None where it must pass through autograd.

        It must where something else may want it: `DistributedDataParallel`, a hook, or an optimizer outside.
        """
        alone = not (dist.is_initialized() and (dist.get_world_size() > 1 or internals.in_ddp_forward()))
        setting = (alone, cores[0].device, cores[0].dtype, len(cores))
        # This runs on every step, and the optimizers of hundreds of tables take milliseconds to list.
        same = setting == self._setting and all(map(is_, cores, self._cores))
        if not same or self._hooks_seen != internals.hooks_ever_registered():
            if not any(tags := internals.tagged_optimizers(cores)):
                return None
            if not same or list(chain.from_iterable(tags)) != self._optimizers:
                for index, core in enumerate(cores):
                    fitted(self._tables[index], self._modules[self._tables[index]], core)
                self._take_over(cores, tags, alone and len(set(map(id, cores))) == len(cores))
            self._cores, self._setting, self._optimizers = cores, setting, list(chain.from_iterable(tags))
            self._hooks_seen = internals.hooks_ever_registered()
        update = self._update
        if update is None or update.has_other_hooks() or internals.compiles_autograd():
            return None
        return None if any(core.requires_grad for core in self._untagged) else update

    def _take_over(self, cores: list[Tensor], tags: list[list[optim.Optimizer]], allowed: bool) -> None:
        optimizers = [
            list(own) if allowed and self._may_step(core) else [] for core, own in zip(cores, tags, strict=True)
        ]
        self._update = CoreUpdate(cores, optimizers) if any(optimizers) else None
        self._untagged = [core for core, own in zip(cores, optimizers, strict=True) if not own]
        for index in self._update.hooks if self._update else ():
            handles = internals.optimizer_hooks(cores[index])
            for handle in handles:
                handle.remove()
            handles[:] = [_Hook(self, self._update, index)]  # type: ignore[arg-type]

    def _may_step(self, core: Tensor) -> bool:
        """Whether a hook steps `core` now, other than that of a second collection which shares it."""
        live = [each for each in internals.optimizer_hooks(core) if each.id in (each.hooks_dict_ref() or ())]
        return bool(live) and all(not isinstance(each, _Hook) or each.owner() in (self, None) for each in live)
