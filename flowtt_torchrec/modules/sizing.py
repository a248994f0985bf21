"""Chooses the ranks and hot rows with which a model's tables meet a size, and checks that a size fits a device."""

import bisect
import dataclasses
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from flowtt_torchrec.modules.config import TTConfig, dense_bytes, table_bytes, tt_config
from flowtt_torchrec.ops import packed
from flowtt_torchrec.ops.hot import MAX_HOT_ROWS, hot_bytes
from flowtt_torchrec.tt.shape import ORDERED_GROUP_SIZE, group_factors
from flowtt_torchrec.tt.stored_order import least_order_bits

# The highest rank that the kernels take in one pass. Rank 64 costs four times as much.
FAST_RANK = 32
DEFAULT_RATIO = 100
MIN_ROWS = 50_000
# The most of a table's bytes that its cores take, and the same where its ids are ordered. Hot rows take the rest.
CORE_SHARE, ORDERED_CORE_SHARE = 0.1, 0.3
# Without an order, cores take at most this much of the dense bytes. Beyond it, a higher rank gains less than hot rows.
MOST_CORES_OF_DENSE = CORE_SHARE / 30
# The shares of a table's columns that hot rows may have. They get more than half only once there is one for every id.
COLUMN_SHARES = (0.5, 0.75, 1.0)
# The job's learning rate suits cores that are drawn so, whatever deviation the dense table had.
START = "capped_gaussian"

Value = TypeVar("Value")


@dataclass(frozen=True)
class Sizing:
    """What `compress` makes of each table. All get the same ranks, so that they share kernels.

    Attributes:
        exact: the tables whose hot rows are to hold trained rows exactly, and so are fp32 and have every column.
        hot_bytes: the most that each table's hot rows take. Under a power law, an id of a given place in the order of
            popularity is about as frequent in a small table as in a large one, so equal bytes serve the most lookups.
        column_share: that of 8-bit hot rows.
        short_orders: whether the orders of tables that are small enough have 16 bits.
    """

    min_rows: int
    orders: Mapping[str, Tensor]
    ranks: int | Sequence[int]
    group_size: int | None
    exact: Collection[str] = ()
    hot_bytes: int = 0
    column_share: float = COLUMN_SHARES[0]
    short_orders: bool = True

    def config_for(self, table: BaseEmbeddingConfig) -> BaseEmbeddingConfig:
        """The TT config that replaces `table`, or `table` itself if it stays."""
        saved = self.saved_by_cores(table)
        if not saved:
            return table
        hot_fields = self.hot_rows_of(table, saved).fields
        config: TTConfig = tt_config(table, **self._order(table), **self._cores(table), **hot_fields)
        return config

    def saved_by_cores(self, table: BaseEmbeddingConfig) -> int:
        """The bytes that cores and an order take less than `table`; 0 if it stays."""
        if isinstance(table, TTConfig) or table.num_embeddings < self.min_rows:
            return 0
        size = table_bytes(tt_config(table, **self._cores(table))) + self.order_bytes(table)
        return max(dense_bytes(table) - size, 0)

    def order_bytes(self, table: BaseEmbeddingConfig) -> int:
        return int(table.num_embeddings) * self._order_bits(table) // 8 if table.name in self.orders else 0

    def group_size_of(self, table: BaseEmbeddingConfig) -> int | None:
        if self.group_size is None and table.name in self.orders:
            return ORDERED_GROUP_SIZE
        return self.group_size

    def hot_rows_of(self, table: BaseEmbeddingConfig, saved: int) -> "_HotRows":
        """They take at most half of the bytes `saved` by the cores, so that the table still shrinks."""
        size, rows, dim = min(self.hot_bytes, saved // 2), table.num_embeddings, table.embedding_dim
        if table.name in self.exact:
            slots = bisect.bisect(range(1, min(rows, MAX_HOT_ROWS) + 1), size, key=lambda count: hot_bytes(count, dim))
            return _HotRows(hot_bytes(slots, dim), {"hot_rows": slots})
        width = packed.VECTOR * math.ceil(self.column_share * dim / packed.VECTOR)
        slots = packed.slots_within(size, rows, width)
        fields = {"hot_rows": slots, "hot_bits": 8, "hot_width": width} if slots else {}
        return _HotRows(packed.packed_bytes(slots, width), fields)

    def _order(self, table: BaseEmbeddingConfig) -> dict[str, Any]:
        if table.name not in self.orders:
            return {}
        return {"tt_order": self.orders[table.name], "tt_order_bits": self._order_bits(table)}

    def _order_bits(self, table: BaseEmbeddingConfig) -> int:
        return least_order_bits(table.num_embeddings) if self.short_orders else 32

    def _cores(self, table: BaseEmbeddingConfig) -> dict[str, Any]:
        factors = group_factors(table.num_embeddings, self.group_size_of(table))
        return {"tt_ranks": self.ranks, "tt_p_shapes": factors, "tt_init": START}


@dataclass(frozen=True)
class _HotRows:
    bytes: int
    # Those of a TT config.
    fields: dict[str, int]


def choose_sizing(
    tables: Sequence[BaseEmbeddingConfig],
    min_rows: int | None = None,
    orders: Mapping[str, Tensor] = MappingProxyType({}),
    tt_ranks: int | Sequence[int] | None = None,
    ratio: float | None = None,
    max_bytes: int | None = None,
    hot_share: float | None = None,
    group_size: int | None = None,
    id_counts: Collection[str] = (),
) -> Sizing:
    """The arguments are those of `compress`."""
    if sum(size is not None for size in (tt_ranks, ratio, max_bytes)) > 1:
        raise ValueError("give only one of tt_ranks, ratio and max_bytes")
    if hot_share is not None and not 0 <= hot_share < 1:
        raise ValueError(f"hot_share must be at least 0 and below 1, got {hot_share}")
    if ratio is not None and not 1 <= ratio < math.inf:
        raise ValueError(f"ratio says how many times smaller the tables get, so it is 1 or more; got {ratio}")
    dense = sum(map(dense_bytes, tables))
    if ratio is not None:
        max_bytes = int(dense / ratio)
    if min_rows is None:
        min_rows = MIN_ROWS if max_bytes is None else least_large(tables, max_bytes)
    if tt_ranks is not None:
        if hot_share:
            raise ValueError("hot_share is a share of the bytes that ratio or max_bytes allows, so leave tt_ranks out")
        # With no size to meet, orders have a config's default bits, so that such tables load into each other.
        return Sizing(min_rows, orders, tt_ranks, group_size, short_orders=False)

    fast = Sizing(min_rows, orders, FAST_RANK, group_size, frozenset(id_counts))
    if max_bytes is None:
        budget = _Budget(tables, int(dense / DEFAULT_RATIO), fast, hot_share)
        return budget.with_hot_rows(fast)

    budget = _Budget(tables, max_bytes, fast, hot_share)
    sizing = budget.with_first_rank()
    if sizing is None:
        least = budget.size(dataclasses.replace(fast, ranks=1))
        given = f"min_rows={min_rows}" + (f" and hot_share={hot_share}" if hot_share else "")
        raise ValueError(
            f"the tables cannot fit in {max_bytes} bytes: with {given}, the least is {least} bytes without hot rows, "
            f"a ratio of {dense / least:.1f}"
        )
    return budget.with_rest_spent(budget.with_hot_rows(sizing))


def least_large(tables: Sequence[BaseEmbeddingConfig], max_bytes: float, most: int = MIN_ROWS) -> int:
    """The highest `min_rows`, up to `most`, under which the tables that stay dense take at most half of `max_bytes`."""
    small = [table for table in tables if table.num_embeddings < most and not isinstance(table, TTConfig)]
    taken = 0
    for table in sorted(small, key=lambda table: table.num_embeddings):
        taken += dense_bytes(table)
        if 2 * taken > max_bytes:
            return int(table.num_embeddings)
    return most


class _Budget:
    """Divides `max_bytes` between the cores and the hot rows of `tables`."""

    def __init__(
        self, tables: Sequence[BaseEmbeddingConfig], max_bytes: int, base: Sizing, hot_share: float | None
    ) -> None:
        self._max_bytes = max_bytes
        self._hot_share = hot_share
        self._least = dataclasses.replace(base, ranks=1)
        self._swapped = [table for table in tables if self._least.saved_by_cores(table)]
        self._present = sum(map(table_bytes, tables))
        fixed = self._present - sum(dense_bytes(table) - base.order_bytes(table) for table in self._swapped)
        # What the tables that stay, and the orders, leave for cores and hot rows.
        self._room = max_bytes - fixed

    def size(self, sizing: Sizing) -> int:
        savings = self._savings(sizing)
        return self._present - sum(savings) + self._hot_size(sizing, savings)

    def with_first_rank(self) -> Sizing | None:
        """Cores alone, within their share of the bytes; None if no rank fits."""
        room = max(self._room, 0)
        for_hot_rows = room - self._core_bytes(room) if self._hot_share is None else self._hot_share * room
        within_share = self._highest_rank(self._least, FAST_RANK, self._max_bytes - for_hot_rows)
        if self._hot_share is not None or (within_share and within_share.ranks != 1):
            return within_share
        # A table whose start is not centred on 0 needs rank 2.
        return self._highest_rank(self._least, 2, self._max_bytes)

    def with_hot_rows(self, cores: Sizing) -> Sizing:
        savings = self._savings(cores)
        room = self._max_bytes - (self._present - sum(savings))
        if self._hot_share is not None:
            room = min(room, int(self._hot_share * self._room))

        def fits(size: int) -> bool:
            return self._hot_size(dataclasses.replace(cores, hot_bytes=size), savings) <= room

        return dataclasses.replace(cores, hot_bytes=_last(range(int(min(room, self._present)) + 1), fits) or 0)

    def with_rest_spent(self, sizing: Sizing) -> Sizing:
        """Bytes that the hot rows cannot use go to a higher rank, and then to more of their columns."""
        sizing = self._highest_rank(sizing, FAST_RANK, self._max_bytes) or sizing
        if self._hot_share is not None:
            return sizing
        # With no limit on a table's bytes, every id has a hot row.
        wider = [dataclasses.replace(sizing, hot_bytes=self._present, column_share=share) for share in COLUMN_SHARES]
        return _last(wider, lambda candidate: self.size(candidate) <= self._max_bytes) or sizing

    def _core_bytes(self, room: int) -> float:
        """What the cores may take of `room`. A group size is the sign of ordered ids, attached or not."""
        dense = sum(map(dense_bytes, self._swapped))
        ordered = sum(dense_bytes(table) for table in self._swapped if self._least.group_size_of(table))
        weight = ordered / max(dense, 1)
        if_ordered = ORDERED_CORE_SHARE * room
        if_unordered = min(CORE_SHARE * room, MOST_CORES_OF_DENSE * dense)
        return weight * if_ordered + (1 - weight) * if_unordered

    def _highest_rank(self, sizing: Sizing, most: int, max_bytes: float) -> Sizing | None:
        candidates = [dataclasses.replace(sizing, ranks=rank) for rank in range(1, most + 1)]
        return _last(candidates, lambda candidate: self.size(candidate) <= max_bytes)

    def _savings(self, sizing: Sizing) -> list[int]:
        return [sizing.saved_by_cores(table) for table in self._swapped]

    def _hot_size(self, sizing: Sizing, savings: list[int]) -> int:
        return sum(sizing.hot_rows_of(table, saved).bytes for table, saved in zip(self._swapped, savings, strict=True))


def _last(values: Sequence[Value], fits: Callable[[Value], bool]) -> Value | None:
    """The last of `values` that `fits`, where those that fit come first."""
    count = bisect.bisect(values, False, key=lambda value: not fits(value))
    return values[count - 1] if count else None


def free_bytes(device: torch.device) -> int:
    """The most that tensors on `device` can still take. For the host, that is all of its memory."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def require_memory(what: str, size: int, device: torch.device) -> None:
    if device.type != "meta" and size > (free := free_bytes(device)):
        raise ValueError(f"{what} would take {size:,} bytes, but {device} has room for only {free:,}")
