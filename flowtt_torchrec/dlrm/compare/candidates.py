"""The ways of storing the tables that a comparison tries, and what each scored."""

import dataclasses
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from flowtt_torchrec.dlrm.options import AUTO, Embedding, Options


@dataclass
class Candidate:
    # It names the runs' folders, so it says all that sets the candidate apart.
    key: str
    label: str
    options: Options
    # For each seed that has run: auc, logloss, bytes, dense_bytes and samples_per_second.
    runs: list[dict[str, Any]] = field(default_factory=list)
    # Why it cannot run.
    obstacle: str | None = None

    @property
    def is_compressed(self) -> bool:
        return self.options.embedding == Embedding.tt

    def values(self, name: str) -> list[float]:
        return [run[name] for run in self.runs if run[name] is not None]

    @property
    def auc(self) -> float:
        return statistics.mean(self.values("auc"))

    @property
    def deviation(self) -> float | None:
        """Of one seed's AUC."""
        return statistics.stdev(self.values("auc")) if len(self.runs) > 1 else None

    @property
    def bytes(self) -> int:
        return int(self.runs[0]["bytes"])

    @property
    def speed(self) -> float | None:
        return statistics.median(speeds) if (speeds := self.values("samples_per_second")) else None

    @property
    def ratio(self) -> float:
        """The one that was asked for, or else the one that its ranks give."""
        return self.options.tt_ratio if self.options.tt_ranks == AUTO else self.runs[0]["dense_bytes"] / self.bytes


def choose_candidates(
    base: Options, table_rows: Sequence[int], ratios: Sequence[float], hot_share: float, given: Collection[str]
) -> list[Candidate]:
    """Dense tables, the model without its large ones, and each ratio without and with hot rows."""

    def candidate(key: str, label: str, embedding: Embedding, ratio: float | None = None, **more: Any) -> Candidate:
        if ratio and "min_rows" not in given:
            more["min_rows"] = _least_large(table_rows, ratio, base.min_rows)
        if embedding == Embedding.tt and ratio:
            more |= {"tt_ranks": AUTO, "tt_ratio": ratio}
        options = dataclasses.replace(base, embedding=embedding, **more)
        return Candidate(key if embedding == Embedding.dense else f"{key}-from{options.min_rows}", label, options)

    found = [
        candidate("dense", "Dense", Embedding.dense),
        candidate("none", "No large tables", Embedding.none, min(ratios) if max(table_rows) < base.min_rows else None),
    ]
    for ratio in sorted(set(ratios)):
        found.append(candidate(f"tt-{ratio:g}x", f"TT, {ratio:g}x", Embedding.tt, ratio))
        if hot_share:
            key, label = f"hot{hot_share:g}-{ratio:g}x", f"TT + hot rows, {ratio:g}x"
            found.append(candidate(key, label, Embedding.tt, ratio, hot_share=hot_share))
    if "tt_ranks" in given and base.tt_ranks != AUTO:
        ranks = ",".join(map(str, base.sizes("tt_ranks", (1, 2))))
        found.append(candidate(f"tt-rank{ranks}", f"TT, rank {ranks}", Embedding.tt))
    return found


def _least_large(table_rows: Sequence[int], ratio: float, most: int) -> int:
    """The highest `min_rows` under which the tables that stay dense take at most half of what `ratio` allows."""
    limits = (most, *(rows for rows in table_rows if rows < most))
    return max(
        limit for limit in limits if 2 * ratio * sum(rows for rows in table_rows if rows < limit) <= sum(table_rows)
    )
