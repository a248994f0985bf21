"""The lookup in PyTorch operators: it serves the CPU and is the readable twin of the kernels.

With slices `A`, `B`, `D` of the three cores, a prefix has the product `C = A B` and a row is `E = C D`. A feature's ids
are grouped a span at a time. A span's unique rows are pooled a round at a time, and computed a chunk at a time, so that
scratch memory stays in the workspace. Long spans are faster, since each span computes its own `C`.

The products give each row "turned", as the transpose of `E`. Rows are pooled that way, and only the bags turned back.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from flowtt_torchrec.ops import hot, packed
from flowtt_torchrec.ops.batch import (
    BAD_OFFSETS,
    Batch,
    Reports,
    bags_of,
    describe_bad_id,
    has_sound_offsets,
    hashed_ids,
    with_sound_offsets,
)
from flowtt_torchrec.ops.layout import Layout, PlacedFeature
from flowtt_torchrec.ops.table import Table, Tables, cached_slots
from flowtt_torchrec.tt.shape import NUM_CORES, TTShape
from flowtt_torchrec.tt.stored_order import ordered_rows

# What grouping takes for each id while it runs, and what it keeps for the backward pass.
GROUPING_BYTES_PER_ID, KEPT_BYTES_PER_ID = 160, 64
# The parts of the workspace for a span's grouping, for a round's rows, for one chunk, and for the kept groupings.
# A span's bags, turned and not, take half as much as a chunk.
SPAN_SHARE, ROUND_SHARE, CHUNK_SHARE, KEPT_SHARE = 3 / 8, 1 / 4, 1 / 4, 1 / 8
# A larger chunk would no longer stay in a CPU's cache.
MAX_CHUNK_BYTES = 32 * 2**20
# A larger tile would add padding, and its product would be no faster.
MAX_TILE = 32

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _full_precision(method: _Method) -> _Method:
    @functools.wraps(method)
    def wrapped(self: "TorchBackend", first: Tables | Tensor, *arguments: Any) -> Any:
        with torch.autocast(first.device.type, enabled=False), torch.no_grad():
            return method(self, first, *arguments)

    return cast(_Method, wrapped)


def _tile(keys: Tensor, unit: int) -> tuple[Tensor, Tensor, int]:
    """Pad sorted `keys` to equal tiles within which `key // unit` is the same.

    Returns the padded keys, the place of each key among them, and the tiles' size. Padding repeats the key before it.
    """
    _, owners, counts = (keys // unit).unique_consecutive(return_inverse=True, return_counts=True)
    # Tiles of the mean size keep the padding within a factor of two, and an owner's copies within about that.
    size = min(round(len(keys) / len(counts)), MAX_TILE)
    if size == 1:
        return keys, torch.arange(len(keys), device=keys.device), 1
    padding = -counts % size
    places = torch.arange(len(keys), device=keys.device) + (padding.cumsum(0) - padding)[owners]
    repeats = torch.ones_like(keys).index_add_(0, counts.cumsum(0) - 1, padding)
    return keys.repeat_interleave(repeats), places, size


def _turn(rows: Tensor, shape: TTShape, columns: slice) -> Tensor:
    """Whole turned rows, with the padding of `q`, that have `rows` in `columns` and are zero elsewhere."""
    whole = rows.new_zeros(len(rows), math.prod(shape.q))
    whole[:, columns] = rows
    return whole.unflatten(1, (-1, shape.q[2])).mT.flatten(1)


def _turn_back(rows: Tensor, shape: TTShape, columns: slice) -> Tensor:
    return rows.unflatten(1, (shape.q[2], -1)).mT.flatten(1)[:, columns]


class _Chunk:
    """Consecutive unique rows in equal tiles that share a product `C`, and those in equal stacks that share a `B`."""

    def __init__(self, keys: Tensor, shape: TTShape) -> None:
        p1, _, p3 = shape.p
        keys, places, width = _tile(keys, p3)
        tiles = keys.view(-1, width)
        firsts, tile_places, height = _tile(tiles[:, 0], p1 * p3)
        self.places = tile_places[places // width] * width + places % width
        self._d1, self._d2 = firsts // p3 % p1, firsts[::height] // (p1 * p3)
        d3 = (firsts % p3).unsqueeze(1).repeat(1, width).index_copy_(0, tile_places, tiles % p3).flatten()
        # Each slice `D` is transposed once. Taking all of a short core is faster than finding the used ones.
        if p3 <= len(d3):
            self._d3, self._d3_of_place = torch.arange(p3, device=keys.device), d3
        else:
            self._d3, self._d3_of_place = d3.unique(return_inverse=True)
        self.padded_size = len(d3)

    def _factors(self, cores: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`A` and `B` for each stack, and `C` and the transposed slices `D` for each tile. 16-bit cores are widened."""
        r1, r2 = cores[1].shape[1], cores[2].shape[1]
        dtype = torch.promote_types(cores[0].dtype, torch.float32)
        a, b, d = (core.index_select(0, at).to(dtype) for core, at in zip(cores, self._digits, strict=True))
        a, b = a.view(len(b), -1, r1), b.flatten(2)
        d = d.flatten(2).mT.flatten(1).index_select(0, self._d3_of_place)
        return a, b, (a @ b).view(len(self._d1), -1, r2), d.view(len(self._d1), -1, r2)

    @property
    def _digits(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._d1, self._d2, self._d3

    def write_rows(self, cores: Sequence[Tensor], into: Tensor) -> None:
        *_, c, d = self._factors(cores)
        torch.index_select((d @ c.mT).view(self.padded_size, -1), 0, self.places, out=into)

    def add_gradients(self, cores: Sequence[Tensor], d_rows: Tensor, into: Sequence[Tensor]) -> None:
        """`d_rows` has a turned gradient for each padded place, zero for the padding."""
        a, b, c, d = self._factors(cores)
        (r2, q3), d_e = cores[2].shape[1:3], d_rows.view(len(c), -1, c.shape[1])
        d_c = (d_e.mT @ d).view(len(b), -1, b.shape[2])
        torch.bmm(d_e, c, out=d)
        d_d = d.new_zeros(len(self._d3), q3 * r2).index_add_(0, self._d3_of_place, d.view(-1, q3 * r2))
        parts = d_c @ b.mT, a.mT @ d_c, d_d.view(-1, q3, r2).mT
        for gradient, digits, values in zip(into, self._digits, parts, strict=True):
            gradient.flatten(1).index_add_(0, digits, values.reshape(len(digits), -1))


class _UniqueRows:
    """The unique ones among some rows of a TT table, numbered in the order (d2, d1, d3). `slots` has each row's."""

    def __init__(self, rows: Tensor, shape: TTShape, workspace_bytes: int) -> None:
        p1, p2, p3 = shape.p
        keys, self.by_slot = ((rows // p3 % p2 * p1 + rows // (p2 * p3)) * p3 + rows % p3).sort(stable=True)
        self._keys, slots, self.counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
        self.slots, self.shape = torch.empty_like(slots).scatter_(0, self.by_slot, slots), shape
        self._chunk_bytes = min(int(workspace_bytes * CHUNK_SHARE), MAX_CHUNK_BYTES)
        self.round_size = max(int(workspace_bytes * ROUND_SHARE) // (4 * math.prod(shape.q)), 1)

    def rounds(self) -> Iterator[slice]:
        for first in range(0, len(self._keys), self.round_size):
            yield slice(first, min(first + self.round_size, len(self._keys)))

    def chunks(self, slots: slice) -> Iterator[tuple[slice, _Chunk]]:
        (p1, p2, p3), (q1, q2, q3), (r1, r2) = self.shape.p, self.shape.q, self.shape.ranks
        # With gradients and the most padding, a row takes A, C, D and E four times over, and a slice B as well.
        row_bytes, slice_bytes = 4 * 4 * (q1 * r1 + q1 * q2 * r2 + (r2 + q1 * q2) * q3), 4 * 4 * r1 * q2 * r2
        keys, first, sizes = self._keys[slots], slots.start, [slots.stop - slots.start]
        if len(keys) * row_bytes + min(len(keys), p2) * slice_bytes > self._chunk_bytes:
            _, slices = (keys // (p1 * p3)).unique_consecutive(return_inverse=True)
            used = torch.arange(len(keys), device=keys.device) * row_bytes + slices * slice_bytes
            sizes = (used // self._chunk_bytes).unique_consecutive(return_counts=True)[1].tolist()
        for size in sizes:
            yield slice(first, first + size), _Chunk(self._keys[first : first + size], self.shape)
            first += size

    def lookups_of(self, slots: slice) -> tuple[Tensor | None, Tensor]:
        """Whether each lookup reads one of `slots` (None if all do), and the places among `slots` that those read."""
        if slots.stop - slots.start == len(self._keys):
            return None, self.slots
        among = (self.slots >= slots.start) & (self.slots < slots.stop)
        return among, self.slots[among] - slots.start

    def find_hot(self, table: Table, slots: slice) -> tuple[Tensor, Tensor]:
        """The places among `slots` of the rows that are hot at present, and their hot slots."""
        assert table.hot_index is not None
        (p1, p2, p3), keys = self.shape.p, self._keys[slots]
        rows = (keys // p3 % p1 * p2 + keys // (p1 * p3)) * p3 + keys % p3
        if table.hot_codes is not None:
            return packed.Index.of(table.hot_index).find(rows)
        assert table.hot_weight is not None
        return hot.Index.of(table.hot_index, len(table.hot_weight)).find(rows)

    def rebuild(self, table: Table, slots: slice) -> Tensor:
        """The turned row of each of `slots`."""
        cores = table.cores
        dtype = torch.promote_types(cores[0].dtype, torch.float32)
        rows = cores[0].new_empty(slots.stop - slots.start, math.prod(self.shape.q), dtype=dtype)
        for own, chunk in self.chunks(slots):
            target = rows[own.start - slots.start : own.stop - slots.start]
            chunk.write_rows(cores, target)
            if table.hot_index is not None:
                places, found = self.find_hot(table, own)
                addends = _hot_values(table, found)[:, : self.shape.dim].to(dtype)
                target.index_add_(0, places, _turn(addends, self.shape, slice(addends.shape[1])))
        return rows


def _hot_values(table: Table, slots: Tensor) -> Tensor:
    assert table.hot_index is not None
    if table.hot_codes is not None:
        return packed.Rows.of(table.hot_codes, table.hot_index).values(slots)
    assert table.hot_weight is not None
    return table.hot_weight[slots]


class _Span(NamedTuple):
    """Consecutive lookups of one feature.

    Attributes:
        bags, offsets: the bags that they lie in, and where each of those starts and ends among them.
            In a sequence, each id is a bag.
        factors: what multiplies each lookup's row apart from its weight, or None for 1. It is 0 for a bad id.
        dense, dense_slots: whether each lookup reads `Table.rows` (None if all or none do), and where.
        unique: the rows of the other lookups, which the cores give.
    """

    feature: PlacedFeature
    positions: slice
    bags: slice
    offsets: Tensor
    factors: Tensor | None
    dense: Tensor | None
    dense_slots: Tensor | None
    unique: _UniqueRows | None

    @property
    def columns(self) -> slice:
        return slice(self.feature.columns.start, self.feature.columns.stop)

    def output_of(self, pooled: Tensor) -> Tensor:
        return pooled[self.bags, self.feature.output : self.feature.output + len(self.feature.columns)]

    def weights(self, batch: Batch) -> Tensor | None:
        if batch.weights is None:
            return self.factors
        return batch.weights[self.positions] * (1 if self.factors is None else self.factors)

    def bag_of_lookup(self) -> Tensor:
        return torch.repeat_interleave(self.offsets.diff())


def _pool(slots: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None, among: Tensor | None = None) -> Tensor:
    """Sum `rows[slots]` by bag. `slots` belongs to the lookups that `among` marks, if that is given."""
    if among is not None:
        offsets = torch.nn.functional.pad(among.cumsum(0), (1, 0))[offsets]
        weights = None if weights is None else weights[among]
    weights = None if weights is None else weights.to(rows.dtype)
    return embedding_bag(slots, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True)


class TorchBackend:
    """Bad ids and offsets raise, unless there are `reports`: then they go there, and act as in the kernels."""

    def __init__(self, layout: Layout, workspace_bytes: int, reports: Reports | None = None) -> None:
        self._layout, self._workspace_bytes, self._reports = layout, workspace_bytes, reports

    def group(self, tables: Tables, batch: Batch) -> None:
        """A CPU has nothing to overlap grouping with."""

    def forward(
        self, tables: Tables, batch: Batch, trains: bool, grouping: None = None
    ) -> tuple[Tensor, list[_Span] | None]:
        dtype = torch.promote_types(tables.cores[0].dtype, torch.float32) if tables.cores else torch.float32
        out = torch.empty(self._layout.output_shape(len(batch.ids), batch.size), dtype=dtype, device=tables.device)
        return out, self.pool_into(out, tables, batch, trains)

    @_full_precision
    def pool_into(self, out: Tensor, tables: Tables, batch: Batch, trains: bool = False) -> list[_Span] | None:
        out.zero_()
        keeps = trains and len(batch.ids) * KEPT_BYTES_PER_ID <= self._workspace_bytes * KEPT_SHARE
        kept = []
        for span in self._spans(tables, batch):
            table, weights, target = tables.each[span.feature.table], span.weights(batch), span.output_of(out)
            if span.dense_slots is not None and table.rows is not None:
                target += _pool(span.dense_slots, table.rows, span.offsets, weights, span.dense)[:, span.columns]
            if unique := span.unique:
                for slots in unique.rounds():
                    among, places = unique.lookups_of(slots)
                    if span.dense is not None:
                        among = ~span.dense if among is None else (~span.dense).masked_scatter(~span.dense, among)
                    pooled = _pool(places, unique.rebuild(table, slots), span.offsets, weights, among)
                    target += _turn_back(pooled, unique.shape, span.columns)
                    del pooled
            kept += [span] * keeps
        return kept if keeps else None

    @_full_precision
    def core_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: list[_Span] | None) -> Tensor:
        flat = grad.new_zeros(self._layout.gradient_size)
        gradients = self._layout.split_gradient(flat)
        for span in grouping or self._spans(tables, batch):
            table, unique, weights = span.feature.table, span.unique, span.weights(batch)
            assert unique is not None
            first, d_bags = self._layout.first_core[table], _turn(span.output_of(grad), unique.shape, span.columns)
            # A row's gradient is a pooled sum too: of its bags' gradients.
            bags, starts = (
                span.bag_of_lookup()[unique.by_slot],
                torch.nn.functional.pad(unique.counts.cumsum(0), (1, 0)),
            )
            weights = None if weights is None else weights[unique.by_slot]
            for slots, chunk in unique.chunks(slice(0, len(unique.counts))):
                own = slice(int(starts[slots.start]), int(starts[slots.stop]))
                counts = starts.new_zeros(chunk.padded_size + 1).index_copy_(0, chunk.places + 1, unique.counts[slots])
                d_rows = _pool(bags[own], d_bags, counts.cumsum(0), None if weights is None else weights[own])
                chunk.add_gradients(tables.each[table].cores, d_rows, gradients[first : first + NUM_CORES])
                if table in self._layout.hot_place and table not in self._layout.packed_place:
                    d_hot = gradients[self._layout.hot_parameter(table)]
                    places, found = unique.find_hot(tables.each[table], slots)
                    d_found = _turn_back(d_rows[chunk.places[places]], unique.shape, slice(d_hot.shape[1]))
                    d_hot.index_add_(0, found, d_found)
        return flat

    @_full_precision
    def weight_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: list[_Span] | None) -> Tensor:
        d_weights = grad.new_zeros(len(batch.ids))
        for span in grouping or self._spans(tables, batch):
            unique = span.unique
            assert unique is not None
            d_bags, bags, dots = span.output_of(grad), span.bag_of_lookup(), grad.new_empty(len(unique.slots))
            for slots in unique.rounds():
                rows = unique.rebuild(tables.each[span.feature.table], slots)
                first, count = int(unique.counts[: slots.start].sum()), int(unique.counts[slots].sum())
                for own in unique.by_slot[first : first + count].split(max(unique.round_size // 4, 1)):
                    read = _turn_back(rows[unique.slots[own] - slots.start], unique.shape, span.columns)
                    dots[own] = read.mul_(d_bags[bags[own]]).sum(1)
                del rows
            d_weights[span.positions] += dots if span.factors is None else dots * span.factors
        return d_weights

    def check_ids(self) -> None:
        """Nothing is pending: a call raises or reports at once."""

    def poll_reports(self) -> None:
        """As `check_ids`."""

    def _spans(self, tables: Tables, batch: Batch) -> Iterator[_Span]:
        if not has_sound_offsets(batch):
            if self._reports is None:
                raise ValueError(BAD_OFFSETS)
            self._reports.add_bad_offsets()
            batch = with_sound_offsets(batch)
        for index, feature in enumerate(self._layout.features):
            if not (table := tables.each[feature.table]).is_present:
                continue
            positions, offsets = bags_of(batch, feature.key)
            step = max(int(self._workspace_bytes * SPAN_SHARE) // GROUPING_BYTES_PER_ID, 1)
            bag_bytes = 4 * 4 * self._layout.shapes[feature.table].dim
            most_bags = min(max(int(self._workspace_bytes * CHUNK_SHARE) // bag_bytes, 1), step)
            first, count = 0, positions.stop - positions.start
            if self._layout.sequences:
                for start in range(positions.start, positions.stop, most_bags):
                    own = slice(start, min(start + most_bags, positions.stop))
                    yield self._span(
                        index, table, batch, own, own, torch.arange(own.stop - start + 1, device=offsets.device)
                    )
                continue
            if 0 < count <= step and batch.size <= most_bags:
                yield self._span(index, table, batch, positions, slice(0, batch.size), offsets)
                continue
            while first < count:
                # Empty bags have a pooled row too, so a span is limited in bags as well as in ids.
                bag = int(torch.searchsorted(offsets, first, right=True)) - 1
                end = min(first + step, int(offsets[min(bag + most_bags, batch.size)]))
                bags = slice(bag, int(torch.searchsorted(offsets, end)))
                own = slice(positions.start + first, positions.start + end)
                yield self._span(index, table, batch, own, bags, offsets[bag : bags.stop + 1] - first)
                first = end

    def _span(self, index: int, table: Table, batch: Batch, positions: slice, bags: slice, offsets: Tensor) -> _Span:
        feature, ids, factors = self._layout.features[index], batch.ids[positions].long(), None
        whole, offsets = offsets, offsets.clamp(0, len(ids))
        if feature.mean:
            factors = whole.diff().double().reciprocal().repeat_interleave(offsets.diff())
        if feature.padding is not None:
            counts = ids != feature.padding
            factors = counts.double() * (1 if factors is None else factors)
        if feature.hashed:
            ids = hashed_ids(ids, len(feature.rows))
        low, high = map(int, ids.aminmax())
        if low < 0 or high >= len(feature.rows):
            if self._reports is None:
                raise IndexError(describe_bad_id(self._layout, feature, low if low < 0 else high))
            self._reports.add_bad_id(index, low if low < 0 else high)
            valid = (ids >= 0) & (ids < len(feature.rows))
            ids, factors = ids * valid, valid.double() * (1 if factors is None else factors)
        ids = ids + feature.rows.start if feature.rows.start else ids
        if not table.cores:
            return _Span(feature, positions, bags, offsets, factors, None, ids, None)
        dense = slots = unique = None
        if table.cells is not None:
            slots = cached_slots(table.cells, ids)
            dense = slots >= 0
            slots, ids = slots[dense], ids[~dense]
        if len(ids):
            rows = ordered_rows(table.order, ids)
            unique = _UniqueRows(rows, self._layout.tt_shapes[feature.table], self._workspace_bytes)
        return _Span(feature, positions, bags, offsets, factors, dense, slots, unique)
