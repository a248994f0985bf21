"""Collects what one backward pass finds for a store, which steps once at the end of the pass."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowtt_torchrec import internals
from flowtt_torchrec.ops import hot
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.entries import Entries
from flowtt_torchrec.ops.hot_backend import HotBackend
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.ops.table import Tables


@dataclass(eq=False)
class ForwardCall:
    """What a lookup's backward needs from its forward, apart from the batch.

    Attributes:
        trained: the indexes of the parameters whose gradient the store was to take.
        linked: the indexes of those whose gradient goes through autograd.
        counted: the tables whose hot rows were in training mode.
        version: that of the store's clock, or None once `tables` are a copy that cannot change.
        has_learned_weights: whether its per-sample weights need a gradient.
    """

    backend: Any
    tables: Tables
    grouping: Any
    trained: frozenset[int]
    linked: Sequence[int]
    counted: Collection[int]
    version: int | None
    has_learned_weights: bool


class Found(NamedTuple):
    """A lookup that the pass has reached, with the gradient of its output."""

    call: ForwardCall
    batch: Batch
    grad: Tensor
    # Its flat gradient, if that had to be formed at once.
    flat: Tensor | None


@dataclass
class Named:
    """The parameters that `backward(inputs=...)` or `torch.autograd.grad` names.

    Attributes:
        steps: whether they are stepped. If not, `gradients` gets what the lookups add to theirs, by index.
        placeholders: the leaves through which the pass reaches the store's lookups.
    """

    indexes: frozenset[int]
    steps: bool
    placeholders: Sequence[Tensor]
    gradients: dict[int, Tensor] = field(default_factory=dict)


@dataclass
class BackwardPass:
    """What a pass has found so far.

    Attributes:
        others: the indexes of the parameters that got a `.grad` from elsewhere, such as a regularizer.
        streams: the CUDA streams on which gradients arrived, by handle.
    """

    named: Named | None
    lookups: list[Found] = field(default_factory=list)
    others: set[int] = field(default_factory=set)
    streams: dict[int, torch.cuda.Stream] = field(default_factory=dict)
    keeps_graph: bool = field(default_factory=internals.backward_keeps_graph)

    def trained_by(self, call: ForwardCall) -> frozenset[int]:
        if self.named is None:
            return call.trained
        return call.trained & self.named.indexes

    def gradient_of_lookups(self, layout: Layout, present: Tables) -> tuple[Tensor | None, frozenset[int]]:
        """The sum of the lookups' flat gradients, and the indexes of the parameters that have a part in it."""
        total = None
        indexes: frozenset[int] = frozenset()
        for call, batch, grad, flat in self.lookups:
            if flat is None:
                flat = call.backend.core_gradient(call.tables, batch, grad, call.grouping)
            if call.tables is not present:
                _drop_evicted_rows(layout, flat, call.tables, present)
            trained = self.trained_by(call)
            is_alone = len(self.lookups) == 1 and not self.others
            if not is_alone and len(trained) < len(call.tables.parameters):
                for index, part in enumerate(layout.split_gradient(flat)):
                    if index not in trained:
                        part.zero_()
            if total is None:
                total = flat
                indexes = trained
            else:
                total.add_(flat)
                indexes = indexes if trained is indexes else indexes | trained
        return total, indexes

    def entries_of_lookups(self, layout: Layout, backend: HotBackend, present: Tables) -> Entries:
        """Those of the packed hot rows that each lookup trains, unsorted. The pass must have a lookup."""
        parts = []
        for call, batch, grad, _ in self.lookups:
            entries = backend.entries(present, batch, grad)
            is_alone = len(self.lookups) == 1 and not self.others
            untrained = () if is_alone else layout.packed_parameters - self.trained_by(call)
            if untrained:
                entries = entries.without([index - len(layout.core_shapes) for index in untrained])
            parts.append(entries)
        return Entries.joined(parts)

    @contextlib.contextmanager
    def in_turn_with_other_streams(self, device: torch.device) -> Iterator[None]:
        """A pipeline may look up on a side stream. The body follows what that has queued, and precedes its next."""
        if self.streams:
            self.streams.pop(internals.raw_stream(device), None)
        for stream in self.streams.values():
            torch.cuda.current_stream(device).wait_stream(stream)
        yield
        for stream in self.streams.values():
            stream.wait_stream(torch.cuda.current_stream(device))


def _drop_evicted_rows(layout: Layout, flat_gradient: Tensor, earlier: Tables, present: Tables) -> None:
    """The gradient was taken at the `earlier` tables, some of whose hot slots may hold other rows by now."""
    parts = layout.split_gradient(flat_gradient)[len(earlier.cores) :]
    for part, (_, _, before), (_, _, now) in zip(parts, earlier.hot_tensors, present.hot_tensors, strict=True):
        if not len(part):
            continue
        is_evicted = hot.Index.of(before, len(part)).keys != hot.Index.of(now, len(part)).keys
        part.masked_fill_(is_evicted[:, None], 0)
