"""The forms that are open to each table, with their memory and estimated time, and the choice within a budget."""

import functools
import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from flowtt_torchrec.distributed.planner.cost_model import CostModel, lookup_terms
from flowtt_torchrec.distributed.planner.work import Work, scattered_prefixes
from flowtt_torchrec.ops.layout import Feature, Layout
from flowtt_torchrec.ops.table import Tables
from flowtt_torchrec.ops.torch_backend import TorchBackend
from flowtt_torchrec.serving.tables import CACHED, DENSE, HOST, TT, FrozenTables
from flowtt_torchrec.serving.traffic import Counts, Request
from flowtt_torchrec.timing import call_ms

# Sizes of cache that are considered, in geometric steps up to all ids seen.
CACHE_SIZES = 24
# The kernels mark a cached row with the bit above its slot.
MAX_CACHED_ROWS = 2**30 - 1
_CPU = torch.device("cpu")


class Option(NamedTuple):
    kind: str
    cached_rows: int
    bytes: int
    ms: float


def dense_options(tables: FrozenTables, table: int, probes: Sequence[Request]) -> list[Option]:
    """In host memory, at the time measured there; or on the device, which is taken to cost nothing beside that."""
    layout = tables.layout
    features = [Feature(0, each.key, each.mean) for each in layout.features_in([table])]
    own = Layout([layout.names[table]], [layout.shapes[table]], features, layout.sequences)
    host = TorchBackend(own, tables.workspace_bytes)
    pool = functools.partial(host.forward, Tables([tables.least[table]], _CPU), trains=False)
    ms = min((call_ms(functools.partial(pool, batch), _CPU) for batch, _ in probes), default=1e-6)
    return [Option(HOST, 0, 0, ms), Option(DENSE, 0, tables.added_bytes(table, DENSE), 0.0)]


def tt_options(tables: FrozenTables, table: int, counts: Counts, model: CostModel) -> list[Option]:
    """Only the time of grouping and rebuilding rows counts, since all forms pool alike."""
    shape, missed = tables.layout.tt_shapes[table], counts.missed_rows()

    def option(kind: str, cached: int) -> Option:
        unique = min(float(missed[cached]), shape.rows)
        terms = lookup_terms(Work(shape, shape.dim, 0, 0, unique, scattered_prefixes(shape, unique)))
        return Option(kind, cached, tables.added_bytes(table, kind, cached), model.forward_ms(terms))

    if not len(counts.ids):
        return [option(TT, 0)]
    sizes = np.unique(np.geomspace(1, min(len(counts.ids), MAX_CACHED_ROWS), CACHE_SIZES).round().astype(int))
    dense = Option(DENSE, 0, tables.added_bytes(table, DENSE), 0.0)
    return [option(TT, 0), *(option(CACHED, size) for size in sizes.tolist()), dense]


def choose(options: Sequence[Sequence[Option]], budget: int) -> list[Option]:
    """One option for each table, whose first takes no bytes. Bytes go, step by step, where they save the most time."""
    chosen = [own[0] for own in options]
    steps: list[tuple[float, int, Option]] = []

    def propose(table: int) -> None:
        now = chosen[table]
        open_ = [
            ((option.ms - now.ms) / max(option.bytes - now.bytes, 1), table, option)
            for option in options[table]
            if option.ms < now.ms and option.bytes - now.bytes <= budget
        ]
        if open_:
            heapq.heappush(steps, min(open_))

    for table in range(len(options)):
        propose(table)
    while steps:
        _, table, option = heapq.heappop(steps)
        if option.bytes - chosen[table].bytes <= budget:
            budget -= option.bytes - chosen[table].bytes
            chosen[table] = option
        propose(table)
    return chosen
