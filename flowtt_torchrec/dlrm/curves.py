"""TensorBoard curves of a run."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

Record = Callable[[int, Mapping[str, float | None]], None]


@contextlib.contextmanager
def curves(folder: Path | None, done: int = 0) -> Iterator[Record]:
    """Yield a function that records named values at a step. What an earlier run wrote after step `done` is hidden."""
    if folder is None:
        yield lambda step, values: None
        return
    # Only one rank of one command needs TensorBoard, so nothing else waits for its import.
    from torch.utils.tensorboard import SummaryWriter

    def record(step: int, values: Mapping[str, float | None]) -> None:
        for name, value in values.items():
            if value is not None:
                writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(str(folder), purge_step=done + 1) as writer:
        yield record
