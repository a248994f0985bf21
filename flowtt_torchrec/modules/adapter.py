"""The one way from a `KeyedJaggedTensor` to a `Batch`, and from a backend's output back to what TorchRec expects."""

import abc
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from flowtt_torchrec.ops.batch import BAD_OFFSETS, Batch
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


def cut_columns(rows: Tensor, columns: Sequence[range], features: KeyedJaggedTensor) -> Tensor:
    """A shard's output for sequences, as TorchRec sends it: flat, and of each key's rows only its `columns`."""
    if len(set(columns)) < 2:
        return (
            rows[:, columns[0].start : columns[0].stop] if columns and len(columns[0]) < rows.shape[1] else rows
        ).flatten()
    parts = zip(rows.split(features.length_per_key()), columns, strict=True)
    return torch.cat([part[:, own.start : own.stop] for part, own in parts]).flatten()


class Adapter(abc.ABC):
    """The input and output of an unsharded collection of `tables`. A backend serves those of the class `looked_up`."""

    def __init__(self, tables: Sequence[Any], looked_up: type) -> None:
        self._names = [name for table in tables for name in table.feature_names]
        self._output_keys = [key for keys in get_embedding_names_by_table(tables) for key in keys]
        self._widths = [table.embedding_dim for table in tables for _ in table.feature_names]
        owners = [table for table in tables for _ in table.feature_names]
        self._served = [place for place, table in enumerate(owners) if isinstance(table, looked_up)]
        # The table and the input feature of each part of the output that is left to the collection.
        self.others = {
            place: (table.name, self._names[place])
            for place, table in enumerate(owners)
            if not isinstance(table, looked_up)
        }
        self.tables: list[Any] = [table for table in tables if isinstance(table, looked_up)]
        readers = [(place, table) for place, table in enumerate(self.tables) for _ in table.feature_names]
        self.features = [
            Feature(
                place,
                key,
                getattr(table, "pooling", None) == PoolingType.MEAN,
                hashed=getattr(table, "tt_hash_ids", False),
            )
            for key, (place, table) in enumerate(readers)
        ]
        self._last_keys: tuple[list[str] | None, tuple[int, ...], tuple[int, ...]] = (None, (), ())

    @abc.abstractmethod
    def batch(self, features: KeyedJaggedTensor, weights: Tensor | None) -> Batch:
        """What the backend is to look up."""

    @abc.abstractmethod
    def output(self, features: KeyedJaggedTensor, served: Tensor | None, others: Mapping[int, Tensor]) -> Any:
        """The collection's output, from the backend's and from a part for each of `self.others`."""

    def _places(self, keys: list[str]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The place among `keys` of each feature that the backend serves, and of every feature."""
        if not torch.compiler.is_compiling() and keys == (last := self._last_keys)[0]:
            return last[1:]
        places = {key: place for place, key in enumerate(keys)}
        for name in self._names:
            if name not in places:
                raise KeyError(f"the input has no feature {name!r}")
        every = tuple(places[name] for name in self._names)
        served = tuple(every[place] for place in self._served)
        if not torch.compiler.is_compiling():
            self._last_keys = (list(keys), served, every)
        return served, every


class PooledAdapter(Adapter):
    def batch(self, features: KeyedJaggedTensor, weights: Tensor | None) -> Batch:
        return to_batch(features, self._places(features.keys())[0], weights)

    def output(self, features: KeyedJaggedTensor, pooled: Tensor | None, others: Mapping[int, Tensor]) -> KeyedTensor:
        inverse, variable = features.inverse_indices_or_none(), features.variable_stride_per_key()
        if pooled is None or others or variable or inverse is not None:
            blocks = dict(others)
            if pooled is not None:
                parts = pooled.split([self._widths[place] for place in self._served], dim=1)
                if variable:
                    sizes = dict(zip(features.keys(), features.stride_per_key(), strict=True))
                    parts = [part[: sizes[self._names[at]]] for at, part in zip(self._served, parts, strict=True)]
                blocks.update(zip(self._served, parts, strict=True))
            ordered = [blocks[place] for place in range(len(self._names))]
            if inverse is not None:
                # Equal bags of a feature were sent only once; each sample gets its own.
                rows = [inverse[1][inverse[0].index(name.split("@")[0])] for name in self._names]
                ordered = [block.index_select(0, at.to(block.device)) for block, at in zip(ordered, rows, strict=True)]
            pooled = torch.cat(ordered, dim=1)
        return KeyedTensor(keys=self._output_keys, length_per_key=self._widths, values=pooled)


class SequenceAdapter(Adapter):
    def __init__(self, tables: Sequence[Any], looked_up: type, need_indices: bool) -> None:
        super().__init__(tables, looked_up)
        self._need_indices, self._in_order = need_indices, tuple(range(len(self._served)))

    def batch(self, features: KeyedJaggedTensor, weights: Tensor | None) -> Batch:
        """The output has a row for each id of the batch, so that has a key for each feature and no other."""
        served, _ = self._places(features.keys())
        batch = to_batch(features, served, None)
        if served == self._in_order and len(served) == len(features.keys()):
            return batch
        counts = _ids_per_key(features)
        parts, ends = batch.ids.split(counts), [0, *itertools.accumulate(counts[place] for place in served)]
        offsets = torch.tensor(ends, device="cpu").to(batch.ids.device, non_blocking=True)
        return Batch(torch.cat([parts[place] for place in served]), offsets, None, 1, self._in_order)

    def output(
        self, features: KeyedJaggedTensor, rows: Tensor | None, others: Mapping[int, Tensor]
    ) -> dict[str, JaggedTensor]:
        (served, every), counts, parts = self._places(features.keys()), _ids_per_key(features), dict(others)
        if rows is not None:
            rows = rows if rows.shape[1] == self._widths[0] else rows[:, : self._widths[0]].contiguous()
            parts.update(zip(self._served, _split(rows, [counts[place] for place in served]), strict=True))
        lengths = _split(features.lengths(), features.stride_per_key())
        ids = _split(features.values(), counts) if self._need_indices else [None] * len(counts)
        return {
            key: JaggedTensor(parts[index], weights=ids[place], lengths=lengths[place])
            for index, (key, place) in enumerate(zip(self._output_keys, every, strict=True))
        }


def _ids_per_key(features: KeyedJaggedTensor) -> list[int]:
    """With several keys this waits for the device, as the stock collection does, unless the batch knows them."""
    total = features.values().shape[0]
    counts: list[int] = [total] if len(features.keys()) == 1 else features.length_per_key()
    if not torch.compiler.is_compiling() and (sum(counts) != total or min(counts) < 0):
        raise ValueError(BAD_OFFSETS)
    return counts


def _split(values: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    """Autograd would copy the gradient of a split into one part."""
    return [values] if len(sizes) == 1 else values.split(sizes)
