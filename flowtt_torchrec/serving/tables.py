"""The frozen weights of one collection, and the forms in which the device can hold each table."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrec.modules.embedding_modules import EmbeddingCollection

from flowtt_torchrec import internals
from flowtt_torchrec.modules.collection import configs_of, tables_of
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops.batch import Batch, Reports
from flowtt_torchrec.ops.cuda import runtime
from flowtt_torchrec.ops.cuda.family import ONE_HOT_FLOATS
from flowtt_torchrec.ops.cuda.graph import Capacity
from flowtt_torchrec.ops.cuda.tiling import round_up, row_stride
from flowtt_torchrec.ops.frozen import FrozenLookup
from flowtt_torchrec.ops.layout import DenseShape, Feature, Layout
from flowtt_torchrec.ops.lookup import DEFAULT_WORKSPACE_BYTES
from flowtt_torchrec.ops.table import Table, Tables, build_index, index_cells
from flowtt_torchrec.ops.torch_backend import TorchBackend
from flowtt_torchrec.tt.reduction import to_three
from flowtt_torchrec.tt.shape import TTShape

TT, CACHED, DENSE, HOST = "tt", "cached", "dense", "host"
# The most rows and floats that are rebuilt at a time, and the device memory that they take with their ids and offsets.
PIECE_ROWS, PIECE_FLOATS = 2**14, 2**18
PIECE_BYTES = 2 * 8 * (PIECE_ROWS + 64) + 4 * PIECE_FLOATS
# The error of 16-bit cores is measured on this many rows of each table.
ERROR_ROWS = 1024


class Form(NamedTuple):
    kind: str
    # The ascending ids that a CACHED table holds uncompressed.
    ids: np.ndarray | None = None

    def same_as(self, other: "Form") -> bool:
        return self.kind == other.kind and np.array_equal(self.ids, other.ids)  # type: ignore[arg-type]


def allocation_bytes(size: int) -> int:
    """The most that PyTorch's allocator counts for a tensor: it does not split off less than 1 MiB of a large block."""
    return round_up(size, 512) + (2**20 if size > 2**20 else 0)


class Weights(NamedTuple):
    """A collection's tables, on any device and with three cores each, and the errors of rounding those."""

    tables: list[Table]
    core_errors: list[float]

    @classmethod
    def of(cls, source: Any, core_dtype: torch.dtype) -> "Weights":
        tables, errors = [], []
        for name, bag in tables_of(source).items():
            if isinstance(bag, TTTable):
                cores = to_three([core.detach() for core in bag.cores])
                table = Table(cores, bag.order)
                if bag.hot_width:
                    table = table._replace(hot_index=bag.hot.index, hot_codes=bag.hot.codes)
                elif bag.hot_rows:
                    table = table._replace(hot_weight=internals.plain(bag.hot.weight).float(), hot_index=bag.hot.index)
                tables.append(table)
                errors.append(_rounding_error(name, cores, bag.shape.reduced, core_dtype))
            else:
                tables.append(Table(rows=bag.weight.detach()))
                errors.append(0.0)
        return cls(tables, errors)


class FrozenTables:
    """TT tables stay on the device, and dense tables in host memory. Other forms are built from those."""

    def __init__(
        self, source: Any, features: list[Feature], weights: Weights, device: torch.device, core_dtype: torch.dtype
    ) -> None:
        configs = configs_of(source)
        bags = [tables_of(source)[config.name] for config in configs]
        self.device, self.gpu = device, runtime.gpu_of(device)
        self.workspace_bytes = getattr(source, "workspace_bytes", DEFAULT_WORKSPACE_BYTES)
        shapes = [bag.shape.reduced if isinstance(bag, TTTable) else DenseShape(*bag.weight.shape) for bag in bags]
        names, hot_rows = [config.name for config in configs], [getattr(bag, "hot_rows", 0) for bag in bags]
        hot_widths = [getattr(bag, "hot_width", 0) for bag in bags]
        self.layout = Layout(names, shapes, features, isinstance(source, EmbeddingCollection), hot_rows, hot_widths)
        on_bad_id = getattr(source, "on_bad_id", "warn")
        self.reports = Reports(self.layout, on_bad_id, self.gpu.pinned) if self.gpu else None

        cores, self.core_errors = [core for table in weights.tables for core in table.cores], weights.core_errors
        packed = _pack(cores, device, core_dtype)
        self.least: list[Table] = []
        for own, *parts in weights.tables:
            if own:
                copies = (part if part is None else part.to(device, copy=True) for part in parts)
                self.least.append(Table([packed.pop(0) for _ in own], *copies))
            else:
                self.least.append(Table(rows=parts[1].to("cpu", torch.float32, copy=True).contiguous()))  # type: ignore[union-attr]
        self.least_forms = [Form(TT if table.cores else HOST) for table in self.least]
        sizes = [sum(round_up(core.numel() * core_dtype.itemsize, 16) for core in cores)]
        sizes += [part.nbytes for table in self.least if table.cores for part in table[1:] if part is not None]
        self.least_bytes = sum(map(allocation_bytes, sizes))

    def added_bytes(self, table: int, kind: str, cached_rows: int = 0) -> int:
        """What a form takes on the device beyond the least one."""
        shape = self.layout.shapes[table]
        if kind == CACHED:
            return allocation_bytes(4 * cached_rows * row_stride(self.layout.tt_shapes[table].q)) + allocation_bytes(
                8 * index_cells(shape.rows)
            )
        return allocation_bytes(4 * shape.rows * shape.dim) if kind == DENSE else 0

    def bytes_of(self, table: int, form: Form) -> int:
        return self.added_bytes(table, form.kind, 0 if form.ids is None else len(form.ids))

    def build(self, table: int, form: Form) -> Table:
        least, shape = self.least[table], self.layout.shapes[table]
        if form.ids is not None:
            rows = self._rebuild(table, form.ids, row_stride(self.layout.tt_shapes[table].q))
            return least._replace(rows=rows, cells=build_index(form.ids, shape.rows).to(self.device))
        if form.kind != DENSE:
            return least
        if least.rows is not None:
            return Table(rows=least.rows.to(self.device))
        return Table(rows=self._rebuild(table, np.arange(shape.rows), shape.dim))

    def _rebuild(self, table: int, ids: np.ndarray, stride: int) -> Tensor:
        least, shape = self.least[table], self.layout.tt_shapes[table]
        rows = torch.empty(len(ids), stride, dtype=torch.float32, device=self.device)
        # Few enough for the one-hot kernel, which needs no workspace.
        step = min(ONE_HOT_FLOATS // least.cores[1][0].numel(), PIECE_ROWS, PIECE_FLOATS // shape.dim)
        lookup = _row_lookup(least, shape, self.device, self.reports, self.workspace_bytes)
        for piece, out in zip(torch.from_numpy(ids).split(step), rows.split(step), strict=True):
            out[:, : shape.dim] = lookup(piece)
        return rows


class Engine:
    """Serves a collection with each table in one form. It never changes, so a rebalance leaves a request untouched."""

    def __init__(
        self, tables: FrozenTables, forms: Sequence[Form], stored: Sequence[Table], capacity: Capacity | None = None
    ) -> None:
        self.forms, self.stored, self.capacity = forms, stored, capacity
        self.added_bytes = sum(tables.bytes_of(table, form) for table, form in enumerate(forms))
        on_host = {table for table, form in enumerate(forms) if form.kind == HOST}
        self._make_lookup = functools.partial(
            FrozenLookup,
            tables.layout,
            stored,
            tables.device,
            tables.reports,
            tables.workspace_bytes,
            on_host,
            capacity,
        )
        self.lookup = self._make_lookup()
        self._lookups = {0: self.lookup}
        buffers = self.lookup.graph.buffers if self.lookup.graph else []
        self.graph_bytes = sum(allocation_bytes(len(buffer)) for buffer in buffers)

    def lookup_for(self, lane: int) -> FrozenLookup:
        """A lane's own graph and descriptors are made in its first request."""
        return self._lookups.get(lane) or self._lookups.setdefault(lane, self._make_lookup())


def _row_lookup(
    table: Table, shape: TTShape, device: torch.device, reports: Reports | None, workspace_bytes: int
) -> Callable[[Tensor], Tensor]:
    """A function from valid ids to their rows."""
    hot_rows = 0 if table.hot_weight is None else len(table.hot_weight)
    hot_width = 0
    if table.hot_codes is not None:
        hot_rows, hot_width = table.hot_codes.shape
    layout = Layout([""], [shape], [Feature(0, 0)], hot_rows=[hot_rows], hot_widths=[hot_width])
    lookup = FrozenLookup(layout, [table], device, reports, workspace_bytes)
    return lambda ids: lookup(Batch(ids, torch.arange(len(ids) + 1, device="cpu"), None, len(ids), (0,)))


def _pack(cores: list[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Copies in one allocation, each aligned to 16 bytes."""
    sizes = [round_up(core.numel(), 16 // dtype.itemsize) for core in cores]
    parts = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes)
    return [part[: core.numel()].view(core.shape).copy_(core.detach()) for part, core in zip(parts, cores, strict=True)]


def _rounding_error(name: str, cores: list[Tensor], shape: TTShape, dtype: torch.dtype) -> float:
    """The Frobenius norm of what rounding the cores changes in evenly spaced rows, over that of those rows."""
    if dtype == torch.float32:
        return 0.0
    cores = [core.cpu() for core in cores]
    rounded = [core.to(dtype) for core in cores]
    if not all(core.isfinite().all() for core in rounded):
        raise ValueError(f"table {name!r}: its cores have values that are not finite in {dtype}")
    offsets = torch.arange(ERROR_ROWS + 1, device="cpu")
    batch = Batch(offsets[:-1] * shape.rows // ERROR_ROWS, offsets, None, ERROR_ROWS, (0,))
    backend = TorchBackend(Layout([name], [shape], [Feature(0, 0)]), DEFAULT_WORKSPACE_BYTES)
    exact, found = (backend.forward(Tables([Table(own)], offsets.device), batch, False)[0] for own in (cores, rounded))
    return float((found - exact).norm() / exact.norm().clamp(min=1e-30))
