"""Feeds a loader's batches to TorchRec's pipeline, with little work on the thread that launches the GPU's kernels.

Other threads gather Criteo rows, as stored, into pinned memory. The GPU turns them into features on the pipeline's copy
stream, so multi-hot bags are never built on the host or sent over the bus. Both happen for a block of steps at once.
Threads build the features of click tables and logs on the host, also a block at a time: each call of NumPy or PyTorch
hands Python's lock to another thread, and so delays the launches.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from flowtt_torchrec.data.criteo import DENSE_NAMES, words_of
from flowtt_torchrec.data.features import SparseFeatures, dense_features, sparse_features
from flowtt_torchrec.data.interactions.examples import ExampleLoader
from flowtt_torchrec.data.loader import Batching, ClickBatch, Loader
from flowtt_torchrec.data.threads import map_ahead

# A block has at most this many steps and ids, unless it is one step. Larger ones would delay the first batch.
BLOCK_STEPS, BLOCK_IDS = 16, 2**22
# In place of the ids, where their number is not known in advance.
BLOCK_ROWS = 2**15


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
    return built_batches(loader, steps, functools.partial(_pinned, device))


def built_batches(loader: Batching, steps: range, pin: Callable[[Tensor], Tensor]) -> Iterator[ClickBatch]:
    """The batches of `loader.batches(steps)`, in memory that `pin` has given."""

    def build(shares: list[_Share]) -> list[ClickBatch]:
        size = len(shares[0].positions)
        dense, sparse, labels = loader.inputs(np.concatenate([share.positions for share in shares]), shares[0].epoch)
        real = torch.tensor([share.real for share in shares])
        weights = (torch.arange(size) < real[:, None]) * loader.row_weight
        features = _by_step(sparse, size, pin)
        return list(map(ClickBatch, pin(dense).split(size), features, pin(labels).split(size), pin(weights)))

    return itertools.chain.from_iterable(map_ahead(build, _blocks(loader, steps, BLOCK_ROWS)))


class _Share(NamedTuple):
    epoch: int
    positions: np.ndarray
    real: int


def _blocks(loader: Batching, steps: range, most_rows: int) -> Iterator[list[_Share]]:
    """This rank's shares of `steps`, in runs of one epoch and one size. Only a single step may exceed `most_rows`."""
    shares = (_Share(step // len(loader), *loader.share(step)) for step in steps)
    for (_, size), alike in itertools.groupby(shares, key=lambda share: (share.epoch, len(share.positions))):
        count = min(max(most_rows // size, 1), BLOCK_STEPS)
        while block := list(itertools.islice(alike, count)):
            yield block


def _by_step(features: KeyedJaggedTensor, size: int, pin: Callable[[Tensor], Tensor]) -> list[KeyedJaggedTensor]:
    """Cuts `features` into runs of `size` samples."""
    keys = features.keys()
    steps = features.stride() // size
    by_step = torch.arange(len(keys) * steps, dtype=torch.int32).view(len(keys), steps).T.flatten()
    arguments = by_step, features.lengths().view(-1, size), features.values()
    lengths, ids, _ = torch.ops.fbgemm.permute_2D_sparse_data(*arguments)
    counts = lengths.sum(1).view(steps, -1).tolist()
    parts = zip(pin(ids).split(list(map(sum, counts))), pin(lengths).view(steps, -1), counts, strict=True)
    return [KeyedJaggedTensor(keys, own, None, bags, stride=size, length_per_key=count) for own, bags, count in parts]


def _pinned(device: torch.device, tensor: Tensor) -> Tensor:
    # A new thread would open a context on GPU 0.
    with torch.cuda.device(device):
        return tensor.pin_memory()


def raw_batches(loader: Loader, features: SparseFeatures, steps: range, pin_memory: bool) -> Iterator[RawBatch]:
    words = words_of(loader.rows).view(np.float32)

    # On the caller's thread: pinning on another would open a context on GPU 0.
    def allocate() -> Iterator[tuple[StepBlock, np.ndarray, np.ndarray]]:
        for shares in _blocks(loader, steps, BLOCK_IDS // sum(features.bag_sizes)):
            positions = np.stack([share.positions for share in shares])
            real = tuple(share.real for share in shares)
            buffer = torch.empty(*positions.shape, words.shape[1], dtype=torch.float32, pin_memory=pin_memory)
            yield StepBlock(buffer, features, real, loader.row_weight), buffer.numpy(), positions

    # One call, which releases the GIL while it waits for the disk. In its default mode it would copy twice.
    def gather(task: tuple[StepBlock, np.ndarray, np.ndarray]) -> StepBlock:
        block, buffer, positions = task
        words.take(positions, axis=0, out=buffer, mode="clip")
        return block

    return (RawBatch(block, step) for block in map_ahead(gather, allocate()) for step in range(len(block.real)))


@functools.lru_cache(maxsize=8)
def _weights(count: int, real: int, weight: float, device: torch.device) -> Tensor:
    return (torch.arange(count, device=device) < real) * weight
