"""The comparison's tables and plot."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

Result = dict[str, Any]
NAMES = {"dense": "Dense", "tt": "TT", "qr": "Quotient-remainder", "hashing": "Hashing"}
STYLES = {"": {"ls": ":", "fillstyle": "none"}, "ordered": {}}


def _label(result: Result) -> str:
    return ", ".join(
        filter(None, [NAMES[result["method"]], result["order"], result["one_user_row"] and "one user row"])
    )


def _grouped(results: list[Result], key: Callable[[Result], Any]) -> dict[Any, list[Result]]:
    groups = defaultdict(list)
    for result in sorted(
        results, key=lambda r: (r["data"], list(NAMES).index(r["method"]), r["order"], r["ratio"], r["rate"])
    ):
        groups[key(result)].append(result)
    return groups


def _mean(runs: list[Result]) -> float:
    return statistics.mean(run["auc"] for run in runs)


def tables(results: list[Result]) -> str:
    """Markdown: the AUC of each setting, then the traces of the TT runs."""
    lines = ["| Data | Scored on | Tables | Rates | Bytes | AUC by seed | Mean |", "|---" * 7 + "|"]
    for runs in _grouped(
        results, lambda r: (r["data"], r["validate"], _label(r), r["bytes"], r["rate"], r["mlp_rate"], r["init"])
    ).values():
        first, by_seed = runs[0], " ".join(f"{run['auc']:.4f}" for run in sorted(runs, key=lambda run: run["seed"]))
        cells = (first["data"], "validation" if first["validate"] else "test", f"{_label(first)} {first['init'] or ''}")
        rates = f"{first['rate']}, {first['mlp_rate']}"
        lines.append(f"| {' | '.join(cells)} | {rates} | {first['bytes']:,} | {by_seed} | {_mean(runs):.4f} |")
    lines += ["", "| Data | Tables | Ratio | Lookups | Unique ids | Ids a prefix group | Backend |", "|---" * 7 + "|"]
    traced = [result for result in results if result.get("trace")]
    for (data, label, ratio), (first, *_) in _grouped(traced, lambda r: (r["data"], _label(r), r["ratio"])).items():
        numbers = "{lookups:,.0f} | {unique_ratio:.1%} | {group_size:.1f}".format(**first["trace"])
        lines.append(f"| {data} | {label} | {ratio:g} | {numbers} | {first['backend']} |")
    return "\n".join(lines)


def plot(results: list[Result], path: Path) -> None:
    """Mean AUC against bytes, a panel for each data set."""
    by_data = _grouped(results, lambda result: result["data"])
    figure = Figure(figsize=(3.6 * len(by_data) + 2.4, 3.8), layout="constrained")
    handles = {}
    for axes, (data, of_data) in zip(figure.subplots(1, len(by_data), squeeze=False)[0], by_data.items(), strict=True):
        for label, of_label in _grouped(of_data, _label).items():
            points = sorted((size, _mean(runs)) for size, runs in _grouped(of_label, lambda r: r["bytes"]).items())
            method = list(NAMES).index(of_label[0]["method"])
            style = STYLES[of_label[0]["order"]]
            (handles[label],) = axes.plot(
                *zip(*points, strict=True), color=f"C{method}", marker="so^v"[method], **style
            )
        axes.set(title=data.replace("$", r"\$"), xscale="log", xlabel="Bytes of the tables", ylabel="AUC")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.minorticks_off()
        axes.title.set_fontsize(9)
        axes.grid(alpha=0.3)
    figure.legend(handles.values(), handles.keys(), loc="outside right center")
    figure.savefig(path, dpi=90)
