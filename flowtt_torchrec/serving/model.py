"""The frozen model: how it is made from a trained or a saved one, keeps to a memory budget, and follows its traffic."""

import functools
import itertools
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor, nn
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.distributed.checkpoint.folder import Folder
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.modules.attachments import copy_with
from flowtt_torchrec.modules.collection import TTEmbeddingCollection, tables_of
from flowtt_torchrec.modules.mismatch import is_of_a_table, like_advice
from flowtt_torchrec.modules.sizing import free_bytes, require_memory
from flowtt_torchrec.modules.swap import find_collections, refuse_meta, refuse_subclasses
from flowtt_torchrec.ops.cuda.backend import CORE_FORMATS
from flowtt_torchrec.serving import traffic
from flowtt_torchrec.serving.balancer import Balancer
from flowtt_torchrec.serving.budget import MAX_WORKSPACE_HALVINGS, Needs, needs_of, scratch_bytes
from flowtt_torchrec.serving.collection import MAX_LANES, FrozenCollection, Stored
from flowtt_torchrec.serving.description import describe
from flowtt_torchrec.serving.extra_state import (
    UNSAVED,
    add_buffers,
    extra_state,
    restore_extra_state,
    saved_as_unsaved,
    unsaved_buffers,
)
from flowtt_torchrec.serving.folder import read_folder, write_folder
from flowtt_torchrec.serving.plain_tables import parts_of, plain_tables, restore_state, stored_state
from flowtt_torchrec.timing import latencies_ms, synchronize

# All samples are kept in host memory, so an endless loader is refused.
MAX_SAMPLES = 10_000
MAX_GRAPH_BATCH_SIZE = 65_536
DEFAULT_CONCURRENCY = 8
# The whole model is timed this often, over all samples, or for this long.
P99_CALLS, P99_SECONDS = 500, 1.0
_FROZEN_KINDS = (EmbeddingBagCollection, TTEmbeddingCollection)
_IF_SHARDED = "load its checkpoint into an unsharded model, and prepare that"


def prepare_for_inference(
    model: nn.Module,
    sample_batches: Iterable[Any],
    *,
    gpu_bytes: float,
    p99_ms: float | None = None,
    device: torch.device | str | None = None,
    core_dtype: torch.dtype = torch.float32,
    graph_batch_size: int | None = None,
    count_every: int = 200,
    concurrency: int | None = None,
) -> "FrozenModel":
    """A frozen copy of an unsharded `model`, with each table in the form that gives the lowest latency.

    Args:
        sample_batches: typical inputs, the largest among them. Each is the model's argument, or a tuple of them.
        gpu_bytes: the most that the copy may allocate: tables, other parameters, scratch memory and its output.
        p99_ms: the most that the 99th percentile of a call's latency may be.
        device: where it runs. By default that is the model's GPU, else the current one, else the CPU.
        core_dtype: `torch.float16` or `torch.bfloat16` halves the cores; `placement` gives each table's error.
        graph_batch_size: batches up to this size are replayed as a CUDA graph, where that saves launches.
            By default it is the largest sample of up to 1,024 rows; 0 turns graphs off.
        count_every: one request in about this many is counted for `rebalance`; 0 counts none.
        concurrency: this many requests on different streams run side by side, each with scratch memory of its own.
            By default it is up to 8, as far as the tables leave room.

    Raises:
        ValueError: if the budget or the objective cannot be met, with the best that can.

    Example::

        served = prepare_for_inference(model, [(dense, sparse)], gpu_bytes=2e9)
    """
    if not 0 <= gpu_bytes < math.inf:
        raise ValueError(f"gpu_bytes must be a finite number that is not negative, got {gpu_bytes}")
    if p99_ms is not None and not p99_ms > 0:
        raise ValueError(f"p99_ms must be above 0, got {p99_ms}")
    if core_dtype not in CORE_FORMATS:
        raise ValueError(f"core_dtype must be one of {list(CORE_FORMATS)}, got {core_dtype!r}")
    if not 0 <= (graph_batch_size or 0) <= MAX_GRAPH_BATCH_SIZE:
        raise ValueError(f"graph_batch_size must be from 0 to {MAX_GRAPH_BATCH_SIZE}, got {graph_batch_size}")
    if count_every < 0:
        raise ValueError(f"count_every must not be negative, got {count_every}")
    if concurrency is not None and not 1 <= concurrency <= MAX_LANES:
        raise ValueError(f"concurrency must be from 1 to {MAX_LANES}, got {concurrency}")
    collections = _collections(model)
    refuse_meta(model)
    samples, chosen = _samples(sample_batches), _device(model, device)
    frozen = {collection: FrozenCollection(collection, chosen, core_dtype) for collection in collections}
    served = FrozenModel(copy_with(model, frozen), chosen)
    served._place(samples, int(gpu_bytes), p99_ms, graph_batch_size, count_every, concurrency)
    return served


def load_for_inference(
    folder: str | os.PathLike[str], model: nn.Module, *, device: torch.device | str | None = None
) -> "FrozenModel":
    """Return the frozen model that `FrozenModel.save` wrote to `folder`, with its placement and caches.

    Args:
        folder: a path, or an fsspec URL.
        model: built as the trained one was, or by `compress(model, like=folder)`. Only its structure is used, so it may
            be on the meta device.
        device: where it runs. By default that is the model's GPU, else the current one, else the CPU.

    Raises:
        ValueError: if the folder is damaged, is of a later format, or does not fit `model` or the device's memory.

    Example::

        model = compress(build_model(device=torch.device("meta")), like="frozen")
        served = load_for_inference("frozen", model)
    """
    found = find_collections(model, (EmbeddingBagCollection, EmbeddingCollection), _IF_SHARDED)
    chosen = _device(model, device)
    record, _, tensors = read_folder(Folder(folder))
    paths = {}
    for path, module in model.named_modules():
        # A sequence collection of dense tables was frozen if it was a TT collection, which `model`'s need not be.
        if module in found and (isinstance(module, _FROZEN_KINDS) or path in record["collections"]):
            paths[path] = module
    refuse_subclasses(paths.values())
    others = _other_tensors(model, list(paths.values()))
    of_tables = stored_state(model)
    saved = {key.removeprefix("model/"): each for key, each in tensors.items() if key.startswith("model/")}
    # Modules make and resize such buffers as they run, so a fresh model need not have them as they were saved.
    unsaved = unsaved_buffers(model) | saved_as_unsaved(record, saved, model)
    _refuse_mismatch(
        folder,
        _contents({path: own["tables"] for path, own in record["collections"].items()}, saved, unsaved),
        _contents({path: describe(collection) for path, collection in paths.items()}, others | of_tables, unsaved),
    )
    require_memory(f"the frozen model in {folder}", record["placement"]["gpu_bytes"], chosen)
    copies: dict[int, Any] = {}
    for name, tensor in others.items():
        if name in saved:
            copies[id(tensor)] = nn.Parameter(saved[name], False) if isinstance(tensor, nn.Parameter) else saved[name]
    frozen = {}
    for place, (path, own) in enumerate(record["collections"].items()):
        held = {key.partition("/")[2]: each for key, each in tensors.items() if key.startswith(f"{place}/")}
        dtype = getattr(torch, own["core_dtype"])
        frozen[paths[path]] = FrozenCollection(paths[path], chosen, dtype, Stored(own, held))
    loaded = copy_with(model, frozen, copies)
    add_buffers(loaded, {name: tensor for name, tensor in saved.items() if name in unsaved and name not in others})
    restore_state(loaded, saved, chosen)
    restore_extra_state(loaded, tensors, folder)
    served = FrozenModel(loaded, chosen)
    served.budget = Budget(**record["budget"])
    tables = {name: TablePlacement(**own) for name, own in record["placement"]["tables"].items()}
    served.placement = Placement(**record["placement"] | {"tables": tables})
    return served


@dataclass(frozen=True)
class TablePlacement:
    # "tt", "cached", "dense" or "host".
    form: str
    cached_rows: int
    gpu_bytes: int
    # The relative error of the table's rows from 16-bit cores.
    core_error: float


@dataclass(frozen=True)
class Placement:
    """On `concurrency` requests like the samples, the model takes at most `gpu_bytes`. One is predicted `p99_ms`."""

    tables: dict[str, TablePlacement]
    gpu_bytes: int
    p99_ms: float
    concurrency: int = 1

    def __str__(self) -> str:
        width = max(map(len, ["Table", *self.tables]))
        lines = [f"{'Table':{width}}  {'Form':6}  {'Cached rows':>11}  {'On the GPU':>10}  {'Core error':>10}"]
        lines += [
            f"{name:{width}}  {table.form:6}  {table.cached_rows:11,}  {decimal(table.gpu_bytes):>10}  "
            f"{table.core_error:10.2g}"
            for name, table in self.tables.items()
        ]
        total = (
            f"At most {decimal(self.gpu_bytes)} with parameters and scratch memory; predicted P99 {self.p99_ms:.3g} ms"
        )
        return "\n".join([*lines, total])


@dataclass
class Budget:
    """What was asked for, and what the first placement learned.

    Attributes:
        reserved, room: the bytes that all placements need, and the most that the tables' forms may add.
        other_ms: what the rest of the model adds to the P99.
    """

    gpu_bytes: int
    p99_ms: float | None
    reserved: int = 0
    room: int = 0
    other_ms: float = 0.0
    concurrency: int = 1


class FrozenModel(nn.Module):
    """Called as the trained model is, from any number of threads. `placement` says where its tables are."""

    placement: Placement
    budget: Budget

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module, self.device = module.to(device).requires_grad_(False), device
        self._collections = {path: each for path, each in module.named_modules() if isinstance(each, FrozenCollection)}
        self._rebalancing = threading.Lock()
        self.eval()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_rebalancing": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        device = next(iter(state["_collections"].values())).device
        super().__setstate__(state | {"_rebalancing": threading.Lock(), "device": device})

    def forward(self, *arguments: Any, **named: Any) -> Any:
        named = named and {name: self._moved(value) for name, value in named.items()}
        return self.module(*map(self._moved, arguments), **named)

    def train(self, mode: bool = True) -> "FrozenModel":
        """It stays in evaluation mode."""
        return super().train(False)

    def check_ids(self) -> None:
        """Wait for the GPU and report the bad ids that have not been reported yet."""
        synchronize(self.device)
        for collection in self._collections.values():
            collection.poll()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model to a new or empty `folder`, for `load_for_inference`. No request is written.

        Args:
            folder: a path, or an fsspec URL such as "s3://bucket/frozen".

        Raises:
            ValueError: if `folder` already holds anything, or another save to it finishes first.
            OSError: with the file and the cause, if it cannot be written.
        """
        with self._rebalancing:
            stored = {path: collection.stored() for path, collection in self._collections.items()}
            record: dict[str, Any] = {"placement": asdict(self.placement), "budget": asdict(self.budget)}
        others = _other_tensors(self.module, []) | stored_state(self.module)
        tensors = {f"model/{name}": tensor for name, tensor in others.items()}
        tensors |= extra_state(self.module)
        record[UNSAVED] = sorted(unsaved_buffers(self.module))
        for place, own in enumerate(stored.values()):
            tensors |= {f"{place}/{key}": tensor for key, tensor in own.tensors.items()}
        record["collections"] = {path: own.record for path, own in stored.items()}
        write_folder(Folder(folder), record, tensors)

    def rebalance(self) -> Placement:
        """Place the tables again, for the latest requests that were counted. Requests may go on meanwhile.

        A model that was loaded or copied keeps its placement, with a warning, until it has counted enough requests.
        """
        collections = list(self._collections.values())
        if not all(each.log.is_full for each in collections):
            warnings.warn("too few requests have been counted since loading to rebalance", RuntimeWarning, stacklevel=2)
            return self.placement
        with self._rebalancing:
            self._pause_logs(True)
            try:
                self._report(
                    Balancer(collections, [each.engine.capacity for each in collections]).balance(self.budget.room)
                )
            finally:
                self._pause_logs(False)
            if self.placement.p99_ms > (self.budget.p99_ms or math.inf):
                warnings.warn(self._missed_objective(), RuntimeWarning, stacklevel=2)
            return self.placement

    def _place(
        self,
        samples: Sequence[tuple[Any, ...]],
        gpu_bytes: int,
        p99_ms: float | None,
        graph_batch_size: int | None,
        count_every: int,
        concurrency: int | None,
    ) -> None:
        """The first placement, which also learns what the rest of the model takes in memory and time."""
        collections = list(self._collections.values())
        budget = self.budget = Budget(gpu_bytes, p99_ms, concurrency=concurrency or 1)
        calls = [functools.partial(self, *sample) for sample in samples]
        scratch = scratch_bytes(calls, collections, self.device)
        self._pause_logs(True)
        for collection in collections:
            collection.log.roll(count_every)
        logs = [collection.log.requests() for collection in collections]
        needs = self._needs_within_budget(calls, scratch, graph_batch_size)
        budget.reserved = needs.reserved
        free = _free_bytes(self.device) - budget.concurrency * needs.scratch
        budget.room = min(gpu_bytes - budget.reserved, max(free, 0))
        balancer = Balancer(collections, needs.capacities)
        tables_ms = balancer.balance(budget.room)
        if concurrency is None:
            # A rebalance keeps at least half of what the tables have left.
            left = (budget.room - sum(each.engine.added_bytes for each in collections)) // 2
            more = min(left // needs.lane, DEFAULT_CONCURRENCY - 1)
            budget.concurrency += more
            budget.reserved += more * needs.lane
            budget.room -= more * needs.lane
        for collection in collections:
            collection.open_lanes(budget.concurrency)

        # The samples themselves never miss a cache, so they give only the time of all but the tables.
        share = (-(-P99_CALLS // len(calls)), P99_SECONDS / len(calls))
        times = [ms for call in calls for ms in latencies_ms([call], self.device, *share)]
        on_samples = balancer.median_ms([each.engine for each in collections], list(map(traffic.largest, logs)))
        budget.other_ms = max(float(np.percentile(times, 99)) - on_samples, 0.0)
        self.check_ids()
        self._report(tables_ms)
        if self.placement.p99_ms > (self.budget.p99_ms or math.inf):
            raise ValueError(self._missed_objective())
        self._pause_logs(False)

    def _needs_within_budget(
        self, calls: Sequence[Callable[[], object]], scratch: int, graph_batch_size: int | None
    ) -> Needs:
        """Shrinks the workspaces if it must, which makes large requests slower. `scratch` is for the present ones."""
        collections = list(self._collections.values())
        refused = []
        for halvings in range(MAX_WORKSPACE_HALVINGS + 1):
            if halvings:
                for collection in collections:
                    collection.halve_workspace()
                scratch = scratch_bytes(calls, collections, self.device)
            needs = needs_of(self.module, collections, scratch, graph_batch_size, self.budget.concurrency)
            if needs.reserved <= self.budget.gpu_bytes:
                return needs
            refused.append((needs.reserved, scratch))
        least, scratch = min(refused)
        raise ValueError(
            f"gpu_bytes={self.budget.gpu_bytes:,} cannot be met: the model needs at least {least:,} bytes, with "
            f"every dense table in host memory and no cache. Of those, {scratch:,} are a request's scratch memory"
        )

    def _report(self, tables_ms: float) -> None:
        added = sum(collection.engine.added_bytes for collection in self._collections.values())
        tables, budget = describe_tables(self._collections), self.budget
        self.placement = Placement(tables, budget.reserved + added, budget.other_ms + tables_ms, budget.concurrency)

    def _missed_objective(self) -> str:
        return (
            f"p99_ms={self.budget.p99_ms:g} cannot be met: the best placement within {self.budget.gpu_bytes:,} bytes "
            f"has a predicted P99 of {self.placement.p99_ms:.3g} ms"
        )

    def _pause_logs(self, paused: bool) -> None:
        for collection in self._collections.values():
            with collection.lock:
                collection.log.paused = paused

    def _moved(self, value: Any) -> Any:
        """Sparse features stay where they are: tables in host memory would only have to fetch them back."""
        if isinstance(value, KeyedJaggedTensor):
            return value
        if isinstance(value, Tensor) or hasattr(value, "record_stream"):
            return value.to(self.device)
        return value


def _free_bytes(device: torch.device) -> int:
    """The device memory that tables may still take: what is free, less a tenth."""
    return int(0.9 * free_bytes(device))


def describe_tables(collections: Mapping[str, FrozenCollection]) -> dict[str, TablePlacement]:
    """Where there are several collections, a table's name starts with the path of its own."""
    described = {}
    for path, collection in collections.items():
        tables = collection.tables
        for table, (name, form) in enumerate(zip(tables.layout.names, collection.engine.forms, strict=True)):
            cores, *others = tables.least[table]
            held = [part for part in (*cores, *others) if part is not None] if cores else []
            size = tables.bytes_of(table, form) + sum(part.nbytes for part in held)
            described[f"{path}.{name}" if len(collections) > 1 else name] = TablePlacement(
                form.kind, 0 if form.ids is None else len(form.ids), size, tables.core_errors[table]
            )
    return described


def _collections(model: nn.Module) -> list[Any]:
    """A stock `EmbeddingCollection` is left as it is, among the model's other parameters."""
    collections = find_collections(model, _FROZEN_KINDS, _IF_SHARDED)
    refuse_subclasses(collections)
    return collections


def _other_tensors(model: nn.Module, collections: list[Any]) -> dict[str, Tensor]:
    """The parameters and buffers outside the tables of `collections`, by name, but for cores and hot rows."""
    inside = {module for collection in collections for module in tables_of(collection).modules()}
    inside.update(part for table in plain_tables(model).values() for part in parts_of(table))
    return {
        name: tensor
        for path, module in model.named_modules()
        if module not in inside
        for name, tensor in itertools.chain(module.named_parameters(path, False), module.named_buffers(path, False))
    }


def _contents(
    tables: Mapping[str, Mapping[str, str]], tensors: Mapping[str, Tensor], left_out: set[str]
) -> dict[str, str]:
    """A description of each table, given by its collection's path, and of each other tensor."""
    found = {name: f"{tensor.dtype} {list(tensor.shape)}" for name, tensor in tensors.items() if name not in left_out}
    for path, own in tables.items():
        found |= {f"table {name!r}" + f" of {path}" * bool(path): text for name, text in own.items()}
        found[f"the collection {path}".strip()] = f"the tables {list(own)}"
    return found


def _refuse_mismatch(folder: str | os.PathLike[str], saved: Mapping[str, str], given: Mapping[str, str]) -> None:
    for name in (*saved, *given):
        if saved.get(name) != given.get(name):
            message = (
                f"{folder} does not fit the model: for {name} it has {saved.get(name, 'nothing')}, "
                f"and the model has {given.get(name, 'nothing')}"
            )
            if name.startswith(("table ", "the collection")) or is_of_a_table(name):
                message += f". {like_advice(folder)}"
            raise InputError(message)


def _samples(batches: Iterable[Any]) -> list[tuple[Any, ...]]:
    if isinstance(batches, KeyedJaggedTensor):
        raise TypeError("sample_batches is one batch; give a list of them")
    samples = [each if type(each) is tuple else (each,) for each in itertools.islice(batches, MAX_SAMPLES + 1)]
    if not 0 < len(samples) <= MAX_SAMPLES:
        raise ValueError(f"sample_batches must have 1 to {MAX_SAMPLES:,} batches, got {'more' if samples else 'none'}")
    return samples


def _device(model: nn.Module, given: torch.device | str | None) -> torch.device:
    if given is None:
        default = "cuda" if torch.cuda.is_available() else "cpu"
        given = next((parameter.device for parameter in model.parameters() if parameter.is_cuda), default)
    device = torch.device(given)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"frozen models run on CPU and CUDA devices, not on {device}")
    if device.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
