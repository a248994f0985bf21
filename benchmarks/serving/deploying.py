"""Each experiment prints one table of docs/deploying.md."""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from benchmarks.markdown import print_header, print_row
from benchmarks.serving.experiments import META, SAMPLES, TIMED, dense_bytes, resized, trained_module
from benchmarks.serving.measure import DEVICE, Caller, Int8, draw, peak_mb, percentiles
from flowtt_torchrec import load_for_inference, portable
from flowtt_torchrec.bench import reference
from flowtt_torchrec.bench.subjects import Inputs, TTSubject

THREADS, REQUESTS_PER_THREAD = 4, 2000


class Flat(nn.Module):
    def __init__(self, bags: nn.Module, keys: list[str]) -> None:
        super().__init__()
        self.bags, self.keys = bags, keys

    def forward(self, ids: Tensor, lengths: Tensor, offsets: Tensor) -> Tensor:
        return self.bags(KeyedJaggedTensor(self.keys, ids, None, lengths, offsets)).values()


def _arguments(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    return inputs.ids, inputs.lengths, inputs.offsets


def graphs(output: Path) -> None:
    """meta-40 in the eager module, in an AOTInductor package with the fused kernels, and in a portable trace."""
    timed, eager = draw(META, TIMED), trained_module(META)
    sample, shapes = _arguments(timed[0]), ({0: torch.export.Dim.DYNAMIC}, None, None)
    program = torch.export.export(Flat(eager.module.eval(), eager.keys), sample, dynamic_shapes=shapes)
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(output / "meta-40.pt2"))
    forms = {
        "AOTInductor": torch._inductor.aoti_load_package(package),
        "Portable": torch.jit.trace(Flat(portable(eager.module), eager.keys), sample, check_trace=False),
    }
    print_header("Form", "P50, ms", "Eager: P50", "Ratio", "Peak beside the parameters, MB")
    for name, form in forms.items():
        call = functools.partial(lambda form, inputs: form(*_arguments(inputs)), form)
        reference.check(name, call(timed[0]), eager(timed[0]).double())
        with peak_mb() as peak:
            call(timed[0])
            size = peak()
        own, plain = percentiles([call, eager], timed, 40)
        print_row(name, own[0], plain[0], f"{own[0] / plain[0]:.2f}", round(size))


def loading(output: Path) -> None:
    """A frozen meta-40, saved and then loaded in a new process."""
    timed = draw(META, TIMED)
    served = trained_module(META).prepared(draw(META, SAMPLES), 0.05 * dense_bytes(META))
    with tempfile.TemporaryDirectory(dir=output) as folder:
        served.module.save(Path(folder, "frozen"))
        torch.save(served(timed[0]), Path(folder, "output.pt"))
        print_header("Process", "Loading, s", "P50, ms", "Same output")
        print_row("Saving", "", percentiles([served], timed, 200)[0, 0], "")
        print(subprocess.check_output([sys.executable, "-m", __name__, folder], text=True), end="")


def _load(folder: Path) -> None:
    model, started = TTSubject(META.tables, torch.device("meta"), "sgd", False).module, time.perf_counter()
    served = Caller(load_for_inference(folder / "frozen", model), list(model.embedding_bags))
    seconds, timed = time.perf_counter() - started, draw(META, TIMED)
    same = torch.equal(served(timed[0]), torch.load(folder / "output.pt"))
    print_row("Loading", seconds, percentiles([served], timed, 200)[0, 0], same)


def streams(output: Path) -> None:
    """Requests a second from four threads on their own streams, each waiting for its answers: kaggle at batch 256."""
    workload = resized("kaggle", 256)
    timed = draw(workload, TIMED)
    served = trained_module(workload).prepared(
        draw(workload, SAMPLES), 0.05 * dense_bytes(workload), concurrency=THREADS
    )
    own_streams = [torch.cuda.Stream() for _ in range(THREADS)]

    def serve(call: Callable[[Inputs], object], stream: torch.cuda.Stream) -> None:
        with torch.no_grad(), torch.cuda.stream(stream):
            for index in range(REQUESTS_PER_THREAD):
                call(timed[index % len(timed)])
                stream.synchronize()

    def rate(call: Callable[[Inputs], object]) -> float:
        torch.cuda.synchronize(DEVICE)
        started = time.perf_counter()
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(functools.partial(serve, call), own_streams))
        return THREADS * REQUESTS_PER_THREAD / (time.perf_counter() - started)

    sides = served, Int8(workload, timed)
    ours, theirs = map(statistics.median, zip(*(list(map(rate, sides)) for _ in range(3)), strict=True))
    print_header("TT", "Int8", "Ratio")
    print_row(round(ours), round(theirs), f"{ours / theirs:.2f}")


if __name__ == "__main__":
    _load(Path(sys.argv[1]))
