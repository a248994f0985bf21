"""Each experiment prints one table of docs/serving.md. Timed requests are never among the samples."""

import dataclasses
import math
import threading
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from benchmarks.markdown import print_header, print_row
from benchmarks.serving.measure import DEVICE, Caller, Int8, draw, latency_ms, peak_mb, percentiles
from flowtt_torchrec.bench.subjects import DenseSubject, TTSubject
from flowtt_torchrec.bench.workloads import WORKLOADS, TableLoad, Workload, zipf_ids
from flowtt_torchrec.data.criteo import KAGGLE_TABLE_ROWS

SAMPLES, TIMED = range(100, 108), range(8)
META, ZIPF_META = WORKLOADS["meta-40"], "meta-40 with Zipf ids"
REQUESTS = [
    ("kaggle", 256),
    ("mlperf", 256),
    ("mlperf", 8192),
    (ZIPF_META, 256),
    (ZIPF_META, 32_768),
    ("meta-40", 32_768),
]


def trained_module(workload: Workload) -> Caller:
    return Caller.of(TTSubject(workload.tables, DEVICE, "sgd", False).module)


def _dense(workload: Workload) -> DenseSubject:
    return DenseSubject(workload.tables, DEVICE, "sgd", False)


def dense_bytes(workload: Workload) -> int:
    return sum(4 * table.rows * table.dim for table in workload.tables)


def resized(name: str, size: int) -> Workload:
    """A workload of `flowtt bench`, or meta-40 with Zipf ids, at another batch size."""
    workload = dataclasses.replace(META, sampler=zipf_ids) if name == ZIPF_META else WORKLOADS[name]
    return dataclasses.replace(workload, batch_size=size)


def int8(output: Path) -> None:
    """5% of fp32 tables' memory, beside the trained module and FBGEMM's int8 inference operator."""
    print_header(
        "Workload",
        "Forms",
        "P50, ms",
        "P99",
        "Int8: P50",
        "P99",
        "Ratio",
        "Trained: P50",
        "Peak, MB",
        "Int8's",
        "Error",
    )
    for name, size in REQUESTS:
        workload = resized(name, size)
        samples, timed = draw(workload, SAMPLES), draw(workload, TIMED)
        trained = trained_module(workload)
        with peak_mb() as peak:
            quantized = Int8(workload, timed)
            torch.cuda.reset_peak_memory_stats()
            quantized(timed[0])
            quantized_peak = peak()
        with peak_mb() as peak:
            served = trained.prepared(samples, 0.05 * dense_bytes(workload))
            percentiles([served], timed, 20)
            served_peak = peak()
        own, other, plain = percentiles([served, quantized, trained], timed, 1000 if size <= 256 else 100)
        cells = (*own, *other, f"{own[0] / other[0]:.2f}", plain[0], round(served_peak), round(quantized_peak))
        print_row(f"{name}, batch {size:,}", served.forms(), *cells, f"{served.error(trained, timed[0]):.0e}")
        del quantized, served


def budgets(output: Path) -> None:
    """meta-40 under rising budgets, and the plot of that."""
    samples, timed, trained = draw(META, SAMPLES), draw(META, TIMED), trained_module(META)
    print_header(
        "Budget, share of dense",
        "Forms",
        "Peak, MB",
        "P50, ms",
        "P99",
        "Predicted P99",
        "Trained: P50",
        "Gain",
        "Error",
    )
    points = []
    for share in 0.026, 0.03, 0.04, 0.05, 0.2, 1.05:
        with peak_mb() as peak:
            served = trained.prepared(samples, share * dense_bytes(META))
            percentiles([served], timed, 20)
            size = peak()
        own, plain = percentiles([served, trained], timed, 400)
        cells = (*own, served.module.placement.p99_ms, plain[0], f"{plain[0] / own[0]:.2f}")
        print_row(f"{share:.1%}", served.forms(), f"{size:,.0f}", *cells, f"{served.error(trained, timed[0]):.0e}")
        points.append((size, own[0]))
        del served
    others = {}
    for name, build in ("Trained TT module", trained_module), ("Dense FBGEMM", _dense):
        with peak_mb() as peak:
            median = percentiles([build(META)], timed, 200)[0, 0]
            others[name] = peak(), median
        print_row(name, "", f"{others[name][0]:,.0f}", median, *[""] * 5)
    _plot(points, others, output / "serving.png")


def _plot(points: list[tuple[float, float]], others: dict[str, tuple[float, float]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*points, strict=True), marker="o", label="prepare_for_inference")
    for (name, point), marker in zip(others.items(), "s^", strict=True):
        axes.plot(*point, marker=marker, ls="", label=name)
    axes.set(xscale="log", xlabel="Peak GPU memory, MB", ylabel="Median latency, ms", ylim=0)
    axes.set_title(f"meta-40 on an {torch.cuda.get_device_name()}", fontsize=10)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def options(output: Path) -> None:
    """meta-40 in 5% of dense's memory, with fewer samples and with 16-bit cores."""
    samples, timed, trained = draw(META, SAMPLES), draw(META, TIMED), trained_module(META)
    print_header(
        "Samples", "Cores", "Forms", "P50, ms", "Predicted P99", "Gain", "Largest core error", "Output's error"
    )
    for count, dtype in (1, torch.float32), (4, torch.float32), (8, torch.float16), (8, torch.bfloat16):
        served = trained.prepared(samples[:count], 0.05 * dense_bytes(META), core_dtype=dtype)
        own, plain = percentiles([served, trained], timed, 100)[:, 0]
        placement, expected = served.module.placement, trained(timed[0])
        errors = (
            max(table.core_error for table in placement.tables.values()),
            (served(timed[0]) - expected).norm() / expected.norm(),
        )
        print_row(
            count,
            dtype,
            served.forms(),
            own,
            placement.p99_ms,
            f"{plain / own:.2f}",
            *(f"{each:.1e}" for each in errors),
        )


def host(output: Path) -> None:
    """All 26 Criteo Kaggle tables, dense at dimension 32, under budgets that they exceed."""
    tables = tuple(TableLoad(rows, 1, (2, 4, 4)) for rows in KAGGLE_TABLE_ROWS)
    configs = [
        EmbeddingBagConfig(table.rows, table.dim, f"t{i}", feature_names=[f"t{i}"]) for i, table in enumerate(tables)
    ]
    trained = Caller.of(EmbeddingBagCollection(configs, device=DEVICE))
    dense = _dense(Workload(tables, 1, zipf_ids))
    print_header("Batch", "Budget, MB", "Forms", "Peak, MB", "P50, ms", "P99", "Predicted P99", "FBGEMM: P50", "Error")
    for size in 256, 8192:
        samples, timed = (draw(Workload(tables, size, zipf_ids), seeds) for seeds in (SAMPLES, range(32)))
        for budget in 250, 2000, 5000:
            with peak_mb() as peak:
                served = trained.prepared(samples, budget * 1e6)
                own, fbgemm = percentiles([served, dense], timed, 500)
                cells = (f"{peak():,.0f}", *own, served.module.placement.p99_ms, fbgemm[0])
            print_row(f"{size:,}", f"{budget:,}", served.forms(), *cells, f"{served.error(trained, timed[0]):.0e}")
            del served


def shift(output: Path) -> None:
    """meta-40 in 5% of dense's memory, before and after every hot id changes. Requests go on during the rebalance."""
    trained, budget = trained_module(META), 0.05 * dense_bytes(META)
    samples, before = draw(META, SAMPLES), draw(META, TIMED)
    traffic, after = (draw(META, seeds, shift=12_345) for seeds in (range(200, 264), TIMED))
    expected = [trained(inputs) for inputs in after]
    sizes = [float(each.norm()) for each in expected]
    print_header("Phase", "Requests", "P50, ms", "P99", "Most")

    def report(phase: str, times: list[float]) -> None:
        print_row(phase, f"{len(times):,}", *np.percentile(times, [50, 99, 100]))

    with peak_mb() as peak:
        served = trained.prepared(samples, budget)
        report("Before the shift", [latency_ms(served, inputs) for inputs in before * 125])
        report("After it", [latency_ms(served, inputs) for inputs in traffic * 40])
        rebalancer, started = threading.Thread(target=served.module.rebalance), time.perf_counter()
        rebalancer.start()
        times, worst, outputs = [], 0.0, []
        while rebalancer.is_alive():
            index = len(times) % len(after)
            times.append(latency_ms(lambda inputs: outputs.append(served(inputs)), after[index]))
            error = float(outputs.pop().sub_(expected[index]).norm()) / sizes[index]
            worst = max(worst, error if math.isfinite(error) else math.inf)
        report(f"During `rebalance()`, {time.perf_counter() - started:.1f} s", times)
        report("After `rebalance()`", [latency_ms(served, inputs) for inputs in after * 125])
        print(
            f"\nLargest error meanwhile: {worst:.0e}. Peak: {peak():,.0f} MB of {budget / 1e6:,.0f}. {served.forms()}"
        )
