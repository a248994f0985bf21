"""Turns a comparison's scores into a recommendation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rich.filesize import decimal

from flowtt_torchrec.dlrm.compare.candidates import Candidate, Kind


class Advice(NamedTuple):
    reasons: list[str]
    # None if no compressed candidate could run.
    choice: Candidate | None = None
    call: str | None = None


def advise(candidates: Sequence[Candidate], tolerance: float) -> Advice:
    """Choose the highest ratio that loses at most `tolerance` in AUC to dense tables, or else to the best ratio."""
    scored = [candidate for candidate in candidates if candidate.runs]
    dense = next((candidate for candidate in scored if candidate.kind == Kind.dense), None)
    compressed = [candidate for candidate in scored if candidate.kind == Kind.tt]
    if not compressed:
        return Advice(["No compressed model could be trained, so keep the tables dense or try lower --ratios."])
    best = max(compressed, key=lambda candidate: candidate.auc)
    keeps_up = dense is not None and dense.auc - best.auc <= tolerance
    reference = dense if dense and keeps_up else best
    good = [candidate for candidate in compressed if reference.auc - candidate.auc <= tolerance]
    choice = max(good, key=lambda candidate: (candidate.ratio, candidate.auc))

    reasons = []
    top = dense if dense and dense.auc > best.auc else best
    floor = choice.floor if choice.floor and choice.floor.runs else None
    stake = top.auc - floor.auc if floor else 0
    matter = floor is not None and stake > max(tolerance, _noise(top, floor))
    if matter:
        reasons.append(f"The large tables are worth {stake:.4f} of AUC.")
    elif floor:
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
        if matter and floor:
            reasons[-1] += f" It keeps {max(choice.auc - floor.auc, 0) / stake:.0%} of the large tables' worth."
    if dense and dense.recall is not None and choice.recall is not None:
        name = choice.recall_name.capitalize()
        reasons.append(f"Its {name} is {choice.recall:.4f}, and that of dense tables {dense.recall:.4f}.")
    return Advice(reasons + _caveats(choice, dense or best, tolerance), choice, _call(choice))


def _caveats(choice: Candidate, reference: Candidate, tolerance: float) -> list[str]:
    caveats = []
    for rival in choice.rivals:
        if rival.runs and rival.auc - choice.auc > max(tolerance, _noise(rival, choice)):
            caveats.append(f"{rival.label} scores {rival.auc - choice.auc:.4f} more than TT in no more bytes.")
    noise = _noise(choice, reference)
    if choice.deviation is None:
        caveats.append("One seed shows no spread, so these differences may be chance.")
    elif noise > tolerance:
        caveats.append(f"Differences under {noise:.4f} may be chance; more --seeds would narrow that.")
    if choice.bytes != choice.planned_bytes:
        caveats.append("Its runs began under other defaults, so the call now gives other tables. Pass --overwrite.")
    if choice.options.group_size:
        caveats.append("These runs renumbered the ids with order_from_interactions; do the same with yours.")
    return caveats


def _noise(first: Candidate, second: Candidate) -> float:
    """Twice the standard error of the difference of their mean AUCs."""
    return 2 * math.sqrt(sum((each.deviation or 0) ** 2 / len(each.runs) for each in (first, second)))


def _call(choice: Candidate) -> str:
    shown = (f"{name}={value!r}".removesuffix(".0") for name, value in choice.arguments.items())
    return f"model = compress(model, {', '.join(shown)})"
