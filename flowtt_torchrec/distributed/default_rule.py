"""Who steps the cores for which a job has named no optimizer.

FBGEMM's default SGD does, unless the job gives them to an optimizer of its own. They then get a `.grad`.
"""

from collections.abc import Iterable

from torch import Tensor

from flowtt_torchrec.distributed.table import FusedCoreOptimizer
from flowtt_torchrec.ops.living import living_optimizers
from flowtt_torchrec.ops.stored import store_of


class DefaultRule:
    """Hands the `unnamed` cores of a fused optimizer over to the job's own optimizer, once that is given them."""

    def __init__(self, optimizer: FusedCoreOptimizer) -> None:
        self._optimizer = optimizer
        self._unconfirmed: set[Tensor] = set()

    def hand_over(self, core: Tensor) -> None:
        """Called while an optimizer takes `core`. This cannot wait: a `CombinedOptimizer` refuses a core twice."""
        if core in self._optimizer.unnamed and core in self._optimizer.holders:
            self._optimizer.set_aside(core)
            store_of(core).set_optimizers(core, [])
            self._unconfirmed.add(core)

    def confirm(self) -> None:
        """Before a lookup: take back the cores that were only inspected, or whose optimizer is gone."""
        if not self._unconfirmed:
            return
        cores = self._unconfirmed
        self._unconfirmed = set()
        for core in cores.difference(self._held_parameters()):
            self._optimizer.take_back(core)
            store_of(core).set_optimizers(core, [self._optimizer.holders[core]])

    def _held_parameters(self) -> Iterable[Tensor]:
        for optimizer in living_optimizers(self):
            for group in optimizer.param_groups:
                yield from group["params"]
