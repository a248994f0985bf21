"""Places the tables of a model's collections: estimates propose a few placements, and measurement picks one."""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence

import numpy as np
import torch

from flowtt_torchrec.distributed.planner.cost_model import CostModel
from flowtt_torchrec.ops.cuda.graph import Capacity
from flowtt_torchrec.serving import traffic
from flowtt_torchrec.serving.collection import FrozenCollection
from flowtt_torchrec.serving.options import Option, choose, dense_options, tt_options
from flowtt_torchrec.serving.tables import CACHED, DENSE, TT, Engine, Form
from flowtt_torchrec.serving.traffic import Request
from flowtt_torchrec.timing import latencies_ms, synchronize

# The forms that TT tables may take in each proposal, from the one that spends the most memory.
PROPOSALS = ({TT, CACHED, DENSE}, {TT, CACHED}, {TT})
# A proposal gives way to a leaner one that is no more than this much slower.
TOLERANCE = 0.03
CALLS_PER_PROBE, SECONDS_PER_PROBE = 25, 0.1

# A form for each table of each collection.
Forms = list[list[Form]]


class Balancer:
    def __init__(self, collections: Sequence[FrozenCollection], capacities: Sequence[Capacity | None]) -> None:
        self._collections, self._capacities = collections, capacities
        self._device = collections[0].device
        self._model = CostModel.load()

    def balance(self, room: int) -> float:
        """Install the fastest placement that adds at most `room` bytes, and return its median time on new requests."""
        logs = [collection.log.requests() for collection in self._collections]
        counts = list(map(_count, self._collections, logs))
        probes = list(map(_probes, self._collections, logs, counts))
        best: Forms = []
        best_ms = least_ms = math.inf
        for forms in self._proposals(counts, probes, room):
            engines = self._build(forms, room)
            ms = self.median_ms(engines, probes)
            least_ms = min(least_ms, ms)
            if ms <= least_ms * (1 + TOLERANCE):
                best, best_ms = forms, ms
                self._install(engines)
            del engines
        self._install(self._build(best, room))
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        return best_ms

    def median_ms(self, engines: Sequence[Engine], probes: Sequence[Sequence[Request]]) -> float:
        """Summed over the collections. Each call has its collection's turn, so that no request runs beside it."""
        total = 0.0
        for collection, engine, requests in zip(self._collections, engines, probes, strict=True):
            times = []
            for batch, device in requests:
                call = functools.partial(engine.lookup, batch.map(functools.partial(torch.Tensor.to, device=device)))
                times += latencies_ms([call], self._device, CALLS_PER_PROBE, SECONDS_PER_PROBE, collection.lock)
                del call
            total += statistics.median(times or [0.0])
        return total

    def _proposals(
        self, counts: list[dict[int, traffic.Counts]], probes: list[list[Request]], room: int
    ) -> list[Forms]:
        """Dense tables come first, since one in host memory makes every request wait for the CPU."""
        dense, compressed = {}, {}
        for index, collection in enumerate(self._collections):
            for table in range(len(collection.tables.least)):
                if table in counts[index]:
                    compressed[index, table] = tt_options(collection.tables, table, counts[index][table], self._model)
                else:
                    dense[index, table] = dense_options(collection.tables, table, probes[index])
        placed = dict(zip(dense, choose(list(dense.values()), room), strict=True))
        room -= sum(option.bytes for option in placed.values())

        def forms(options: Sequence[Option]) -> Forms:
            result = [list(collection.tables.least_forms) for collection in self._collections]
            for (index, table), option in (placed | dict(zip(compressed, options, strict=True))).items():
                ids = np.sort(counts[index][table].ids[: option.cached_rows]) if option.kind == CACHED else None
                result[index][table] = Form(option.kind, ids)
            return result

        choices = (
            choose([[option for option in own if option.kind in kinds] for own in compressed.values()], room)
            for kinds in PROPOSALS
        )
        return [forms(options) for options, _ in itertools.groupby(choices)]

    def _build(self, forms: Forms, room: int) -> list[Engine]:
        """Engines that share what they can with the live ones, and fit beside them."""
        self._make_way(forms, room)
        engines = []
        for collection, capacity, wanted in zip(self._collections, self._capacities, forms, strict=True):
            live, tables = collection.engine, collection.tables
            stored = [
                live.stored[table] if form.same_as(live.forms[table]) else tables.build(table, form)
                for table, form in enumerate(wanted)
            ]
            engines.append(Engine(tables, wanted, stored, capacity))
        return engines

    def _make_way(self, forms: Forms, room: int) -> None:
        """Put live tables that are about to change into their least form, until the new forms fit; dense ones last."""
        changes = [
            (not collection.tables.least[table].cores, index, table)
            for index, collection in enumerate(self._collections)
            for table, form in enumerate(forms[index])
            if not form.same_as(collection.engine.forms[table])
        ]
        excess = sum(collection.engine.added_bytes for collection in self._collections) - room
        excess += sum(
            self._collections[index].tables.bytes_of(table, forms[index][table]) for _, index, table in changes
        )
        if excess <= 0:
            return
        kept = [list(collection.engine.forms) for collection in self._collections]
        for _, index, table in sorted(changes):
            if excess > 0:
                tables = self._collections[index].tables
                excess -= tables.bytes_of(table, kept[index][table])
                kept[index][table] = tables.least_forms[table]
        self._install(self._build(kept, sum(collection.engine.added_bytes for collection in self._collections)))
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _install(self, engines: Sequence[Engine]) -> None:
        for collection, engine in zip(self._collections, engines, strict=True):
            with collection.lock:
                # The new tables are then complete, and no request still reads the old ones.
                synchronize(self._device)
                collection.engine = engine


def _count(collection: FrozenCollection, requests: list[Request]) -> dict[int, traffic.Counts]:
    tables = collection.tables
    return {table: traffic.count(tables.layout, table, requests) for table, own in enumerate(tables.least) if own.cores}


def _probes(collection: FrozenCollection, requests: list[Request], counts: dict[int, traffic.Counts]) -> list[Request]:
    layout = collection.tables.layout
    return [Request(traffic.as_if_new(layout, batch, counts), device) for batch, device in traffic.largest(requests)]
