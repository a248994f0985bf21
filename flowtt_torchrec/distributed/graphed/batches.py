"""Brings batches to the device ahead of their steps, and from there into the buffers that a graph reads."""

import collections
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.distributed.graphed.device import NotCapturable
from flowtt_torchrec.distributed.graphed.trees import Leaf, put_together, take_apart

# The host waits rather than run more steps ahead of the device, since each of them holds a batch there.
MOST_STEPS_AHEAD = 3


class Staged:
    """A batch that is on its way to `device`, on the current stream.

    Attributes:
        refusal: why no graph can take it, or None.
    """

    def __init__(self, batch: Any, device: torch.device) -> None:
        self.batch = batch.to(device=device, non_blocking=True)
        self.leaves: list[Leaf] = []
        self.refusal: str | None = None
        try:
            self.structure = take_apart(self.batch, self.leaves)
            self.form = self.structure, *(_form_of(leaf, device) for leaf in self.leaves)
        except NotCapturable as error:
            self.refusal = str(error)
            self.leaves = []
        self.features = [leaf for leaf in self.leaves if isinstance(leaf, KeyedJaggedTensor)]
        self._counts = list(map(_count_ids, self.features))
        self.arrived = torch.get_device_module(device).Event()
        self.arrived.record()

    @functools.cached_property
    def counts(self) -> list[list[int]]:
        """For each of `features`, the number of ids of each key. This waits for the copy, but for no step."""
        if not all(isinstance(own, list) for own in self._counts):
            self.arrived.synchronize()
        return [own if isinstance(own, list) else own.tolist() for own in self._counts]

    def can_be_padded(self) -> bool:
        """False if it has no samples, or if padding would hide that its lengths do not fit its ids."""
        pairs = zip(self.features, self.counts, strict=True)
        return all(each.stride() and sum(own) == len(each.values()) and min(own) >= 0 for each, own in pairs)


def _form_of(leaf: Leaf, device: torch.device) -> Hashable:
    """All that a graph takes for granted about `leaf`."""
    if isinstance(leaf, Tensor):
        if leaf.device.type != device.type:
            raise NotCapturable("a tensor of the batch stays on the host")
        if leaf.requires_grad or leaf.layout != torch.strided or leaf.is_nested:
            raise NotCapturable("a tensor of the batch requires a gradient, or is sparse or nested")
        return leaf.shape, leaf.dtype
    if leaf.variable_stride_per_key() or leaf.inverse_indices_or_none() is not None or not leaf.keys():
        raise NotCapturable("the features of a batch do not all have a bag for each sample")
    weights = leaf.weights_or_none()
    if weights is not None and (weights.requires_grad or weights.shape != leaf.values().shape):
        raise NotCapturable("the weights of the features are not one constant for each id")
    weights_type = None if weights is None else weights.dtype
    return tuple(leaf.keys()), _form_of(leaf.lengths(), device), leaf.values().dtype, weights_type


def _count_ids(features: KeyedJaggedTensor) -> list[int] | Tensor:
    """A tensor holds the counts once the current stream has come this far."""
    known: list[int] | None = features.length_per_key_or_none()
    if known is not None:
        return known
    by_key: Tensor = features.lengths().view(len(features.keys()), features.stride())
    return by_key.sum(1).to("cpu", non_blocking=True)


class Queue:
    """Reads as far ahead as `TrainPipelineSparseDist` does, so that both give a step the same batch.

    Attributes:
        batches: the present step's, and those of the next steps.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._runtime = torch.get_device_module(device)
        self._copies = self._runtime.Stream(priority=-1)
        self._exhausted: Iterator[Any] | None = None
        self._in_use: collections.deque[tuple[Any, Staged]] = collections.deque()
        self.batches: collections.deque[Staged] = collections.deque()

    def present(self, source: Iterator[Any]) -> Staged:
        """The batch of this step, ready for the current stream. Raises `StopIteration` if there is none."""
        if not self.batches:
            self.read(source)
            if not self.batches:
                raise StopIteration
            self.read(source)
        self.batches[0].arrived.wait()
        return self.batches[0]

    def read(self, source: Iterator[Any]) -> None:
        if source is self._exhausted:
            return
        self._exhausted = None
        with self._runtime.stream(self._copies):
            batch = next(source, None)
            if batch is None:
                self._exhausted = source
            else:
                self.batches.append(Staged(batch, self._device))

    def end_step(self) -> None:
        """The copies' stream would reuse a batch's memory, so that is held until the device has ended the step."""
        ended = self._runtime.Event()
        ended.record()
        self._in_use.append((ended, self.batches.popleft()))
        if len(self._in_use) > MOST_STEPS_AHEAD:
            self._in_use[0][0].synchronize()
            self._in_use.popleft()

    def hand_over(self) -> list[Any]:
        """Empty the queue, and return its batches, which any stream may then read."""
        self._runtime.synchronize(self._device)
        batches = [staged.batch for staged in self.batches]
        self.batches.clear()
        self._in_use.clear()
        self._exhausted = None
        return batches


class Buffers:
    """The memory from which a graph reads batches of one form. Its features have room for `capacities` ids.

    Beyond the ids that their lengths count, they hold those of earlier batches.
    """

    def __init__(self, staged: Staged, capacities: Sequence[int]) -> None:
        self._structure = staged.structure
        remaining = iter(capacities)
        self._leaves: list[Leaf] = []
        for leaf in staged.leaves:
            if isinstance(leaf, Tensor):
                self._leaves.append(torch.empty_like(leaf))
            else:
                self._leaves.append(_empty_features(leaf, next(remaining)))
        self.features = [leaf for leaf in self._leaves if isinstance(leaf, KeyedJaggedTensor)]

    def fill(self, staged: Staged) -> None:
        for buffer, leaf in zip(self._leaves, staged.leaves, strict=True):
            if isinstance(buffer, Tensor):
                buffer.copy_(leaf)
                continue
            features: Any = leaf
            count = len(features.values())
            buffer.lengths().copy_(features.lengths())
            buffer.values()[:count] = features.values()
            if features.weights_or_none() is not None:
                buffer.weights()[:count] = features.weights()

    def batch(self, features: Sequence[KeyedJaggedTensor]) -> Any:
        """The batch in these buffers, with `features` standing in for their own."""
        return put_together(self._structure, with_features(self._leaves, features))


def with_features(leaves: Sequence[Leaf], features: Sequence[KeyedJaggedTensor]) -> Iterator[Leaf]:
    """`leaves`, with `features` in place of those that are no tensors."""
    remaining = iter(features)
    return (leaf if isinstance(leaf, Tensor) else next(remaining) for leaf in leaves)


def _empty_features(like: KeyedJaggedTensor, capacity: int) -> KeyedJaggedTensor:
    weights = like.weights_or_none()
    if weights is not None:
        weights = weights.new_zeros(capacity)
    ids = like.values().new_zeros(capacity)
    return KeyedJaggedTensor(list(like.keys()), ids, weights, like.lengths().clone(), stride=like.stride())
