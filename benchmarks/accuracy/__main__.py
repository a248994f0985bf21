"""Tune each kind of table on validation data, test it over several seeds, and print the tables of docs/accuracy.md.

    python -m benchmarks.accuracy --gowalla FOLDER --globo FOLDER --output runs/accuracy

Every method tries the same learning rates, with seed 0. It uses a GPU if there is one. Each finished run is kept in
OUTPUT and is not repeated, so several commands can fill one folder.
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.accuracy.tables import METHODS, bytes_of
from benchmarks.accuracy.tasks import Retrieval, Stream
from flowtt_torchrec.records import read_record, write_record

FORMAT_VERSION = 3
TASKS = (Retrieval, Stream)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for task in TASKS:
        parser.add_argument(f"--{task.name}", type=Path, metavar="FOLDER")
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--ratios", type=float, nargs="+", help="how many times smaller; by default each task's two")
    parser.add_argument("--rates", type=float, nargs="+", help="in place of each task's four; one is not validated")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if not any(getattr(arguments, task.name) for task in TASKS):
        parser.error("give the folder of at least one task")
    return arguments


def run(task: Callable[[], Any], name: str, ratio: float, rate: float, seed: int, path: Path) -> dict[str, Any]:
    """The score and the bytes of one training; the score is None where the method cannot be that small."""
    if not path.exists():
        loaded, started = task(), time.monotonic()
        torch.manual_seed(seed)
        result: dict[str, Any] = {"score": None}
        if all(tables := loaded.tables(METHODS[name], ratio)):
            score = loaded.train(METHODS[name], nn.ModuleList(tables).to(device()), rate)
            result = {"score": score, "bytes": sum(map(bytes_of, tables)), "device": device().type}
            print(f"{path.stem}: {score:.4f} after {time.monotonic() - started:.0f} s", flush=True)
        write_record(path, FORMAT_VERSION, result)
    return read_record(path, FORMAT_VERSION)


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compare(kind: Any, arguments: argparse.Namespace) -> list[str]:
    """The lines of one task's table."""
    load = functools.cache(lambda validate: kind(getattr(arguments, kind.name), validate, device()))

    def result(name: str, ratio: float, rate: float, seed: int, validate: bool) -> dict[str, Any]:
        file = f"{kind.name},{'validation' if validate else 'test'},{name},ratio={ratio:g},rate={rate:g},seed={seed}"
        return run(lambda: load(validate), name, ratio, rate, seed, arguments.output / f"{file}.json")

    def cell(name: str, ratio: float) -> str:
        rates = arguments.rates or kind.rates
        scores = [result(name, ratio, rate, 0, True)["score"] if len(rates) > 1 else 0 for rate in rates]
        rate = max(
            zip(scores, rates, strict=True), key=lambda pair: pair[0] if pair[0] and math.isfinite(pair[0]) else 0
        )[1]
        tests = [result(name, ratio, rate, seed, False)["score"] for seed in range(arguments.seeds)]
        if None in tests:
            return "cannot be that small"
        spread = f" ± {statistics.stdev(tests):.4f}" if len(tests) > 1 else ""
        return f"{statistics.mean(tests):.4f}{spread} at {rate:g}"

    ratios = arguments.ratios or kind.ratios
    lines = [f"| {kind.name.title()}, {kind.measure} | {' | '.join(f'{ratio:g} times smaller' for ratio in ratios)} |"]
    lines.append("|---" * (len(ratios) + 1) + "|")
    for name in arguments.methods:
        cells = [cell(name, 1.0 if name == "dense" else ratio) for ratio in ratios]
        lines.append(f"| {METHODS[name].label} | {' | '.join(cells)} |")
    return lines


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    tables = [compare(task, arguments) for task in TASKS if getattr(arguments, task.name)]
    for lines in tables:
        print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
