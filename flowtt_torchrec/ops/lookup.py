"""The pooled lookup over many TT tables, with its autograd rule and its `torch.library` operators."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flowtt_torchrec.ops import backend
from flowtt_torchrec.ops.bad_ids import ON_BAD_ID
from flowtt_torchrec.ops.batch import Batch, check_batch
from flowtt_torchrec.ops.layout import Feature, Layout, split_gradient
from flowtt_torchrec.ops.sink import GradientSink
from flowtt_torchrec.tt.shape import TTShape

DEFAULT_WORKSPACE_BYTES = 256 * 2**20
MIN_WORKSPACE_BYTES = 2**20


class Lookup:
    """Pools every feature of a batch in one call."""

    def __init__(
        self,
        names: Sequence[str],
        shapes: Sequence[TTShape],
        features: Sequence[Feature],
        on_bad_id: str = "warn",
        workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    ) -> None:
        if on_bad_id not in ON_BAD_ID:
            raise ValueError(f"on_bad_id must be one of {ON_BAD_ID}, got {on_bad_id!r}")
        if workspace_bytes < MIN_WORKSPACE_BYTES:
            raise ValueError(f"workspace_bytes must be at least {MIN_WORKSPACE_BYTES}, got {workspace_bytes}")
        self.layout = Layout(names, shapes, features)
        self._options = (on_bad_id, int(workspace_bytes))
        self._keys = tuple(range(1 + max((feature.key for feature in features), default=-1)))
        self._backends: dict[torch.device, backend.Backend] = {}
        # Everything above as text, because an operator cannot take Python objects.
        self.spec = json.dumps(
            [names, *([dataclasses.astuple(item) for item in items] for items in (shapes, features)), self._options],
            default=lambda part: [part.start, part.stop],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_spec, (self.spec,)

    def __call__(
        self,
        cores: Sequence[Tensor],
        ids: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        batch_size: int,
        sink: GradientSink | None = None,
        keys: tuple[int, ...] | None = None,
        orders: Sequence[Tensor | None] = (),
    ) -> Tensor:
        """The `[batch_size, layout.width]` pooled output.

        `cores` lists three cores per table. Their gradient goes to `sink` if there is one, else to the cores.
        `keys[feature.key]` is the place of a feature's bags in the batch; by default that is `feature.key`.
        `orders` may give each table an int32 permutation of its rows, or None: id `i` then names row `order[i]`.
        """
        keys = self._keys if keys is None else keys
        if weights is not None:
            weights = weights.to(cores[0].dtype).contiguous().view(-1)
        ids, offsets = ids.contiguous(), offsets.contiguous()
        if sink is None and torch.compiler.is_compiling():
            listed = [ids.new_empty(0, dtype=torch.int32) if order is None else order for order in orders]
            return _lookup(list(cores), ids, offsets, weights, batch_size, list(keys), listed, self.spec)
        batch = Batch(ids, offsets, weights, batch_size, keys, orders)
        chosen = self.backend_for(cores, batch)
        if not torch.is_grad_enabled():
            return chosen.infer(cores, batch)
        leaves = (None, *cores) if sink is None else (sink.leaf,)
        return _LookupFunction.apply(chosen, cores, batch, weights, *leaves)  # type: ignore[no-any-return]

    def backend_for(self, cores: Sequence[Tensor], batch: Batch) -> backend.Backend:
        """Check `batch`, and return the backend for its device."""
        device, orders = cores[0].device, batch.orders
        check_batch(batch, device)
        for name, shape, order in zip(self.layout.names, self.layout.shapes, orders, strict=True) if orders else ():
            found = order is not None and (order.dtype, order.shape, order.stride(), order.device)
            if found and found != (torch.int32, (shape.rows,), (1,), device):
                raise ValueError(f"table {name!r}: an order must be {shape.rows} contiguous int32 on {device}")
        if device not in self._backends:
            self._backends[device] = backend.create(device, self.layout, *self._options)
        return self._backends[device]

    def check_ids(self) -> None:
        """Wait for the lookups made so far, compiled ones too, and report their bad ids."""
        for lookup in self, _shared(self.spec):
            for each in lookup._backends.values():
                each.check_ids()


def _from_spec(spec: str) -> Lookup:
    names, shapes, features, options = json.loads(spec)
    features = [
        Feature(table, key, mean, rows and range(*rows), columns and range(*columns))
        for table, key, mean, rows, columns in features
    ]
    return Lookup(names, [TTShape(*shape) for shape in shapes], features, *options)


_shared = functools.cache(_from_spec)


class _LookupFunction(torch.autograd.Function):
    """The eager rule. Unlike the operators below it keeps the grouping for backward and skips the dispatcher."""

    @staticmethod
    def forward(
        ctx: Any,
        chosen: backend.Backend,
        cores: Sequence[Tensor],
        batch: Batch,
        weights: Tensor | None,
        sink_leaf: Tensor | None,
        *core_leaves: Tensor,
    ) -> Tensor:
        out, ctx.grouping = chosen.forward(cores, batch)
        ctx.call = (chosen, cores, batch[3:])
        ctx.save_for_backward(batch.ids, batch.offsets, weights, *core_leaves)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        chosen, cores, rest = ctx.call
        ids, offsets, weights, *core_leaves = ctx.saved_tensors
        arguments = (core_leaves or cores, Batch(ids, offsets, weights, *rest), grad, ctx.grouping)
        ctx.grouping = None
        d_weights = chosen.weight_gradient(*arguments) if ctx.needs_input_grad[3] else None
        if not any(ctx.needs_input_grad[4:]):
            return None, None, None, d_weights, None, *[None] * len(core_leaves)
        flat = chosen.core_gradient(*arguments)
        if core_leaves:
            return None, None, None, d_weights, None, *split_gradient(flat, cores)
        return None, None, None, d_weights, flat


def _batch(ids: Tensor, offsets: Tensor, weights: Any, size: int, keys: list[int], orders: list[Tensor]) -> Batch:
    """An operator cannot take None in a list, so an empty order stands for it."""
    return Batch(ids, offsets, weights, size, tuple(keys), [order if len(order) else None for order in orders])


@torch.library.custom_op("flowtt::lookup", mutates_args=())
def _lookup(
    cores: list[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    size: int,
    keys: list[int],
    orders: list[Tensor],
    spec: str,
) -> Tensor:
    batch = _batch(ids, offsets, weights, size, keys, orders)
    return _shared(spec).backend_for(cores, batch).infer(cores, batch)


@torch.library.custom_op("flowtt::lookup_backward", mutates_args=())
def _lookup_backward(
    grad: Tensor,
    of_weights: bool,
    cores: list[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    keys: list[int],
    orders: list[Tensor],
    spec: str,
) -> Tensor:
    """The gradient of the weights, or else the flat gradient of the cores."""
    batch = _batch(ids, offsets, weights, len(grad), keys, orders)
    chosen = _shared(spec).backend_for(cores, batch)
    return (chosen.weight_gradient if of_weights else chosen.core_gradient)(cores, batch, grad, None)


@_lookup.register_fake
def _(
    cores: list[Tensor], ids: Tensor, offsets: Tensor, weights: Any, size: int, keys: Any, orders: Any, spec: str
) -> Tensor:
    return cores[0].new_empty(size, _shared(spec).layout.width)


@_lookup_backward.register_fake
def _(
    grad: Tensor,
    of_weights: bool,
    cores: Any,
    ids: Tensor,
    offsets: Tensor,
    weights: Any,
    keys: Any,
    orders: Any,
    spec: str,
) -> Tensor:
    return grad.new_empty(ids.shape if of_weights else (_shared(spec).layout.gradient_size,))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    cores, ids, offsets, weights, _, ctx.keys, ctx.orders, ctx.spec = inputs
    ctx.save_for_backward(ids, offsets, weights, *cores)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    ids, offsets, weights, *cores = ctx.saved_tensors
    arguments = (cores, ids, offsets, weights, ctx.keys, ctx.orders, ctx.spec)
    d_weights = _lookup_backward(grad, True, *arguments) if ctx.needs_input_grad[3] else None
    d_cores = split_gradient(_lookup_backward(grad, False, *arguments), cores)
    return d_cores, None, None, d_weights, None, None, [None] * len(ctx.orders), None


_lookup.register_autograd(_differentiate, setup_context=_save)
