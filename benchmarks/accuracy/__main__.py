"""Train every method on each log, print the AUCs, and plot them against bytes.

    python -m benchmarks.accuracy LOG_OR_FOLDER... --output runs/accuracy

Uses a GPU if there is one. Each finished run is kept in OUTPUT and is not repeated, so several commands can fill one
folder; the tables and the plot cover all that it holds.
"""

import argparse
import itertools
import sys
import time
from pathlib import Path

import torch

from benchmarks.accuracy import report
from benchmarks.accuracy.runs import Run, train
from benchmarks.accuracy.settings import PER_TABLE, TOTAL, Settings
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record
from flowtt_torchrec.tt.init import INITS

FORMAT_VERSION = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+", help="logs, or folders whose .gz files are logs")
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--methods", nargs="+", choices=PER_TABLE, default=list(PER_TABLE))
    parser.add_argument("--ratios", type=float, nargs="+", default=[30.0], help="how many times smaller than dense")
    parser.add_argument("--total", action="store_true", help="hold the tables' total to the ratio, not each table")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--validate", action="store_true", help="score second-to-last items, for tuning")
    parser.add_argument("--rates", type=float, nargs="+", help="table rates to try, in place of the tuned ones")
    parser.add_argument("--mlp-rates", type=float, nargs="+", help="likewise for the MLPs")
    parser.add_argument("--inits", nargs="+", choices=INITS, default=[None], help="tt_init values to try")
    return parser.parse_args()


def plan(arguments: argparse.Namespace) -> list[Run]:
    logs = [log for path in arguments.data for log in (sorted(path.glob("*.gz")) if path.is_dir() else [path])]
    if not logs or len({log.name for log in logs}) < len(logs):
        raise InputError(f"give one or more logs with different names; found {[str(log) for log in logs]}")
    runs = set()
    for log, ratio, seed, name in itertools.product(logs, arguments.ratios, range(arguments.seeds), arguments.methods):
        method, _, order = name.partition("-")
        tuned = (TOTAL if arguments.total else PER_TABLE)[name]
        rates, mlp_rates = arguments.rates or [tuned.rate], arguments.mlp_rates or [tuned.mlp_rate]
        for rate, mlp_rate, init in itertools.product(rates, mlp_rates, arguments.inits):
            size, init = 30.0 if method == "dense" else ratio, init if method == "tt" else None
            settings = tuned._replace(rate=rate, mlp_rate=mlp_rate, init=init)
            runs.add(Run(log, arguments.validate, size, order, seed, method, settings))
    return sorted(runs)


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    folder = arguments.output / ("validation" if arguments.validate else "test")
    folder.mkdir(parents=True, exist_ok=True)
    for run in plan(arguments):
        fields = run._asdict() | {"data": run.data.name} | run.settings._asdict()
        del fields["settings"]
        unsaid = Settings._field_defaults | {"validate": run.validate, "order": ""}
        name = ",".join(f"{key}={value}" for key, value in fields.items() if (key, value) not in unsaid.items())
        if not (folder / f"{name}.json").exists():
            started = time.monotonic()
            results = train(run, device, folder / "tensorboard" / name)
            write_record(folder / f"{name}.json", FORMAT_VERSION, fields | results)
            print(f"{name}: AUC {results['auc']:.4f} after {time.monotonic() - started:.1f} s", flush=True)
    kept = [read_record(path, FORMAT_VERSION) for path in folder.glob("*.json")]
    print(report.tables(kept))
    report.plot(kept, folder / "accuracy.png")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"Error: {error}")
