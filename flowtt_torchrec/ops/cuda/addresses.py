"""Finds out where the tensors of some tables are, and checks what kernels assume about them."""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtt_torchrec.ops import hot, packed
from flowtt_torchrec.ops.cuda.runtime import Gpu, check_operand
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.table import Table, Tables
from flowtt_torchrec.tt.shape import NUM_CORES, TTShape
from flowtt_torchrec.tt.stored_order import is_short

# Where the tensors of a `Table` are; 0 for those that it lacks.
ADDRESSES = np.dtype([("cores", np.uint64, NUM_CORES), *((name, np.uint64) for name in Table._fields[1:])])


class Addresses:
    """Where one set of tables is. It never changes, and holds none of their tensors.

    Attributes:
        by_table: the `ADDRESSES` of each table.
        has_short_order: whether each table has an order of 16 bits.
        stays: whether the tables' owner has promised that they stay there.
        in_operator: whether the tables are the operands of a graph's operator.
        on_host: the waves' records for these addresses, in pinned memory.
        on_device: the copies of those that are kept between calls.
    """

    def __init__(self, tables: Tables, listed: list[int]) -> None:
        self.by_table = np.array([_addresses_of(table) for table in tables.each], ADDRESSES)
        self.has_short_order = np.array([table.order is not None and is_short(table.order) for table in tables.each])
        self.stays = tables.stays
        self.in_operator = tables.in_operator
        self.on_host: dict[object, Tensor] = {}
        self.on_device: dict[object, Any] = {}
        self._listed = listed
        # Another tensor may later be given the address of one that was freed, and has not been checked.
        self._freed: list[object] = []
        self._storages = [weakref.ref(each.untyped_storage(), self._freed.append) for each in tables.tensors]

    def matches(self, listed: list[int]) -> bool:
        return listed == self._listed and not self._freed


def _addresses_of(table: Table) -> tuple[object, ...]:
    cores = [core.data_ptr() for core in table.cores] or [0] * NUM_CORES
    return cores, *(0 if part is None else part.data_ptr() for part in table[1:])


class Locator:
    """Tables that stay are located once. The tensors of others may be replaced or moved between any two calls.

    Attributes:
        nowhere: for kernels that read no tensor of any table.
    """

    def __init__(self, gpu: Gpu, layout: Layout, in_operator: bool = False) -> None:
        self._gpu = gpu
        self._layout = layout
        self._staying: weakref.WeakKeyDictionary[Tables, Addresses] = weakref.WeakKeyDictionary()
        self._latest: Addresses | None = None
        absent = Tables([Table()] * len(layout.shapes), gpu.device, in_operator=in_operator)
        self.nowhere = Addresses(absent, [])

    def __call__(self, tables: Tables) -> Addresses:
        """The same object for as long as the tables stay where they are."""
        if tables.stays:
            found = self._staying.get(tables)
            if found is None:
                found = self._staying[tables] = self._checked(tables, [])
            return found
        listed = list(map(Tensor.data_ptr, tables.tensors))
        found = self._latest
        if found is None or not found.matches(listed):
            found = self._latest = self._checked(tables, listed)
        return found

    def _checked(self, tables: Tables, listed: list[int]) -> Addresses:
        # A frozen model has made its own tensors.
        if not tables.frozen:
            for place in self._layout.tt_shapes.keys() | self._layout.hot_place:
                self._check(place, tables.each[place])
        return Addresses(tables, listed)

    def _check(self, place: int, table: Table) -> None:
        name = f"table {self._layout.names[place]!r}"
        shape = self._layout.shapes[place]
        core_shapes = shape.core_shapes if isinstance(shape, TTShape) else ()
        device = self._gpu.device
        for k, (core, size) in enumerate(zip(table.cores, core_shapes, strict=True)):
            check_operand(core, self._gpu, f"{name}: core {k}")
            if core.shape != size:
                raise RuntimeError(f"{name}: core {k} must have the shape {size}, got {tuple(core.shape)}")
        if table.order is not None and not _is_order(table.order, shape.rows, device):
            raise ValueError(
                f"{name}: an order must be {shape.rows} contiguous int32 or aligned byte pairs on {device}"
            )
        slots = self._layout.hot_rows[place]
        if not slots:
            return
        assert table.hot_index is not None
        if place in self._layout.packed_place:
            expected = self._layout.hot_shape(place)
            codes = table.hot_codes
            has_codes = codes is not None and codes.shape == expected and codes.is_contiguous()
            if not has_codes or not _is_list(codes.view(-1), torch.int8, codes.numel(), device):  # type: ignore[union-attr]
                raise RuntimeError(f"{name}: its 8-bit hot rows must be {expected} contiguous int8 on {device}")
            has_index = _is_list(table.hot_index, torch.int64, packed.index_words(slots), device)
            if not has_index or table.hot_index.data_ptr() % 16 or codes.data_ptr() % 4:  # type: ignore[union-attr]
                raise RuntimeError(f"{name}: its 8-bit hot rows need an index that fits them, and aligned memory")
            return
        assert table.hot_weight is not None
        check_operand(table.hot_weight, self._gpu, f"{name}: its hot weight")
        has_index = _is_list(table.hot_index, torch.int64, hot.index_words(slots), device)
        if table.hot_weight.shape != (slots, shape.dim) or not has_index:
            expected = slots, shape.dim
            raise RuntimeError(f"{name}: its hot weight must have the shape {expected}, and an index that fits it")


def _is_order(order: Tensor, rows: int, device: torch.device) -> bool:
    if not is_short(order):
        return _is_list(order, torch.int32, rows, device)
    is_aligned = order.data_ptr() % 2 == 0
    return is_aligned and order.is_contiguous() and order.shape == (rows, 2) and order.device == device


def _is_list(tensor: Tensor, dtype: torch.dtype, size: int, device: torch.device) -> bool:
    return (tensor.dtype, tensor.shape, tensor.stride(), tensor.device) == (dtype, (size,), (1,), device)
