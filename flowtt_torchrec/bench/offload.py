"""Times TT tables beside what TorchRec takes when tables do not fit: FBGEMM's rows in host memory, behind a GPU cache.

No batch repeats, since the cache would then hold every row that is looked up.
"""

import statistics
from dataclasses import dataclass

import torch

from flowtt_torchrec import timing
from flowtt_torchrec.bench.measure import Settings
from flowtt_torchrec.bench.subjects import DenseSubject, Subject, TTSubject
from flowtt_torchrec.bench.workloads import Workload

# These steps fill the cache, and are not timed.
WARM_STEPS = 30


@dataclass(frozen=True)
class OffloadResult:
    """Median times of a training step. The rows in host memory are divided by `row_divisor`, which helps the cache."""

    workload: str
    tt_ms: float
    offload_ms: float
    row_divisor: int


def compare_offload(name: str, workload: Workload, settings: Settings) -> OffloadResult:
    shared = workload.tables, settings.device, settings.optimizer, settings.weighted
    timing.release_memory()
    tt_ms = _train_ms(TTSubject(*shared, settings.allow_tf32, workload.sequences), workload, settings)
    timing.release_memory()
    rival = DenseSubject(*shared, workload.sequences, on_host=True)
    return OffloadResult(name, tt_ms, _train_ms(rival, workload, settings), rival.row_divisor)


def _train_ms(subject: Subject, workload: Workload, settings: Settings) -> float:
    width = sum(table.dim for table in workload.tables)

    def step_ms(seed: int) -> float:
        inputs = subject.adapt(workload.batch(seed, str(settings.device)))
        rows = len(inputs.ids) if workload.sequences else workload.batch_size
        grad = torch.randn(rows, width, device=settings.device)
        if seed == 0:
            subject.check(inputs, grad)
        return timing.call_ms(lambda: subject(inputs).backward(grad), settings.device)

    times = [step_ms(seed) for seed in range(WARM_STEPS + settings.repeats)]
    return statistics.median(times[WARM_STEPS:])
