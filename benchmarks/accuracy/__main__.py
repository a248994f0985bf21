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
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record
from flowtt_torchrec.tt.init import INITS

FORMAT_VERSION = 1
# Each method's rates of the tables and of the MLPs, chosen under `--validate` on Amazon CDs.
RATES = {
    "dense": (0.05, 0.02),
    "tt": (0.2, 0.02),
    "tt-ordered": (0.1, 0.02),
    "qr": (0.4, 0.02),
    "qr-ordered": (0.1, 0.02),
    "hashing": (0.4, 0.1),
    "hashing-ordered": (0.2, 0.02),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+", help="logs, or folders whose .gz files are logs")
    parser.add_argument("--output", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--methods", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--ratios", type=float, nargs="+", default=[30.0], help="how many times smaller than dense")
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
        rates, mlp_rates = arguments.rates or RATES[name][:1], arguments.mlp_rates or RATES[name][1:]
        for rate, mlp_rate, init in itertools.product(rates, mlp_rates, arguments.inits):
            size, init = 30.0 if method == "dense" else ratio, init if method == "tt" else None
            runs.add(Run(log, arguments.validate, size, order, seed, method, rate, mlp_rate, init))
    return sorted(runs)


def main() -> None:
    arguments = parse_arguments()
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    folder = arguments.output / ("validation" if arguments.validate else "test")
    folder.mkdir(parents=True, exist_ok=True)
    for run in plan(arguments):
        fields = run._asdict() | {"data": run.data.name}
        name = ",".join(
            f"{key}={value}" for key, value in fields.items() if key != "validate" and value not in (None, "")
        )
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
