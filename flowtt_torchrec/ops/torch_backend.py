"""The lookup in PyTorch operators: it serves the CPU and is the readable twin of the kernels.

With slices `A`, `B`, `D` of the three cores, a prefix has the product `C = A B` and a row is `E = C D`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from flowtt_torchrec.ops.bad_ids import bad_id_message
from flowtt_torchrec.ops.batch import Batch, bags_of
from flowtt_torchrec.ops.layout import Layout, PlacedFeature, split_gradient
from flowtt_torchrec.tt.shape import NUM_CORES, TTShape

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _full_precision(method: _Method) -> _Method:
    @functools.wraps(method)
    def wrapped(self: "TorchBackend", cores: Sequence[Tensor], *arguments: Any) -> Any:
        with torch.autocast(cores[0].device.type, enabled=False):
            return method(self, cores, *arguments)

    return cast(_Method, wrapped)


class _Groups:
    """The unique rows of one table in prefix groups, and the groups in equal tiles that share a slice `B`."""

    def __init__(self, rows: Tensor, shape: TTShape) -> None:
        p1, p2, p3 = shape.p
        keys = (rows // p3 % p2 * p1 + rows // (p2 * p3)) * p3 + rows % p3
        keys, self.slots = keys.unique(return_inverse=True)
        prefixes, self.group_of_row = (keys // p3).unique_consecutive(return_inverse=True)
        self.d1, self.d3 = prefixes % p1, keys % p3
        d2, slice_of_group, counts = (prefixes // p1).unique_consecutive(return_inverse=True, return_counts=True)
        # Tiles of the mean size keep both the padding and the copies of B within a factor of two.
        self.tile_size = -(-len(prefixes) // len(d2))
        tiles = (counts + self.tile_size - 1) // self.tile_size
        shift = (tiles.cumsum(0) - tiles) * self.tile_size - (counts.cumsum(0) - counts)
        self.place_of_group = torch.arange(len(prefixes), device=rows.device) + shift[slice_of_group]
        self.d2 = d2.repeat_interleave(tiles)

    def tiled(self, per_group: Tensor, width: int) -> Tensor:
        padded = per_group.new_zeros(len(self.d2) * self.tile_size, per_group[0].numel())
        return padded.index_copy_(0, self.place_of_group, per_group.flatten(1)).view(len(self.d2), -1, width)

    def untiled(self, per_tile: Tensor) -> Tensor:
        return per_tile.view(len(self.d2) * self.tile_size, -1).index_select(0, self.place_of_group)


class _Contraction:
    """The unique rows of one table, and their gradient."""

    def __init__(self, cores: Sequence[Tensor], groups: _Groups) -> None:
        r1, r2 = cores[1].shape[1], cores[2].shape[1]
        self.groups = groups
        self.a = groups.tiled(cores[0].index_select(0, groups.d1), r1)
        self.b = cores[1].index_select(0, groups.d2).flatten(2)
        self.c = groups.untiled(self.a @ self.b).index_select(0, groups.group_of_row).unflatten(1, (-1, r2))
        self.d = cores[2].index_select(0, groups.d3).flatten(2)

    def rows(self) -> Tensor:
        return (self.c @ self.d).flatten(1)

    def add_gradients(self, d_rows: Tensor, into: Sequence[Tensor]) -> None:
        groups = self.groups
        d_e = d_rows.unflatten(1, (-1, self.d.shape[2]))
        d_c = d_e.new_zeros(len(groups.d1), *self.c.shape[1:]).index_add_(0, groups.group_of_row, d_e @ self.d.mT)
        d_c = groups.tiled(d_c, self.b.shape[2])
        into[0].flatten(1).index_add_(0, groups.d1, groups.untiled(d_c @ self.b.mT))
        into[1].flatten(2).index_add_(0, groups.d2, self.a.mT @ d_c)
        into[2].flatten(2).index_add_(0, groups.d3, self.c.mT @ d_e)


def rebuild_rows(cores: Sequence[Tensor], shape: TTShape, rows: Tensor) -> Tensor:
    """One or more of the cores' rows, without their padding."""
    groups = _Groups(rows, shape)
    with torch.autocast(rows.device.type, enabled=False):
        return _Contraction(cores, groups).rows()[groups.slots, : shape.dim]


@dataclass
class _Bags:
    """One feature's lookups."""

    feature: PlacedFeature
    positions: slice
    offsets: Tensor
    valid: Tensor
    slots: Tensor

    @property
    def columns(self) -> slice:
        return slice(self.feature.columns.start, self.feature.columns.stop)

    @property
    def output(self) -> slice:
        return slice(self.feature.output, self.feature.output + len(self.feature.columns))

    def averaged(self, per_bag: Tensor) -> Tensor:
        return per_bag / self.offsets.diff().clamp(min=1)[:, None] if self.feature.mean else per_bag

    def per_lookup(self, grad: Tensor) -> Tensor:
        return self.averaged(grad[:, self.output]).repeat_interleave(self.offsets.diff(), dim=0) * self.valid[:, None]


_Grouping = list[tuple[int, _Groups, list[_Bags]]]


class TorchBackend:
    """With `checked`, a forward pass has already reported the bad ids, and the gradients leave them out."""

    def __init__(self, layout: Layout, checked: bool = False) -> None:
        self._layout, self._checked = layout, checked

    @_full_precision
    def forward(self, cores: Sequence[Tensor], batch: Batch) -> tuple[Tensor, _Grouping]:
        out = cores[0].new_zeros(batch.size, self._layout.width)
        grouping = list(self._group(batch))
        for first, groups, features in grouping:
            rows = _Contraction(cores[first : first + NUM_CORES], groups).rows()
            for bags in features:
                weights = None if batch.weights is None else batch.weights[bags.positions]
                pooled = embedding_bag(bags.slots, rows, bags.offsets[:-1], mode="sum", per_sample_weights=weights)
                out[:, bags.output] = bags.averaged(pooled[:, bags.columns])
        return out, grouping

    def infer(self, cores: Sequence[Tensor], batch: Batch) -> Tensor:
        return self.forward(cores, batch)[0]

    @_full_precision
    def core_gradient(self, cores: Sequence[Tensor], batch: Batch, grad: Tensor, grouping: _Grouping | None) -> Tensor:
        flat = grad.new_zeros(self._layout.gradient_size)
        gradients = split_gradient(flat, cores)
        for first, groups, features in grouping or self._group(batch):
            contraction = _Contraction(cores[first : first + NUM_CORES], groups)
            d_rows = grad.new_zeros(len(groups.d3), contraction.c.shape[1] * contraction.d.shape[2])
            for bags in features:
                d_lookups = bags.per_lookup(grad)
                if batch.weights is not None:
                    d_lookups *= batch.weights[bags.positions, None]
                d_rows[:, bags.columns].index_add_(0, bags.slots, d_lookups)
            contraction.add_gradients(d_rows, gradients[first : first + NUM_CORES])
        return flat

    @_full_precision
    def weight_gradient(
        self, cores: Sequence[Tensor], batch: Batch, grad: Tensor, grouping: _Grouping | None
    ) -> Tensor:
        d_weights = grad.new_zeros(len(batch.ids))
        for first, groups, features in grouping or self._group(batch):
            rows = _Contraction(cores[first : first + NUM_CORES], groups).rows()
            for bags in features:
                d_weights[bags.positions] += (bags.per_lookup(grad) * rows[bags.slots, bags.columns]).sum(1)
        return d_weights

    def check_ids(self) -> None:
        """Nothing is pending: a bad id raises in the call that brings it."""

    def _group(self, batch: Batch) -> Iterator[tuple[int, _Groups, list[_Bags]]]:
        """For each table with lookups: the index of its first core, its prefix groups and its features' bags."""
        for table, features in enumerate(self._layout.features_of):
            spans, rows = [], []
            for feature in (self._layout.features[index] for index in features):
                positions, offsets = bags_of(batch, feature.key)
                ids = batch.ids[positions].long()
                valid = (ids >= 0) & (ids < len(feature.rows))
                if not self._checked and not valid.all():
                    raise IndexError(bad_id_message(self._layout, feature, int(ids[~valid][0])))
                spans.append((feature, positions, offsets, valid))
                own, order = ids * valid + feature.rows.start, batch.orders[table] if batch.orders else None
                rows.append(own if order is None else order[own].long())
            if any(counts := [len(part) for part in rows]):
                groups = _Groups(torch.cat(rows), self._layout.shapes[table])
                bags = [_Bags(*span, slots) for span, slots in zip(spans, groups.slots.split(counts), strict=True)]
                yield NUM_CORES * table, groups, bags
