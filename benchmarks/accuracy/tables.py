"""The kinds of table that are compared. Each takes ids and gives their rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

from benchmarks.accuracy.rivals import Hashed, Narrow, QuotientRemainder, Rows
from flowtt_torchrec import TTEmbeddingCollection, TTEmbeddingConfig, compress
from flowtt_torchrec.modules.config import table_bytes
from flowtt_torchrec.ops import packed
from flowtt_torchrec.tt.shape import ORDERED_GROUP_SIZE


class Need(NamedTuple):
    """A table to stand in for: its dense size and starting deviation, and how many times smaller it is to be."""

    rows: int
    dim: int
    std: float
    ratio: float
    # Of related ids, if the task has one.
    order: Tensor | None = None

    @property
    def bytes(self) -> int:
        return int(4 * self.rows * self.dim / self.ratio)


class Collection(nn.Module):
    def __init__(self, collection: TTEmbeddingCollection) -> None:
        super().__init__()
        self.collection = collection
        self.bytes = sum(map(table_bytes, collection.embedding_configs()))

    def forward(self, ids: Tensor) -> Tensor:
        features = KeyedJaggedTensor(["t"], ids, lengths=ids.new_full((1,), len(ids)), length_per_key=[len(ids)])
        return self.collection(features)["t"].values()


def compressed(need: Need, **options: Any) -> nn.Module:
    spread = need.std * math.sqrt(3)
    table = EmbeddingConfig(need.rows, need.dim, "t", weight_init_min=-spread, weight_init_max=spread)
    collection = compress(EmbeddingCollection([table], device=torch.device("meta")), ratio=need.ratio, **options)
    collection.to_empty(device="cpu").reset_parameters()
    return Collection(collection)


def dense(need: Need) -> nn.Module:
    return Rows(need.std * torch.randn(need.rows, need.dim), bits=32)


def hashed(need: Need) -> nn.Module:
    return Hashed(need.rows, min(need.bytes // Rows.bytes_each(need.dim), need.rows), need.dim, need.std)


def quotient_remainder(need: Need) -> nn.Module | None:
    """With the least divisor that fits."""
    most_rows = need.bytes // Rows.bytes_each(need.dim)
    divisor = next((each for each in range(1, need.rows) if -(-need.rows // each) + each <= most_rows), None)
    return QuotientRemainder(need.rows, divisor, need.dim, need.std) if divisor else None


def narrow(need: Need) -> nn.Module | None:
    width = need.bytes // need.rows
    return Narrow(need.rows, width, need.std) if width else None


class HotRowsAlone(nn.Module):
    """This package's hot rows, added to one row that all ids share. The cores are frozen at 0 and not counted."""

    def __init__(self, need: Need) -> None:
        super().__init__()
        self.rest = Hashed(need.rows, 1, need.dim, need.std, bits=32)
        width = packed.half_width(need.dim)
        slots = packed.slots_within(need.bytes - self.rest.shared.bytes, need.rows, width)
        table = TTEmbeddingConfig(need.rows, need.dim, "t", tt_ranks=1, hot_rows=slots, hot_bits=8)
        self.hot = Collection(TTEmbeddingCollection([table]))
        self.hot.bytes = packed.packed_bytes(slots, width)
        for core in self.hot.collection.embeddings["t"].cores:
            core.requires_grad_(False).zero_()

    def forward(self, ids: Tensor) -> Tensor:
        return self.rest(ids) + self.hot(ids)


def bytes_of(table: nn.Module) -> int:
    return sum(module.bytes for module in table.modules() if isinstance(module, Rows | Collection))


class Method(NamedTuple):
    label: str
    # It gives None where it cannot be that small.
    make: Callable[[Need], nn.Module | None]
    # Whether the task's order, if it has one, is applied to the data. That takes no bytes.
    applies_order: bool = False
    needs_order: bool = False


METHODS = {
    "default": Method("**`compress(model, ratio=...)`**", compressed),
    "attached": Method(
        "**The same with `orders=`**", lambda need: compressed(need, orders={"t": need.order}), needs_order=True
    ),
    "applied": Method(
        "The same with the order applied to the data",
        lambda need: compressed(need, group_size=ORDERED_GROUP_SIZE),
        applies_order=True,
        needs_order=True,
    ),
    "dense": Method("Dense, full size", dense),
    "hashing": Method("Hashing", hashed, applies_order=True),
    "narrow": Method("Fewer columns", narrow),
    "qr": Method("Quotient-remainder", quotient_remainder, applies_order=True),
    "hot": Method("Hot rows alone", HotRowsAlone),
    "plain": Method("Cores alone", lambda need: compressed(need, hot_share=0)),
}
