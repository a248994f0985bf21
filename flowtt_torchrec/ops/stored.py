"""A table that no longer trains, in any of the forms that it can be served in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowtt_torchrec.ops.cuda.wave import CELL_BITS


class StoredTable(NamedTuple):
    """Cores alone; cores with cached `rows` and the `cells` of their index; or the whole table as `rows` alone."""

    cores: Sequence[Tensor] = ()
    order: Tensor | None = None
    rows: Tensor | None = None
    cells: Tensor | None = None


def index_cells(rows: int) -> int:
    return -(-rows // CELL_BITS)


def build_index(ids: np.ndarray, rows: int) -> Tensor:
    """The index of csrc/cache.cuh, as int32 `[cells, 2]`, for a cache whose slots hold the ascending `ids`."""
    cells, places = np.divmod(ids, CELL_BITS)
    bits = np.bincount(cells, 2.0**places, index_cells(rows))
    counts = np.bincount(cells, minlength=len(bits))
    return torch.from_numpy(np.stack([bits, counts.cumsum() - counts], axis=1).astype(np.uint32).view(np.int32))


def cached_slots(index: Tensor, ids: Tensor) -> Tensor:
    """The slot of each of the valid `ids`, or -1."""
    bits, first = index[ids // CELL_BITS].long().unbind(1)
    places, own = torch.arange(CELL_BITS, device=ids.device), ids % CELL_BITS
    before = (bits[:, None] >> places & (places < own[:, None])).sum(1)
    return torch.where(bits >> own & 1 > 0, first + before, -1)
