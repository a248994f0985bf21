"""Prints the tables of docs/serving.md and docs/deploying.md. It needs a GPU with 80 GB.

python -m benchmarks.serving [EXPERIMENT...] --output runs/serving
"""

import argparse
from pathlib import Path

import torch

from benchmarks.serving import deploying, experiments

NAMES = {
    **{name: getattr(experiments, name) for name in ("int8", "budgets", "options", "host", "shift")},
    **{name: getattr(deploying, name) for name in ("graphs", "loading", "streams")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--output", type=Path, default=Path("runs/serving"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no experiment {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in arguments.names or NAMES:
        print(f"\n{NAMES[name].__doc__}")
        with torch.no_grad():
            NAMES[name](arguments.output)


if __name__ == "__main__":
    main()
