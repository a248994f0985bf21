"""The lookup over many tables: the choice of a backend, the autograd rule and the `torch.library` operators."""

import dataclasses
import functools
import json
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from flowtt_torchrec import internals
from flowtt_torchrec.ops.batch import FORGIVING, ON_BAD_ID, Batch, ImmediateReports, Reports, check_batch, count_keys
from flowtt_torchrec.ops.cuda import runtime
from flowtt_torchrec.ops.cuda.backend import CudaBackend
from flowtt_torchrec.ops.decay import OwnOptimizerDecay
from flowtt_torchrec.ops.hot_backend import HotBackend
from flowtt_torchrec.ops.layout import Feature, Layout
from flowtt_torchrec.ops.reduced import ReducedBackend
from flowtt_torchrec.ops.table import Tables, tt_tables
from flowtt_torchrec.ops.torch_backend import TorchBackend
from flowtt_torchrec.tt.shape import NUM_CORES, TTShape

DEFAULT_WORKSPACE_BYTES = 384 * 2**20
MIN_WORKSPACE_BYTES = 2**20


class Backend(Protocol):
    """Computes the lookups of one layout on one device."""

    def group(self, tables: Tables, batch: Batch) -> Any:
        """Start grouping the ids for a later `forward`, and return that; or None, where it would gain nothing."""

    def forward(self, tables: Tables, batch: Batch, trains: bool, grouping: Any = None) -> tuple[Tensor, Any]:
        """The output, and if it `trains`, the grouping of the ids for the gradients to reuse."""

    def core_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: Any) -> Tensor:
        """The flat gradient, which leaves out packed hot rows. `grouping` comes from `forward`, or is None."""

    def weight_gradient(self, tables: Tables, batch: Batch, grad: Tensor, grouping: Any) -> Tensor:
        """The gradient of the per-sample weights."""

    def check_ids(self) -> None:
        """Wait for the lookups made so far, and report their bad ids and offsets."""


def create_backend(layout: Layout, tables: Tables, on_bad_id: str, workspace_bytes: int) -> Backend:
    """The backend for the device of `tables`, and for any others that hold the same kinds of tensor."""
    if any(depth != NUM_CORES for depth in layout.depths):
        options = on_bad_id, workspace_bytes
        return ReducedBackend(layout, tables, lambda layout, tables: create_backend(layout, tables, *options))
    if gpu := runtime.gpu_of(tables.device):
        return CudaBackend(gpu, layout, tables, Reports(layout, on_bad_id, gpu.pinned), workspace_bytes)
    if tables.device.type != "cpu":
        raise RuntimeError(f"TT tables run on CPU and CUDA devices, not on {tables.device}")
    if on_bad_id in FORGIVING:
        return TorchBackend(layout, workspace_bytes, ImmediateReports(layout, on_bad_id))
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
        hot_widths: Sequence[int] = (),
    ) -> None:
        if on_bad_id not in ON_BAD_ID + FORGIVING:
            raise ValueError(f"on_bad_id must be one of {ON_BAD_ID}, got {on_bad_id!r}")
        if workspace_bytes < MIN_WORKSPACE_BYTES:
            raise ValueError(f"workspace_bytes must be at least {MIN_WORKSPACE_BYTES}, got {workspace_bytes}")
        self.layout = Layout(names, shapes, features, sequences, hot_rows, hot_widths)
        self.options = (on_bad_id, int(workspace_bytes))
        self.backends: dict[torch.device, Backend] = {}
        self.decay = OwnOptimizerDecay()
        self._hot_backends: dict[torch.device, HotBackend] = {}
        self._counted_keys: tuple[tuple[int, ...], int] = (), 0
        # Everything above as text, because an operator cannot take Python objects.
        listed = ([dataclasses.astuple(item) for item in items] for items in (shapes, features))
        self.spec = json.dumps(
            [names, *listed, (*self.options, bool(allow_tf32), sequences, hot_rows, hot_widths)],
            default=lambda part: [part.start, part.stop],
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_spec, (self.spec,)

    def __call__(self, tables: Tables, batch: Batch) -> Tensor:
        """The output for `batch`. The gradients of the tables' parameters go through autograd."""
        trains = torch.is_grad_enabled()
        backend = self.backend_for(tables, batch)
        with internals.without_subclasses():
            out, grouping = backend.forward(tables, batch, trains)
        if not trains:
            return out
        self.decay.follow_optimizers(tables)
        return _LookupFunction.apply([out], (self, backend, tables, grouping), batch, batch.weights, *tables.parameters)

    def group(self, tables: Tables, batch: Batch) -> Any:
        """Start grouping the ids of a later call, so that the device has work meanwhile."""
        return self.backend_for(tables, batch).group(tables, batch)

    def hot_backend(self, device: torch.device) -> HotBackend:
        if device not in self._hot_backends:
            self._hot_backends[device] = HotBackend(self.layout, device)
        return self._hot_backends[device]

    def packed_gradients(self, tables: Tables, batch: Batch, grad: Tensor, indexes: Iterable[int]) -> dict[int, Tensor]:
        """The dense gradients of the packed weights among the parameters at `indexes`, by index."""
        wanted = self.layout.packed_parameters.intersection(indexes)
        if not wanted:
            return {}
        backend = self.hot_backend(tables.device)
        return backend.dense_gradients(tables, backend.entries(tables, batch, grad).sorted(), sorted(wanted))

    def backend_for(self, tables: Tables, batch: Batch) -> Backend:
        """Check `batch`, and return the backend for the device of `tables`."""
        keys, count = self._counted_keys
        if batch.keys is not keys:
            count = count_keys(batch.keys)
            self._counted_keys = batch.keys, count
        check_batch(batch, tables.device, count)
        if tables.device not in self.backends:
            self.backends[tables.device] = create_backend(self.layout, tables, *self.options)
        return self.backends[tables.device]

    def check_ids(self, first_core: Tensor | None = None) -> None:
        """Wait for the lookups made so far, and report their bad ids and offsets.

        With `first_core`, that takes in the lookups that graphs have made in the model whose first core it is.
        """
        lookups = [self]
        if first_core is not None:
            lookups.append(_lookup_of_model(first_core, self.spec))
        for lookup in lookups:
            for backend in lookup.backends.values():
                backend.check_ids()


# Pickled models name this function.
def _from_spec(spec: str) -> Lookup:
    names, shapes, features, options = json.loads(spec)
    features = [
        Feature(table, key, mean, rows and range(*rows), columns and range(*columns), *later_fields)
        for table, key, mean, rows, columns, *later_fields in features
    ]
    return Lookup(names, [TTShape(*shape) for shape in shapes], features, *options)


@functools.cache
def _layout_of(spec: str) -> Layout:
    return _from_spec(spec).layout


# The operators' lookups: by the storage of a model's first core, then by that core's place in it and the spec.
_BY_MODEL: weakref.WeakKeyDictionary[Any, dict[tuple[int, str], Lookup]] = weakref.WeakKeyDictionary()


def _lookup_of_model(first_core: Tensor, spec: str) -> Lookup:
    """An operator gets only tensors and a spec, which models of one architecture share. Each needs its own backend."""
    lookups = _BY_MODEL.setdefault(first_core.untyped_storage(), {})
    key = int(first_core.storage_offset()), spec
    if key not in lookups:
        lookups.setdefault(key, _from_spec(spec))
    return lookups[key]


class _LookupFunction(torch.autograd.Function):
    """Attaches a computed output to the graph. Unlike the operators below, it keeps the grouping for backward."""

    @staticmethod
    def forward(
        ctx: Any,
        out: list[Tensor],
        call: tuple[Lookup, Backend, Tables, Any],
        batch: Batch,
        weights: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        ctx.lookup, ctx.backend, ctx.tables, ctx.grouping = call
        ctx.form = batch.size, batch.keys
        # A hook on saved tensors would unpack a packed weight, whose values no gradient of a parameter needs.
        packed = ctx.lookup.layout.packed_parameters
        saved = [None if index in packed else each for index, each in enumerate(parameters)] if packed else parameters
        ctx.save_for_backward(batch.ids, batch.offsets, weights, *saved)
        return out[0]

    @staticmethod
    @internals.never_compiled_alone
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return torch.autograd.function.once_differentiable(_LookupFunction.backward)(ctx, grad)  # type: ignore[no-any-return]
        ids, offsets, weights, *parameters = ctx.saved_tensors
        tables = ctx.tables
        for index in ctx.lookup.layout.packed_parameters:
            parameters[index] = tables.parameters[index]
        if any(saved is not held for saved, held in zip(parameters, tables.parameters, strict=True)):
            # A hook on saved tensors, as under checkpointing or offloading, has given back other ones.
            tables = tables.with_parameters(parameters)
        arguments = tables, Batch(ids, offsets, weights, *ctx.form), grad, ctx.grouping
        ctx.grouping = None
        d_weights = None
        d_parameters: list[Any] = [None] * len(parameters)
        with internals.without_subclasses():
            if ctx.needs_input_grad[3]:
                d_weights = ctx.backend.weight_gradient(*arguments)
            if any(ctx.needs_input_grad[4:]):
                d_parameters = ctx.lookup.layout.split_gradient(ctx.backend.core_gradient(*arguments))
                packed = ctx.lookup.layout.packed_parameters
                wanted = [index for index in packed if ctx.needs_input_grad[4 + index]]
                dense = ctx.lookup.packed_gradients(*arguments[:3], wanted)
                for index in packed:
                    d_parameters[index] = dense.get(index)
        return None, None, None, d_weights, *d_parameters


def _tables(parameters: list[Tensor], indexes: list[Tensor], spec: str) -> Tables:
    """`indexes` has each table's order, empty in place of None, or one empty order for all.

    Each hot index follows, and after a packed one its codes.
    """
    layout = _layout_of(spec)
    cores = len(layout.core_shapes)
    orders = len(indexes) - len(layout.hot_place) - len(layout.packed_place)
    listed = [order if order.numel() else None for order in indexes[:orders]]
    listed = listed if any(order is not None for order in listed) else []
    rest = iter(indexes[orders:])
    hots = []
    codes = []
    for table, weight in zip(layout.hot_place, parameters[cores:], strict=True):
        hots.append((table, weight, next(rest)))
        if table in layout.packed_place:
            codes.append((table, next(rest)))
    each = tt_tables(parameters[:cores], listed, layout.depths, hots, codes)
    return Tables(each, parameters[0].device, in_operator=True)


def _graph_gradient_sizes(layout: Layout) -> list[int]:
    """A graph's gradient is the flat one, and then that of each packed weight."""
    return [layout.gradient_size, *(math.prod(layout.hot_shape(table)) for table in layout.packed_place)]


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
    return _lookup_of_model(parameters[0], spec).backend_for(tables, batch).forward(tables, batch, False)[0]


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
    lookup = _lookup_of_model(parameters[0], spec)
    lookup.decay.follow_optimizers(tables)
    backend = lookup.backend_for(tables, batch)
    if of_weights:
        return backend.weight_gradient(tables, batch, grad, None)
    flat = backend.core_gradient(tables, batch, grad, None)
    packed = lookup.packed_gradients(tables, batch, grad, lookup.layout.packed_parameters)
    return torch.cat([flat, *map(torch.flatten, packed.values())]) if packed else flat


@_lookup.register_fake
def _(
    parameters: list[Tensor], ids: Tensor, offsets: Tensor, weights: Any, size: int, keys: Any, indexes: Any, spec: str
) -> Tensor:
    return parameters[0].new_empty(_layout_of(spec).output_shape(ids.shape[0], size))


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
    return grad.new_empty(ids.shape if of_weights else (sum(_graph_gradient_sizes(_layout_of(spec))),))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    parameters, ids, offsets, weights, ctx.size, ctx.keys, ctx.indexes, ctx.spec = inputs
    ctx.save_for_backward(ids, offsets, weights, *parameters)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    ids, offsets, weights, *parameters = ctx.saved_tensors
    arguments = (parameters, ids, offsets, weights, ctx.size, ctx.keys, ctx.indexes, ctx.spec)
    d_weights = _lookup_backward(grad, True, *arguments) if ctx.needs_input_grad[3] else None
    layout = _layout_of(ctx.spec)
    flat, *packed = _lookup_backward(grad, False, *arguments).split(_graph_gradient_sizes(layout))
    d_parameters = layout.split_gradient(flat)
    for table, gradient in zip(layout.packed_place, packed, strict=True):
        d_parameters[layout.hot_parameter(table)] = gradient.view(layout.hot_shape(table))
    return d_parameters, None, None, d_weights, None, None, [None] * len(ctx.indexes), None


_lookup.register_autograd(_differentiate, setup_context=_save)
internals.allow_subclasses_among_fakes(_lookup)
