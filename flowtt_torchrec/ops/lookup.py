"""The lookup over many tables: the choice of a backend, the autograd rule and the `torch.library` operators."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from flowtt_torchrec import internals
from flowtt_torchrec.ops import hot
from flowtt_torchrec.ops.batch import ON_BAD_ID, Batch, Reports, check_batch
from flowtt_torchrec.ops.cuda import runtime
from flowtt_torchrec.ops.cuda.backend import CudaBackend
from flowtt_torchrec.ops.layout import Feature, Layout, split_gradient
from flowtt_torchrec.ops.reduced import ReducedBackend
from flowtt_torchrec.ops.table import Tables, tt_tables
from flowtt_torchrec.ops.torch_backend import TorchBackend
from flowtt_torchrec.ops.update import CoreUpdate, ForwardCall, refuse_compiled_autograd
from flowtt_torchrec.tt.shape import NUM_CORES, TTShape

DEFAULT_WORKSPACE_BYTES = 256 * 2**20
MIN_WORKSPACE_BYTES = 2**20


class Backend(Protocol):
    """Computes the lookups of one layout on one device."""

    def group(self, tables: Tables, batch: Batch) -> Any:
        """Start grouping the ids for a later `forward`, and return that; or None, where it would gain nothing."""

    def upkeep(self, tables: Tables, batch: Batch, chosen: tuple[int, ...]) -> None:
        """Count the batch for the hot rows of the `chosen` tables, and admit and evict rows."""

    def forward(self, tables: Tables, batch: Batch, trains: bool, grouping: Any = None) -> tuple[Tensor, Any]:
        """The output, and if it `trains`, the grouping of the ids for the gradients to reuse."""

    def core_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: Any) -> Tensor:
        """The flat gradient of all parameters. `grouping` comes from `forward`, or is None."""

    def weight_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: Any) -> Tensor:
        """The gradient of the per-sample weights."""

    def check_ids(self) -> None:
        """Wait for the lookups made so far, and report their bad ids and offsets."""


def create_backend(layout: Layout, tables: Tables, on_bad_id: str, workspace_bytes: int, allow_tf32: bool) -> Backend:
    """The backend for the device of `tables`, and for any others that hold the same kinds of tensor."""
    if any(depth != NUM_CORES for depth in layout.depths):
        options = on_bad_id, workspace_bytes, allow_tf32
        return ReducedBackend(layout, tables, lambda layout, tables: create_backend(layout, tables, *options))
    if gpu := runtime.gpu_of(tables.device):
        return CudaBackend(gpu, layout, tables, Reports(layout, on_bad_id, gpu.pinned), workspace_bytes, allow_tf32)
    if tables.device.type != "cpu":
        raise RuntimeError(f"TT tables run on CPU and CUDA devices, not on {tables.device}")
    return TorchBackend(layout, workspace_bytes)


def describe_backend(device: torch.device) -> str:
    """One line on the backend that serves tensors on `device`."""
    gpu = runtime.gpu_of(device)
    return gpu.describe() if gpu else "PyTorch operators (CPU)"


class Lookup:
    """Looks up every feature of a batch in TT tables in one call, with gradients. `Layout` describes the output."""

    def __init__(
        self,
        names: Sequence[str],
        shapes: Sequence[TTShape],
        features: Sequence[Feature],
        on_bad_id: str = "warn",
        workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
        allow_tf32: bool = False,
        sequences: bool = False,
        hot_rows: Sequence[int] = (),
    ) -> None:
        if on_bad_id not in ON_BAD_ID:
            raise ValueError(f"on_bad_id must be one of {ON_BAD_ID}, got {on_bad_id!r}")
        if workspace_bytes < MIN_WORKSPACE_BYTES:
            raise ValueError(f"workspace_bytes must be at least {MIN_WORKSPACE_BYTES}, got {workspace_bytes}")
        self.layout = Layout(names, shapes, features, sequences, hot_rows)
        self.options = (on_bad_id, int(workspace_bytes), bool(allow_tf32))
        self.backends: dict[torch.device, Backend] = {}
        # Everything above as text, because an operator cannot take Python objects.
        listed = ([dataclasses.astuple(item) for item in items] for items in (shapes, features))
        self.spec = json.dumps(
            [names, *listed, (*self.options, sequences, hot_rows)], default=lambda part: [part.start, part.stop]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_spec, (self.spec,)

    def __call__(
        self,
        tables: Tables,
        batch: Batch,
        update_of: Callable[[list[Tensor]], CoreUpdate | None] = lambda _: None,
        grouping: Any = None,
    ) -> Tensor:
        """The output for `batch`.

        `update_of(parameters)` gives the update that takes their gradient, or None to send it through autograd. It is
        asked once the device has work, since going over hundreds of tables takes the host a while. `grouping` comes
        from `group`, or is None.
        """
        trains, backend = torch.is_grad_enabled(), self.backend_for(tables, batch)
        out, grouping = backend.forward(tables, batch, trains, grouping)
        if not trains:
            return out
        for _, weight, index in tables.hot_tensors:
            hot.watch(weight, index)
        call, update = ForwardCall(backend, tables, grouping), update_of(tables.parameters)
        leaves = (None, *tables.parameters) if update is None else update.watch(call)
        return _LookupFunction.apply([out], call, update, batch, batch.weights, *leaves)

    def group(self, tables: Tables, batch: Batch) -> Any:
        """Start grouping the ids of a later call, so that the device has work meanwhile."""
        return self.backend_for(tables, batch).group(tables, batch)

    def upkeep(self, tables: Tables, batch: Batch, chosen: Sequence[int]) -> None:
        """Before a call that trains them: let `batch` decide which rows of the `chosen` tables are hot."""
        if chosen := tuple(filter(self.layout.features_of.__getitem__, chosen)):
            self.backend_for(tables, batch).upkeep(tables, batch, chosen)
            for place in chosen:
                hot.after_upkeep(*tables.hot_tensors[self.layout.hot_place[place]][1:])

    def backend_for(self, tables: Tables, batch: Batch) -> Backend:
        """Check `batch`, and return the backend for the device of `tables`."""
        check_batch(batch, tables.device)
        if tables.device not in self.backends:
            self.backends[tables.device] = create_backend(self.layout, tables, *self.options)
        return self.backends[tables.device]

    def check_ids(self) -> None:
        """Wait for the lookups made so far, compiled ones too, and report their bad ids and offsets."""
        for lookup in self, _shared(self.spec):
            for backend in lookup.backends.values():
                backend.check_ids()


# Pickled models name this function.
def _from_spec(spec: str) -> Lookup:
    names, shapes, features, options = json.loads(spec)
    features = [
        Feature(table, key, mean, rows and range(*rows), columns and range(*columns), *hashed)
        for table, key, mean, rows, columns, *hashed in features
    ]
    return Lookup(names, [TTShape(*shape) for shape in shapes], features, *options)


_shared = functools.cache(_from_spec)


class _LookupFunction(torch.autograd.Function):
    """Attaches a computed output to the graph. Unlike the operators below, it keeps the grouping for backward."""

    @staticmethod
    def forward(
        ctx: Any,
        out: list[Tensor],
        call: ForwardCall,
        update: CoreUpdate | None,
        batch: Batch,
        weights: Tensor | None,
        update_leaf: Tensor | None,
        *cores: Tensor,
    ) -> Tensor:
        ctx.call, ctx.update, ctx.sizes, ctx.linked = call, update, batch[3:], len(cores)
        ctx.save_for_backward(batch.ids, batch.offsets, weights, *(() if update else cores))
        return out[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return torch.autograd.function.once_differentiable(_LookupFunction.backward)(ctx, grad)  # type: ignore[no-any-return]
        call, update = ctx.call, ctx.update
        ids, offsets, weights, *cores = ctx.saved_tensors
        batch, tables = Batch(ids, offsets, weights, *ctx.sizes), call.tables
        if update:
            refuse_compiled_autograd()
            leaf, *linked = (node for node, _ in ctx.next_functions[-1 - ctx.linked :])
            if not (updates := internals.backward_reaches(leaf)) or ctx.needs_input_grad[4]:
                update.check_unchanged(call)
        elif any(core is not held for core, held in zip(cores, tables.parameters, strict=True)):
            # A hook on saved tensors, as under checkpointing or offloading, has given back other ones.
            tables = tables.with_parameters(cores)
        arguments = (tables, batch, grad, call.grouping)
        d_weights = call.backend.weight_gradient(*arguments) if ctx.needs_input_grad[4] else None
        d_cores: Sequence[Tensor | None] = [None] * ctx.linked
        wants_cores = any(ctx.needs_input_grad[6:])
        if update:
            if updates:
                update.receive(call, batch, grad)
                return None, None, None, None, d_weights, None, *d_cores
            if wants_cores := any(map(internals.backward_reaches, linked)):
                update.check_named_gradients(ctx.linked)
        if wants_cores:
            d_cores = split_gradient(call.backend.core_gradient(*arguments), tables.parameters)
        call.grouping = None
        return None, None, None, None, d_weights, None, *d_cores


def _tables(parameters: list[Tensor], indexes: list[Tensor], spec: str) -> Tables:
    """`indexes` has each table's order, empty in place of None, or one empty order for all; then the hot rows'."""
    layout = _shared(spec).layout
    cores, orders = len(layout.core_shapes), len(indexes) - len(layout.hot_place)
    listed = [order if order.numel() else None for order in indexes[:orders]]
    listed = listed if any(order is not None for order in listed) else []
    hots = zip(layout.hot_place, parameters[cores:], indexes[orders:], strict=True)
    return Tables(tt_tables(parameters[:cores], listed, layout.depths, hots), parameters[0].device)


# Graphs and scripts hold this operator, with `Lookup.spec` as its last argument.
@torch.library.custom_op("flowtt::lookup", mutates_args=())
def _lookup(
    parameters: list[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    size: int,
    keys: list[int],
    indexes: list[Tensor],
    spec: str,
) -> Tensor:
    tables, batch = _tables(parameters, indexes, spec), Batch(ids, offsets, weights, size, tuple(keys))
    return _shared(spec).backend_for(tables, batch).forward(tables, batch, False)[0]


@torch.library.custom_op("flowtt::lookup_backward", mutates_args=())
def _lookup_backward(
    grad: Tensor,
    of_weights: bool,
    parameters: list[Tensor],
    ids: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    size: int,
    keys: list[int],
    indexes: list[Tensor],
    spec: str,
) -> Tensor:
    """The gradient of the weights, or else the flat gradient of the parameters."""
    tables, batch = _tables(parameters, indexes, spec), Batch(ids, offsets, weights, size, tuple(keys))
    backend = _shared(spec).backend_for(tables, batch)
    return (backend.weight_gradient if of_weights else backend.core_gradient)(tables, batch, grad, None)


@_lookup.register_fake
def _(
    parameters: list[Tensor], ids: Tensor, offsets: Tensor, weights: Any, size: int, keys: Any, indexes: Any, spec: str
) -> Tensor:
    return parameters[0].new_empty(_shared(spec).layout.output_shape(ids.shape[0], size))


@_lookup_backward.register_fake
def _(
    grad: Tensor,
    of_weights: bool,
    parameters: Any,
    ids: Tensor,
    offsets: Tensor,
    weights: Any,
    size: int,
    keys: Any,
    indexes: Any,
    spec: str,
) -> Tensor:
    return grad.new_empty(ids.shape if of_weights else (_shared(spec).layout.gradient_size,))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    parameters, ids, offsets, weights, ctx.size, ctx.keys, ctx.indexes, ctx.spec = inputs
    ctx.save_for_backward(ids, offsets, weights, *parameters)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    ids, offsets, weights, *parameters = ctx.saved_tensors
    arguments = (parameters, ids, offsets, weights, ctx.size, ctx.keys, ctx.indexes, ctx.spec)
    d_weights = _lookup_backward(grad, True, *arguments) if ctx.needs_input_grad[3] else None
    d_parameters = split_gradient(_lookup_backward(grad, False, *arguments), parameters)
    return d_parameters, None, None, d_weights, None, None, [None] * len(ctx.indexes), None


_lookup.register_autograd(_differentiate, setup_context=_save)
