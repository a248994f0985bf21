"""The module that takes the place of a collection in a frozen model: how it answers requests, and what it stores."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from flowtt_torchrec import internals
from flowtt_torchrec.modules.attachments import Attachments
from flowtt_torchrec.modules.collection import TTCollection, adapter_for, configs_of, twin_maker
from flowtt_torchrec.ops.batch import check_batch
from flowtt_torchrec.ops.cuda.graph import Capacity
from flowtt_torchrec.ops.lookup import DEFAULT_WORKSPACE_BYTES, MIN_WORKSPACE_BYTES
from flowtt_torchrec.ops.table import Table
from flowtt_torchrec.serving.description import describe
from flowtt_torchrec.serving.tables import Engine, Form, FrozenTables, Weights
from flowtt_torchrec.serving.traffic import RequestLog
from flowtt_torchrec.timing import synchronize
from flowtt_torchrec.tt.shape import NUM_CORES

MAX_LANES = 64
# Version 1 of the folder does not have the workspace that its budget was worked out for.
_DEFAULT_WORKSPACE_OF_VERSION_1 = 2**28
_CPU = torch.device("cpu")


class Stored(NamedTuple):
    """All that a frozen collection needs beside its source's configs. `record` is JSON."""

    record: dict[str, Any]
    tensors: Mapping[str, Tensor]


class FrozenCollection(internals.ModuleWithState):
    """A request has a lane to itself, with that lane's buffers. `lock` takes all lanes, as to change `engine`.

    Requests share no other lock: threads that once queue for one go on waking each other.

    With `stored`, the weights of `source` are not read.
    """

    def __init__(
        self, source: Any, device: torch.device, core_dtype: torch.dtype, stored: Stored | None = None
    ) -> None:
        super().__init__()
        self.device, self._core_dtype, self._configs = device, core_dtype, configs_of(source)
        # Only the names of its members count. `copy_with` attaches the members themselves.
        self._attached = Attachments.of(source).names_only()
        self._on_gpu = device.type == "cuda"
        self._weighted = isinstance(source, EmbeddingBagCollection) and source.is_weighted()
        is_tt, self._description = isinstance(source, TTCollection), describe(source)
        self._make_source = twin_maker(source, self._configs, is_tt, **source.options if is_tt else {})
        self._adapter = adapter_for(source, looks_up_dense=True)
        weights = Weights.of(source, core_dtype) if stored is None else self._stored_weights(stored)
        self.tables = FrozenTables(source, self._adapter.features, weights, device, core_dtype)
        self.engine = Engine(self.tables, self.tables.least_forms, self.tables.least)
        self.log, self._poll_lock = RequestLog(device), threading.Lock()
        self.open_lanes(1)
        if stored is not None:
            self._restore(stored)

    def open_lanes(self, count: int) -> None:
        """Called before any request from another thread."""
        self._lanes = [_Lane(place, self.device) for place in range(count)]
        self._lane_of: dict[int, _Lane] = {}
        self._next_lanes, self.lock = itertools.cycle(self._lanes), _AllLanes(self._lanes)

    def halve_workspace(self) -> None:
        """Called before the first placement."""
        tables = self.tables
        tables.workspace_bytes = max(tables.workspace_bytes // 2, MIN_WORKSPACE_BYTES)
        self.engine = Engine(tables, tables.least_forms, tables.least)

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    embedding_configs = embedding_bag_configs

    def embedding_dim(self) -> int:
        return self._configs[0].embedding_dim  # type: ignore[no-any-return]

    def is_weighted(self) -> bool:
        return self._weighted  # type: ignore[no-any-return]

    def forward(self, features: KeyedJaggedTensor) -> Any:
        features = features if type(features) is KeyedJaggedTensor else maybe_td_to_kjt(features, None)
        batch = self._adapter.batch(features, features.weights().detach().float() if self._weighted else None)
        check_batch(batch, _CPU if batch.ids.is_cpu else self.device)
        caller = internals.raw_stream(self.device) if self._on_gpu else threading.get_ident()
        lane = self._lane_of.get(caller) or self._lane_of.setdefault(caller, next(self._next_lanes))
        self.poll()
        with lane.lock:
            lane.follow(caller)
            values = self.engine.lookup_for(lane.place)(batch)
            self.log.offer(batch)
        return self._adapter.output(features, values, [])

    def poll(self) -> None:
        """Report the bad ids and offsets that the device has found."""
        if self.tables.reports and self.tables.reports.pending:
            with self._poll_lock:
                self.tables.reports.poll()

    def save_state(self, state: dict[str, Any], prefix: str) -> None:
        raise RuntimeError("a frozen model has no state dict; call its save method, or save the trained model")

    def stored(self) -> Stored:
        """Caches are stored as their ids, since rebuilding them is quicker than reading them."""
        engine, tensors = self.engine, dict[str, Tensor]()
        for name, table, form in zip(self.tables.layout.names, self.tables.least, engine.forms, strict=True):
            parts = {f"cores.{k}": core for k, core in enumerate(table.cores)} | table._asdict() | {"cores": None}
            parts["cached_ids"] = None if form.ids is None else torch.from_numpy(form.ids)
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items() if tensor is not None}
        record = {
            "tables": self._description,
            "core_dtype": str(self._core_dtype).removeprefix("torch."),
            "core_errors": self.tables.core_errors,
            "forms": [form.kind for form in engine.forms],
            "graph": engine.capacity,
            "lanes": len(self._lanes),
            "workspace_bytes": self.tables.workspace_bytes,
            "log": [self.log.every, self.log.size],
        }
        return Stored(record, tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        # The device goes as a tensor, so that `map_location` applies to it.
        arguments = self._make_source, torch.empty(0, device=self.device), self._core_dtype, *self.stored()
        return _from_pickle, arguments, tuple(self._attached.now_on(self))

    def __setstate__(self, state: Any) -> None:
        """Gives a copy the hooks and the members that the job had attached."""
        attached = Attachments(*state)
        attached.give_to(self)
        self._attached = attached.names_only()

    def _stored_weights(self, stored: Stored) -> Weights:
        tables, get = [], stored.tensors.get
        for name in (config.name for config in self._configs):
            cores = [core for k in range(NUM_CORES) if (core := get(f"{name}.cores.{k}")) is not None]
            tables.append(Table(cores, *(get(f"{name}.{part}") for part in Table._fields[1:])))
        return Weights(tables, stored.record["core_errors"])

    def _restore(self, stored: Stored) -> None:
        record, tables, forms = stored.record, self.tables, []
        for name, kind in zip(tables.layout.names, record["forms"], strict=True):
            ids = stored.tensors.get(f"{name}.cached_ids")
            forms.append(Form(kind, None if ids is None else ids.cpu().numpy()))
        if "workspace_bytes" in record:
            tables.workspace_bytes = record["workspace_bytes"]
        elif tables.workspace_bytes == DEFAULT_WORKSPACE_BYTES:
            tables.workspace_bytes = _DEFAULT_WORKSPACE_OF_VERSION_1
        capacity = record["graph"] and Capacity(*record["graph"])._replace(keys=tuple(record["graph"][2]))
        self.engine = Engine(tables, forms, list(itertools.starmap(tables.build, enumerate(forms))), capacity)
        self.log.roll(*record["log"])
        self.open_lanes(record["lanes"])
        synchronize(self.device)


# Pickled models name this function.
def _from_pickle(make_source: Any, anchor: Tensor, core_dtype: torch.dtype, *stored: Any) -> FrozenCollection:
    return FrozenCollection(make_source(), anchor.device, core_dtype, Stored(*stored)).eval()


class _Lane:
    """Its requests share a graph's buffers and the tables' descriptors, so each waits for one on another stream."""

    def __init__(self, place: int, device: torch.device) -> None:
        self.place, self.lock = place, threading.Lock()
        self._last = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def follow(self, stream: int) -> None:
        if self._last is not None and stream != self._last.cuda_stream:
            current = torch.cuda.current_stream(self._last.device)
            current.wait_stream(self._last)
            self._last = current


class _AllLanes:
    def __init__(self, lanes: Sequence[_Lane]) -> None:
        self._lanes = lanes

    def __enter__(self) -> None:
        for lane in self._lanes:
            lane.lock.acquire()

    def __exit__(self, *_: object) -> None:
        for lane in self._lanes:
            lane.lock.release()
