"""One cell of the results: a kind of table at one size on one task, tuned and then tested. Each run is kept."""

import argparse
import functools
import math
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.accuracy.tables import METHODS, bytes_of
from flowtt_torchrec.records import read_record, write_record

FORMAT_VERSION = 4


class Cell(NamedTuple):
    task: Any
    method: str
    ratio: float

    @classmethod
    def of(cls, task: Any, method: str, ratio: float) -> "Cell":
        return cls(task, method, 1.0 if method == "dense" else ratio)


@functools.cache
def load(task: Any, folder: Path, validate: bool, output: Path) -> Any:
    return task(folder, validate, torch.device("cuda" if torch.cuda.is_available() else "cpu"), output)


def score(cell: Cell, rate: float, seed: int, validate: bool, arguments: argparse.Namespace) -> float | None:
    """That of one training; None where the method cannot be that small."""
    split = "validation" if validate else "test"
    name = f"{cell.task.name},{split},{cell.method},ratio={cell.ratio:g},rate={rate:g},seed={seed}"
    path = arguments.output / f"{name}.json"
    if not path.exists():
        task = load(cell.task, getattr(arguments, cell.task.name), validate, arguments.output)
        method = METHODS[cell.method]
        needs = task.needs(method, cell.ratio)
        started = time.monotonic()
        torch.manual_seed(seed)
        tables = list(map(method.make, needs))
        result: dict[str, Any] = {"score": None}
        if all(tables):
            result["score"] = task.train(method, nn.ModuleList(tables).to(task.device), rate)
            result |= {"bytes": sum(map(bytes_of, tables)), "device": task.device.type}
            print(f"{name}: {result['score']:.4f} after {time.monotonic() - started:.0f} s", flush=True)
        write_record(path, FORMAT_VERSION, result)
    return read_record(path, FORMAT_VERSION)["score"]


def summary(cell: Cell, arguments: argparse.Namespace) -> str:
    """The mean and deviation of the test scores, at the rate that validates best."""

    def validated(rate: float) -> float:
        found = score(cell, rate, 0, True, arguments)
        return found if found and math.isfinite(found) else 0

    rates = arguments.rates or cell.task.rates
    rate = max(rates, key=validated) if len(rates) > 1 else rates[0]
    tests = [score(cell, rate, seed, False, arguments) for seed in range(arguments.seeds)]
    if None in tests:
        return "Cannot be that small"
    spread = f" ± {statistics.stdev(tests):.4f}" if len(tests) > 1 else ""
    return f"{statistics.mean(tests):.4f}{spread} at {rate:g}"
