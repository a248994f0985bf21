"""A comparison as a table and as a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from rich.filesize import decimal

from flowtt_torchrec.dlrm.compare.candidates import Candidate, Kind

_COLOURS = {Kind.dense: "0.45", Kind.floor: "0.45", Kind.tt: "C0", Kind.rival: "C1"}


def results_table(candidates: Sequence[Candidate]) -> str:
    """In plain columns, which a narrow terminal or a log file does not cut."""
    scored = [candidate for candidate in candidates if candidate.runs]
    dense = next((candidate for candidate in scored if candidate.kind == Kind.dense), None)
    rows = [["Tables", "Bytes", "AUC", "Spread", "To dense", "Log loss", "Samples/s"]]
    rows += [
        [
            each.label,
            decimal(each.bytes),
            f"{each.auc:.4f}",
            "" if each.deviation is None else f"{each.deviation:.4f}",
            f"{each.auc - dense.auc:+.4f}" if dense and each is not dense else "",
            f"{statistics.mean(each.values('logloss')):.4f}",
            f"{each.speed:,.0f}" if each.speed else "",
        ]
        for each in scored
    ]
    if any(each.recall is not None for each in scored):
        recalls = ["" if each.recall is None else f"{each.recall:.4f}" for each in scored]
        for row, cell in zip(rows, [scored[0].recall_name.capitalize(), *recalls], strict=True):
            row.insert(-2, cell)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows]
    return "\n".join(lines + [f"{each.label:{first}}  {each.obstacle}" for each in candidates if each.obstacle])


def write_plot(candidates: Sequence[Candidate], choice: Candidate | None, path: Path) -> None:
    """A row for each candidate: each seed's AUC and their mean, the tables' bytes, and the speed."""
    scored = [candidate for candidate in candidates if candidate.runs]
    places = range(len(scored))
    colours = [_COLOURS[each.kind] for each in scored]
    figure = Figure(figsize=(11, 1.2 + 0.4 * len(scored)), layout="constrained")
    quality, size, speed = figure.subplots(1, 3, sharey=True, width_ratios=[2, 1, 1])
    for place, each, colour in zip(places, scored, colours, strict=True):
        quality.plot(each.values("auc"), [place] * len(each.runs), "o-", color=colour, alpha=0.4, markersize=4)
        quality.plot(each.auc, place, "D", color=colour)
        if each.kind in (Kind.dense, Kind.floor):
            quality.axvline(each.auc, color=colour, linestyle=":", linewidth=1)
    quality.set_yticks(places, [f"{each.label}{' (recommended)' * (each is choice)}" for each in scored])
    quality.set_xlabel("AUC: each seed, and their mean")
    quality.invert_yaxis()
    bars = size.barh(places, [each.bytes for each in scored], 0.6, color=colours, log=True)
    size.bar_label(bars, [decimal(each.bytes) for each in scored], padding=2, fontsize=8)
    size.set_xlabel("Bytes of the tables")
    bars = speed.barh(places, [each.speed or 0 for each in scored], 0.6, color=colours)
    speed.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
    speed.set_xlabel("Training samples a second")
    for axes in size, speed:
        axes.margins(x=0.4)
    figure.savefig(path, dpi=120)
