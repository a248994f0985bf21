"""Measures the wall time and the peak memory of one subject on one workload."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from flowtt_torchrec import timing
from flowtt_torchrec.bench.subjects import DenseSubject, Inputs, Subject, TTSubject
from flowtt_torchrec.bench.workloads import Workload

ROTATED_BATCHES = 3


@dataclass(frozen=True)
class Measurement:
    """Median times. Peaks count parameters, the output and its gradient, but no inputs; they are None on a CPU."""

    forward_ms: float
    train_ms: float
    forward_peak_mb: float | None
    train_peak_mb: float | None
    relative_error: float
    row_divisor: int


@dataclass(frozen=True)
class Result:
    workload: str
    lookups: int
    tt: Measurement
    dense: Measurement | None


@dataclass(frozen=True)
class Settings:
    device: torch.device
    repeats: int = 30
    optimizer: str = "sgd"
    weighted: bool = False
    dense: bool = True
    allow_tf32: bool = False


def median_ms(step: Callable[[Inputs], object], batches: Sequence[Inputs], repeats: int) -> float:
    """The median time of `step`, on `batches` in turn."""
    return timing.median_ms([functools.partial(step, batch) for batch in batches], batches[0].ids.device, repeats)


def compare(name: str, workload: Workload, settings: Settings) -> Result:
    # Or the batches could be carved from the memory of the last dense tables, and keep all of it.
    timing.release_memory()
    drawn = [workload.batch(seed, str(settings.device)) for seed in range(ROTATED_BATCHES)]
    lookups = sum(len(ids) for batch in drawn for ids, _ in batch) // ROTATED_BATCHES

    def measure(kind: Callable[..., Subject]) -> Measurement:
        timing.release_memory()
        before = _allocated(settings.device)
        subject = kind(
            workload.tables, settings.device, settings.optimizer, settings.weighted, sequences=workload.sequences
        )
        size = _allocated(settings.device) - before
        batches = [subject.adapt(batch) for batch in drawn]
        rows = [len(batch.ids) if workload.sequences else workload.batch_size for batch in batches]
        return _measure(subject, size, batches, rows, sum(table.dim for table in workload.tables), settings)

    compressed = measure(functools.partial(TTSubject, allow_tf32=settings.allow_tf32))
    return Result(name, lookups, compressed, measure(DenseSubject) if settings.dense else None)


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _measure(
    subject: Subject, size: int, batches: Sequence[Inputs], rows: list[int], width: int, settings: Settings
) -> Measurement:
    device = settings.device
    grad = torch.randn(max(rows), width, device=device)
    grads = {id(batch): grad[:count] for batch, count in zip(batches, rows, strict=True)}
    error = subject.check(batches[0], grads[id(batches[0])])
    # TT tables make their optimizer state in the first call after that.
    before = _allocated(device)
    with torch.no_grad():
        subject(batches[0])
    size += _allocated(device) - before

    def timed(step: Callable[[Inputs], object], counted: int) -> tuple[float, float | None]:
        if device.type != "cuda":
            return median_ms(step, batches, settings.repeats), None
        torch.cuda.reset_peak_memory_stats(device)
        uncounted = _allocated(device) - counted
        return median_ms(step, batches, settings.repeats), (torch.cuda.max_memory_allocated(device) - uncounted) / 1e6

    with torch.no_grad():
        forward_ms, forward_peak = timed(subject, size)
    train_ms, train_peak = timed(lambda inputs: subject(inputs).backward(grads[id(inputs)]), size + grad.nbytes)
    return Measurement(forward_ms, train_ms, forward_peak, train_peak, error, subject.row_divisor)
