"""Latency: the wall time of one call, with the device idle before and after."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def latencies_ms(
    call: Callable[[], object],
    device: torch.device,
    calls: int,
    seconds: float,
    lock: contextlib.AbstractContextManager[Any] | None = None,
) -> list[float]:
    """Up to `calls` timings, and fewer once `seconds` have passed. The first call only warms up."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 2 or (len(times) <= calls and time.perf_counter() < deadline):
        with lock or contextlib.nullcontext():
            synchronize(device)
            started = time.perf_counter()
            call()
            synchronize(device)
            times.append(1e3 * (time.perf_counter() - started))
        if lock:
            # Python's locks are not fair, so a waiting request gets its turn only if this thread steps aside.
            time.sleep(times[-1] / 1e3)
    return times[1:]
