"""How busy the trainer's loader keeps a GPU: a step's time on batches already there, over its time with the loader.

    python -m benchmarks.loader

The rows are synthetic and memory-mapped, from a file in the page cache. The two sides take turns, and each figure is
a median. Without a GPU, the batches are 64 times smaller and the figures only show that the script runs.
"""

import dataclasses
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torchrec.streamable import Pipelineable

from benchmarks.markdown import print_header
from flowtt_torchrec.bench.step import MODELS
from flowtt_torchrec.data.criteo import ROW
from flowtt_torchrec.data.features import SparseFeatures
from flowtt_torchrec.data.feed import raw_batches
from flowtt_torchrec.data.loader import ClickBatch, Loader
from flowtt_torchrec.data.synthetic import synthetic_clicks
from flowtt_torchrec.dlrm.model import build_model
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.dlrm.parallel import shard
from flowtt_torchrec.dlrm.steps import Stepper
from flowtt_torchrec.dlrm.world import World, joined

DISTINCT_ROWS, COPIES = 65_536, 16
RESIDENT_BATCHES, TURNS, TURN_SECONDS = 8, 7, 0.25
# Each model, with its batch sizes and whether the rows are shuffled.
CASES = {
    "Default DLRM": (Options(batch_size=8192), [(2048, False), (8192, False), (8192, True), (65_536, False)]),
    "MLPerf DCN-v2, multi-hot": (MODELS["mlperf"], [(8192, False)]),
}


class SwitchedStepper(Stepper):
    """The trainer's own steps, on `resident` batches if there are any."""

    resident: list[ClickBatch] | None = None

    def _batches(self, loader: Loader, steps: range) -> Iterator[Pipelineable]:
        if self.resident:
            return map(dataclasses.replace, itertools.islice(itertools.cycle(self.resident), len(steps)))
        if self._world.device.type == "cpu":
            return raw_batches(loader, loader.sparse_features, steps, pin_memory=False)
        return super()._batches(loader, steps)

    def step_ms(self, loader: Loader, steps: range, resident: list[ClickBatch] | None) -> float:
        self.resident, started = resident, time.perf_counter()
        self.train(loader, steps)  # waits for the GPU, since it reads the loss
        return 1e3 * (time.perf_counter() - started) / len(steps)


def compare(stepper: SwitchedStepper, loader: Loader, device: torch.device) -> list[float]:
    """Milliseconds a step, on resident batches and on the loader's."""
    first = range(RESIDENT_BATCHES)
    resident = [batch.to(device) for batch in raw_batches(loader, loader.sparse_features, first, pin_memory=False)]
    if not torch.equal(resident[0].sparse.values().cpu(), next(loader.batches(first)).sparse.values()):
        raise SystemExit("the device computed other ids than the host")
    stepper.step_ms(loader, first, None)
    count = max(round(1e3 * TURN_SECONDS / stepper.step_ms(loader, first, resident)), 2)
    turns = [
        [stepper.step_ms(loader, range(turn * count, (turn + 1) * count), side) for side in (resident, None)]
        for turn in range(TURNS)
    ]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def print_gpu_share() -> None:
    world = World.from_environment()
    on_gpu = world.device.type == "cuda"
    torch.set_float32_matmul_precision("high")
    print_header("Model", "Batch", "Shuffled", "On the device, ms", "With the loader, ms", "Ratio")
    with tempfile.TemporaryDirectory() as folder, joined(world):
        Path(folder, "rows.bin").write_bytes(synthetic_clicks(DISTINCT_ROWS).tobytes() * COPIES)
        rows = np.memmap(Path(folder, "rows.bin"), ROW, mode="r")
        for name, (options, batches) in CASES.items():
            stepper = SwitchedStepper(*shard(build_model(options), options, world), options, world)
            features = SparseFeatures(options.table_rows, options.bag_sizes)
            for size, shuffled in batches:
                loader = Loader(rows, features, size if on_gpu else size // 64, shuffle_seed=0 if shuffled else None)
                resident, loaded = compare(stepper, loader, world.device)
                cells = name, f"{loader.global_batch_size:,}", "yes" if shuffled else "no"
                print(f"| {' | '.join(cells)} | {resident:.2f} | {loaded:.2f} | {resident / loaded:.0%} |", flush=True)


if __name__ == "__main__":
    print_gpu_share()
