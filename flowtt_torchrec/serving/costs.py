"""The forms that are open to a table, each with its memory and its estimated time."""

import timeit
from collections.abc import Sequence

import numpy as np

from flowtt_torchrec.distributed.planner.cost_model import CostModel, lookup_terms
from flowtt_torchrec.distributed.planner.work import Work, scattered_prefixes
from flowtt_torchrec.ops.frozen_torch import FrozenTorch
from flowtt_torchrec.serving.knapsack import Option
from flowtt_torchrec.serving.log import Request
from flowtt_torchrec.serving.tables import CACHED, DENSE, HOST, TT, FrozenTables
from flowtt_torchrec.serving.traffic import Counts

# Sizes of cache that are considered, in geometric steps up to all ids seen.
CACHE_SIZES = 24
# The kernels mark a cached row with the bit above its slot.
MAX_CACHED_ROWS = 2**30 - 1


def dense_options(tables: FrozenTables, table: int, probes: Sequence[Request]) -> list[Option]:
    """In host memory, at the time measured there; or on the device, which is taken to cost nothing beside that."""
    pool = FrozenTorch(tables.layout, {table: tables.least[table]}, None)
    seconds = min((timeit.timeit(lambda: pool(batch), number=1) for batch, _ in probes), default=1e-9)  # noqa: B023
    return [Option(HOST, 0, 0, 1e3 * seconds), Option(DENSE, 0, tables.added_bytes(table, DENSE), 0.0)]


def tt_options(tables: FrozenTables, table: int, counts: Counts, model: CostModel) -> list[Option]:
    """Only the time of grouping and rebuilding rows counts, since all forms pool alike."""
    shape, missed = tables.layout.shapes[table], counts.missed_rows()

    def option(kind: str, cached: int) -> Option:
        unique = min(float(missed[cached]), shape.rows)
        terms = lookup_terms(Work(shape, shape.dim, 0, 0, unique, scattered_prefixes(shape, unique)))
        return Option(kind, cached, tables.added_bytes(table, kind, cached), model.forward_ms(terms))

    if not len(counts.ids):
        return [option(TT, 0)]
    sizes = np.unique(np.geomspace(1, min(len(counts.ids), MAX_CACHED_ROWS), CACHE_SIZES).round().astype(int))
    dense = Option(DENSE, 0, tables.added_bytes(table, DENSE), 0.0)
    return [option(TT, 0), *(option(CACHED, size) for size in sizes.tolist()), dense]
