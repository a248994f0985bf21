"""The module that takes the place of a collection in a frozen model."""

import threading
from typing import Any

import torch
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from flowtt_torchrec import internals
from flowtt_torchrec.modules.collection import adapter_for, configs_of
from flowtt_torchrec.ops.batch import check_batch
from flowtt_torchrec.serving.tables import Engine, FrozenTables
from flowtt_torchrec.serving.traffic import RequestLog

_CPU = torch.device("cpu")


class FrozenCollection(internals.ModuleWithState):
    """Requests take turns under `lock`, which is also held to change `engine`."""

    def __init__(self, source: Any, device: torch.device, core_dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self._configs, self._weighted = (
            device,
            configs_of(source),
            isinstance(source, EmbeddingBagCollection) and source.is_weighted(),
        )
        self._adapter = adapter_for(source, looks_up_dense=True)
        self.tables = FrozenTables(source, self._adapter.features, device, core_dtype)
        self.engine = Engine(self.tables, self.tables.least_forms, self.tables.least)
        self.lock, self.log = threading.Lock(), RequestLog(device)
        self._turns = _StreamOrder(device) if device.type == "cuda" else None

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    embedding_configs = embedding_bag_configs

    def embedding_dim(self) -> int:
        return self._configs[0].embedding_dim  # type: ignore[no-any-return]

    def is_weighted(self) -> bool:
        return self._weighted  # type: ignore[no-any-return]

    def forward(self, features: KeyedJaggedTensor) -> Any:
        features = maybe_td_to_kjt(features, None)
        batch = self._adapter.batch(features, features.weights().detach().float() if self._weighted else None)
        check_batch(batch, _CPU if batch.ids.is_cpu else self.device)
        with self.lock:
            if self.tables.reports:
                self.tables.reports.poll()
            if self._turns:
                self._turns.follow()
            values = self.engine.lookup(batch)
            self.log.offer(batch)
        return self._adapter.output(features, values, {})

    def save_state(self, state: dict[str, Any], prefix: str) -> None:
        raise RuntimeError("a frozen model has no state dict; save the trained model, and prepare it again on loading")


class _StreamOrder:
    """Requests share a graph's buffers and the tables' descriptors, so each waits for one on another stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._last = device, torch.cuda.current_stream(device)

    def follow(self) -> None:
        if internals.raw_stream(self._device) != self._last.cuda_stream:
            current = torch.cuda.current_stream(self._device)
            current.wait_stream(self._last)
            self._last = current
