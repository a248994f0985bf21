"""Captures CUDA graphs."""

import atexit
import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from flowtt_torchrec import internals

Result = TypeVar("Result")
_WITH_COLLECTIVES: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()


class NotCapturable(Exception):
    """A graph would not do what the job does. The message is a clause that names the cause."""


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


@atexit.register
def _free_graphs_with_collectives() -> None:
    """NCCL waits for ever to shut down a communicator that a graph still holds."""
    for graph in list(_WITH_COLLECTIVES):
        graph.reset()
    _WITH_COLLECTIVES.clear()


class Recorder:
    """Its graphs share their memory, so the result of one lasts only until the next replay of any."""

    def __init__(self, device: torch.device, has_collectives: bool) -> None:
        self._device = device
        self._has_collectives = has_collectives
        if has_collectives:
            internals.before_destroying_process_groups(_free_graphs_with_collectives)
        self._stream = torch.cuda.Stream(device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def warm_up(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the stream of the captures, so that it sets up there whatever it needs only once."""
        with self._on_own_stream():
            return work()

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """A function that repeats what `work` launches, and returns its result. The capture itself launches nothing."""
        # A capture cannot take over memory that is merely cached.
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other in self._graphs), None)
        try:
            with self._on_own_stream():
                result = _record(graph, pool, work)
        except RuntimeError as error:
            self._leave_failed_capture()
            cause = str(error.__context__ or error).splitlines()[0]
            raise NotCapturable(f"its capture failed ({cause})") from None
        self._graphs.add(graph)
        if self._has_collectives:
            _WITH_COLLECTIVES.add(graph)

        def replay() -> Result:
            graph.replay()
            return result

        return replay

    def _leave_failed_capture(self) -> None:
        """PyTorch's random number generator takes a capture to be under way until one has ended well."""
        with self._on_own_stream():
            _record(torch.cuda.CUDAGraph(), None, lambda: torch.zeros(1, device=self._device))

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)


def _record(graph: torch.cuda.CUDAGraph, pool: object, work: Callable[[], Result]) -> Result:
    """Capture what this thread launches in `work`. Others, such as those that pin batches, may go on using the GPU."""
    with _without_garbage_collection():
        # The tensors in which PyTorch keeps the graphs' random state must not be made for inference only.
        with torch.inference_mode(False):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
        try:
            return work()
        finally:
            graph.capture_end()


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector might free another graph, which would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
