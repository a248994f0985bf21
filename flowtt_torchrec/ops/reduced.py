"""Serves tables of two and of four cores through a backend that takes three."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flowtt_torchrec import internals
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.table import Tables
from flowtt_torchrec.tt.reduction import gradients_from_three, to_three
from flowtt_torchrec.tt.shape import NUM_CORES


class ReducedBackend:
    """Wraps `create(layout, tables)` for the reduced ones."""

    def __init__(self, layout: Layout, tables: Tables, create: Callable[[Layout, Tables], Any]) -> None:
        self._layout = layout
        self._reduced_layout = layout.reduced()
        self._other_depths = [place for place, depth in enumerate(layout.depths) if depth != NUM_CORES]
        # A derived core stays at one address, which spares describing it to the kernels in every call. It belongs to
        # the storage of the first core that it is derived from, so that two models never share one.
        self._derived: weakref.WeakKeyDictionary[Any, dict[tuple[int, int], Tensor]] = weakref.WeakKeyDictionary()
        self._of_staying: weakref.WeakKeyDictionary[Tables, Tables] = weakref.WeakKeyDictionary()
        self._inner = create(self._reduced_layout, self._reduce(tables))

    def group(self, tables: Tables, batch: Batch) -> None:
        """Grouping ahead would write the derived cores on another stream."""

    def forward(self, tables: Tables, batch: Batch, trains: bool, grouping: None = None) -> tuple[Tensor, Any]:
        return self._inner.forward(self._reduce(tables), batch, trains)  # type: ignore[no-any-return]

    def core_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: Any) -> Tensor:
        reduced = self._reduce(tables)
        found = self._reduced_layout.split_gradient(self._inner.core_gradient(reduced, batch, grad, grouping))
        parts = []
        for place, table in enumerate(tables.each):
            parts += gradients_from_three(table.cores, found[NUM_CORES * place : NUM_CORES * (place + 1)])
        flat = grad.new_zeros(self._layout.gradient_size)
        internals.copy_all(self._layout.split_gradient(flat), parts + found[len(reduced.cores) :])
        return flat

    def weight_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: Any) -> Tensor:
        return self._inner.weight_gradient(self._reduce(tables), batch, grad, grouping)  # type: ignore[no-any-return]

    def check_ids(self) -> None:
        self._inner.check_ids()

    def poll_reports(self) -> None:
        self._inner.poll_reports()

    def _reduce(self, tables: Tables) -> Tables:
        """`tables` with three cores each. Those that are derived get their present values."""
        with torch.inference_mode(False), torch.no_grad():
            derived = {place: self._three_cores(place, tables.each[place].cores) for place in self._other_depths}
        if tables in self._of_staying:
            return self._of_staying[tables]
        each = [table._replace(cores=derived.get(place, table.cores)) for place, table in enumerate(tables.each)]
        reduced = tables.with_each(each, stays=tables.stays)
        if tables.stays:
            self._of_staying[tables] = reduced
        return reduced

    def _three_cores(self, place: int, cores: Sequence[Tensor]) -> list[Tensor]:
        kept = self._derived.setdefault(cores[0].untyped_storage(), {})
        key = place, int(cores[0].storage_offset())
        three = to_three(cores)
        for k, core in enumerate(three):
            if all(core is not own for own in cores):
                three[k] = kept.setdefault(key, core.contiguous()).copy_(core)
        return three
