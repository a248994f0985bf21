"""Turns a comparison's scores into a recommendation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.filesize import decimal

from flowtt_torchrec.dlrm.compare.candidates import Candidate
from flowtt_torchrec.dlrm.model import compress_arguments
from flowtt_torchrec.dlrm.options import AUTO, Embedding


class Advice(NamedTuple):
    reasons: list[str]
    # None if no compressed candidate could run.
    choice: Candidate | None = None
    call: str | None = None


def advise(candidates: Sequence[Candidate], tolerance: float) -> Advice:
    """Choose the highest ratio that loses at most `tolerance` in AUC to dense tables, or else to the best ratio."""
    scored = {candidate.options.embedding: candidate for candidate in candidates if candidate.runs}
    dense, without = scored.get(Embedding.dense), scored.get(Embedding.none)
    if not (compressed := [candidate for candidate in candidates if candidate.runs and candidate.is_compressed]):
        return Advice(["No compressed model could be trained, so keep the tables dense or try lower --ratios."])
    best = max(compressed, key=lambda candidate: candidate.auc)
    keeps_up = dense is not None and dense.auc - best.auc <= tolerance
    reference = dense if dense and keeps_up else best
    good = [candidate for candidate in compressed if reference.auc - candidate.auc <= tolerance]
    choice = max(good, key=lambda candidate: (candidate.ratio, candidate.auc))

    reasons, top = [], dense if dense and dense.auc > best.auc else best
    stake = top.auc - without.auc if without else 0
    matter = without is not None and stake > max(tolerance, _noise(top, without))
    if matter:
        reasons.append(f"The large tables are worth {stake:.4f} of AUC.")
    elif without:
        reasons.append(
            f"The large tables add no AUC that these runs can measure ({stake:+.4f}), so this data cannot show what "
            "compression costs. With more rows they may matter; if they do not, the model can do without them."
        )
    described = f"{choice.label} ({decimal(choice.bytes)})"
    if dense is None:
        reasons.append("Dense tables did not fit, so what compression costs against them is not known.")
        reasons.append(f"{described} is the highest ratio within {tolerance:g} of the best compressed AUC.")
    elif keeps_up:
        reasons.append(f"{described} is the highest ratio that loses at most {tolerance:g} of AUC to dense tables.")
    else:
        reasons.append(
            f"Every ratio loses more than {tolerance:g} of AUC. Keep the tables dense if you can afford them."
        )
        reasons.append(f"If not, take {described}, which loses {dense.auc - choice.auc:.4f}.")
        if matter and without:
            reasons[-1] += f" It keeps {max(choice.auc - without.auc, 0) / stake:.0%} of the large tables' worth."
    if choice.deviation is None:
        reasons.append("One seed shows no spread, so these differences may be chance.")
    elif (noise := _noise(choice, dense or best)) > tolerance:
        reasons.append(f"Differences under {noise:.4f} may be chance; more --seeds would narrow that.")
    if choice.options.has_interactions and choice.options.order:
        settings = f"(..., group_size={size})" if (size := choice.options.group_size) else ""
        reasons.append(f"These runs renumbered the ids with order_from_interactions{settings}; do the same with yours.")
    return Advice(reasons, choice, _call(choice))


def _noise(first: Candidate, second: Candidate) -> float:
    """Twice the standard error of the difference of their mean AUCs."""
    return 2 * math.sqrt(sum((each.deviation or 0) ** 2 / len(each.runs) for each in (first, second)))


def _call(choice: Candidate) -> str:
    arguments = compress_arguments(choice.options)
    # A log's ratio is that of each large table, and `compress` takes that of all tables together.
    if choice.options.has_interactions and choice.options.tt_ranks == AUTO:
        arguments["ratio"] = math.floor(10 * choice.runs[0]["dense_bytes"] / choice.bytes) / 10
    shown = (
        f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}" for name, value in arguments.items()
    )
    return f"model = compress(model, {', '.join(shown)})"
