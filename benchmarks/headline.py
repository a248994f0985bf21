"""The figures that `flowtt bench` and `flowtt calibrate` measure, as the docs give them."""

import json

import torch

from benchmarks import hot_rows
from benchmarks.markdown import print_header, print_row
from flowtt_torchrec.bench import calibration, report
from flowtt_torchrec.bench.measure import Settings, compare
from flowtt_torchrec.bench.offload import compare_offload
from flowtt_torchrec.bench.step import MODELS, compare_steps
from flowtt_torchrec.bench.workloads import WORKLOADS
from flowtt_torchrec.commands.calibrate import BENCHMARKS, DEFAULT_SECONDS, GPU_MAX_LOOKUPS
from flowtt_torchrec.distributed.planner import cost_model
from flowtt_torchrec.timing import release_memory

DEVICE = torch.device("cuda", 0)
REPEATS, OFFLOAD_REPEATS = 100, 10
NAMES = "meta-40", "mlperf", "kaggle", "many-small", "serve-788", "seq-128", "seq-256", "seq-512"
IN_README = {"meta-40": "40 tables, 17.9 million lookups", "mlperf": "MLPerf's large tables, 1.4 million lookups"}
README_RATIO = 30


def workloads() -> None:
    print(report.HEADER)
    for name in NAMES:
        print(report.table_row(compare(name, WORKLOADS[name], Settings(DEVICE, REPEATS))))


def for_readme() -> None:
    print_header("Tables", "Dense", "All that training holds", "Step, ms", "Dense on the GPU", "Dense in host memory")
    for name, description in IN_README.items():
        workload = WORKLOADS[name]
        release_memory()
        # The same measurement as that of docs/performance.md, which has no order and lists no kernels.
        own = hot_rows.measure(workload, README_RATIO, False, False)
        release_memory()
        dense_ms = hot_rows.dense_ms(name)
        offloaded = compare_offload(name, workload, Settings(DEVICE, OFFLOAD_REPEATS, "adagrad"))
        sizes = sum(4 * table.rows * table.dim for table in workload.tables), own.peak_bytes
        times = own.step_ms, dense_ms, offloaded.offload_ms
        print_row(description, *(f"{size / 1e9:.1f} GB" for size in sizes), *(f"{time:.2f}" for time in times))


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
