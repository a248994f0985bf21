"""Shares a row's weight decay among its cores.

A row is a product of cores. An optimizer that shrank each core as it shrinks a dense table would shrink the row once
for each core.
"""

import functools
import math
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, optim
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from flowtt_torchrec import internals
from flowtt_torchrec.ops.living import living_optimizers
from flowtt_torchrec.ops.member import DecoupledAdagrad
from flowtt_torchrec.ops.table import Tables

# The weight decay of these classes shrinks each weight by the same share of itself.
_SHRINKING = (optim.SGD, optim.ASGD, optim.AdamW, optim.Adafactor, DecoupledAdagrad)
# That of the other three does with `decoupled_weight_decay`.
_FOLLOWED = (*_SHRINKING, optim.Adam, optim.NAdam, optim.RAdam)
_KNOWN_PACKAGES = {"torch", "torchrec", "fbgemm_gpu", "flowtt_torchrec"}
# The options by which the optimizers of other packages choose between that decay and one in the gradient.
_DECOUPLING_OPTIONS = ("decoupled_weight_decay", "decoupled_decay", "decouple", "weight_decouple", "adam_w_mode")

# Of the in-backward optimizers: how many parameters share a row's decay, and during a step the groups' own decays.
_FACTORS: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_ROW_DECAYS: weakref.WeakKeyDictionary[Optimizer, list[tuple[dict[str, Any], float]]] = weakref.WeakKeyDictionary()


def shrinks(kind: type[Optimizer], options: Mapping[str, Any]) -> bool:
    """A decay that an adaptive rule adds to the gradient does not: it sets no rate at which the weights shrink.

    The decay of another package's class is taken to shrink them, as Lion's and LAMB's do, unless an option denies it.
    """
    if _is_foreign(kind):  # type: ignore[arg-type] # mypy takes the class for an instance.
        return all(options.get(name, True) for name in _DECOUPLING_OPTIONS)
    return issubclass(kind, _SHRINKING) or bool(options.get("decoupled_weight_decay"))


@functools.cache
def _is_foreign(kind: type[Optimizer]) -> bool:
    """Whether its rule is from none of `_KNOWN_PACKAGES`."""
    rules = [each for each in kind.__mro__ if issubclass(each, Optimizer) and each is not Optimizer]
    return not any(each.__module__.partition(".")[0] in _KNOWN_PACKAGES for each in rules)


def _is_followed(optimizer: Optimizer) -> bool:
    """A wrapper, such as ZeRO's or a lookahead, shows the groups of another optimizer, which takes the step."""
    if isinstance(optimizer, _FOLLOWED):
        return True
    kind: type = type(optimizer)
    return _is_foreign(kind) and not any(Optimizer in type(value).__mro__ for value in vars(optimizer).values())


def core_decay(row_decay: float, lr: float | Tensor, cores: int) -> float:
    """The weight decay under which each of `cores` shrinks so that their product, a row, loses `lr * row_decay`."""
    if cores == 1 or (isinstance(lr, Tensor) and not lr.is_cpu):
        # Reading such a rate would wait for the device. This is right to the first order in `lr * row_decay`.
        return row_decay / cores
    lost = float(lr) * row_decay
    if not 0 < lost < 1:
        return row_decay / cores
    return -math.expm1(math.log1p(-lost) / cores) / float(lr)


def share_decay(optimizer: Optimizer, factors: int) -> None:
    """Say that each parameter of an in-backward optimizer is one of `factors` that share a row's decay.

    Its groups keep the row's decay, so that a scheduler may set it.
    """
    _FACTORS[optimizer] = max(factors, 1)


def decay_in_backward(optimizer: Optimizer, group: Mapping[str, Any]) -> float:
    """The weight decay of each parameter in a group of an in-backward optimizer."""
    return core_decay(group["weight_decay"], group["lr"], _FACTORS.get(optimizer, 1))


def begin_own_step(optimizer: Optimizer) -> None:
    """Before an in-backward optimizer's own `step()`, which reads the decay from its groups."""
    if _FACTORS.get(optimizer, 1) == 1 or optimizer in _ROW_DECAYS:
        return
    decaying = [group for group in optimizer.param_groups if group.get("weight_decay")]
    _ROW_DECAYS[optimizer] = [(group, group["weight_decay"]) for group in decaying]
    for group in decaying:
        group["weight_decay"] = decay_in_backward(optimizer, group)


def end_own_step(optimizer: Optimizer) -> None:
    for group, row_decay in _ROW_DECAYS.pop(optimizer, []):
        group["weight_decay"] = row_decay


class OwnOptimizerDecay:
    """Makes the job's own optimizers share the decay of one lookup's cores, as in-backward optimizers do."""

    def __init__(self) -> None:
        # Those of the job's optimizers whose groups the census follows.
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._last_census: list[int] | None = None

    def follow_optimizers(self, tables: Tables) -> None:
        """Before a gradient is taken: put step hooks on the new optimizers that hold cores of `tables`."""
        if self._census() != self._last_census:
            self._hook_optimizers(tables)
            self._last_census = self._census()

    def _census(self) -> list[int]:
        """Changes when an optimizer is made or goes away, and when it gets a group or a decay."""
        # Each instance holds a reference to its class. Counting those takes microseconds, and a search 0.1 s.
        kinds: list[type] = list(Optimizer.__subclasses__())
        foreign = [kind for kind in kinds if _is_foreign(kind)]
        instances = [sys.getrefcount(kind) for kind in _with_subclasses(*_FOLLOWED, *foreign)]
        return instances + [_decays(each, group) for each in self._optimizers for group in each.param_groups]

    def _hook_optimizers(self, tables: Tables) -> None:
        # A store or a graph may hold aliases of the parameters, so a core is known by its address.
        with internals.without_subclasses():
            depths = {core.data_ptr(): len(table.cores) for table in tables.each for core in table.cores}
            by_shape = {core.shape: core.data_ptr() for core in tables.cores}

        def address_of(parameter: Tensor) -> int:
            # Under `fully_shard`, a call sees a gathered copy of the core that the optimizer holds.
            if isinstance(parameter, DTensor):
                return by_shape.get(parameter.shape, -1)
            return _address_of(parameter)

        unheld = set(depths)
        others = []
        self._optimizers.clear()
        for optimizer in living_optimizers(self, tables.cores[0]):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            cores = [parameter for parameter in parameters if address_of(parameter) in depths]
            unheld.difference_update(map(address_of, cores))
            if optimizer in _FACTORS or any(optimizer in own for own in internals.tagged_optimizers(parameters)):
                continue
            if not _is_followed(optimizer):
                continue
            if not cores:
                others.append(optimizer)
                continue
            self._optimizers.add(optimizer)
            if any(_decays(optimizer, group) for group in optimizer.param_groups):
                _splitter_of(optimizer).depths.update((core, depths[address_of(core)]) for core in cores)
        if unheld:
            # Any of them may yet be given these cores.
            self._optimizers.update(others)


class _GroupSplitter:
    """For the length of each step, gives the cores in an optimizer parameter groups with their share of the decay.

    Schedulers and state dicts go on seeing the job's own groups, with the decay of a row.

    Attributes:
        depths: for each core, the number of cores in its table.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.depths = WeakIdKeyDictionary()
        self._own_groups: list[dict[str, Any]] | None = None
        self._parts: list[tuple[dict[str, Any], dict[str, Any]]] = []
        optimizer.register_step_pre_hook(self._split)
        optimizer.register_step_post_hook(self._restore)
        # A step that raises does not reach its post hooks.
        optimizer.register_state_dict_pre_hook(self._restore, prepend=True)
        optimizer.register_load_state_dict_pre_hook(self._restore, prepend=True)

    @torch.compiler.disable
    def _split(self, optimizer: Optimizer, *_: Any) -> None:
        self._restore(optimizer)
        groups = []
        for group in optimizer.param_groups:
            if _decays(optimizer, group):
                parts = list(self._parts_of(group))
                self._parts += [(group, part) for part in parts]
                groups += parts
            else:
                groups.append(group)
        self._own_groups = optimizer.param_groups
        optimizer.param_groups = groups

    def _parts_of(self, group: dict[str, Any]) -> Iterator[dict[str, Any]]:
        by_depth: dict[int, list[Tensor]] = {}
        for parameter in group["params"]:
            by_depth.setdefault(self.depths.get(parameter, 1), []).append(parameter)
        for depth, parameters in by_depth.items():
            yield group | {"params": parameters, "weight_decay": core_decay(group["weight_decay"], group["lr"], depth)}

    @torch.compiler.disable
    def _restore(self, optimizer: Optimizer, *_: Any) -> None:
        if self._own_groups is None:
            return
        # The step or another hook may have set an option, such as the learning rate.
        for group, part in self._parts:
            group.update(part, params=group["params"], weight_decay=group["weight_decay"])
        optimizer.param_groups = self._own_groups
        self._own_groups = None
        self._parts = []


_SPLITTERS: weakref.WeakKeyDictionary[Optimizer, _GroupSplitter] = weakref.WeakKeyDictionary()


def _splitter_of(optimizer: Optimizer) -> _GroupSplitter:
    if optimizer not in _SPLITTERS:
        _SPLITTERS[optimizer] = _GroupSplitter(optimizer)
    return _SPLITTERS[optimizer]


def _decays(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    return bool(group.get("weight_decay")) and shrinks(type(optimizer), group)


def _address_of(parameter: Tensor) -> int:
    """-1 for a parameter that cannot be a core, and may have no address."""
    with internals.without_subclasses():
        if parameter.layout != torch.strided or parameter.dim() != 4:
            return -1
        return parameter.data_ptr()


def _with_subclasses(*kinds: type) -> Iterator[type]:
    for kind in kinds:
        yield kind
        yield from _with_subclasses(*kind.__subclasses__())
