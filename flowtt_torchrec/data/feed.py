"""Feeds a loader's batches to TorchRec's pipeline, with little work on the thread that launches the GPU's kernels.

Other threads gather Criteo rows, as stored, into pinned memory. The GPU turns them into features on the pipeline's copy
stream, so multi-hot bags are never built on the host or sent over the bus. Both happen for a block of steps at once.
The batches of click tables and logs are built whole by other threads.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torchrec.streamable import Pipelineable

from flowtt_torchrec.data.criteo import DENSE_NAMES, words_of
from flowtt_torchrec.data.features import SparseFeatures, dense_features, sparse_features
from flowtt_torchrec.data.interactions.examples import ExampleLoader
from flowtt_torchrec.data.loader import ClickBatch, Loader
from flowtt_torchrec.data.threads import map_ahead

# A block has at most this many steps and ids, unless it is one step. Larger ones would delay the first batch.
BLOCK_STEPS, BLOCK_IDS = 16, 2**22


@dataclass
class StepBlock:
    """The rows of consecutive steps of one size."""

    # The bytes of the rows, as `[steps, rows, words]` float32.
    words: Tensor
    features: SparseFeatures
    # The first `real[step]` rows have this weight, and the others are padding.
    real: tuple[int, ...]
    weight: float
    _batches: dict[torch.device, list[ClickBatch]] = field(default_factory=dict)

    def on(self, device: torch.device, non_blocking: bool) -> list[ClickBatch]:
        if device not in self._batches:
            words = self.words.to(device, non_blocking=non_blocking)
            ids = words.shape[2] - 1 - len(DENSE_NAMES)
            labels, counts, categories = words.split_with_sizes([1, len(DENSE_NAMES), ids], dim=2)
            sparse = sparse_features(self.features, categories.view(torch.int32))
            weights = [_weights(words.shape[1], real, self.weight, words.device) for real in self.real]
            self._batches[device] = list(map(ClickBatch, dense_features(counts), sparse, labels[..., 0], weights))
        return self._batches[device]


@dataclass
class RawBatch(Pipelineable):
    """One step of a block, which becomes a `ClickBatch` as it moves to a device."""

    block: StepBlock
    step: int

    def to(self, device: torch.device, non_blocking: bool = False) -> ClickBatch:
        return self.block.on(device, non_blocking)[self.step]

    def record_stream(self, stream: torch.Stream) -> None:
        """There is nothing on a device yet."""


def feed(loader: Loader | ExampleLoader, steps: range, device: torch.device) -> Iterator[Pipelineable]:
    """Batches whose `to(device)` gives those of `loader.batches(steps)`."""
    if device.type != "cuda":
        return loader.batches(steps)
    if isinstance(loader, Loader) and isinstance(loader.sparse_features, SparseFeatures):
        return raw_batches(loader, loader.sparse_features, steps, pin_memory=True)
    return map_ahead(functools.partial(_build_pinned, device), map(loader.builder, steps))


def _build_pinned(device: torch.device, build: Callable[[], ClickBatch]) -> ClickBatch:
    # A new thread would open a context on GPU 0.
    with torch.cuda.device(device):
        return build().pin_memory()


def raw_batches(loader: Loader, features: SparseFeatures, steps: range, pin_memory: bool) -> Iterator[RawBatch]:
    words = words_of(loader.rows).view(np.float32)

    # On the caller's thread: pinning on another would open a context on GPU 0.
    def allocate() -> Iterator[tuple[StepBlock, np.ndarray, np.ndarray]]:
        for size, shares in itertools.groupby(map(loader.share, steps), key=lambda share: len(share[0])):
            count = min(max(BLOCK_IDS // (size * sum(features.bag_sizes)), 1), BLOCK_STEPS)
            while taken := list(itertools.islice(shares, count)):
                positions, real = zip(*taken, strict=True)
                buffer = torch.empty(len(taken), size, words.shape[1], dtype=torch.float32, pin_memory=pin_memory)
                yield StepBlock(buffer, features, real, loader.row_weight), buffer.numpy(), np.stack(positions)

    # One call, which releases the GIL while it waits for the disk. In its default mode it would copy twice.
    def gather(task: tuple[StepBlock, np.ndarray, np.ndarray]) -> StepBlock:
        block, buffer, positions = task
        words.take(positions, axis=0, out=buffer, mode="clip")
        return block

    return (RawBatch(block, step) for block in map_ahead(gather, allocate()) for step in range(len(block.real)))


@functools.lru_cache(maxsize=8)
def _weights(count: int, real: int, weight: float, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) < real) * weight
