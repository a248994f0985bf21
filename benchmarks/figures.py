"""Measures the GPU figures of the docs, and writes them there. It needs a GPU with 80 GB.

    python -m benchmarks.figures [NAME...]

A page marks each figure's place with the lines `<!-- figure: NAME -->` and `<!-- end -->`. Each page is written as
soon as its figure is measured, so a run that is cut short keeps what it has.
"""

import argparse
import contextlib
import functools
import io
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import ablations, embeddings, headline, hot_rows, stages, sweeps, trainer
from benchmarks.serving import __main__ as serving
from flowtt_torchrec.timing import release_memory

ROOT = Path(__file__).resolve().parent.parent


def _serving(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        serving.NAMES[name](Path(folder))


# Each prints one figure as Markdown.
FIGURES: dict[str, Callable[[], None]] = {
    "workloads": headline.workloads,
    "sweeps": sweeps.main,
    "hot-rows": hot_rows.main,
    "headline": headline.for_readme,
    "whole-steps": headline.whole_steps,
    "trainer": trainer.main,
    "embeddings": embeddings.print_figures,
    "cost-model": headline.refit_cost_model,
    "ablations": ablations.mechanisms,
    "one-hot": ablations.one_hot,
    **{name: functools.partial(_serving, name) for name in serving.NAMES},
    # Once the profiler has run, every launch takes the host longer. So this comes last.
    "stages": stages.main,
}


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def with_figure(page: str, name: str, figure: str) -> str:
    """The text of a page, with `figure` in the place that it marks for `name`, if it has one."""
    place = rf"(<!-- figure: {re.escape(name)} -->\n).*?(<!-- end -->)"
    return re.sub(place, lambda found: found[1] + figure + found[2], page, flags=re.DOTALL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(FIGURES)}; all by default")
    names = parser.parse_args().names or list(FIGURES)
    for name in set(names) - set(FIGURES):
        parser.error(f"there is no figure {name!r}; choose from {', '.join(FIGURES)}")
    for name in names:
        started = time.monotonic()
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            FIGURES[name]()
        release_memory()
        figure = printed.getvalue()
        print(f"{name}, in {time.monotonic() - started:.0f} s:\n{figure}", flush=True)
        for page in pages():
            page.write_text(with_figure(page.read_text(), name, figure))


if __name__ == "__main__":
    main()
