"""The figures that `flowtt bench` and `flowtt calibrate` measure, as the docs give them."""

import functools
import json

import torch

from benchmarks.markdown import print_header, print_row
from flowtt_torchrec.bench import calibration, report
from flowtt_torchrec.bench.measure import Result, Settings, compare
from flowtt_torchrec.bench.step import MODELS, compare_steps
from flowtt_torchrec.bench.workloads import WORKLOADS
from flowtt_torchrec.commands.calibrate import BENCHMARKS, DEFAULT_SECONDS, GPU_MAX_LOOKUPS
from flowtt_torchrec.distributed.planner import cost_model

DEVICE = torch.device("cuda", 0)
REPEATS = 100
NAMES = "meta-40", "mlperf", "kaggle", "many-small", "serve-788", "seq-128", "seq-256", "seq-512"
IN_README = {
    "meta-40": "40 tables, 17.9 million lookups",
    "mlperf": "MLPerf's large tables",
    "seq-512": "Sequences from a billion rows of 512",
}


@functools.cache
def _result(name: str) -> Result:
    return compare(name, WORKLOADS[name], Settings(DEVICE, REPEATS))


def workloads() -> None:
    print(report.HEADER)
    for name in NAMES:
        print(report.table_row(_result(name)))


def for_readme() -> None:
    names = "Forward, ms: TT / dense", "Training step, ms: TT / dense", "TT's peak in training", "Dense tables"
    print_header("Workload", *names)
    for name, description in IN_README.items():
        tt, dense = _result(name).tt, _result(name).dense
        dense_gb = sum(4 * table.rows * table.dim for table in WORKLOADS[name].tables) / 1e9
        times = f"{tt.forward_ms:.2f} / {dense.forward_ms:.2f}", f"{tt.train_ms:.2f} / {dense.train_ms:.2f}"
        print_row(description, *times, f"{tt.train_peak_mb / 1e3:.1f} GB", f"{dense_gb:,.0f} GB")


def whole_steps() -> None:
    print(report.STEP_HEADER)
    for name, options in MODELS.items():
        print(report.step_row(compare_steps(name, options, DEVICE, REPEATS, dense=True)))


def refit_cost_model() -> None:
    """Replaces the shipped coefficients, and prints their errors on workloads that they were not fitted to."""
    samples = list(calibration.measure(DEVICE, DEFAULT_SECONDS, GPU_MAX_LOOKUPS))
    benchmarks = {name: calibration.measure_benchmark(WORKLOADS[name], DEVICE) for name in BENCHMARKS}
    summary = calibration.summarize(samples, benchmarks, torch.cuda.get_device_name(DEVICE))
    without_samples = {name: value for name, value in summary.items() if not name.endswith("samples")}
    cost_model.SHIPPED.write_text(json.dumps(without_samples, indent=2) + "\n")

    print_header("Workloads", "Forward", "Training", "With the unique rows counted")
    median = summary["held_out_median_error"]
    print_row(f"{summary['held_out_workloads']} random ones, median", *(f"{each:.1%}" for each in median.values()), "")
    for name, errors in summary["benchmark_errors"].items():
        counted = ", ".join(f"{each:+.0%}" for each in summary["counted_benchmark_errors"][name].values())
        print_row(name, *(f"{each:+.0%}" for each in errors.values()), counted)
