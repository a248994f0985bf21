"""Feeds a loader's batches to TorchRec's pipeline, with little work on the thread that launches the GPU's kernels.

Other threads gather Criteo rows, as stored, into pinned memory. The GPU turns them into features on the pipeline's copy
stream, so multi-hot bags are never built on the host or sent over the bus.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchrec.streamable import Pipelineable

from flowtt_torchrec.data.criteo import COLUMNS, DENSE_NAMES, SPARSE_NAMES
from flowtt_torchrec.data.device_features import dense_features, sparse_features
from flowtt_torchrec.data.features import SparseFeatures
from flowtt_torchrec.data.loader import ClickBatch, Loader
from flowtt_torchrec.data.threads import map_ahead


@dataclass
class RawBatch(Pipelineable):
    """Rows that become a `ClickBatch` as they move to a device."""

    # The bytes of `criteo.ROW`, as `[rows, 40]` float32.
    words: Tensor
    features: SparseFeatures
    # The first `real` rows have this weight, and the others are padding.
    real: int
    weight: float

    def to(self, device: torch.device, non_blocking: bool = False) -> ClickBatch:
        words = self.words.to(device, non_blocking=non_blocking)
        labels, counts, categories = words.split_with_sizes([1, len(DENSE_NAMES), len(SPARSE_NAMES)], dim=1)
        sparse = sparse_features(self.features, categories.view(torch.int32))
        weights = _weights(len(words), self.real, self.weight, words.device)
        return ClickBatch(dense_features(counts), sparse, labels[:, 0], weights)

    def record_stream(self, stream: torch.Stream) -> None:
        """There is nothing on a device yet."""


def feed(loader: Loader, steps: range, device: torch.device) -> Iterator[Pipelineable]:
    """Batches whose `to(device)` gives those of `loader.batches(steps)`."""
    if device.type != "cuda":
        return loader.batches(steps)
    if isinstance(loader.sparse_features, SparseFeatures):
        return raw_batches(loader, loader.sparse_features, steps, pin_memory=True)
    return map(ClickBatch.pin_memory, loader.batches(steps))


def raw_batches(loader: Loader, features: SparseFeatures, steps: range, pin_memory: bool) -> Iterator[RawBatch]:
    words = np.asarray(loader.rows).view(np.float32).reshape(-1, len(COLUMNS))

    # On the caller's thread: pinning on another would open a context on GPU 0.
    def allocate(step: int) -> tuple[RawBatch, np.ndarray, np.ndarray]:
        positions, real = loader.share(step)
        buffer = torch.empty(len(positions), len(COLUMNS), dtype=torch.float32, pin_memory=pin_memory)
        return RawBatch(buffer, features, real, loader.row_weight), buffer.numpy(), positions

    # One call, which releases the GIL while it waits for the disk. In its default mode it would copy twice.
    def gather(task: tuple[RawBatch, np.ndarray, np.ndarray]) -> RawBatch:
        batch, buffer, positions = task
        words.take(positions, axis=0, out=buffer, mode="clip")
        return batch

    return map_ahead(gather, map(allocate, steps))


@functools.lru_cache(maxsize=8)
def _weights(count: int, real: int, weight: float, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) < real) * weight
