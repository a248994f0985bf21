"""The one way from a `KeyedJaggedTensor` to a `Batch`, and from a backend's output back to what TorchRec expects.

The functions that are wrapped for FX keep to TorchScript, so that traced and scripted collections take this way too.
"""

import abc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from flowtt_torchrec.ops.batch import BAD_OFFSETS, Batch
from flowtt_torchrec.ops.layout import Feature


@torch.fx.wrap
def places_of(features: KeyedJaggedTensor, names: list[str]) -> list[int]:
    """The place of each of `names` among the keys of `features`."""
    places = {key: place for place, key in enumerate(features.keys())}
    for name in names:
        if name not in places:
            raise KeyError(f"the input has no feature '{name}'")
    return [places[name] for name in names]


@torch.fx.wrap
def bag_offsets(features: KeyedJaggedTensor) -> tuple[Tensor, int]:
    """The offsets of a `Batch`, and its size. Keys with fewer bags than others are filled up with empty ones."""
    offsets, variable = features.offsets().contiguous(), features.variable_stride_per_key()
    size = max(features.stride_per_key()) if variable else features.stride()
    bags = sum(features.stride_per_key()) if variable else size * len(features.keys())
    if offsets.numel() != bags + 1:
        raise ValueError(
            f"the batch is malformed: its {len(features.keys())} keys have {bags} bags in all, "
            f"but there are {offsets.numel() - 1} lengths"
        )
    if variable:
        ends = _ends(features.stride_per_key(), offsets.device)
        index = torch.minimum(ends[:-1, None] + torch.arange(size, device=offsets.device), ends[1:, None])
        offsets = offsets[torch.cat([index.flatten(), ends[-1:]])]
    return offsets, size


@torch.fx.wrap
def sequence_input(features: KeyedJaggedTensor, served: list[int]) -> tuple[Tensor, Tensor, int]:
    """The ids, offsets and size of a batch with just the keys at the places `served`: each id gets an output row."""
    offsets, size = bag_offsets(features)
    if served == list(range(len(features.keys()))):
        return features.values().contiguous(), offsets, size
    counts = _ids_per_key(features)
    parts = features.values().split(counts)
    return torch.cat([parts[at] for at in served]), _ends([counts[at] for at in served], offsets.device), 1


@torch.fx.wrap
def pooled_output(
    features: KeyedJaggedTensor,
    names: list[str],
    keys: list[str],
    widths: list[int],
    served: list[int],
    pooled: Tensor | None,
    others: list[Tensor],
) -> KeyedTensor:
    """Part `i` of the output pools the feature `names[i]`. `pooled` has the parts `served`, and `others` the rest."""
    inverse, variable = features.inverse_indices_or_none(), features.variable_stride_per_key()
    if pooled is not None and len(others) == 0 and not variable and inverse is None:
        return KeyedTensor(keys=keys, length_per_key=widths, values=pooled)
    blocks = others.copy()
    if pooled is not None:
        sizes = [features.stride_per_key()[at] for at in places_of(features, names)] if variable else widths
        for index, part in enumerate(pooled.split([widths[place] for place in served], dim=1)):
            blocks.insert(served[index], part[: sizes[served[index]]] if variable else part)
    if inverse is not None:
        # Equal bags of a feature were sent only once; each sample gets its own.
        for place, name in enumerate(names):
            rows = inverse[1][inverse[0].index(name.split("@")[0])]
            blocks[place] = blocks[place].index_select(0, rows.to(blocks[place].device))
    return KeyedTensor(keys=keys, length_per_key=widths, values=torch.cat(blocks, dim=1))


@torch.fx.wrap
def sequence_output(
    features: KeyedJaggedTensor,
    places: list[int],
    keys: list[str],
    width: int,
    served: list[int],
    rows: Tensor | None,
    others: list[Tensor],
    need_indices: bool,
) -> dict[str, JaggedTensor]:
    """Output `i` is for the input key at `places[i]`. `rows` has the outputs `served`, and `others` the rest."""
    counts, parts = _ids_per_key(features), others.copy()
    if rows is not None:
        whole = rows if rows.size(1) == width else rows[:, :width].contiguous()
        for index, part in enumerate(_independent_parts(whole, [counts[places[at]] for at in served])):
            parts.insert(served[index], part)
    lengths = _split(features.lengths(), features.stride_per_key())
    ids = _split(features.values(), counts) if need_indices else lengths
    output: dict[str, JaggedTensor] = {}
    for index, place in enumerate(places):
        weights = ids[place] if need_indices else None
        output[keys[index]] = JaggedTensor(parts[index], weights=weights, lengths=lengths[place])
    return output


def to_batch(features: KeyedJaggedTensor, keys: tuple[int, ...], weights: Tensor | None) -> Batch:
    """`features` as a backend takes them. `keys` has the place of each feature that is looked up among their keys."""
    offsets, size = bag_offsets(features)
    weights = None if weights is None else weights.contiguous().view(-1)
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
        # For each part of the output: the input feature, the output key and the width.
        self.names = [name for table in tables for name in table.feature_names]
        self.output_keys = [key for keys in get_embedding_names_by_table(tables) for key in keys]
        self.widths = [table.embedding_dim for table in tables for _ in table.feature_names]
        owners = [table for table in tables for _ in table.feature_names]
        self.served = [place for place, table in enumerate(owners) if isinstance(table, looked_up)]
        # The table and the input feature of each part that is left to the collection.
        pairs = zip(owners, self.names, strict=True)
        self.others = [(table.name, name) for table, name in pairs if not isinstance(table, looked_up)]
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
        self._last_keys: tuple[list[str] | None, tuple[int, ...], list[int]] = (None, (), [])

    @abc.abstractmethod
    def batch(self, features: KeyedJaggedTensor, weights: Tensor | None) -> Batch:
        """What the backend is to look up."""

    @abc.abstractmethod
    def output(self, features: KeyedJaggedTensor, served: Tensor | None, others: list[Tensor]) -> Any:
        """The collection's output, from the backend's and from a part for each of `self.others`."""

    def _places(self, features: KeyedJaggedTensor) -> tuple[tuple[int, ...], list[int]]:
        """The place among the input's keys of each feature that the backend serves, and of every feature."""
        if features.keys() != (last := self._last_keys)[0]:
            every = places_of(features, self.names)
            last = self._last_keys = (list(features.keys()), tuple(every[place] for place in self.served), every)
        return last[1:]


class PooledAdapter(Adapter):
    def batch(self, features: KeyedJaggedTensor, weights: Tensor | None) -> Batch:
        return to_batch(features, self._places(features)[0], weights)

    def output(self, features: KeyedJaggedTensor, pooled: Tensor | None, others: list[Tensor]) -> KeyedTensor:
        return pooled_output(features, self.names, self.output_keys, self.widths, self.served, pooled, others)


class SequenceAdapter(Adapter):
    def __init__(self, tables: Sequence[Any], looked_up: type, need_indices: bool) -> None:
        super().__init__(tables, looked_up)
        self._need_indices, self._in_order = need_indices, tuple(range(len(self.served)))

    def batch(self, features: KeyedJaggedTensor, weights: Tensor | None) -> Batch:
        ids, offsets, size = sequence_input(features, list(self._places(features)[0]))
        return Batch(ids, offsets, None, size, self._in_order)

    def output(self, features: KeyedJaggedTensor, rows: Tensor | None, others: list[Tensor]) -> dict[str, JaggedTensor]:
        places, keys, width = self._places(features)[1], self.output_keys, self.widths[0]
        return sequence_output(features, places, keys, width, self.served, rows, others, self._need_indices)


def _ids_per_key(features: KeyedJaggedTensor, message: str = BAD_OFFSETS) -> list[int]:
    """With several keys this waits for the device, as the stock collection does, unless the batch knows them."""
    total = features.values().size(0)
    counts: list[int] = [total] if len(features.keys()) == 1 else features.length_per_key()
    if (torch.jit.is_scripting() or not torch.compiler.is_compiling()) and (sum(counts) != total or min(counts) < 0):
        raise ValueError(message)
    return counts


def _ends(counts: list[int], device: torch.device) -> Tensor:
    """0, and the running sums of `counts`."""
    ends = [0]
    ends.extend(counts)
    if not torch.jit.is_scripting() and torch.compiler.is_compiling():  # They may be symbols.
        return torch.cat([torch.full([1], count, dtype=torch.int64, device=device) for count in ends]).cumsum(0)
    return torch.tensor(ends, device="cpu").cumsum(0).to(device, non_blocking=True)


def _split(values: Tensor, sizes: list[int]) -> list[Tensor]:
    """Autograd would copy the gradient of a split into one part."""
    return [values] if len(sizes) == 1 else list(values.split(sizes))


def _independent_parts(rows: Tensor, sizes: list[int]) -> list[Tensor]:
    """As `_split`, but each part may be changed in place, which autograd refuses for the views of a split."""
    if len(sizes) == 1:
        return [rows]
    if not torch.jit.is_scripting() and torch.compiler.is_compiling():
        return [part.clone() for part in rows.split(sizes)]
    # It copies nothing, and is safe for as long as nothing else uses `rows`.
    return list(torch.unsafe_split_with_sizes(rows, sizes))
