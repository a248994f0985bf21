"""Serves tables of two and of four cores through a backend that takes three."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flowtt_torchrec import internals
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.layout import Layout, split_gradient
from flowtt_torchrec.ops.table import Tables
from flowtt_torchrec.tt.reduction import gradients_from_three, to_three
from flowtt_torchrec.tt.shape import NUM_CORES


class ReducedBackend:
    """Wraps `create(layout, tables)` for the reduced ones."""

    def __init__(self, layout: Layout, tables: Tables, create: Callable[[Layout, Tables], Any]) -> None:
        self._gradient_size = layout.gradient_size
        # Each table's derived core stays at one address, which spares describing it to the kernels in every call.
        self._derived: dict[tuple[int, torch.dtype], Tensor] = {}
        self._inner = create(layout.reduced(), self._reduce(tables))

    def group(self, tables: Tables, batch: Batch) -> None:
        """Grouping ahead would write the derived cores on another stream."""

    def upkeep(self, tables: Tables, batch: Batch, chosen: tuple[int, ...]) -> None:
        self._inner.upkeep(self._reduce(tables), batch, chosen)

    def forward(self, tables: Tables, batch: Batch, trains: bool, grouping: None = None) -> tuple[Tensor, Any]:
        return self._inner.forward(self._reduce(tables), batch, trains)  # type: ignore[no-any-return]

    def core_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: Any) -> Tensor:
        reduced = self._reduce(tables)
        found = split_gradient(self._inner.core_gradient(reduced, batch, grad, grouping), reduced.parameters)
        parts = []
        for place, table in enumerate(tables.each):
            parts += gradients_from_three(table.cores, found[NUM_CORES * place : NUM_CORES * (place + 1)])
        flat = grad.new_zeros(self._gradient_size)
        internals.copy_all(split_gradient(flat, tables.parameters), parts + found[len(reduced.cores) :])
        return flat

    def weight_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: Any) -> Tensor:
        return self._inner.weight_gradient(self._reduce(tables), batch, grad, grouping)  # type: ignore[no-any-return]

    def check_ids(self) -> None:
        self._inner.check_ids()

    def _reduce(self, tables: Tables) -> Tables:
        each = []
        with torch.inference_mode(False), torch.no_grad():
            for place, table in enumerate(tables.each):
                cores = to_three(table.cores)
                for k, core in enumerate(cores):
                    if all(core is not own for own in table.cores):
                        cores[k] = self._derived.setdefault((place, core.dtype), core.contiguous()).copy_(core)
                each.append(table._replace(cores=cores))
        return Tables(each, tables.device)
