"""The frozen model: how it is made from a trained one, keeps to a memory budget, and follows its traffic."""

import copy
import functools
import itertools
import math
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor, nn
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from flowtt_torchrec.modules.collection import TTEmbeddingCollection
from flowtt_torchrec.modules.compress import find_collections, refuse_subclasses
from flowtt_torchrec.modules.sizing import free_bytes
from flowtt_torchrec.ops.cuda.backend import CORE_FORMATS
from flowtt_torchrec.serving import traffic
from flowtt_torchrec.serving.balancer import Balancer
from flowtt_torchrec.serving.budget import plan_graph, reserved_bytes, scratch_bytes
from flowtt_torchrec.serving.collection import FrozenCollection
from flowtt_torchrec.timing import latencies_ms, synchronize

# All samples are kept in host memory, so an endless loader is refused.
MAX_SAMPLES = 10_000
MAX_GRAPH_BATCH_SIZE = 65_536
# The whole model is timed this often, over all samples, or for this long.
P99_CALLS, P99_SECONDS = 500, 1.0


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
) -> "FrozenModel":
    """A frozen copy of an unsharded `model`, with each table in the form that gives the lowest latency.

    A budget or an objective that cannot be met raises `ValueError`, with the best that can.

    Args:
        sample_batches: typical inputs, the largest among them. Each is the model's argument, or a tuple of them.
        gpu_bytes: the most that the copy may allocate: tables, other parameters, scratch memory and its output.
        p99_ms: the most that the 99th percentile of a call's latency may be.
        device: where it runs. By default that is the model's GPU, else the current one, else the CPU.
        core_dtype: `torch.float16` or `torch.bfloat16` halves the cores; `placement` gives each table's error.
        graph_batch_size: batches up to this size are replayed as a CUDA graph, where that saves launches.
            By default it is the largest sample of up to 1,024 rows; 0 turns graphs off.
        count_every: one request in about this many is counted for `rebalance`; 0 counts none.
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
    collections, samples, chosen = _collections(model), _samples(sample_batches), _device(model, device)
    frozen = {id(collection): FrozenCollection(collection, chosen, core_dtype) for collection in collections}
    served = FrozenModel(copy.deepcopy(model, frozen), chosen)
    served._place(samples, int(gpu_bytes), p99_ms, graph_batch_size, count_every)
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
    """On requests like the samples, the model takes at most `gpu_bytes`, and its predicted latency is `p99_ms`."""

    tables: dict[str, TablePlacement]
    gpu_bytes: int
    p99_ms: float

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


class FrozenModel(nn.Module):
    """Called as the trained model is, from any number of threads. `placement` says where its tables are."""

    placement: Placement

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module, self.device = module.to(device).requires_grad_(False), device
        self._collections = {path: each for path, each in module.named_modules() if isinstance(each, FrozenCollection)}
        self._rebalancing = threading.Lock()
        self.eval()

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
            with collection.lock:
                if collection.tables.reports:
                    collection.tables.reports.poll()

    def rebalance(self) -> Placement:
        """Place the tables again, for the latest requests that were counted. Requests may go on meanwhile."""
        with self._rebalancing:
            self._pause_logs(True)
            try:
                self._report(self._balancer.balance(self._room))
            finally:
                self._pause_logs(False)
            if self.placement.p99_ms > self._p99_ms:
                warnings.warn(self._missed_objective(), RuntimeWarning, stacklevel=2)
            return self.placement

    def _place(
        self,
        samples: Sequence[tuple[Any, ...]],
        gpu_bytes: int,
        p99_ms: float | None,
        graph_batch_size: int | None,
        count_every: int,
    ) -> None:
        """The first placement, which also learns what the rest of the model takes in memory and time."""
        collections = list(self._collections.values())
        self._gpu_bytes, self._p99_ms = gpu_bytes, math.inf if p99_ms is None else p99_ms
        calls = [functools.partial(self, *sample) for sample in samples]
        scratch = scratch_bytes(calls, collections, self.device)
        self._pause_logs(True)
        for collection in collections:
            collection.log.roll(count_every)
        logs = [collection.log.requests() for collection in collections]
        capacities, graph_bytes = zip(*(plan_graph(each, graph_batch_size) for each in collections), strict=True)
        self._reserved = scratch + sum(graph_bytes) + reserved_bytes(self.module, collections)
        if gpu_bytes < self._reserved:
            raise ValueError(
                f"gpu_bytes={gpu_bytes:,} cannot be met: the model needs at least {self._reserved:,} bytes, with every "
                f"dense table in host memory and no cache. Of those, {scratch:,} are a request's scratch memory"
            )
        self._room = min(gpu_bytes - self._reserved, max(_free_bytes(self.device) - scratch, 0))
        self._balancer = Balancer(collections, capacities)
        tables_ms = self._balancer.balance(self._room)

        # The samples themselves never miss a cache, so they give only the time of all but the tables.
        share = (-(-P99_CALLS // len(calls)), P99_SECONDS / len(calls))
        times = [ms for call in calls for ms in latencies_ms([call], self.device, *share)]
        on_samples = self._balancer.median_ms([each.engine for each in collections], list(map(traffic.largest, logs)))
        self._other_ms = max(float(np.percentile(times, 99)) - on_samples, 0.0)
        self.check_ids()
        self._report(tables_ms)
        if self.placement.p99_ms > self._p99_ms:
            raise ValueError(self._missed_objective())
        self._pause_logs(False)

    def _report(self, tables_ms: float) -> None:
        added = sum(collection.engine.added_bytes for collection in self._collections.values())
        tables = describe_tables(self._collections)
        self.placement = Placement(tables, self._reserved + added, self._other_ms + tables_ms)

    def _missed_objective(self) -> str:
        return (
            f"p99_ms={self._p99_ms:g} cannot be met: the best placement within {self._gpu_bytes:,} bytes has a "
            f"predicted P99 of {self.placement.p99_ms:.3g} ms"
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
    advice = "load its checkpoint into an unsharded model, and prepare that"
    collections = find_collections(model, (EmbeddingBagCollection, TTEmbeddingCollection), advice)
    refuse_subclasses(collections)
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device; load the trained weights first")
    return collections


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
