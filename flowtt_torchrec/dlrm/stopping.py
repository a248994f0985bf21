"""What a command does when a scheduler or the user tells it to stop."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from flowtt_torchrec.dlrm.world import World

# Slurm's --signal and torchrun pass these on. A second Ctrl-C stops at once.
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
# Asking the other ranks makes the host wait for the GPU, so it is done about this often.
_SECONDS_BETWEEN_POLLS = 1.0


@contextlib.contextmanager
def handling_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """Signals that the process was started to ignore, as by nohup, stay ignored."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [
        number for number in _SIGNALS if on_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    ]
    before = {number: signal.signal(number, lambda number, frame: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def leave(number: int) -> None:
    """Exit with the status that a shell gives for the signal, but through every `finally`."""
    sys.exit(128 + number)


class Stop:
    """Lets all ranks stop after the same step, whichever of them was sent a signal."""

    def __init__(self, world: World) -> None:
        # The signal, once all ranks know of it.
        self.agreed = 0
        # The signal that this rank was sent.
        self.received = 0
        self._world = world
        self._calls_left = 1
        self._calls_between = 1
        self._polled = time.monotonic()

    def receive(self, number: int) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number

    def poll(self) -> None:
        """Every rank calls this after each batch."""
        self._calls_left -= 1
        if self._calls_left <= 0:
            self.agree()

    def agree(self) -> None:
        """Find out now whether any rank is to stop. Every rank calls this."""
        if self.agreed:
            return
        if self._world.agent_pid not in (None, os.getppid()):
            # torchrun was killed. Ranks that trained on would keep its successor out of --output.
            self.received = self.received or signal.SIGTERM
        if self._world.size == 1:
            self.agreed = self.received
            return
        own = torch.tensor([float(self.received), time.monotonic() - self._polled], device=self._world.device)
        dist.all_reduce(own, dist.ReduceOp.MAX)
        number, seconds = own.tolist()
        self.agreed = int(number)
        self._polled = time.monotonic()
        growth = min(_SECONDS_BETWEEN_POLLS / max(seconds, 1e-6), 2)
        self._calls_between = max(int(self._calls_between * growth), 1)
        self._calls_left = self._calls_between
