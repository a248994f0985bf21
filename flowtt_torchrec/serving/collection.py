"""The module that takes the place of an `EmbeddingBagCollection` in a frozen model."""

import threading
from typing import Any

import torch
from torch import nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection, get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from flowtt_torchrec.modules.keys import key_places, per_sample
from flowtt_torchrec.ops.batch import Batch, check_batch, pad_batches
from flowtt_torchrec.serving.engine import Engine
from flowtt_torchrec.serving.log import RequestLog
from flowtt_torchrec.serving.tables import FrozenTables

_CPU = torch.device("cpu")


class FrozenCollection(nn.Module):
    """Requests take turns under `lock`, which is also held to change `engine`."""

    def __init__(self, source: EmbeddingBagCollection, device: torch.device, core_dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self._configs, self._weighted = device, source.embedding_bag_configs(), source.is_weighted()
        self.tables = FrozenTables(source, device, core_dtype)
        self.engine = Engine(self.tables, self.tables.least_forms, self.tables.least)
        self.lock, self.log = threading.Lock(), RequestLog(device)
        self._names = [name for table in self._configs for name in table.feature_names]
        self._output_keys = [name for names in get_embedding_names_by_table(self._configs) for name in names]
        self._widths = [len(feature.columns) for feature in self.tables.layout.features]
        self._last_keys: tuple[list[str] | None, tuple[int, ...]] = (None, ())
        self._turns = _StreamOrder(device) if device.type == "cuda" else None

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs  # type: ignore[no-any-return]

    def is_weighted(self) -> bool:
        return self._weighted  # type: ignore[no-any-return]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        features = maybe_td_to_kjt(features, None)
        variable = features.variable_stride_per_key()
        batch = self._batch(features, variable)
        with self.lock:
            if self.tables.reports:
                self.tables.reports.poll()
            if self._turns:
                self._turns.follow()
            values = self.engine(batch)
            self.log.offer(batch)
        if variable or features.inverse_indices_or_none() is not None:
            sizes = features.stride_per_key()
            blocks = zip(self._names, batch.keys, values.split(self._widths, dim=1), strict=True)
            values = torch.cat([per_sample(features, name, block[: sizes[key]]) for name, key, block in blocks], dim=1)
        return KeyedTensor(keys=self._output_keys, length_per_key=self._widths, values=values)

    def _batch(self, features: KeyedJaggedTensor, variable: bool) -> Batch:
        seen, keys = self._last_keys
        if features.keys() != seen:
            keys = key_places(features.keys(), self._names)
            self._last_keys = (list(features.keys()), keys)
        ids, offsets, size = features.values().contiguous(), features.offsets().contiguous(), features.stride()
        if variable:
            offsets, size = pad_batches(offsets, features.stride_per_key()), max(features.stride_per_key())
        weights = features.weights().detach().float().contiguous().view(-1) if self._weighted else None
        batch = Batch(ids, offsets, weights, size, keys)
        check_batch(batch, _CPU if ids.is_cpu else self.device)
        return batch

    def _save_to_state_dict(self, *arguments: Any) -> None:
        raise RuntimeError("a frozen model has no state dict; save the trained model, and prepare it again on loading")


class _StreamOrder:
    """Requests share a graph's buffers and the tables' descriptors, so each waits for one on another stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._last = device, torch.cuda.current_stream(device)

    def follow(self) -> None:
        if torch._C._cuda_getCurrentRawStream(self._device.index) != self._last.cuda_stream:
            current = torch.cuda.current_stream(self._device)
            current.wait_stream(self._last)
            self._last = current
