"""The lookup in PyTorch operators: it serves the CPU and is the readable twin of the kernels.

With slices `A`, `B`, `D` of the three cores, a prefix has the product `C = A B` and a row is `E = C D`. A feature's ids
are taken a span at a time, and a span's unique rows a chunk at a time, so that scratch memory stays in the workspace.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from flowtt_torchrec.ops import hot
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
from flowtt_torchrec.ops.layout import Layout, PlacedFeature, split_gradient
from flowtt_torchrec.ops.table import Table, Tables, cached_slots
from flowtt_torchrec.tt.shape import NUM_CORES, TTShape

# What grouping takes for each id while it runs, and what it keeps for the backward pass.
GROUPING_BYTES_PER_ID, KEPT_BYTES_PER_ID = 160, 64
# The parts of the workspace for a span's rows and pooled bags, for one chunk, and for the groupings that are kept.
SPAN_SHARE, CHUNK_SHARE, KEPT_SHARE = 1 / 2, 1 / 4, 1 / 8
# A larger chunk would no longer stay in a CPU's cache.
MAX_CHUNK_BYTES = 16 * 2**20

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _full_precision(method: _Method) -> _Method:
    @functools.wraps(method)
    def wrapped(self: "TorchBackend", first: Tables | Tensor, *arguments: Any) -> Any:
        with torch.autocast(first.device.type, enabled=False), torch.no_grad():
            return method(self, first, *arguments)

    return cast(_Method, wrapped)


class _Chunk:
    """Consecutive unique rows in prefix groups, and the groups in equal tiles that share a slice `B`."""

    def __init__(self, keys: Tensor, shape: TTShape) -> None:
        p1, _, p3 = shape.p
        prefixes, self.group_of_row = (keys // p3).unique_consecutive(return_inverse=True)
        self.d1, self.d3 = prefixes % p1, keys % p3
        d2, slice_of_group, counts = (prefixes // p1).unique_consecutive(return_inverse=True, return_counts=True)
        # Tiles of the mean size keep both the padding and the copies of B within a factor of two.
        self.tile_size = -(-len(prefixes) // len(d2))
        tiles = (counts + self.tile_size - 1) // self.tile_size
        shift = (tiles.cumsum(0) - tiles) * self.tile_size - (counts.cumsum(0) - counts)
        self.place_of_group = torch.arange(len(prefixes), device=keys.device) + shift[slice_of_group]
        self.place_of_row = self.place_of_group[self.group_of_row]
        self.d2 = d2.repeat_interleave(tiles)
        self.places = len(self.d2) * self.tile_size

    def factors(self, cores: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """`A` and `B` for each tile, and `C` and `D` for each row. 16-bit cores are widened."""
        r1, r2 = cores[1].shape[1], cores[2].shape[1]
        dtype = torch.promote_types(cores[0].dtype, torch.float32)
        first, b, d = (core.index_select(0, at).to(dtype) for core, at in zip(cores, self.digits, strict=True))
        a = first.new_zeros(self.places, first[0].numel()).index_copy_(0, self.place_of_group, first.flatten(1))
        a, b = a.view(len(self.d2), -1, r1), b.flatten(2)
        c = (a @ b).view(self.places, -1).index_select(0, self.place_of_row).unflatten(1, (-1, r2))
        return a, b, c, d.flatten(2)

    @property
    def digits(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.d1, self.d2, self.d3

    def rows(self, cores: Sequence[Tensor]) -> Tensor:
        *_, c, d = self.factors(cores)
        # Batches of tiny products run up to three times faster when the result's rows are the longer side.
        return (d.mT @ c.mT).mT.flatten(1)

    def add_gradients(self, cores: Sequence[Tensor], d_rows: Tensor, into: Sequence[Tensor]) -> None:
        a, b, c, d = self.factors(cores)
        d_e = d_rows.unflatten(1, (-1, d.shape[2]))
        d_c = d_e.new_zeros(self.places, c[0].numel()).index_add_(0, self.place_of_row, (d_e @ d.mT).flatten(1))
        d_c = d_c.view(len(self.d2), -1, b.shape[2])
        d_a = (d_c @ b.mT).view(self.places, -1).index_select(0, self.place_of_group)
        for gradient, digits, values in zip(into, self.digits, (d_a, a.mT @ d_c, (d_e.mT @ c).mT), strict=True):
            gradient.flatten(1).index_add_(0, digits, values.flatten(1))


class _UniqueRows:
    """The unique ones among some rows of a TT table, numbered in the order (d2, d1, d3). `slots` has each row's."""

    def __init__(self, rows: Tensor, shape: TTShape, chunk_bytes: int) -> None:
        (p1, p2, p3), (q1, q2, q3), (r1, r2) = shape.p, shape.q, shape.ranks
        keys, self.by_slot = ((rows // p3 % p2 * p1 + rows // (p2 * p3)) * p3 + rows % p3).sort(stable=True)
        self._keys, slots, self.counts = keys.unique_consecutive(return_inverse=True, return_counts=True)
        self.slots, self._shape = torch.empty_like(slots).scatter_(0, self.by_slot, slots), shape
        # A row takes C, D and their gradients, with the tiles' padding; a slice takes B and its gradient, twice over.
        row_bytes, slice_bytes = 4 * (5 * q1 * q2 * r2 + 2 * r2 * q3 + 4 * q1 * r1), 4 * 4 * r1 * q2 * r2
        self._sizes = [len(self._keys)]
        if len(self._keys) * row_bytes + min(len(self._keys), p2) * slice_bytes > chunk_bytes:
            _, slices = (self._keys // (p1 * p3)).unique_consecutive(return_inverse=True)
            used = torch.arange(len(slices), device=rows.device) * row_bytes + slices * slice_bytes
            self._sizes = (used // chunk_bytes).unique_consecutive(return_counts=True)[1].tolist()

    def chunks(self) -> Iterator[tuple[slice, _Chunk]]:
        first = 0
        for size in self._sizes:
            yield slice(first, first + size), _Chunk(self._keys[first : first + size], self._shape)
            first += size

    def find_hot(self, table: Table, slots: slice) -> tuple[Tensor, Tensor]:
        """The places among `slots` of the rows that are hot at present, and their hot slots."""
        assert table.hot_weight is not None
        assert table.hot_index is not None
        (p1, p2, p3), keys = self._shape.p, self._keys[slots]
        rows = (keys // p3 % p1 * p2 + keys // (p1 * p3)) * p3 + keys % p3
        return hot.Index.of(table.hot_index, len(table.hot_weight)).find(rows)

    def rebuild(self, table: Table) -> Tensor:
        """The row of each slot, with the padding of `q`."""
        cores = table.cores
        dtype = torch.promote_types(cores[0].dtype, torch.float32)
        rows = cores[0].new_empty(len(self._keys), math.prod(self._shape.q), dtype=dtype)
        for slots, chunk in self.chunks():
            rows[slots] = chunk.rows(cores)
            if table.hot_weight is not None:
                places, found = self.find_hot(table, slots)
                rows[slots, : self._shape.dim].index_add_(0, places, table.hot_weight[found].to(dtype))
        return rows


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
        self._chunk_bytes = min(int(workspace_bytes * CHUNK_SHARE), MAX_CHUNK_BYTES)

    def group(self, tables: Tables, batch: Batch) -> None:
        """A CPU has nothing to overlap grouping with."""

    def upkeep(self, tables: Tables, batch: Batch, chosen: tuple[int, ...]) -> None:
        if not has_sound_offsets(batch):
            raise ValueError(BAD_OFFSETS)
        for table in chosen:
            _, order, _, _, weight, stored = tables.each[table]
            assert weight is not None
            assert stored is not None
            index, rows, draws = hot.Index.of(stored, len(weight)), [], []
            for feature in (self._layout.features[place] for place in self._layout.features_of[table]):
                ids = batch.ids[bags_of(batch, feature.key)[0]]
                ids = ids[hot.sample(len(ids), int(index.clock), ids.device)].long()
                ids = hashed_ids(ids, len(feature.rows)) if feature.hashed else ids
                draws.append(((ids >= 0) & (ids < len(feature.rows))).nonzero()[:, 0])
                ids = ids[draws[-1]] + feature.rows.start
                rows.append(ids if order is None else order[ids].long())
            hot.upkeep(weight, index, torch.cat(rows), torch.cat(draws))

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
            if span.unique:
                among = None if span.dense is None else ~span.dense
                rows = span.unique.rebuild(table)
                target += _pool(span.unique.slots, rows, span.offsets, weights, among)[:, span.columns]
                del rows
            kept += [span] * keeps
        return kept if keeps else None

    @_full_precision
    def core_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: list[_Span] | None) -> Tensor:
        flat = grad.new_zeros(self._layout.gradient_size)
        gradients = split_gradient(flat, tables.parameters)
        for span in grouping or self._spans(tables, batch):
            table, unique, weights = span.feature.table, span.unique, span.weights(batch)
            assert unique is not None
            first, d_bags = self._layout.first_core[table], span.output_of(grad).contiguous()
            # A row's gradient is a pooled sum too: of its bags' gradients.
            bags, starts = (
                span.bag_of_lookup()[unique.by_slot],
                torch.nn.functional.pad(unique.counts.cumsum(0), (1, 0)),
            )
            weights = None if weights is None else weights[unique.by_slot]
            for slots, chunk in unique.chunks():
                offsets = starts[slots.start : slots.stop + 1]
                own = slice(int(offsets[0]), int(offsets[-1]))
                d_rows = grad.new_zeros(len(offsets) - 1, math.prod(self._layout.tt_shapes[table].q))
                d_rows[:, span.columns] = _pool(
                    bags[own], d_bags, offsets - own.start, None if weights is None else weights[own]
                )
                chunk.add_gradients(tables.each[table].cores, d_rows, gradients[first : first + NUM_CORES])
                if (place := self._layout.hot_place.get(table)) is not None:
                    d_hot = gradients[len(tables.cores) + place]
                    places, found = unique.find_hot(tables.each[table], slots)
                    d_hot.index_add_(0, found, d_rows[places, : d_hot.shape[1]])
        return flat

    @_full_precision
    def weight_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: list[_Span] | None) -> Tensor:
        d_weights = grad.new_zeros(len(batch.ids))
        for span in grouping or self._spans(tables, batch):
            assert span.unique is not None
            rows = span.unique.rebuild(tables.each[span.feature.table])[span.unique.slots, span.columns]
            dots = rows.mul_(span.output_of(grad)[span.bag_of_lookup()]).sum(1)
            d_weights[span.positions] += dots if span.factors is None else dots * span.factors
        return d_weights

    def check_ids(self) -> None:
        """Nothing is pending: a call raises or reports at once."""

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
            # For each id: a row, and a pooled bag or a copy of the row.
            id_bytes = GROUPING_BYTES_PER_ID + 2 * 4 * self._layout.shapes[feature.table].dim
            step = max(int(self._workspace_bytes * SPAN_SHARE) // id_bytes, 1)
            first, count = 0, positions.stop - positions.start
            if self._layout.sequences:
                for start in range(positions.start, positions.stop, step):
                    own = slice(start, min(start + step, positions.stop))
                    yield self._span(
                        index, table, batch, own, own, torch.arange(own.stop - start + 1, device=offsets.device)
                    )
                continue
            if 0 < count <= step and batch.size <= step:
                yield self._span(index, table, batch, positions, slice(0, batch.size), offsets)
                continue
            while first < count:
                # Empty bags have a pooled row too, so a span is limited in bags as well as in ids.
                bag = int(torch.searchsorted(offsets, first, right=True)) - 1
                end = min(first + step, int(offsets[min(bag + step, batch.size)]))
                bags = slice(bag, int(torch.searchsorted(offsets, end)))
                own = slice(positions.start + first, positions.start + end)
                yield self._span(index, table, batch, own, bags, offsets[bag : bags.stop + 1] - first)
                first = end

    def _span(self, index: int, table: Table, batch: Batch, positions: slice, bags: slice, offsets: Tensor) -> _Span:
        feature, ids, factors = self._layout.features[index], batch.ids[positions].long(), None
        whole, offsets = offsets, offsets.clamp(0, len(ids))
        if feature.mean:
            factors = whole.diff().double().reciprocal().repeat_interleave(offsets.diff())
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
            rows = ids if table.order is None else table.order[ids].long()
            unique = _UniqueRows(rows, self._layout.tt_shapes[feature.table], self._chunk_bytes)
        return _Span(feature, positions, bags, offsets, factors, dense, slots, unique)
