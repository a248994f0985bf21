"""What a table holds. Training, sharded and frozen collections all describe their tables to a backend in this way."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowtt_torchrec.tt.shape import NUM_CORES

# A cell of an index, or of a grouping's bitmap, covers this many rows.
CELL_BITS = 32


class Table(NamedTuple):
    """The tensors of one table, each optional. A table with none is left to another backend.

    Attributes:
        cores: the TT cores.
        order: the cores' row for each id, in a form of tt/stored_order.py.
        rows: uncompressed rows: those that `cells` lists, or without cores the whole table.
        cells: the index that says which ids have one of `rows`, from `build_index`.
        hot_weight, hot_index: addends to some rows of the cores, and the index that says which.
        hot_codes: the int8 values of packed hot rows. `hot_weight` then stands for them, unless they are frozen.
    """

    cores: Sequence[Tensor] = ()
    order: Tensor | None = None
    rows: Tensor | None = None
    cells: Tensor | None = None
    hot_weight: Tensor | None = None
    hot_index: Tensor | None = None
    hot_codes: Tensor | None = None

    @property
    def is_present(self) -> bool:
        return bool(self.cores) or self.rows is not None


class Tables:
    """The tables of one call, in the order of its layout.

    Args:
        frozen: their values never change. Frozen tables also stay.
        stays: their owner promises that no tensor is moved or replaced, so a backend finds their addresses only once.
        in_operator: they are the operands of a graph's operator. It may run in the graph's private memory pool, where a
            backend must leave nothing behind.
    """

    stays = False
    in_operator = False

    def __init__(
        self,
        each: Sequence[Table],
        device: torch.device,
        frozen: bool = False,
        stays: bool = False,
        in_operator: bool = False,
    ) -> None:
        self.each = each
        self.device = device
        self.frozen = frozen
        self.stays = stays or frozen
        self.in_operator = in_operator

    @property
    def has_orders(self) -> bool:
        return any(table.order is not None for table in self.each)

    @functools.cached_property
    def cores(self) -> list[Tensor]:
        return [core for table in self.each for core in table.cores]

    @functools.cached_property
    def parameters(self) -> list[Tensor]:
        """What has a gradient: the cores of all tables, and then their hot weights."""
        return self.cores + [weight for _, weight, _ in self.hot_tensors]

    @functools.cached_property
    def hot_tensors(self) -> list[tuple[int, Tensor, Tensor]]:
        """The place, weight and index of each table that has hot rows."""
        listed = ((place, table.hot_weight, table.hot_index) for place, table in enumerate(self.each))
        return [(place, weight, index) for place, weight, index in listed if weight is not None and index is not None]

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        """Every tensor that a backend may read."""
        return self.cores + [part for table in self.each for part in table[1:] if part is not None]

    def with_each(self, each: Sequence[Table], stays: bool = False) -> "Tables":
        """Other tables for the same call: on the same device, and in an operator if these are."""
        return Tables(each, self.device, stays=stays, in_operator=self.in_operator)

    def with_parameters(self, parameters: Sequence[Tensor]) -> "Tables":
        """The same tables with others in place of `self.parameters`."""
        given = iter(parameters)
        each = [table._replace(cores=[next(given) for _ in table.cores]) for table in self.each]
        each = [table if table.hot_weight is None else table._replace(hot_weight=next(given)) for table in each]
        return self.with_each(each)

    def with_hot_indexes(self, indexes: Mapping[int, Tensor]) -> "Tables":
        """The same tables with these indexes, by place."""
        if all(self.each[place].hot_index is index for place, index in indexes.items()):
            return self
        each = [table._replace(hot_index=indexes.get(place, table.hot_index)) for place, table in enumerate(self.each)]
        return self.with_each(each)

    def with_tensors(self, convert: Callable[[Tensor], Tensor], stays: bool = False) -> "Tables":
        """The same tables with `convert` of each tensor."""
        each = []
        for cores, *parts in self.each:
            converted = [None if part is None else convert(part) for part in parts]
            each.append(Table([convert(core) for core in cores], *converted))
        return self.with_each(each, stays=stays)

    def copy(self, with_packed_rows: bool) -> "Tables":
        """The same tables with a copy of what a step changes. Only per-sample weights' gradients read packed rows."""
        each = []
        for table in self.each:
            names = ["hot_weight", "hot_index"]
            if table.hot_codes is not None:
                names = ["hot_codes", "hot_index"] if with_packed_rows else []
            copies = {name: getattr(table, name).clone() for name in names if getattr(table, name) is not None}
            each.append(table._replace(cores=[core.clone() for core in table.cores], **copies))
        return self.with_each(each, stays=True)

    def training_hot_tables(self) -> list[int]:
        """The places of the tables whose hot rows are in training mode. Bare tensors have no mode."""
        return []

    def stepped_hot_tensors(self) -> list[tuple[int, Tensor, Tensor]]:
        """As `hot_tensors`, with the weights that optimizers hold. FSDP shows others during a call."""
        return self.hot_tensors

    def watch(self, on_change: Callable[[], None]) -> None:
        """Have whatever holds the tensors call `on_change` when one is replaced. Bare tensors have no holder."""


def tt_tables(
    cores: Sequence[Tensor],
    orders: Sequence[Tensor | None] = (),
    depths: Sequence[int] = (),
    hots: Iterable[tuple[int, Tensor, Tensor]] = (),
    codes: Iterable[tuple[int, Tensor]] = (),
) -> list[Table]:
    """The tables that have `depths` of `cores` each, or three.

    `orders` is empty, or has an entry for each. `hots` has the place, weight and index of those with hot rows, and
    `codes` the place and the codes of those whose hot rows are packed.
    """
    ends = itertools.accumulate(depths or [NUM_CORES] * (len(cores) // NUM_CORES), initial=0)
    parts = [cores[start:end] for start, end in itertools.pairwise(ends)]
    tables = list(map(Table, parts, orders or itertools.repeat(None)))
    for place, weight, index in hots:
        tables[place] = tables[place]._replace(hot_weight=weight, hot_index=index)
    for place, own in codes:
        tables[place] = tables[place]._replace(hot_codes=own)
    return tables


def index_cells(rows: int) -> int:
    return -(-rows // CELL_BITS)


def build_index(ids: np.ndarray, rows: int) -> Tensor:
    """The index of csrc/common/cache.cuh, as int32 `[cells, 2]`, for a cache that holds the ascending `ids`."""
    cells, places = np.divmod(ids, CELL_BITS)
    bits = np.bincount(cells, 2.0**places, index_cells(rows))
    counts = np.bincount(cells, minlength=len(bits))
    return torch.from_numpy(np.stack([bits, counts.cumsum() - counts], axis=1).astype(np.uint32).view(np.int32))


def cached_slots(index: Tensor, ids: Tensor) -> Tensor:
    """The slot of each of the valid `ids`, or -1."""
    bits, first = index[ids // CELL_BITS].long().unbind(1)
    own = ids % CELL_BITS
    # The set bits below the id's own, counted in pairs, then fours, then bytes.
    before = bits & (1 << own) - 1
    before -= before >> 1 & 0x55555555
    before = (before & 0x33333333) + (before >> 2 & 0x33333333)
    before = (before + (before >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24 & 0xFF
    return torch.where(bits >> own & 1 > 0, first + before, -1)
