"""The module that holds one TT table, its entries in a state dict, and the view that a backend has of many.

Cores of equal shapes can still belong to different tables, since their padding hides the row and column counts. So a
state dict also has a table's definition, as an int64 tensor that is saved without pickling: version, rows, dim, then
`p`, `q` and the ranks. A table with an order adds the version of that format.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from flowtt_torchrec import internals
from flowtt_torchrec.modules.config import checked_order
from flowtt_torchrec.ops.table import Table, Tables, tt_tables
from flowtt_torchrec.tt.shape import TTShape

FORMAT_VERSION = 1
# The state dict's `order` is int32, and holds the row of each id.
ORDER_VERSION = 1


class TTTable(internals.ModuleWithState):
    """Holds `cores.<k>`, uninitialized. Its collection fills them and looks up all tables in one call."""

    def __init__(self, shape: TTShape, device: torch.device | None = None, order: Tensor | None = None) -> None:
        super().__init__()
        self.shape = shape
        # Not buffers: materializing a meta model would zero them.
        self.definition = encode_definition(shape, order is not None)
        self.order = None if order is None else order.clone()
        self.cores = nn.ParameterList(
            torch.empty(core, dtype=torch.float32, device=device) for core in shape.core_shapes
        )

    @property
    def order_bytes(self) -> int:
        return 0 if self.order is None else self.order.nbytes

    def order_on(self, device: torch.device) -> Tensor | None:
        """The order, which follows the cores to `device` when they are first used there."""
        if self.order is not None and self.order.device != device:
            if device.type == "meta":
                return self.order.to(device)
            if torch.compiler.is_compiling():
                self.order = self.order.to(device)
            else:
                with torch.inference_mode(False):  # Or it could not be loaded into later.
                    self.order = self.order.to(device)
        return self.order

    def save_state(self, state: dict[str, Any], prefix: str) -> None:
        # A copy, because distributed checkpoints are read into the tensors of a state dict.
        state[f"{prefix}definition"] = self.definition.clone()
        if self.order is not None:
            # No copy, so that what is written into a state dict reaches the table, as with a buffer.
            state[f"{prefix}order"] = self.order

    def load_state(self, state: dict[str, Any], prefix: str, missing: list[str]) -> None:
        if (saved := state.pop(key := f"{prefix}definition", None)) is not None:
            check_definition(key, saved, self.definition)
        if self.order is not None:
            if (saved := state.pop(key := f"{prefix}order", None)) is None:
                missing.append(key)
            else:
                # In place, as captured graphs hold its address; it may have moved in a compiled inference call.
                with torch.inference_mode():
                    self.order.copy_(checked_order(key, saved, self.shape.rows))

    def extra_repr(self) -> str:
        shape = self.shape
        ordered = "" if self.order is None else ", ordered"
        return f"{shape.rows}, {shape.dim}, p={shape.p}, q={shape.q}, ranks={shape.ranks}{ordered}"


class ModuleTables(Tables):
    """The named `TTTable`s of `bags`, as they are during one step.

    Listing the cores of 788 tables takes as long as grouping their ids, so that is put off until they are asked for.
    """

    def __init__(self, bags: nn.ModuleDict, names: list[str], has_orders: bool) -> None:
        self._bags, self._names, self._has_orders = bags, names, has_orders
        self.device, self.frozen = internals.listed_parameters(bags, names[:1], "cores")[0].device, False

    @functools.cached_property
    def cores(self) -> list[Tensor]:
        return internals.listed_parameters(self._bags, self._names, "cores")

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return self.cores + [order for order in self._orders if order is not None]

    @functools.cached_property
    def each(self) -> list[Table]:  # type: ignore[override]
        return tt_tables(self.cores, self._orders)

    @functools.cached_property
    def _orders(self) -> list[Tensor | None]:
        bags: Any = self._bags
        return [bags[name].order_on(self.device) for name in self._names] if self._has_orders else []


def encode_definition(shape: TTShape, ordered: bool = False) -> Tensor:
    record = [FORMAT_VERSION, shape.rows, shape.dim, *shape.p, *shape.q, *shape.ranks]
    return torch.tensor(record + [ORDER_VERSION] * ordered, device="cpu")


def check_definition(key: str, saved: Tensor, current: Tensor) -> None:
    """Raise if the two records differ. `key` ends in `<table>.definition`."""
    found, expected = saved.tolist(), current.tolist()
    table = key.removesuffix(".definition").rpartition(".")[2]
    if found[0] != FORMAT_VERSION:
        raise ValueError(
            f"table {table!r} was saved in format version {found[0]}, but this release reads version {FORMAT_VERSION}"
        )
    if found != expected:
        raise ValueError(f"table {table!r} was saved with {_describe(found)}, but the model has {_describe(expected)}")


def _describe(record: list[int]) -> str:
    _, rows, dim, *factors = record
    depth = (len(factors) + 1) // 3
    shape, order = factors[: 3 * depth - 1], factors[3 * depth - 1 :]
    p, q, ranks = (tuple(shape[k * depth : (k + 1) * depth]) for k in range(3))
    text = f"num_embeddings={rows}, embedding_dim={dim}, tt_p_shapes={p}, tt_q_shapes={q}, tt_ranks={ranks}"
    return f"{text} and a tt_order (format version {order[0]})" if order else text
