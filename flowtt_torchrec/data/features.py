"""Turns Criteo rows into a model's inputs, in PyTorch operators, so that either the host or a GPU can do it."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.data.criteo import DENSE_NAMES, SPARSE_NAMES, words_of
from flowtt_torchrec.data.hashing import SALT_STEP, mix, signed

# The shape parameter of the Pareto ids in MLPerf's multi-hot Criteo.
PARETO_SHAPE = 0.25


def signed_log(numbers: Tensor) -> Tensor:
    return numbers.abs().log1p_().copysign_(numbers)


def dense_features(counts: Tensor) -> Tensor:
    """Counts on a signed log scale, with -1 for a missing one."""
    return signed_log(counts).nan_to_num_(-1.0)


@dataclass(frozen=True)
class SparseFeatures:
    """Each category becomes its value modulo the table's rows, followed by `bag_size - 1` ids that depend on that."""

    table_rows: tuple[int, ...]
    bag_sizes: tuple[int, ...]
    pareto: bool = False
    # Whether the rows hold whole bags. Then nothing is added, and each id is taken modulo its table's rows.
    stored: bool = False

    def __call__(self, rows: np.ndarray) -> KeyedJaggedTensor:
        """The batch of `rows`, on the host."""
        categories = words_of(rows)[:, 1 + len(DENSE_NAMES) :].astype(np.int64)
        return sparse_features(self, torch.from_numpy(categories)[None])[0]


class _Constants(NamedTuple):
    # For each id that a row holds, the rows of its table.
    table_rows: Tensor
    lengths: Tensor
    # For each id added to a row's bags: its column, that column's bag size and table rows, and its key's offset.
    added: tuple[Tensor, ...]
    # The place of each of the batch's values in `[rows, first ids and added ids]`.
    places: Tensor


def sparse_features(features: SparseFeatures, categories: Tensor) -> list[KeyedJaggedTensor]:
    """A batch for each step of `categories`, which is `[steps, rows, ids]` with each value in its low 32 bits."""
    count = categories.shape[1]
    constants = _constants(features, count, categories.device)
    ids = categories.long().bitwise_and(2**32 - 1).remainder_(constants.table_rows)
    if constants.added:
        columns, sizes, table_rows, offsets = constants.added
        draws = mix(offsets.addcmul(ids.index_select(2, columns), sizes))
        others = draws.pow_(-1 / PARETO_SHAPE).sub_(1) if features.pareto else draws.mul_(table_rows)
        ids = torch.cat([ids, others.remainder_(table_rows).long()], dim=2)
    return [
        KeyedJaggedTensor(
            keys=list(SPARSE_NAMES),
            values=values,
            lengths=constants.lengths,
            stride=count,
            # Given here, so that TorchRec need not read them back from the GPU.
            length_per_key=[size * count for size in features.bag_sizes],
        )
        for values in ids.flatten(1).index_select(1, constants.places)
    ]


@functools.lru_cache(maxsize=8)
def _constants(features: SparseFeatures, count: int, device: torch.device) -> _Constants:
    tensor = functools.partial(torch.tensor, device=device, dtype=torch.int64)
    added: list[tuple[int, ...]] = []
    row_starts = torch.arange(count, device=device)[:, None] * sum(features.bag_sizes)
    lengths = tensor(features.bag_sizes).int().repeat_interleave(count)
    if features.stored:
        bags = torch.arange(sum(features.bag_sizes), device=device).split(list(features.bag_sizes))
        table_rows = tensor(np.repeat(features.table_rows, features.bag_sizes).tolist())
        return _Constants(table_rows, lengths, (), torch.cat([(row_starts + bag).flatten() for bag in bags]))
    places = []
    for column, (size, rows) in enumerate(zip(features.bag_sizes, features.table_rows, strict=True)):
        start = len(SPARSE_NAMES) + len(added)
        places.append((row_starts + tensor([column, *range(start, start + size - 1)])).flatten())
        added += [(column, size, rows, signed(slot + (column + 1) * SALT_STEP)) for slot in range(1, size)]
    return _Constants(
        tensor(features.table_rows), lengths, tuple(map(tensor, zip(*added, strict=True))), torch.cat(places)
    )
