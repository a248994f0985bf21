"""What every unsharded module that looks up TT tables does around the lookup: a collection, or one plain table."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flowtt_torchrec.modules.config import TTConfig
from flowtt_torchrec.modules.in_backward import InBackwardUpdate
from flowtt_torchrec.modules.replicas import Replication
from flowtt_torchrec.modules.table import ModuleTables
from flowtt_torchrec.modules.upkeep import OwnOptimizerUpkeep
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.ops.lookup import Lookup
from flowtt_torchrec.ops.store import Store
from flowtt_torchrec.ops.stored import store_of
from flowtt_torchrec.ops.table import Tables


def lookup_for(
    configs: Sequence[TTConfig], features: Sequence[Feature], sequences: bool, options: Mapping[str, Any]
) -> Lookup:
    names = [config.name for config in configs]
    shapes = [config.tt_shape for config in configs]
    hot_rows = [config.hot_rows for config in configs]
    widths = [config.packed_width for config in configs]
    return Lookup(names, shapes, features, **options, sequences=sequences, hot_rows=hot_rows, hot_widths=widths)


class LookupHost(nn.Module):
    """An eager call goes through `look_up`. One that is traced, scripted or compiled goes through `call_operator`."""

    def held_tables(self) -> Any:
        """The `ModuleDict` that has its TT tables."""
        raise NotImplementedError

    def prepare_lookup(
        self, configs: Sequence[TTConfig], features: Sequence[Feature], sequences: bool, options: Mapping[str, Any]
    ) -> None:
        """A pickle leaves out all that this sets."""
        if "_update" in vars(self):
            self._update.release()
        self.lookup = lookup_for(configs, features, sequences, options)
        self.has_hot_rows = any(config.hot_rows for config in configs)
        self._spec = self.lookup.spec
        self._has_orders = any(config.tt_order is not None for config in configs)
        self._hot_names = [config.name for config in configs if config.hot_rows]
        self._update: InBackwardUpdate = InBackwardUpdate()
        self._upkeep = OwnOptimizerUpkeep(self.lookup)
        self._replication = Replication()
        _HOSTS[id(self)] = self

    def release_store(self) -> None:
        """Called before its tables pass to another module."""
        self._update.release()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _PREPARED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name not in _PREPARED})

    def check_ids(self) -> None:
        """Wait for the GPU and report, as `on_bad_id` says, the bad ids and batches that have not been reported yet."""
        if self.lookup.layout.names:
            self.lookup.check_ids(self.first_core())

    def tt_tables(self) -> ModuleTables:
        return ModuleTables(self.held_tables(), self.lookup.layout, self._has_orders)

    def find_store(self, trains: bool = True) -> Store | None:
        """The owner of the TT tables if they have in-backward optimizers. Every call outside a graph starts here.

        Searching the cores for new optimizers is slow beside a small lookup. So a call skips that unless it `trains`.
        """
        if self._has_orders or self._hot_names:
            self._replication.follow_ddp(self.held_tables())
        if self.leaves_steps_to_another():
            return None
        if not trains and self._update.seems_untagged(self.lookup, self.held_tables()):
            return None
        return self._update.store_for(self.lookup, self.held_tables(), self._has_orders)

    def leaves_steps_to_another(self) -> bool:
        """Whether another module holds its tables too, and sees to their in-backward optimizers."""
        return False

    def as_operands(self, tables: Tables) -> Tables:
        """What a backend is given for tables that no store holds."""
        return tables

    def look_up(self, batch: Batch) -> Tensor:
        trains = torch.is_grad_enabled()
        store = self.find_store(trains)
        may_count = bool(self._hot_names) and trains
        if may_count:
            self._upkeep.follow_steps_by_hand()
        if store is None:
            tables = self.tt_tables()
            out = self.lookup(self.as_operands(tables), batch)
            # A store that holds these tables for another module counts only that module's batches.
            may_count = may_count and store_of(tables.cores[0]) is None
            counting = tables.training_hot_tables() if may_count else []
        else:
            out = store(batch)
            counting = store.unstepped_hot_tables if may_count else []
        if self._update.clipping is not None:
            self._update.clipping.apply(out, batch)
        if counting:
            modules = self.held_tables()
            list_tables = functools.partial(ModuleTables, modules, self.lookup.layout, self._has_orders)
            for each in self._replication.countings(modules, self.lookup.layout.names, counting):
                self._upkeep.count_at_next_step(out, batch, each, list_tables)
        return out

    def needs_graph(self, operand: Tensor) -> bool:
        """Whether the call with `operand` is being traced, or has only shapes."""
        if torch.compiler.is_compiling():
            _find_stores_while_tracing()
            return True
        return isinstance(operand, torch.fx.Proxy) or operand.is_meta or torch.jit.is_tracing()

    def trains_outside_graph(self) -> bool:
        """Whether this call is being compiled for a training step with hot rows or gradient clipping."""
        if not torch.compiler.is_dynamo_compiling() or is_exporting() or not torch.is_grad_enabled():
            return False
        _find_stores_while_tracing()
        if self._update.clipping is not None:
            return True
        return any(map(self.is_in_training, self._hot_names))

    def is_in_training(self, name: str) -> bool:
        """Of one of its tables."""
        return bool(self.held_tables()[name].training)

    def call_operator(
        self,
        lists: list[list[Tensor]],
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        size: int,
        keys: list[int],
    ) -> Tensor:
        parameters, indexes, spec = self.operator_arguments(lists)
        out: Tensor = torch.ops.flowtt.lookup(parameters, ids, offsets, weights, size, keys, indexes, spec)
        return out

    def operator_arguments(self, lists: list[list[Tensor]]) -> tuple[list[Tensor], list[Tensor], str]:
        """The parameters, indexes and spec. `lists` come from the tables' `list_tensors`."""
        # Each tensor costs AOTInductor host time, but it cannot pass an empty list.
        orders = lists[2] if self._has_orders else lists[2][:1]
        return lists[0] + lists[1], orders + lists[3], self._spec

    def first_core(self) -> Tensor:
        core: Tensor = self.held_tables()[self.lookup.layout.names[0]].cores[0]
        return core


_PREPARED = {"lookup", "has_hot_rows", "_spec", "_has_orders", "_hot_names", "_update", "_upkeep", "_replication"}
# In the order in which they were made, which is the same on every rank.
_HOSTS: weakref.WeakValueDictionary[int, LookupHost] = weakref.WeakValueDictionary()


def leave_out_of_tracing(host: LookupHost) -> None:
    """For a table whose collection finds its store."""
    del _HOSTS[id(host)]


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked outside the trace, since within one torch 2.11 says yes under `torch.compile` too."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _find_stores_while_tracing() -> bool:
    """A store takes the gradients that a compiled graph leaves in `.grad`, and steps all its tables at once.

    The compiler runs this once, and leaves it out of the graph. Torch 2.11 cannot pass it a module.
    """
    if torch.compiler.is_exporting():
        return True
    for host in list(_HOSTS.values()):
        # A quantizer or the job may have given it another class.
        if isinstance(host, LookupHost) and host.lookup.layout.names and not host.first_core().is_meta:
            host.find_store()
    return True
