"""`flowtt calibrate`."""

import json
from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from flowtt_torchrec.bench import calibration
from flowtt_torchrec.bench.workloads import WORKLOADS
from flowtt_torchrec.errors import InputError

# Reported as a second check. They need no kernels beyond those that the fit compiles.
BENCHMARKS = ("kaggle", "mlperf", "meta-40")
DEFAULT_SECONDS = 12
GPU_MAX_LOOKUPS, CPU_MAX_LOOKUPS = 20_000_000, 20_000


def calibrate(
    output: Annotated[Path, Option(help="The JSON file to write, for make_planner and flowtt plan.")],
    seconds: Annotated[float, Option(min=0, help="How long to measure, not counting compilation.")] = DEFAULT_SECONDS,
    cpu: Annotated[bool, Option("--cpu", help="Measure the CPU backend instead of the GPU.")] = False,
    max_lookups: Annotated[
        int | None, Option(min=1000, help="Ids in the largest batch: 20 million on a GPU, 20,000 on the CPU.")
    ] = None,
) -> None:
    """Fit the planner's cost model to kernel times measured on this machine."""
    if not cpu and not torch.cuda.is_available():
        raise InputError("there is no GPU to measure; pass --cpu to measure the CPU backend")
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"--output {output} must be a file in a folder that exists")
    device = torch.device("cpu" if cpu else "cuda")
    samples = list(calibration.measure(device, seconds, max_lookups or (CPU_MAX_LOOKUPS if cpu else GPU_MAX_LOOKUPS)))
    benchmarks = {name: calibration.measure_benchmark(WORKLOADS[name], device) for name in (() if cpu else BENCHMARKS)}
    summary = calibration.summarize(samples, benchmarks, "CPU" if cpu else torch.cuda.get_device_name(device))
    output.write_text(json.dumps(summary) + "\n")
    errors = summary["held_out_median_error"]
    print(f"Fitted to {summary['fitted_workloads']} workloads on {summary['device']} and written to {output}.")
    print(
        f"Median error on {summary['held_out_workloads']} other workloads: "
        f"{errors['forward']:.1%} forward, {errors['train']:.1%} training."
    )
    for name, errors in summary["benchmark_errors"].items():
        counted = summary["counted_benchmark_errors"][name]
        print(
            f"Error on {name}: {errors['forward']:+.1%} forward, {errors['train']:+.1%} training; "
            f"{counted['forward']:+.1%} and {counted['train']:+.1%} with its unique rows counted."
        )
