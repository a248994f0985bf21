"""The work on hot rows beside their lookup, in PyTorch operators. ops/cuda/hot_kernels.py launches the same."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from flowtt_torchrec.ops import hot, packed, packed_upkeep
from flowtt_torchrec.ops.batch import Batch, bags_of, hashed_ids, with_sound_offsets
from flowtt_torchrec.ops.entries import ID_BITS, PADDING, Entries
from flowtt_torchrec.ops.layout import Layout, PlacedFeature
from flowtt_torchrec.ops.table import Tables
from flowtt_torchrec.tt.stored_order import ordered_rows


class TorchHotRows:
    """The lookup has reported what is wrong with a batch, so here bad ids are only left out."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def upkeep(self, tables: Tables, batch: Batch, chosen: tuple[int, ...], skipped: Tensor | None) -> None:
        batch = with_sound_offsets(batch)
        for place in chosen:
            features = self._layout.features_in([place])
            if not features or (skipped is not None and skipped[place]):
                continue
            table = tables.each[place]
            assert table.hot_index is not None
            ids = [batch.ids[bags_of(batch, feature.key)[0]] for feature in features]
            if place in self._layout.packed_place:
                ids = [own for own, feature in zip(ids, features, strict=True) if not feature.columns.start]
                features = [feature for feature in features if not feature.columns.start]
                valid = torch.cat([_valid_ids(*pair)[0] for pair in zip(features, ids, strict=True)])
                rows = ordered_rows(table.order, valid)
                packed_upkeep.upkeep(packed.Index.of(table.hot_index), rows, sum(map(len, ids)))
                continue
            assert table.hot_weight is not None
            index = hot.Index.of(table.hot_index, len(table.hot_weight))
            samples = [own[hot.sample(len(own), int(index.clock), own.device)] for own in ids]
            valid, draws = map(torch.cat, zip(*map(_valid_ids, features, samples), strict=True))
            hot.upkeep(table.hot_weight, index, ordered_rows(table.order, valid), draws)

    def list_keys(self, tables: Tables, batch: Batch) -> Tensor:
        batch = with_sound_offsets(batch)
        keys = [batch.ids.new_empty(0, dtype=torch.int64)]
        for feature in self._layout.features_in(self._layout.hot_place):
            if not feature.columns.start:
                ids, _ = _valid_ids(feature, batch.ids[bags_of(batch, feature.key)[0]])
                keys.append(self._layout.hot_place[feature.table] << ID_BITS | ids)
        return torch.cat(keys)

    def list_entries(self, tables: Tables, batch: Batch, grad: Tensor) -> Entries:
        layout = self._layout
        batch = with_sound_offsets(batch)
        widest = max(layout.hot_widths)
        none = batch.ids.new_empty(0, dtype=torch.int64)
        parts = [Entries(none, none.int(), grad.new_empty(0), grad.new_empty(0, widest))]
        for feature in layout.features_in(layout.packed_place):
            first = feature.columns.start
            width = min(feature.columns.stop, layout.hot_widths[feature.table]) - first
            if width <= 0:
                continue
            positions, offsets = bags_of(batch, feature.key)
            ids, places = _valid_ids(feature, batch.ids[positions])
            scales = grad.new_ones(len(ids)) if batch.weights is None else batch.weights[positions][places]
            if layout.sequences:
                sources = places
                rows = grad[positions]
            else:
                lengths = offsets.diff()
                sources = torch.repeat_interleave(lengths)[places]
                rows = grad
                scales = scales / lengths[sources] if feature.mean else scales
            gradient = pad(rows[:, feature.output : feature.output + width], (first, widest - first - width))
            keys = layout.hot_place[feature.table] << ID_BITS | ids
            parts.append(Entries(keys, sources.int(), scales.to(grad.dtype), gradient))
        return Entries.joined(parts)

    def write_gradients(self, tables: Tables, entries: Entries, gradients: dict[int, Tensor]) -> None:
        for place, slots, sums in self.row_gradients(tables, entries, gradients):
            gradients[place][slots] = sums.to(gradients[place].dtype)

    def row_gradients(
        self, tables: Tables, entries: Entries, chosen: Collection[int]
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each `chosen` table with the slots that the sorted `entries` use, and the gradients of those."""
        keys, counts = entries.keys[entries.keys != PADDING].unique_consecutive(return_counts=True)
        offsets = pad(counts.cumsum(0), (1, 0))
        used = slice(int(offsets[-1]))
        sums = embedding_bag(
            entries.sources[used].long(),
            entries.gradient,
            offsets,
            mode="sum",
            per_sample_weights=entries.scales[used],
            include_last_offset=True,
        )
        firsts = torch.arange(len(self._layout.hot_place) + 1, device=keys.device) << ID_BITS
        starts = torch.searchsorted(keys, firsts).tolist()
        for place in chosen:
            table = tables.each[place]
            assert table.hot_index is not None
            at = self._layout.hot_place[place]
            own = slice(starts[at], starts[at + 1])
            rows = ordered_rows(table.order, keys[own] & 2**ID_BITS - 1)
            found, slots = packed.Index.of(table.hot_index).find(rows)
            yield place, slots, sums[own][found, : self._layout.hot_widths[place]]


def _valid_ids(feature: PlacedFeature, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The valid ones as ids of the whole table, and their places among `ids`."""
    given = ids
    ids = hashed_ids(ids, len(feature.rows)) if feature.hashed else ids.long()
    if feature.padding is not None:
        ids = ids.masked_fill(given == feature.padding, -1)
    places = ((ids >= 0) & (ids < len(feature.rows))).nonzero()[:, 0]
    return ids[places] + feature.rows.start, places
