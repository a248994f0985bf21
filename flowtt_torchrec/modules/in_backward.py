"""Hands the unsharded tables that `apply_optimizer_in_backward` has tagged to a store."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from flowtt_torchrec import internals
from flowtt_torchrec.modules.clipping import Clipping
from flowtt_torchrec.modules.optimizer_rule import fitted, unsharded_gradient_bound
from flowtt_torchrec.modules.table import ModuleTables, TTTable
from flowtt_torchrec.ops.addends import HotWeight
from flowtt_torchrec.ops.lookup import Lookup
from flowtt_torchrec.ops.store import Store
from flowtt_torchrec.ops.stored import StoredParameter, store_of
from flowtt_torchrec.ops.update import FiniteGuard
from flowtt_torchrec.ops.watch import watched, weak_listener

_GUARDED: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# For each table, the nodes with the hooks that step its parameters. They go when the table does.
_HOOKED_NODES: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()
# Two threads may make a model's first call at once.
_REVIEWING = threading.RLock()


def fit_optimizers(model: nn.Module) -> None:
    """Replace each in-backward optimizer of the model's unsharded cores that cannot step a core."""
    for path, table in model.named_modules():
        if isinstance(table, TTTable):
            for parameter in table.parameters():
                fitted(path.rpartition(".")[2], table, parameter)


class InBackwardUpdate:
    """Decides whether a collection is fused or plain, and keeps the store of a fused one.

    Pickled models name this class, and make it without arguments.
    """

    def __init__(self) -> None:
        self.clipping: Clipping | None = None
        self._store: Store | None = None
        self._modules: Any = None
        self._reviewed_changes = -1
        self._has_tags = True
        self._fitted: list[list[Optimizer]] = []

    def store_for(self, lookup: Lookup, modules: Any, has_orders: bool) -> Store | None:
        """The store of the tables in the `ModuleDict` `modules`, or None if they are ordinary parameters."""
        store = self._store
        is_current = store is not None and store.changes == self._reviewed_changes and modules is self._modules
        if is_current and not internals.compiles_autograd():
            return store
        with _REVIEWING:
            if modules is not self._modules:
                self.release()
            self._modules = modules
            self._review(lookup, functools.partial(ModuleTables, modules, lookup.layout, has_orders))
            return self._store

    def seems_untagged(self, lookup: Lookup, modules: Any) -> bool:
        """Whether `store_for` last found no in-backward optimizer in `modules`, and the first core still has none.

        Optimizers are usually attached to all tables at once, so one core stands for the rest.
        """
        if modules is not self._modules or self._has_tags:
            return False
        first_core = internals.first_parameter(modules, lookup.layout.names[0], "cores")
        return not any(internals.tagged_optimizers([first_core]))

    def release(self) -> None:
        if self._store is not None:
            self._store.release()
            self._store = None

    def _review(self, lookup: Lookup, list_tables: Callable[[], ModuleTables]) -> None:
        parameters = list_tables().parameters
        tags = internals.tagged_optimizers(parameters)
        self.clipping = None
        self._has_tags = any(tags)
        if not self._has_tags:
            self.release()
            return
        if tags != self._fitted:
            for place, parameter in zip(lookup.layout.parameter_tables, parameters, strict=True):
                name = lookup.layout.names[place]
                fitted(name, self._modules[name], parameter)
            for name in lookup.layout.names:
                keep_hooked_nodes(self._modules[name])
            self._fitted = [list(own) for own in tags]
        bounds = [unsharded_gradient_bound(name, self._modules[name]) for name in lookup.layout.names]
        if any(bound is not None for bound in bounds):
            self.clipping = Clipping(lookup.layout, bounds, parameters[0].device)

        # DDP removes PyTorch's hooks, and steps the parameters itself once it has averaged their gradients.
        is_hooked = [bool(internals.optimizer_hooks(parameter)) for parameter in parameters]
        optimizers = [list(own) if hooked else [] for own, hooked in zip(tags, is_hooked, strict=True)]
        _guard([own for own, hooked in zip(tags, is_hooked, strict=True) if not hooked])
        obstacle = self._obstacle(parameters) if any(optimizers) else None
        if obstacle:
            warnings.warn(f"{obstacle}, so PyTorch steps each TT core by itself, which is far slower", stacklevel=1)
            _guard(optimizers)
        if obstacle or not any(optimizers):
            self.release()
            return

        if self._store is None or not self._store.holds(parameters) or self._store.optimizers != optimizers:
            self.release()
            self._store = Store(lookup, list_tables, optimizers)
        for parameter, own in zip(parameters, tags, strict=True):
            if own:
                _take_over_hooks(parameter, own, self._store)
        self._reviewed_changes = self._store.changes

    def _obstacle(self, parameters: Sequence[Tensor]) -> str | None:
        """Why no store can hold `parameters`."""
        if internals.compiles_autograd():
            return "compiled autograd cannot trace the update of a whole collection"
        is_held_elsewhere = any(store_of(parameter) not in (None, self._store) for parameter in parameters)
        if is_held_elsewhere or len(set(map(id, parameters))) < len(parameters):
            return "a table with an in-backward optimizer shares its cores with another"
        if not all(type(each) is nn.Parameter or isinstance(each, HotWeight | StoredParameter) for each in parameters):
            return "a core of a collection with in-backward optimizers has been replaced by another kind of tensor"
        return None


def keep_hooked_nodes(table: nn.Module) -> None:
    """Let a table with in-backward optimizers be freed, which PyTorch's record of their hooks would prevent."""
    for parameter in table.parameters():
        node = internals.take_hooked_node(parameter)
        if node is not None:
            _HOOKED_NODES.setdefault(table, []).append(node)


def _guard(optimizers: Sequence[Sequence[Optimizer]]) -> None:
    """These are stepped by PyTorch, which would let a gradient through that is not finite."""
    for own in optimizers:
        for optimizer in own:
            if optimizer not in _GUARDED:
                _GUARDED.add(optimizer)
                FiniteGuard(optimizer)


def _take_over_hooks(parameter: Tensor, optimizers: list[Optimizer], store: Store) -> None:
    vars(parameter)[internals.OPTIMIZERS_TAG] = watched(optimizers, weak_listener(store.outdate))
    for holder, key in internals.optimizer_hooks(parameter):
        if not isinstance(holder[key], _OptimizerHook):
            holder[key] = _OptimizerHook(parameter, holder[key])


class _OptimizerHook:
    """Stands for the hook by which PyTorch steps a parameter. It rests while a store holds the parameter."""

    def __init__(self, parameter: Tensor, step: Callable[..., None]) -> None:
        self._store = functools.partial(store_of, parameter)
        self._step = step

    @internals.never_compiled_alone
    def __call__(self, *arguments: Any) -> None:
        if self._store() is None:
            self._step(*arguments)

    def __del__(self) -> None:
        """The hook has been removed, so the store may no longer step the parameter."""
        store = self._store()
        if store is not None:
            store.outdate()
