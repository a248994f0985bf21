"""The module that holds one TT table, its entries in a state dict, and the view that a backend has of many.

Cores of equal shapes can still belong to different tables, since their padding hides the row and column counts. So a
state dict also has a table's definition, as an int64 tensor that is saved without pickling:

    version 1:  1, rows, dim, p, q, ranks, and with an order its version
    version 2:  2, rows, dim, p, q, ranks, the order's version or 0, the hash's or 0, the hot index's or 0, hot rows
    version 3:  as version 2, and then the width of 8-bit hot rows

Each table is written in the lowest version that can hold it. Version 1 has three cores, no hash and no hot rows.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flowtt_torchrec import internals
from flowtt_torchrec.modules.config import TTConfig, checked_order
from flowtt_torchrec.modules.hot_rows import HotRows
from flowtt_torchrec.modules.labels import Labels, averaging_error, is_average_of_equals
from flowtt_torchrec.modules.mismatch import like_advice
from flowtt_torchrec.modules.packed_rows import PackedRows
from flowtt_torchrec.ops import hot
from flowtt_torchrec.ops.batch import hashed_ids
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.table import Table, Tables, tt_tables
from flowtt_torchrec.ops.watch import watched
from flowtt_torchrec.tt.rebuild import chosen_rows, ids_by_row, rebuild
from flowtt_torchrec.tt.shape import NUM_CORES, TTShape
from flowtt_torchrec.tt.stored_order import is_short, least_order_bits, ordered_rows, pack_order

FORMAT_VERSION = 3
# The state dict's `order` holds the row of each id, in 32 bits or in 16, as tt/stored_order.py says.
ORDER_VERSION, SHORT_ORDER_VERSION = 1, 2
# Ids go through `hashed_ids`.
HASH_VERSION = 1
# The state dict's `hot.index` is laid out as `hot.Index` says, or for 8-bit rows as `packed.Index` does.
HOT_VERSION, PACKED_VERSION = 1, 2


class Definition(NamedTuple):
    shape: TTShape
    order_version: int
    hash_version: int
    hot_version: int
    hot_rows: int
    hot_width: int = 0

    @property
    def order_bits(self) -> int:
        return 16 if self.order_version == SHORT_ORDER_VERSION else 32

    def encode(self) -> Tensor:
        shape = self.shape
        record = [shape.rows, shape.dim, *shape.p, *shape.q, *shape.ranks]
        if len(shape.p) == NUM_CORES and not self.hash_version and not self.hot_rows:
            return torch.tensor([1, *record, *filter(None, [self.order_version])], device="cpu")
        if not self.hot_width:
            return torch.tensor([2, *record, *self[1:-1]], device="cpu")
        return torch.tensor([FORMAT_VERSION, *record, *self[1:]], device="cpu")

    @classmethod
    def decode(cls, key: str, record: Tensor) -> "Definition":
        """`key` ends in `<table>.definition`."""
        version, rows, dim, *rest = record.tolist()
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(
                f"table {table_name(key)!r} was saved in format version {version}, "
                f"but this release reads versions 1 to {FORMAT_VERSION}"
            )
        depth = NUM_CORES if version == 1 else (len(rest) - 3) // 3
        p, q, ranks = rest[:depth], rest[depth : 2 * depth], rest[2 * depth : 3 * depth - 1]
        return cls(TTShape(rows, dim, p, q, ranks), *[*rest[3 * depth - 1 :], 0, 0, 0, 0, 0][:5])  # type: ignore[arg-type]

    def has_grown_from(self, saved: "Definition") -> bool:
        """Whether it is another table that has the rows of `saved` in their places."""
        new, old = self.shape, saved.shape
        if saved.order_version == SHORT_ORDER_VERSION and least_order_bits(new.rows) == 32:
            saved = saved._replace(order_version=ORDER_VERSION)
        same = (new.dim, new.p[1:], new.q, new.ranks, *self[1:]) == (old.dim, old.p[1:], old.q, old.ranks, *saved[1:])
        return same and self != saved and new.rows >= old.rows and new.p[0] >= old.p[0] and not self.hash_version

    def __str__(self) -> str:
        shape = self.shape
        text = f"num_embeddings={shape.rows}, embedding_dim={shape.dim}, "
        text += f"tt_p_shapes={shape.p}, tt_q_shapes={shape.q}, tt_ranks={shape.ranks}"
        text += f" and a tt_order (format version {self.order_version})" if self.order_version else ""
        text += f" and hot_rows={self.hot_rows} (format version {self.hot_version})" if self.hot_rows else ""
        text += f" and hot_bits=8, hot_width={self.hot_width}" if self.hot_width else ""
        return text + (f" and tt_hash_ids (format version {self.hash_version})" if self.hash_version else "")


def table_name(key: str) -> str:
    return key.removesuffix(".definition").rpartition(".")[2]


def check_definition(key: str, saved: Tensor, current: Tensor, folder: str | os.PathLike[str] | None = None) -> None:
    """Raise if the two records differ. `folder` is where `saved` comes from, unless that is a state dict."""
    found = Definition.decode(key, saved)
    expected = Definition.decode(key, current)
    if found == expected:
        return
    if expected.has_grown_from(found):
        advice = "load_checkpoint takes a grown table with allow_growth=True"
    else:
        advice = like_advice(folder)
    raise ValueError(f"table {table_name(key)!r} was saved with {found}, but the model has {expected}. {advice}")


def hot_module(slots: int, packed_width: int, shape: TTShape, device: torch.device | None) -> HotRows | PackedRows:
    if packed_width:
        return PackedRows(slots, packed_width, shape.rows, device)
    return HotRows(slots, shape.dim, shape.rows, device)


class TTTable(internals.ModuleWithState):
    """Holds `cores.<k>`, uninitialized, and with `hot_rows` also `hot`. Its collection looks up all at once.

    With a `hot_width`, the hot rows have 8 bits and that many columns. `order` has one of the stored forms.
    """

    # For a table that was pickled before there were these.
    hashed, hot_rows, hot_width = False, 0, 0
    __jit_unused_properties__ = ("order_bytes", "hot_bytes")

    def __init__(
        self,
        shape: TTShape,
        device: torch.device | None = None,
        order: Tensor | None = None,
        hashed: bool = False,
        hot_rows: int = 0,
        hot_width: int = 0,
    ) -> None:
        # A subclass may also derive from a stock embedding, whose constructor would make the dense weight.
        nn.Module.__init__(self)
        self.hashed, self.hot_rows = hashed, hot_rows
        self.hot_width = hot_width
        self.cores = nn.ParameterList(
            torch.empty(core, dtype=torch.float32, device=device) for core in shape.core_shapes
        )
        if hot_rows:
            self.hot: Any = hot_module(hot_rows, hot_width, shape, device)
        self.define(shape, None if order is None else order.clone())
        self.follow_parameters()

    def define(self, shape: TTShape, order: Tensor | None) -> None:
        # Not buffers: materializing a meta model would zero them.
        self.shape, self.order = shape, order
        hot_version = PACKED_VERSION if self.hot_width else HOT_VERSION * bool(self.hot_rows)
        order_version = 0
        if order is not None:
            order_version = SHORT_ORDER_VERSION if is_short(order) else ORDER_VERSION
        versions = order_version, HASH_VERSION * self.hashed, hot_version
        self.definition = Definition(shape, *versions, self.hot_rows, self.hot_width).encode()
        if self.hot_rows:
            self.hot.table_rows = shape.rows

    def initialize(self, config: TTConfig) -> None:
        """Draw the cores, and empty the hot rows."""
        config.init_cores(list(self.cores))
        if self.hot_rows:
            self.hot.reset_parameters()

    def rows_of(self, ids: Tensor) -> Tensor:
        """The cores' row for each of the valid `ids`, which are hashed already if the table hashes."""
        return ids.long() if self.order is None else ordered_rows(self.order.to(ids.device), ids)

    @torch.no_grad()
    def keep_rows(self, ids: Tensor, values: Tensor) -> Tensor:
        """Make the distinct `ids` the only hot ones, with these values. Returns the addends that they get.

        8-bit rows round them, cut them to their width, and take only the first 16 ids that share a bucket.
        """
        rows = self.rows_of(ids.to(self.hot.weight.device))
        addends = values.to(rows.device, torch.float64) - chosen_rows(list(self.cores), self.shape, rows)
        return self.hot.keep(rows, addends)  # type: ignore[no-any-return]

    @torch.compiler.disable
    def drop_hot_rows(self, ids: Tensor) -> None:
        """Leave the valid `ids` with their cores' rows alone, and free their slots. The host does not wait.

        It may be called between a lookup and its backward.
        """
        if self.hot_rows and self.hot.slots:
            ids = ids.to(self.hot.weight.device)
            if self.hashed:
                ids = hashed_ids(ids, self.shape.rows)
            self.hot.drop(self.rows_of(ids))

    @torch.no_grad()
    def rebuild(self) -> Tensor:
        """The whole table, on the device of the cores."""
        table = rebuild(list(self.cores), self.shape, self.order)
        if self.hot_rows and not table.is_meta:
            rows, addends = self.hot.held()
            width = min(addends.shape[1], self.shape.dim)
            ids = ids_by_row(self.shape, self.order, rows.device)
            table[:, :width].index_add_(0, rows if ids is None else ids[rows], addends[:, :width])
        return table

    @property
    def order_bytes(self) -> int:
        return 0 if self.order is None else self.order.nbytes

    @property
    def hot_bytes(self) -> int:
        return hot.hot_bytes(self.hot_rows, self.shape.dim, self.hot_width)

    def order_on(self, device: torch.device) -> Tensor | None:
        """The order, which follows the cores to `device` when they are first used there."""
        if self.order is not None and self.order.device != device:
            if device.type == "meta":
                return self.order.to(device)
            with torch.inference_mode(False):  # Or it could not be loaded into later.
                self.order = self.order.to(device)
        return self.order

    def follow_parameters(self) -> None:
        """A graph would otherwise copy the order in every call."""
        core = self.cores[0]
        if self.order is None or not core.numel():
            return
        self.order_on(core.device)
        if core.is_cpu and type(internals.plain(core)) is Tensor and core.is_shared():
            self.order.share_memory_()  # type: ignore[no-untyped-call]

    def list_tensors(self, lists: list[list[Tensor]]) -> None:
        """For graphs and scripts: add to the lists of cores, hot weights, orders, and hot indexes with their codes."""
        for core in self.cores:
            lists[0].append(core)
        last, order = lists[0][-1], self.order
        lists[2].append(last.new_empty([0], dtype=torch.int32) if order is None else order.to(last.device))
        if hasattr(self, "hot"):
            lists[1].append(self.hot.weight)
            lists[3].append(self.hot.stored_index.to(last.device))
            if hasattr(self.hot, "codes"):
                lists[3].append(self.hot.codes.to(last.device))

    def save_state(self, state: dict[str, Any], prefix: str) -> None:
        # A copy, because distributed checkpoints are read into the tensors of a state dict.
        state[f"{prefix}definition"] = self.definition.clone()
        if self.order is not None:
            # No copy, so that what is written into a state dict reaches the table, as with a buffer.
            key = f"{prefix}order"
            state[key] = Labels.of(key, self.order, functools.partial(checked_order, key, rows=self.shape.rows))

    def load_state(self, state: dict[str, Any], prefix: str, missing: list[str]) -> None:
        key = f"{prefix}definition"
        if key in state:
            saved = state.pop(key)
            if not saved.is_floating_point():
                check_definition(key, saved, self.definition)
            elif not is_average_of_equals(saved, self.definition):
                raise averaging_error(key)
        if self.order is None:
            return
        key = f"{prefix}order"
        if key not in state:
            missing.append(key)
            return
        saved = state.pop(key)
        if torch.is_tensor(saved) and saved.is_floating_point():
            raise averaging_error(key)
        order = checked_order(key, saved, self.shape.rows)
        # In place, as captured graphs hold its address.
        self.order.copy_(pack_order(order, 16 if is_short(self.order) else 32))

    def extra_repr(self) -> str:
        shape = self.shape
        ordered = ("" if self.order is None else ", ordered") + ", hashed" * self.hashed
        return f"{shape.rows}, {shape.dim}, p={shape.p}, q={shape.q}, ranks={shape.ranks}{ordered}"


class ModuleTables(Tables):
    """The `TTTable`s of `bags` that `layout` names, as they are during one step.

    Listing the cores of 788 tables takes as long as grouping their ids, so that is put off until they are asked for.
    """

    def __init__(self, bags: nn.ModuleDict, layout: Layout, has_orders: bool) -> None:
        self._bags = bags
        self._layout = layout
        self._names = layout.names
        self._has_orders = has_orders
        self.device = internals.first_parameter(bags, layout.names[0], "cores").device
        self.frozen = False
        if not layout.hot_place:
            self.hot_tensors = []

    @property
    def has_orders(self) -> bool:
        return self._has_orders

    @functools.cached_property
    def cores(self) -> list[Tensor]:
        return internals.listed_parameters(self._bags, self._names, "cores")

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        if not (self._has_orders or self.hot_tensors):
            return self.cores
        indexes = [index for _, _, index in self.hot_tensors]
        return self.parameters + self.orders + indexes + [codes for _, codes in self._codes]

    @property
    def orders(self) -> list[Tensor]:
        return [order for order in self._orders if order is not None]

    @functools.cached_property
    def each(self) -> list[Table]:  # type: ignore[override]
        return tt_tables(self.cores, self._orders, self._layout.depths, self.hot_tensors, self._codes)

    @functools.cached_property
    def hot_tensors(self) -> list[tuple[int, Tensor, Tensor]]:
        weights = internals.own_parameters(self._hot_rows)
        indexes = [rows.index_beside(weight) for rows, weight in zip(self._hot_rows, weights, strict=True)]
        return list(zip(self._layout.hot_place, weights, indexes, strict=True))

    def training_hot_tables(self) -> list[int]:
        places = []
        for rows, (place, weight, _) in zip(self._hot_rows, self.hot_tensors, strict=True):
            if rows.training and weight.requires_grad:
                places.append(place)
        return places

    def stepped_hot_tensors(self) -> list[tuple[int, Tensor, Tensor]]:
        listed = []
        for rows, (place, weight, index) in zip(self._hot_rows, self.hot_tensors, strict=True):
            sharded = rows.sharded_weight() if isinstance(rows, PackedRows) else None
            listed.append((place, weight if sharded is None else sharded, index))
        return listed

    def watch(self, on_change: Callable[[], None]) -> None:
        wrap = functools.partial(watched, on_change=on_change)
        internals.wrap_members(self._bags, wrap)
        for name in self._names:
            for module in self._bags[name].modules():
                internals.wrap_members(module, wrap)

    @functools.cached_property
    def _codes(self) -> list[tuple[int, Tensor]]:
        """Listing `hot_tensors` has brought them to the weights' device."""
        places = self._layout.packed_place if self.hot_tensors else {}
        return [(table, self._hot_rows[place].codes) for table, place in places.items()]

    @functools.cached_property
    def _hot_rows(self) -> list[Any]:
        return list(internals.listed_children(self._bags, map(self._names.__getitem__, self._layout.hot_place), "hot"))

    @functools.cached_property
    def _orders(self) -> list[Tensor | None]:
        bags: Any = self._bags
        return [bags[name].order_on(self.device) for name in self._names] if self._has_orders else []
