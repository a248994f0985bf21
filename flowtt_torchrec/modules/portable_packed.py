"""Reads hot rows of 8 bits with PyTorch's own operators, for a portable model."""

import torch
from torch import Tensor, nn

from flowtt_torchrec.ops import packed


class PackedAddends(nn.Module):
    """A copy of `rows` without their counts, which gives the addends of `dim` columns."""

    def __init__(self, rows: packed.Rows, dim: int) -> None:
        super().__init__()
        device = rows.codes.device
        self.buckets, self.ways = rows.index.tags.shape
        self.padding = dim - rows.codes.shape[1]
        self.codes = nn.Buffer(rows.codes.clone())
        self.tags = nn.Buffer(rows.index.tags.clone(memory_format=torch.contiguous_format))
        self.scales = nn.Buffer(rows.index.scales.flatten().clone())
        self.units = nn.Buffer(packed.units_of(torch.arange(packed.MAX_SCALE + 1, device=device)))

    def forward(self, rows: Tensor) -> Tensor:
        tags = rows // self.buckets + 1
        buckets = (rows + packed.bucket_offsets(tags, self.buckets)) % self.buckets
        matches = (self.tags[buckets] == tags[:, None]).long()
        slots = buckets * self.ways + matches.argmax(1)
        units = self.units[self.scales[slots].long() * matches.sum(1)]
        return nn.functional.pad(self.codes[slots] * units, [0, self.padding])
