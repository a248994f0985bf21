"""Times calls: the wall time of each, with the device idle before and after, so that host time counts in full."""

import contextlib
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Call = Callable[[], object]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory() -> None:
    """Give the GPU back what earlier measurements held."""
    gc.collect()
    torch.cuda.empty_cache()


def call_ms(call: Call, device: torch.device) -> float:
    """The time of one call, in milliseconds."""
    synchronize(device)
    started = time.perf_counter()
    call()
    synchronize(device)
    return 1e3 * (time.perf_counter() - started)


def latencies_ms(
    calls: Sequence[Call],
    device: torch.device,
    repeats: int,
    seconds: float = math.inf,
    lock: contextlib.AbstractContextManager[Any] | None = None,
) -> list[float]:
    """The times of `calls`, which take turns, after one round that only warms up.

    Args:
        repeats: how many times to return, unless `seconds` pass first; there is always one.
        lock: held during each call, for a module that other threads use meanwhile.
    """
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    for call in itertools.islice(itertools.cycle(calls), len(calls) + repeats):
        with lock or contextlib.nullcontext():
            times.append(call_ms(call, device))
        if lock:
            # Python's locks are not fair, so a waiting thread gets its turn only if this one steps aside.
            time.sleep(times[-1] / 1e3)
        if len(times) > len(calls) and time.perf_counter() > deadline:
            break
    return times[len(calls) :]


def median_ms(calls: Sequence[Call], device: torch.device, repeats: int) -> float:
    return statistics.median(latencies_ms(calls, device, repeats))
