"""The lookups of a step in tables with hot rows, as a flat list that can be joined with other lookups' and ranks'."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flowtt_torchrec.ops.peers import Peers, padded

# A key has a table's place among those with hot rows, above the bits of an id. The id is valid, hashed if its feature
# hashes, and counts from the table's first row. It has not been through the table's order.
ID_BITS = 40
# The key of an entry that stands for no lookup. It sorts last.
PADDING = 2**63 - 1


class Entries(NamedTuple):
    """Entry `i` adds `scales[i] * gradient[sources[i]]` to the gradient of the packed row that `keys[i]` names.

    `sources` is int32. `gradient` is as wide as the widest packed rows.
    """

    keys: Tensor
    sources: Tensor
    scales: Tensor
    gradient: Tensor

    @classmethod
    def joined(cls, parts: Sequence["Entries"]) -> "Entries":
        if len(parts) == 1:
            return parts[0]
        shifted = []
        first = 0
        for part in parts:
            shifted.append(part._replace(sources=part.sources + first))
            first += len(part.gradient)
        return cls(*map(torch.cat, zip(*shifted, strict=True)))

    def of_all(self, peers: Peers) -> "Entries":
        """Those of the global batch, the same on every rank."""
        entries, rows = peers.largest([len(self.keys), len(self.gradient)])
        keys, sources, scales = peers.gather_columns(
            padded(self.keys, entries, PADDING),
            padded(self.sources + peers.group.rank() * rows, entries),
            padded(self.scales / peers.divisor, entries),
        )
        return Entries(keys, sources, scales, peers.gather(self.gradient, rows))

    def without(self, places: Sequence[int]) -> "Entries":
        """With padding in place of the entries of the tables at `places`."""
        is_left_out = torch.isin(self.keys >> ID_BITS, self.keys.new_tensor(places))
        return self._replace(keys=self.keys.masked_fill(is_left_out, PADDING))

    def sorted(self) -> "Entries":
        """The sort is stable, so every rank sums a row's gradient in the same order."""
        keys, order = self.keys.sort(stable=True)
        return Entries(keys, self.sources[order], self.scales[order], self.gradient)
