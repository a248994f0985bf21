"""Finds the optimizers and wrappers that a job has made. PyTorch gives a parameter or a module no way to either."""

import gc
from typing import TypeVar

from torch.optim import Optimizer
from torchrec.optim.keyed import KeyedOptimizer

from flowtt_torchrec import internals

_Kind = TypeVar("_Kind")


def living(kind: type[_Kind], *made_after: object) -> list[_Kind]:
    """The instances of `kind`. The list is complete for those that are younger than any one of `made_after`."""
    objects = gc.get_objects()
    if not set(map(id, made_after)).issubset(map(id, objects)):
        # The job has called `gc.freeze()` since, and Python lists no frozen objects.
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    # `isinstance` would read `__class__`, which wakes proxies and lazy modules.
    kinds = {each for each in set(map(type, objects)) if kind in each.__mro__}
    return [each for each in objects if type(each) in kinds]


def living_optimizers(*made_after: object) -> list[Optimizer]:
    """TorchRec's keyed optimizers are left out. They only pass a step on, to optimizers that are among these."""
    optimizers = living(Optimizer, *made_after)
    return [each for each in optimizers if not isinstance(each, KeyedOptimizer) and internals.takes_step_hooks(each)]
