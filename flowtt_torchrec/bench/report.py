"""Presents benchmark results as a Markdown table, JSON and a plot."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from flowtt_torchrec.bench.measure import Result, Settings
from flowtt_torchrec.bench.offload import OffloadResult
from flowtt_torchrec.bench.step import StepResult
from flowtt_torchrec.ops.lookup import describe_backend

FORMAT_VERSION = 1
HEADER = (
    "| Workload | Lookups | Forward, ms | Dense | Ratio | Train, ms | Dense | Ratio | Peak, MB | Dense peak |\n"
    "|---" + "|--:" * 9 + "|"
)
STEP_HEADER = (
    "| Whole step, ms | TT, graphed | Dense, graphed | TT, stock pipeline | Dense, stock pipeline |\n|---"
    + "|--:" * 4
    + "|"
)
OFFLOAD_HEADER = "| Training step | TT, ms | Dense in host memory | Ratio |\n|---|--:|--:|--:|"


def table_row(result: Result) -> str:
    tt, dense = result.tt, result.dense
    cells = [result.workload, f"{result.lookups:,}"]
    for step in "forward_ms", "train_ms":
        own, other = getattr(tt, step), dense and getattr(dense, step)
        cells += [f"{own:.2f}", *([f"{other:.2f}", f"{own / other:.2f}"] if other else ["", ""])]
    for each in tt, dense:
        peak = f"{each.forward_peak_mb:,.0f} / {each.train_peak_mb:,.0f}" if each and each.train_peak_mb else ""
        cells.append(peak + (f" (rows / {each.row_divisor})" if each and each.row_divisor > 1 else ""))
    return f"| {' | '.join(cells)} |"


def step_row(result: StepResult) -> str:
    times = result.tt_graph_ms, result.dense_graph_ms, result.tt_ms, result.dense_ms
    cells = ["" if time is None else f"{time:.2f}" for time in times]
    model = result.model
    if result.dense_ms is not None and result.row_divisor > 1:
        model += f" (dense rows / {result.row_divisor})"
    return f"| {model} | {' | '.join(cells)} |"


def offload_row(result: OffloadResult) -> str:
    rival = f"{result.offload_ms:.2f}"
    if result.row_divisor > 1:
        rival += f" (rows / {result.row_divisor})"
    return f"| {result.workload} | {result.tt_ms:.2f} | {rival} | {result.tt_ms / result.offload_ms:.2f} |"


def write_json(
    results: Sequence[Result],
    offloads: Sequence[OffloadResult],
    steps: Sequence[StepResult],
    settings: Settings,
    path: Path,
) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "backend": describe_backend(settings.device),
        "torch": torch.__version__,
        "settings": {**vars(settings), "device": str(settings.device)},
        "results": [dataclasses.asdict(result) for result in results],
        "offloads": [dataclasses.asdict(offload) for offload in offloads],
        "steps": [dataclasses.asdict(step) for step in steps],
    }
    path.write_text(json.dumps(record, indent=2) + "\n")


def write_plot(results: Sequence[Result], path: Path) -> None:
    # Importing matplotlib takes longer than most other commands run.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.6 + 0.55 * len(results)), layout="constrained")
    for axes, step in zip(figure.subplots(1, 2, sharey=True), ("forward", "train"), strict=True):
        for shift, label, side in (-0.2, "TT", "tt"), (0.2, "Dense FBGEMM", "dense"):
            measured = {row + shift: each for row, result in enumerate(results) if (each := getattr(result, side))}
            bars = axes.barh(
                list(measured), [getattr(each, f"{step}_ms") for each in measured.values()], 0.4, label=label
            )
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set_xlabel(f"{step}, ms")
        axes.margins(x=0.15)
        axes.set_yticks(range(len(results)), [result.workload for result in results], parse_math=False)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=120)
