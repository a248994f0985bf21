"""A batch of bags, laid out as in a KeyedJaggedTensor, and the reports of what can be wrong with one."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flowtt_torchrec.ops.layout import Layout, PlacedFeature

# The kernels hold a position in the ids, and a bag's index, in 32 bits.
MAX_LOOKUPS = 2**31 - 2**16
_INDEX_TYPES = torch.int64, torch.int32
ON_BAD_ID = ("warn", "raise")
# What FBGEMM's `bounds_check_mode` adds to those. Under these a CPU goes on after a bad id, as a GPU does.
FORGIVING = ("only_warn", "ignore")
BAD_OFFSETS = "the batch is malformed: its bag lengths must not be negative, and must add up to the number of its ids"


class Batch(NamedTuple):
    """Bag `b` of a feature is `ids[offsets[i] : offsets[i + 1]]`, with `i = keys[feature.key] * size + b`."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    size: int
    keys: tuple[int, ...]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        weights = None if self.weights is None else function(self.weights)
        return self._replace(ids=function(self.ids), offsets=function(self.offsets), weights=weights)


def count_keys(keys: tuple[int, ...]) -> int:
    """How many keys an input must have for features that read those at the places `keys`."""
    return max(keys, default=-1) + 1


def check_batch(batch: Batch, device: torch.device, key_count: int | None = None) -> None:
    """Kernels take raw addresses, so what they assume about a batch is checked here.

    `key_count` is `count_keys(batch.keys)`, from a caller that knows it already.
    """
    lookups = _checked_size("ids", batch.ids, device)
    ends = _checked_size("offsets", batch.offsets, device)
    if batch.weights is not None and _checked_size("weights", batch.weights, device, is_index=False) != lookups:
        raise ValueError(f"the batch has {lookups} ids but {batch.weights.numel()} weights")
    if key_count is None:
        key_count = count_keys(batch.keys)
    bags = key_count * batch.size
    if ends <= bags:
        raise ValueError(f"{bags} bags need {bags + 1} offsets, got {ends}")
    if lookups and ends == 1:
        raise ValueError(BAD_OFFSETS)


def _checked_size(name: str, tensor: Tensor, device: torch.device, is_index: bool = True) -> int:
    if tensor.device != device:
        raise RuntimeError(f"the tables are on {device}, but the {name} are on {tensor.device}")
    if is_index and (tensor.dtype not in _INDEX_TYPES or tensor.dim() != 1):
        raise TypeError(f"{name} must be a 1-D int32 or int64 tensor, got {tensor.dim()}-D {tensor.dtype}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    if (size := tensor.numel()) > MAX_LOOKUPS:
        raise ValueError(f"a batch holds at most {MAX_LOOKUPS} {name}, got {size}")
    return size


def has_sound_offsets(batch: Batch) -> bool:
    """Whether the offsets rise from 0 to the number of ids. This waits for the batch's device."""
    offsets = batch.offsets
    return int(offsets[0]) == 0 and int(offsets[-1]) == len(batch.ids) and bool((offsets[1:] >= offsets[:-1]).all())


def with_sound_offsets(batch: Batch) -> Batch:
    """`batch` with offsets that never fall and stay within its ids."""
    return batch._replace(offsets=batch.offsets.clamp(0, len(batch.ids)).cummax(0).values)


def bags_of(batch: Batch, key: int) -> tuple[slice, Tensor]:
    """The positions of a feature's ids, and its bags' int64 offsets among them. This waits for the batch's device."""
    first_bag = batch.keys[key] * batch.size
    offsets = batch.offsets[first_bag : first_bag + batch.size + 1].long()
    positions = slice(int(offsets[0]), int(offsets[-1]))
    return positions, offsets - positions.start


def hashed_ids(ids: Tensor, rows: int) -> Tensor:
    """Any ids as ones below `rows`: the upper 63 bits of SplitMix64's first output for that seed, modulo `rows`.

    Stored tables depend on this function, and csrc/common/batch.cuh computes the same.
    """
    # Literals, as signed numbers, and masks that make each shift an unsigned one: TorchScript has no others.
    mixed = ids.long() - 0x61C8864680B583EB
    mixed = (mixed ^ (mixed >> 30 & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    mixed = (mixed ^ (mixed >> 27 & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    mixed = mixed ^ (mixed >> 31 & 0x1FFFFFFFF)
    return (mixed >> 1 & 0x7FFFFFFFFFFFFFFF) % rows


def bad_id_message(name: str, rows: int, value: int | None) -> str:
    which = "an id" if value is None else f"id {value}"
    return f"table {name!r}: {which} is out of range; valid ids are 0 to {rows - 1}"


def describe_bad_id(layout: Layout, feature: PlacedFeature, value: int) -> str:
    rows = layout.shapes[feature.table].rows
    # A row shard sees a bad id only after TorchRec has turned it into another number.
    return bad_id_message(layout.names[feature.table], rows, value if len(feature.rows) == rows else None)


class Reports:
    """Bad ids and offsets, in host memory that kernels write to directly, so that reading it needs no waiting.

    Entry 0 says that there is a report, and entry 1 that offsets were bad. Entry `2 + f` holds a bad id of feature
    `f`, plus 1 if it is not negative, so that 0 means none.
    """

    FIRST_FEATURE = 2

    def __init__(self, layout: Layout, on_bad_id: str, pin: Callable[[Tensor], Tensor] = Tensor.detach) -> None:
        self._layout, self._on_bad_id = layout, on_bad_id
        self._tensor = pin(torch.zeros(self.FIRST_FEATURE + len(layout.features), dtype=torch.int64, device="cpu"))
        self._entries = self._tensor.numpy()
        self.address = self._tensor.data_ptr()

    def add_bad_id(self, feature: int, value: int) -> None:
        """Report from the host, as a kernel would."""
        self._entries[self.FIRST_FEATURE + feature] = min(value + (value >= 0), 2**63 - 1)
        self._entries[0] = 1

    def add_bad_offsets(self) -> None:
        self._entries[1::-1] = 1

    @property
    def pending(self) -> bool:
        return bool(self._entries[0])

    def poll(self) -> None:
        """Warn or raise for what has been found since the last call."""
        if not self.pending:
            return
        self._entries[0] = 0
        bad_offsets, self._entries[1] = self._entries[1], 0
        messages, values = [], self._entries[self.FIRST_FEATURE :]
        for index in values.nonzero()[0]:
            value, values[index] = int(values[index]), 0
            messages.append(describe_bad_id(self._layout, self._layout.features[index], value - (value > 0)))
        if self._on_bad_id == "raise" and bad_offsets:
            raise ValueError("; ".join([BAD_OFFSETS, *messages]))
        if self._on_bad_id == "raise" and messages:
            raise IndexError("; ".join(messages))
        if bad_offsets:
            warnings.warn(f"{BAD_OFFSETS}. Its output may be wrong.", RuntimeWarning, stacklevel=2)
        if self._on_bad_id == "ignore":
            return
        for message in messages:
            warnings.warn(f"{message}. It contributed zeros.", RuntimeWarning, stacklevel=2)


class ImmediateReports(Reports):
    """For a CPU, which finds a bad id during the call."""

    def add_bad_id(self, feature: int, value: int) -> None:
        super().add_bad_id(feature, value)
        self.poll()

    def add_bad_offsets(self) -> None:
        super().add_bad_offsets()
        self.poll()
