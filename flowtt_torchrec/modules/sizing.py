"""Chooses the ranks and hot rows with which a model's tables meet a size, and checks that a size fits a device."""

import bisect
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from flowtt_torchrec.modules.config import TTConfig, dense_bytes, table_bytes, tt_config
from flowtt_torchrec.ops.hot import MAX_HOT_ROWS, hot_bytes
from flowtt_torchrec.tt.shape import group_factors, highest_rank

# The job's learning rate suits cores that are drawn so, whatever deviation the dense table had.
START = "capped_gaussian"


@dataclass(frozen=True)
class Sizing:
    """What `compress` makes of each table. Its hot rows take `hot_fraction` of the bytes that it has now."""

    min_rows: int
    orders: Mapping[str, Tensor]
    ranks: int | Sequence[int]
    group_size: int | None
    hot_fraction: float = 0.0

    def config_for(self, table: BaseEmbeddingConfig) -> BaseEmbeddingConfig:
        """The TT config that replaces `table`, or `table` itself if it stays."""
        if isinstance(table, TTConfig) or table.num_embeddings < self.min_rows:
            return table
        counts, dim = range(1, min(table.num_embeddings, MAX_HOT_ROWS) + 1), table.embedding_dim
        hot_rows = bisect.bisect(counts, self.hot_fraction * dense_bytes(table), key=lambda rows: hot_bytes(rows, dim))
        factors, order = group_factors(table.num_embeddings, self.group_size), self.orders.get(table.name)
        config = tt_config(
            table, tt_ranks=self.ranks, tt_p_shapes=factors, tt_order=order, hot_rows=hot_rows, tt_init=START
        )
        return config if table_bytes(config) < table_bytes(table) else table


def choose_sizing(
    tables: Sequence[BaseEmbeddingConfig],
    min_rows: int,
    orders: Mapping[str, Tensor] = MappingProxyType({}),
    tt_ranks: int | Sequence[int] | None = None,
    ratio: float | None = None,
    max_bytes: int | None = None,
    hot_share: float | None = None,
    group_size: int | None = None,
) -> Sizing:
    """The arguments are those of `compress`."""
    if sum(size is not None for size in (tt_ranks, ratio, max_bytes)) > 1:
        raise ValueError("give only one of tt_ranks, ratio and max_bytes")
    hot_share = hot_share or 0.0
    if not 0 <= hot_share < 1:
        raise ValueError(f"hot_share must be at least 0 and below 1, got {hot_share}")
    dense = sum(map(dense_bytes, tables))
    if ratio is not None:
        if not 1 <= ratio < math.inf:
            raise ValueError(f"ratio says how many times smaller the tables get, so it is 1 or more; got {ratio}")
        max_bytes = int(dense / ratio)
    if max_bytes is None:
        if hot_share:
            raise ValueError("hot_share is a share of the bytes that ratio or max_bytes allows, so give one of them")
        return Sizing(min_rows, orders, 32 if tt_ranks is None else tt_ranks, group_size)

    least = Sizing(min_rows, orders, 1, group_size)
    if hot_share and (swapped := [table for table in tables if least.config_for(table) is not table]):
        fixed = sum(map(table_bytes, tables)) - (replaced := sum(map(dense_bytes, swapped)))
        fixed += sum(torch.int32.itemsize * table.num_embeddings for table in swapped if table.name in orders)
        least = dataclasses.replace(least, hot_fraction=hot_share * min((max_bytes - fixed) / replaced, 1))

    def size_at(rank: int) -> int:
        return sum(map(table_bytes, map(dataclasses.replace(least, ranks=rank).config_for, tables)))

    if rank := highest_rank(lambda rank: size_at(rank) <= max_bytes):
        return dataclasses.replace(least, ranks=rank)
    size, given = size_at(1), f"min_rows={min_rows}" + f" and hot_share={hot_share}" * bool(hot_share)
    raise ValueError(
        f"the tables cannot fit in {max_bytes} bytes: with {given}, the least is {size} bytes, "
        f"a ratio of {dense / size:.1f}"
    )


def free_bytes(device: torch.device) -> int:
    """The most that tensors on `device` can still take. For the host, that is all of its memory."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def require_memory(what: str, size: int, device: torch.device) -> None:
    if device.type != "meta" and size > (free := free_bytes(device)):
        raise ValueError(f"{what} would take {size:,} bytes, but {device} has room for only {free:,}")
