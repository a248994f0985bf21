"""The one way from a `KeyedJaggedTensor` to a `Batch`, and from pooled values back to what TorchRec expects."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torchrec.modules.embedding_configs import EmbeddingBagConfig, PoolingType
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.layout import Feature


def to_batch(features: KeyedJaggedTensor, keys: tuple[int, ...], weights: Tensor | None) -> Batch:
    """`features` as a backend takes them. `keys` has the place of each feature that is looked up among their keys.

    Where the keys have different numbers of bags, each is filled up with empty ones.
    """
    offsets, variable = features.offsets().contiguous(), features.variable_stride_per_key()
    size = max(features.stride_per_key()) if variable else features.stride()
    bags = sum(features.stride_per_key()) if variable else size * len(features.keys())
    if offsets.numel() != bags + 1:
        raise ValueError(
            f"the batch is malformed: its {len(features.keys())} keys have {bags} bags in all, "
            f"but there are {offsets.numel() - 1} lengths"
        )
    if variable:
        ends = torch.tensor([0, *itertools.accumulate(features.stride_per_key())]).to(offsets.device, non_blocking=True)
        index = torch.minimum(ends[:-1, None] + torch.arange(size, device=offsets.device), ends[1:, None])
        offsets = offsets[torch.cat([index.flatten(), ends[-1:]])]
    if weights is not None:
        weights = weights.contiguous().view(-1)
    return Batch(features.values().contiguous(), offsets, weights, size, keys)


def flatten_by_rank(pooled: Tensor, widths: Sequence[int], features: KeyedJaggedTensor) -> Tensor:
    """A shard's output for variable batches, as TorchRec sends it: by rank, then by feature, without the filling."""
    parts = [
        block.split([*per_rank, len(block) - sum(per_rank)])[:-1]
        for block, per_rank in zip(pooled.split(list(widths), dim=1), features.stride_per_key_per_rank(), strict=True)
    ]
    return torch.cat([part.flatten() for of_rank in zip(*parts, strict=True) for part in of_rank])


class Adapter:
    """The input and output of an unsharded collection of `tables`, of which a backend pools the `looked_up` ones."""

    def __init__(self, tables: Sequence[EmbeddingBagConfig], looked_up: Callable[[EmbeddingBagConfig], bool]) -> None:
        self._names = [name for table in tables for name in table.feature_names]
        self._output_keys = [key for keys in get_embedding_names_by_table(tables) for key in keys]
        self._widths = [table.embedding_dim for table in tables for _ in table.feature_names]
        owners = [table for table in tables for _ in table.feature_names]
        self._pooled = [place for place, table in enumerate(owners) if looked_up(table)]
        # The table and the input feature of each block of the output that is left to the collection.
        self.others = {
            place: (table.name, self._names[place]) for place, table in enumerate(owners) if not looked_up(table)
        }
        self.tables = [table for table in tables if looked_up(table)]
        readers = [place for place, table in enumerate(self.tables) for _ in table.feature_names]
        self.features = [
            Feature(place, key, self.tables[place].pooling == PoolingType.MEAN) for key, place in enumerate(readers)
        ]
        self._last_keys: tuple[list[str] | None, tuple[int, ...]] = (None, ())

    def batch(self, features: KeyedJaggedTensor, weights: Tensor | None) -> Batch:
        if torch.compiler.is_compiling():
            return to_batch(features, self._places(features.keys()), weights)
        seen, keys = self._last_keys
        if features.keys() != seen:
            keys = self._places(features.keys())
            self._last_keys = (list(features.keys()), keys)
        return to_batch(features, keys, weights)

    def output(self, features: KeyedJaggedTensor, pooled: Tensor | None, others: Mapping[int, Tensor]) -> KeyedTensor:
        """The collection's output, from the backend's and from a block for each of `self.others`."""
        inverse, variable = features.inverse_indices_or_none(), features.variable_stride_per_key()
        if pooled is None or others or variable or inverse is not None:
            blocks = dict(others)
            if pooled is not None:
                parts = pooled.split([self._widths[place] for place in self._pooled], dim=1)
                if variable:
                    sizes = dict(zip(features.keys(), features.stride_per_key(), strict=True))
                    parts = [part[: sizes[self._names[at]]] for at, part in zip(self._pooled, parts, strict=True)]
                blocks.update(zip(self._pooled, parts, strict=True))
            ordered = [blocks[place] for place in range(len(self._names))]
            if inverse is not None:
                # Equal bags of a feature were sent only once; each sample gets its own.
                rows = [inverse[1][inverse[0].index(name.split("@")[0])] for name in self._names]
                ordered = [block.index_select(0, at.to(block.device)) for block, at in zip(ordered, rows, strict=True)]
            pooled = torch.cat(ordered, dim=1)
        return KeyedTensor(keys=self._output_keys, length_per_key=self._widths, values=pooled)

    def _places(self, keys: list[str]) -> tuple[int, ...]:
        places = {key: place for place, key in enumerate(keys)}
        for name in self._names:
            if name not in places:
                raise KeyError(f"the input has no feature {name!r}")
        return tuple(places[self._names[place]] for place in self._pooled)
