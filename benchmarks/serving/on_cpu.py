"""Times meta-40 on the CPU, in the eager module and in a portable trace, for docs/deploying.md.

python -m benchmarks.serving.on_cpu
"""

import functools
import re
from pathlib import Path

import torch

from benchmarks.markdown import print_header, print_row
from benchmarks.serving.deploying import Flat
from benchmarks.serving.experiments import META, resized
from flowtt_torchrec import portable
from flowtt_torchrec.bench import reference
from flowtt_torchrec.bench.subjects import TTSubject
from flowtt_torchrec.timing import median_ms

CPU, REPEATS = torch.device("cpu"), 3


def peak_mb() -> float:
    """The most that the process has held since the last call."""
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    Path("/proc/self/clear_refs").write_text("5")
    return int(kilobytes) * 1024 / 1e6


@torch.no_grad()
def main() -> None:
    subject = TTSubject(META.tables, CPU, "sgd", False)
    keys, drawn = list(subject.module.embedding_bags), (each.batch(0, "cpu") for each in (resized("meta-40", 8), META))
    small, timed = ((inputs.ids, inputs.lengths, inputs.offsets) for inputs in map(subject.adapt, drawn))
    eager = Flat(subject.module, keys)
    traced = torch.jit.trace(Flat(portable(subject.module), keys), small, check_trace=False)
    print_header("Form", f"Median on {torch.get_num_threads()} threads, ms", "Peak beside the parameters, MB")
    for name, form in ("Eager", eager), ("Portable", traced):
        peak_mb()
        before = peak_mb()
        print_row(name, round(median_ms([functools.partial(form, *timed)], CPU, REPEATS)), round(peak_mb() - before))
    reference.check("the portable output", traced(*timed), eager(*timed).double())


if __name__ == "__main__":
    main()
