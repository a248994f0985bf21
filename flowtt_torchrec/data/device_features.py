"""The twins of `features.py` in PyTorch operators, so that a GPU can compute a batch's inputs from its rows."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.data.criteo import SPARSE_NAMES
from flowtt_torchrec.data.features import PARETO_SHAPE, SparseFeatures
from flowtt_torchrec.data.hashing import MIXING_STEPS, SALT_STEP


class _Constants(NamedTuple):
    table_rows: Tensor
    lengths: Tensor
    # For each id added to a row's bags: its column, that column's bag size and table rows, and its key's offset.
    added: tuple[Tensor, ...]
    # The place of each of the batch's values in `[rows, first ids and added ids]`.
    places: Tensor


def dense_features(counts: Tensor) -> Tensor:
    return counts.abs().log1p_().copysign_(counts).nan_to_num_(-1.0)


def sparse_features(features: SparseFeatures, categories: Tensor) -> list[KeyedJaggedTensor]:
    """A batch for each step of `categories`, which is `[steps, rows, 26]` with the bits of each value in an int32."""
    count = categories.shape[1]
    constants = _constants(features, count, categories.device)
    ids = categories.long().bitwise_and_(2**32 - 1).remainder_(constants.table_rows)
    if max(features.bag_sizes) > 1:
        columns, sizes, table_rows, offsets = constants.added
        draws = _uniform(offsets.addcmul(ids.index_select(2, columns), sizes))
        others = draws.pow_(-1 / PARETO_SHAPE).sub_(1) if features.pareto else draws.mul_(table_rows)
        ids = torch.cat([ids, others.remainder_(table_rows).long()], dim=2)
    return [
        KeyedJaggedTensor(
            keys=list(SPARSE_NAMES),
            values=values,
            lengths=constants.lengths,
            stride=count,
            length_per_key=[size * count for size in features.bag_sizes],
        )
        for values in ids.flatten(1).index_select(1, constants.places)
    ]


def _uniform(bits: Tensor) -> Tensor:
    """`hashing.uniform` of salted keys. They are int64, which wraps as uint64 does but shifts its sign in."""

    def shifted(by: int) -> Tensor:
        return (bits >> by).bitwise_and_(2 ** (64 - by) - 1)

    for shift, multiplier in MIXING_STEPS:
        bits.bitwise_xor_(shifted(shift)).mul_(_signed(multiplier))
    return shifted(12).double().add_(0.5).div_(2**52)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


@functools.lru_cache(maxsize=8)
def _constants(features: SparseFeatures, count: int, device: torch.device) -> _Constants:
    tensor = functools.partial(torch.tensor, device=device, dtype=torch.int64)
    added: list[tuple[int, ...]] = []
    row_starts = torch.arange(count, device=device)[:, None] * sum(features.bag_sizes)
    places = []
    for column, (size, rows) in enumerate(zip(features.bag_sizes, features.table_rows, strict=True)):
        start = len(SPARSE_NAMES) + len(added)
        places.append((row_starts + tensor([column, *range(start, start + size - 1)])).flatten())
        added += [(column, size, rows, _signed(slot + (column + 1) * SALT_STEP)) for slot in range(1, size)]
    lengths = tensor(features.bag_sizes).int().repeat_interleave(count)
    return _Constants(
        tensor(features.table_rows), lengths, tuple(map(tensor, zip(*added, strict=True))), torch.cat(places)
    )
