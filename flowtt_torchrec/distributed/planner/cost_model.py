"""Kernel time as a sum of terms, each a count of some kind of work times a fitted coefficient."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowtt_torchrec.distributed.planner.work import Work
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.ops.cuda.family import sparse_cost_in_cells
from flowtt_torchrec.ops.table import CELL_BITS
from flowtt_torchrec.tt.shape import TTShape

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("cost_model.json")

Terms = Mapping[str, float]


def lookup_terms(work: Work) -> Terms:
    """What a shard's lookups cost."""
    (q1, q2, q3), (r1, r2) = work.shape.reduced.q, work.shape.reduced.ranks
    return {
        "lookups": work.lookups,
        "lookup_elements": work.lookups * work.width,
        "output_elements": work.bags * work.width,
        "unique_rows": work.unique_rows,
        "row_products": work.unique_rows * q1 * q2 * q3 * r2,
        "prefixes": work.prefixes,
        "prefix_products": work.prefixes * q1 * r1 * q2 * r2,
        "scanned_rows": min(work.shape.rows, CELL_BITS * sparse_cost_in_cells(work.lookups)),
    }


def table_terms(shape: TTShape) -> Terms:
    """What a table costs each rank that holds it."""
    return {"tables": 1, "core_elements": shape.numel}


def call_terms(shapes: Iterable[TTShape]) -> Terms:
    """What a call costs however small it is. Tables with the same column factors and ranks share their launches."""
    return {"calls": 1, "classes": len({(shape.q, shape.ranks) for shape in shapes})}


def all_terms(works: Sequence[Work]) -> Terms:
    total = dict(call_terms(work.shape for work in works))
    for work in works:
        for name, count in (*lookup_terms(work).items(), *table_terms(work.shape).items()):
            total[name] = total.get(name, 0) + count
    return total


@dataclass(frozen=True)
class CostModel:
    """Milliseconds per unit of each term, for a forward call and for a training step with its update.

    `device` names what they were measured on, and is None for coefficients that were not measured.
    """

    device: str | None
    forward: Terms
    train: Terms

    def forward_ms(self, terms: Terms) -> float:
        return sum(self.forward[name] * count for name, count in terms.items())

    def train_ms(self, terms: Terms) -> float:
        return sum(self.train[name] * count for name, count in terms.items())

    def to_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "device": self.device, "forward": self.forward, "train": self.train}

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> "CostModel":
        path = Path(path or SHIPPED)
        names = all_terms([Work.expected(TTShape.choose(1, 1, 1), 1, 1, 0)])
        try:
            stored = json.loads(path.read_text())
            if stored["version"] != FORMAT_VERSION:
                raise ValueError(f"it has format version {stored['version']}, and this release reads {FORMAT_VERSION}")
            forward, train = ({name: float(stored[mode][name]) for name in names} for mode in ("forward", "train"))
            if not all(0 <= value < math.inf for value in (*forward.values(), *train.values())):
                raise ValueError("its coefficients must be finite and not negative")
            return cls(stored["device"], forward, train)
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{path} is not a usable cost model: {cause}") from error


def fit(samples: Sequence[Terms], milliseconds: Sequence[float]) -> Terms:
    """The coefficients, none negative, with the least squared relative error."""
    # Only calibration needs it, and it would slow down every import of the package.
    from scipy.optimize import nnls

    names = list(samples[0])
    counts = np.array([[sample[name] for name in names] for sample in samples]) / np.array(milliseconds)[:, None]
    scale = np.linalg.norm(counts, axis=0).clip(min=1e-300)
    best, _ = nnls(counts / scale, np.ones(len(samples)))
    return dict(zip(names, (best / scale).tolist(), strict=True))
