"""Prints the tables of docs/serving.md and draws its plot. It needs a GPU with 80 GB.

python -m benchmarks.serving [int8] [budgets] [options] [host] [shift] --output runs/serving
"""

import argparse
from pathlib import Path

import torch

from benchmarks.serving import experiments

NAMES = ("int8", "budgets", "options", "host", "shift")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="experiments to run; all by default")
    parser.add_argument("--output", type=Path, default=Path("runs/serving"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no experiment {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in arguments.names or NAMES:
        print(f"\n{getattr(experiments, name).__doc__}")
        with torch.no_grad():
            getattr(experiments, name)(arguments.output)


if __name__ == "__main__":
    main()
