"""The ways of storing the tables that a comparison tries, and what each scored."""

import bisect
import dataclasses
import enum
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchrec.modules.embedding_configs import EmbeddingBagConfig

from flowtt_torchrec.dlrm.model import compress_arguments
from flowtt_torchrec.dlrm.options import AUTO, Embedding, Options
from flowtt_torchrec.modules.config import dense_bytes, table_bytes
from flowtt_torchrec.modules.sizing import choose_sizing, least_large

_FLOAT_BYTES = 4


class Kind(enum.Enum):
    dense = enum.auto()
    # The model without its large tables.
    floor = enum.auto()
    tt = enum.auto()
    # Hashing or a narrower table, in the bytes of a TT candidate.
    rival = enum.auto()


@dataclass
class Candidate:
    # It names the runs' folders, so it says all that sets the candidate apart.
    key: str
    label: str
    kind: Kind
    options: Options
    # The bytes that its tables are to take. Only TT candidates and their rivals have this.
    planned_bytes: int | None = None
    # Of a TT candidate: the arguments of `compress`, and what it is compared with.
    arguments: dict[str, Any] = field(default_factory=dict)
    floor: "Candidate | None" = None
    rivals: list["Candidate"] = field(default_factory=list)
    # For each seed that has run: auc, logloss, bytes, dense_bytes, samples_per_second, and on a log recall@K.
    runs: list[dict[str, Any]] = field(default_factory=list)
    # Why it cannot run.
    obstacle: str | None = None

    def values(self, name: str) -> list[float]:
        return [run[name] for run in self.runs if run.get(name) is not None]

    @property
    def auc(self) -> float:
        return statistics.mean(self.values("auc"))

    @property
    def deviation(self) -> float | None:
        """Of one seed's AUC."""
        return statistics.stdev(self.values("auc")) if len(self.runs) > 1 else None

    @property
    def recall_name(self) -> str:
        return f"recall@{self.options.recall_at}"

    @property
    def recall(self) -> float | None:
        recalls = self.values(self.recall_name)
        return statistics.mean(recalls) if recalls else None

    @property
    def bytes(self) -> int:
        return int(self.runs[0]["bytes"])

    @property
    def speed(self) -> float | None:
        speeds = self.values("samples_per_second")
        return statistics.median(speeds) if speeds else None

    @property
    def ratio(self) -> float:
        """The one that was asked for, or else the one that its ranks give."""
        return self.options.tt_ratio or self.runs[0]["dense_bytes"] / self.bytes


def choose_candidates(
    base: Options,
    tables: Sequence[EmbeddingBagConfig],
    ratios: Sequence[float],
    hot_share: float | None,
    given: Collection[str],
) -> list[Candidate]:
    """The dense `tables`, the model without the large ones, and at each ratio TT tables and their rivals."""
    tt_base = dataclasses.replace(base, embedding=Embedding.tt)
    compressed = []
    for ratio in sorted(set(ratios)):
        min_rows = base.min_rows
        if "min_rows" not in given:
            min_rows = least_large(tables, sum(map(dense_bytes, tables)) / ratio, base.min_rows)
        options = dataclasses.replace(tt_base, tt_ranks=AUTO, tt_ratio=ratio, hot_share=hot_share, min_rows=min_rows)
        candidate = _compressed(f"{ratio:g}x", options, tables)
        if candidate.planned_bytes:
            budget, own = candidate.planned_bytes, dataclasses.replace(base, min_rows=min_rows)
            candidate.rivals = [rival(f"{ratio:g}x", budget, own, tables) for rival in (_hashed, _narrow)]
        compressed.append(candidate)
    if "tt_ranks" in given and base.tt_ranks != AUTO:
        ranks = ",".join(map(str, base.sizes("tt_ranks", (1, 2))))
        compressed.append(_compressed(f"rank {ranks}", tt_base, tables))

    floors = _floors(base, [each for each in compressed if not each.obstacle], tables)
    found = [Candidate("dense", "Dense", Kind.dense, dataclasses.replace(base, embedding=Embedding.dense)), *floors]
    for candidate in compressed:
        found += [candidate, *candidate.rivals]
    return found


def large_tables(tables: Sequence[EmbeddingBagConfig], min_rows: int) -> list[EmbeddingBagConfig]:
    return [table for table in tables if table.num_embeddings >= min_rows]


def _compressed(size: str, options: Options, tables: Sequence[EmbeddingBagConfig]) -> Candidate:
    key = f"tt-{size.replace(' ', '')}"
    if options.hot_share:
        key += f"-hot{options.hot_share:g}"
    elif options.hot_share is not None:
        key += "-plain"
    candidate = Candidate(f"{key}-from{options.min_rows}", f"TT, {size}", Kind.tt, options)
    candidate.arguments = compress_arguments(options, tables)
    try:
        sizing = choose_sizing(tables, **candidate.arguments)
        planned = sum(table_bytes(sizing.config_for(table)) for table in tables)
    except ValueError as error:
        candidate.obstacle = f"left out: {error}"
        return candidate
    if planned < sum(map(dense_bytes, tables)):
        candidate.planned_bytes = planned
    else:
        candidate.obstacle = f"left out: no table of {options.min_rows} rows or more would shrink"
    return candidate


def _floors(base: Options, compressed: Sequence[Candidate], tables: Sequence[EmbeddingBagConfig]) -> list[Candidate]:
    """Give each of `compressed` the model that lacks just the tables that it compresses, and return those models."""
    limits = sorted({each.options.min_rows for each in compressed}, reverse=True)
    floors = {}
    for limit in limits:
        label = "No large tables"
        if len(limits) > 1:
            label = f"Without the largest {len(large_tables(tables, limit))}"
        options = dataclasses.replace(base, embedding=Embedding.none, min_rows=limit)
        floors[limit] = Candidate(f"none-from{limit}", label, Kind.floor, options)
    for each in compressed:
        each.floor = floors[each.options.min_rows]
    return list(floors.values())


def _hashed(size: str, budget: int, base: Options, tables: Sequence[EmbeddingBagConfig]) -> Candidate:
    """The large tables keep as many rows as fit in `budget`."""

    def bytes_with(rows: int) -> int:
        options = dataclasses.replace(base, hashed_rows=rows)
        return sum(_FLOAT_BYTES * options.stored_rows(table.num_embeddings) * table.embedding_dim for table in tables)

    rows = bisect.bisect(range(1, max(table.num_embeddings for table in tables)), budget, key=bytes_with)
    candidate = Candidate(f"hashed-{rows}-from{base.min_rows}", f"Hashing, {size}", Kind.rival, base)
    if rows:
        candidate.options = dataclasses.replace(base, hashed_rows=rows)
        candidate.planned_bytes = bytes_with(rows)
    else:
        candidate.obstacle = "left out: one row for each large table takes more"
    return candidate


def _narrow(size: str, budget: int, base: Options, tables: Sequence[EmbeddingBagConfig]) -> Candidate:
    """The large tables keep as many columns as fit in `budget`, with the matrices that widen their rows."""
    large = large_tables(tables, base.min_rows)
    small_bytes = sum(map(dense_bytes, tables)) - sum(map(dense_bytes, large))
    column_bytes = sum(_FLOAT_BYTES * (table.num_embeddings + table.embedding_dim) for table in large)
    columns = (budget - small_bytes) // column_bytes
    candidate = Candidate(f"narrow-{columns}-from{base.min_rows}", f"Narrower, {size}", Kind.rival, base)
    if columns:
        candidate.options = dataclasses.replace(base, narrow_dim=columns)
        candidate.planned_bytes = small_bytes + columns * column_bytes
    else:
        candidate.obstacle = f"left out: one column of {base.embedding_dim} takes more"
    return candidate
