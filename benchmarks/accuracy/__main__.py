"""Tune each kind of table on validation data, test it over several seeds, and print the tables of docs/accuracy.md.

    python -m benchmarks.accuracy --gowalla FOLDER --globo FOLDER --output runs/accuracy

Every method tries the same learning rates, with seed 0. It uses a GPU if there is one. Each finished run is kept in
OUTPUT and is not repeated, so several commands can fill one folder.
"""

import argparse
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.accuracy.cells import Cell, summary
from benchmarks.accuracy.tables import METHODS
from benchmarks.accuracy.tasks import Retrieval, Stream
from benchmarks.markdown import print_header, print_row

TASKS = (Retrieval, Stream)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for task in TASKS:
        parser.add_argument(f"--{task.name}", type=Path, metavar="FOLDER")
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--ratios", type=float, nargs="+", help="how many times smaller; by default each task's own")
    parser.add_argument("--rates", type=float, nargs="+", help="in place of each task's own; one is not validated")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="processes, which share the GPU")
    arguments = parser.parse_args()
    if not any(getattr(arguments, task.name) for task in TASKS):
        parser.error("give the folder of at least one task")
    return arguments


def lines_of(task: Any, arguments: argparse.Namespace) -> dict[str, list[Cell]]:
    methods = [name for name in arguments.methods if task.has_order or not METHODS[name].needs_order]
    return {name: [Cell.of(task, name, ratio) for ratio in arguments.ratios or task.ratios] for name in methods}


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    tables = {task: lines_of(task, arguments) for task in TASKS if getattr(arguments, task.name)}
    # Method by method, so that a run that is cut short has finished the first ones.
    cells = [cell for name in arguments.methods for lines in tables.values() for cell in lines.get(name, ())]
    if arguments.jobs > 1:
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(functools.partial(summary, arguments=arguments), dict.fromkeys(cells)))
    summaries = {cell: summary(cell, arguments) for cell in cells}
    for task, lines in tables.items():
        print()
        sizes = (f"{ratio:g} times smaller" for ratio in arguments.ratios or task.ratios)
        print_header(f"{task.name.title()}, {task.measure}", *sizes)
        for name, line in lines.items():
            print_row(METHODS[name].label, *map(summaries.get, line))


if __name__ == "__main__":
    main()
