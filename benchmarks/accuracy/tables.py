"""The kinds of table that are compared. Each takes ids and gives their rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

from flowtt_torchrec import TTEmbeddingCollection, TTEmbeddingConfig, compress
from flowtt_torchrec.tt.shape import ORDERED_GROUP_SIZE

# The recipe of docs/accuracy.md for ids that have no order. Hot rows over hashing split their bytes alike.
HOT_SHARE = 0.95


class Need(NamedTuple):
    """A table to stand in for: its dense size and starting deviation, and how many times smaller it is to be."""

    rows: int
    dim: int
    std: float
    ratio: float
    # Whether related ids have been given neighbouring numbers.
    ordered: bool

    @property
    def floats(self) -> int:
        return int(self.rows * self.dim / self.ratio)


class Collection(nn.Module):
    def __init__(self, collection: EmbeddingCollection) -> None:
        super().__init__()
        self.collection = collection

    def forward(self, ids: Tensor) -> Tensor:
        features = KeyedJaggedTensor(["t"], ids, lengths=ids.new_full((1,), len(ids)), length_per_key=[len(ids)])
        return self.collection(features)["t"].values()


def _stock(rows: int, dim: int, std: float) -> EmbeddingCollection:
    spread = std * math.sqrt(3)
    return EmbeddingCollection([EmbeddingConfig(rows, dim, "t", weight_init_min=-spread, weight_init_max=spread)])


def dense(need: Need) -> nn.Module:
    return Collection(_stock(need.rows, need.dim, need.std))


def narrow(need: Need) -> nn.Module | None:
    return Collection(_stock(need.rows, dim, need.std)) if (dim := need.floats // need.rows) else None


def plain_tt(need: Need, **options: Any) -> nn.Module:
    options |= {"min_rows": 1, "from_weights": False}
    return Collection(compress(_stock(need.rows, need.dim, need.std), ratio=need.ratio, **options))


def recipe(need: Need) -> nn.Module:
    return plain_tt(need, group_size=ORDERED_GROUP_SIZE) if need.ordered else plain_tt(need, hot_share=HOT_SHARE)


class Hashed(nn.Module):
    """Runs of neighbouring ids share a row. For ids in random order that is a random hash; it also uses an order."""

    def __init__(self, need: Need) -> None:
        super().__init__()
        self.rows, self.weight = need.rows, nn.Parameter(need.std * torch.randn(need.floats // need.dim, need.dim))

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids * len(self.weight) // self.rows)


class QuotientRemainder(nn.Module):
    """A row is the product of a quotient's row and a remainder's, which starts near 1; the divisor is the least."""

    def __init__(self, need: Need, divisor: int) -> None:
        super().__init__()
        self.quotients = nn.Parameter(need.std * torch.randn(-(-need.rows // divisor), need.dim))
        self.remainders = nn.Parameter(1 + 0.1 * torch.randn(divisor, need.dim))

    @classmethod
    def of(cls, need: Need) -> nn.Module | None:
        fitting = (k for k in range(1, need.rows) if (-(-need.rows // k) + k) * need.dim <= need.floats)
        return cls(need, divisor) if (divisor := next(fitting, None)) else None

    def forward(self, ids: Tensor) -> Tensor:
        divisor = len(self.remainders)
        return self.quotients.index_select(0, ids // divisor) * self.remainders.index_select(0, ids % divisor)


class HotRowsOver(nn.Module):
    """This package's hot rows, added to a hashed table of `hashed_rows`. The cores are frozen at 0 and not counted."""

    def __init__(self, need: Need, hashed_rows: int) -> None:
        super().__init__()
        self.rest = Hashed(need._replace(ratio=need.rows / (hashed_rows + 0.5)))
        # A hot row takes 13.25 bytes of the index.
        slots = int((need.floats - hashed_rows * need.dim - 8) / (need.dim + 13.25 / 4))
        self.hot = Collection(
            TTEmbeddingCollection([TTEmbeddingConfig(need.rows, need.dim, "t", tt_ranks=1, hot_rows=slots)])
        )
        for core in self.hot.collection.embeddings["t"].cores:
            core.requires_grad_(False).zero_()

    def forward(self, ids: Tensor) -> Tensor:
        return self.rest(ids) + self.hot(ids)


def bytes_of(table: nn.Module) -> int:
    frozen = {name for name, parameter in table.named_parameters() if not parameter.requires_grad}
    state = table.state_dict()
    return sum(value.nbytes for key, value in state.items() if key not in frozen and not key.endswith("definition"))


class Method(NamedTuple):
    label: str
    # It gives None where it cannot be that small.
    make: Callable[[Need], nn.Module | None]
    takes_order: bool = False


METHODS = {
    "dense": Method("Dense, full size", dense),
    "recipe": Method("TT, by the recipe", recipe, takes_order=True),
    "plain": Method("TT with neither order nor hot rows", plain_tt),
    "hashing": Method("Hashing", Hashed, takes_order=True),
    "qr": Method("Quotient-remainder", QuotientRemainder.of, takes_order=True),
    "hot": Method("Hot rows alone", lambda need: HotRowsOver(need, 1)),
    "hot-hashing": Method(
        "Hot rows over hashing",
        lambda need: HotRowsOver(need, max(int(need.floats * (1 - HOT_SHARE)) // need.dim, 1)),
        takes_order=True,
    ),
    "narrow": Method("Dense with fewer columns", narrow),
}
