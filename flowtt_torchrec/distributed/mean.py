"""Mean pooling for tables whose rows are split over ranks: the shards sum, and the sums are divided here."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor


class MeanDivision:
    """
    Args:
        blocks: the name and width of each key of the collection's output.
        features: for each of those keys that is to be divided, the input feature whose bag lengths divide it.
    """

    def __init__(self, blocks: Iterable[tuple[str, int]], features: Mapping[str, str], device: torch.device) -> None:
        self._features = list(features.values())
        column = {key: 1 + place for place, key in enumerate(features)}
        self._columns = torch.tensor([column.get(key, 0) for key, width in blocks for _ in range(width)], device=device)

    def lengths(self, batch: KeyedJaggedTensor) -> Tensor:
        """A row per sample: a one, then the features' bag lengths."""
        by_key = dict(zip(batch.keys(), batch.lengths().split(batch.stride_per_key()), strict=True))
        lengths = [by_key[feature] for feature in self._features]
        if batch.variable_stride_per_key():
            keys, inverse = batch.inverse_indices()
            lengths = [each[inverse[keys.index(name)]] for each, name in zip(lengths, self._features, strict=True)]
        return torch.stack([torch.ones_like(lengths[0]), *lengths], dim=1).clamp_(min=1)

    def divide(self, lengths: Tensor, sums: KeyedTensor) -> KeyedTensor:
        values = sums.values() / lengths.index_select(1, self._columns)
        return KeyedTensor(keys=sums.keys(), length_per_key=sums.length_per_key(), values=values)
