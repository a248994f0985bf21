"""The drop-in `EmbeddingBagCollection` with TT tables."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchrec.modules.embedding_configs import EmbeddingBagConfig, PoolingType
from torchrec.modules.embedding_modules import EmbeddingBagCollection, get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from flowtt_torchrec.modules.config import TTEmbeddingBagConfig
from flowtt_torchrec.modules.in_backward import InBackwardUpdate
from flowtt_torchrec.modules.keys import key_places, per_sample
from flowtt_torchrec.modules.table import TableCores, TTTable
from flowtt_torchrec.modules.unsharded import warn_if_left_unsharded
from flowtt_torchrec.ops.batch import pad_batches
from flowtt_torchrec.ops.layout import Feature
from flowtt_torchrec.ops.lookup import DEFAULT_WORKSPACE_BYTES, Lookup


class TTEmbeddingBagCollection(EmbeddingBagCollection):  # type: ignore[misc]
    """An `EmbeddingBagCollection` in which each `TTEmbeddingBagConfig` is stored as Tensor-Train cores.

    Args:
        tables: TT and stock configs, in any mix.
        is_weighted: whether the input carries per-sample weights.
        device: where the parameters are made; on "meta" nothing is allocated.
        on_bad_id: "warn" or "raise": what a later call does once a GPU has met an id outside its TT table.
        workspace_bytes: the scratch memory that the CUDA kernels may take during a call.
    """

    def __init__(
        self,
        tables: list[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | None = None,
        *,
        on_bad_id: str = "warn",
        workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    ) -> None:
        super().__init__(tables, is_weighted, torch.device("meta"))
        self.on_bad_id, self.workspace_bytes = on_bad_id, workspace_bytes
        device = torch.get_default_device() if device is None else torch.device(device)
        for table in tables:
            if isinstance(table, TTEmbeddingBagConfig):
                self.embedding_bags[table.name] = TTTable(table.tt_shape, device, table.tt_order)
            else:
                self.embedding_bags[table.name].to_empty(device=device)

        compressed = [table for table in tables if isinstance(table, TTEmbeddingBagConfig)]
        pairs = [(index, name) for index, table in enumerate(compressed) for name in table.feature_names]
        features = [
            Feature(index, key, compressed[index].pooling == PoolingType.MEAN) for key, (index, _) in enumerate(pairs)
        ]
        self._tt_names = [table.name for table in compressed]
        self._has_orders = any(table.tt_order is not None for table in compressed)
        self._tt_features = [name for _, name in pairs]
        shapes = [table.tt_shape for table in compressed]
        self._lookup = Lookup(self._tt_names, shapes, features, on_bad_id, workspace_bytes)
        self._update = InBackwardUpdate()
        self._last_keys: tuple[list[str], tuple[int, ...]] = ([], ())
        self._output_keys = [name for names in get_embedding_names_by_table(tables) for name in names]
        self._output_widths = [table.embedding_dim for table in tables for _ in table.feature_names]
        self.reset_parameters()

    @property
    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.parameters()), torch.device("cpu"))

    def reset_parameters(self) -> None:
        if self.device.type == "meta":
            return
        for table in self.embedding_bag_configs():
            bag = self.embedding_bags[table.name]
            if isinstance(table, TTEmbeddingBagConfig):
                table.init_cores(list(bag.cores))
            else:
                with torch.no_grad():
                    table.init_fn(bag.weight)

    def check_ids(self) -> None:
        """Wait for the GPU and report, as `on_bad_id` says, the bad ids that have not been reported yet."""
        self._lookup.check_ids()

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        features = maybe_td_to_kjt(features, None)
        if not torch.compiler.is_compiling():
            warn_if_left_unsharded(self.embedding_bags)
        if len(self._tt_names) == len(self.embedding_bags) and not features.variable_stride_per_key():
            values = self._pool_compressed(features, features.offsets(), features.stride())
        else:
            values = torch.cat(self._pool_each(features), dim=1)
        return KeyedTensor(keys=self._output_keys, length_per_key=self._output_widths, values=values)

    def _pool_compressed(self, features: KeyedJaggedTensor, offsets: Tensor, batch_size: int) -> Tensor:
        cores: Sequence[Tensor]
        if torch.compiler.is_compiling():
            cores = [core for name in self._tt_names for core in self.embedding_bags[name].cores]
            keys, sink = key_places(features.keys(), self._tt_features), None
        else:
            cores = TableCores(self.embedding_bags, self._tt_names)
            seen, keys = self._last_keys
            if features.keys() != seen or not keys:
                keys = key_places(features.keys(), self._tt_features)
                self._last_keys = (list(features.keys()), keys)
            sink = self._update.sink(cores) if torch.is_grad_enabled() else None
        weights = features.weights() if self.is_weighted() else None
        names = self._tt_names if self._has_orders else []
        orders = [self.embedding_bags[name].order_on(cores[0].device) for name in names]
        return self._lookup(cores, features.values(), offsets, weights, batch_size, sink, keys, orders).float()

    def _pool_each(self, features: KeyedJaggedTensor) -> list[Tensor]:
        """One output block per table and feature, in order."""
        variable = features.variable_stride_per_key()
        sizes = features.stride_per_key()
        blocks: list[Tensor] = []
        if self._tt_names:
            offsets = pad_batches(features.offsets(), sizes) if variable else features.offsets()
            pooled = self._pool_compressed(features, offsets, max(sizes))
            blocks = list(pooled.split([len(feature.columns) for feature in self._lookup.layout.features], dim=1))
        jagged = features.to_dict() if len(self._tt_names) < len(self.embedding_bags) else {}
        outputs = []
        for table in self.embedding_bag_configs():
            for name, place in zip(table.feature_names, key_places(features.keys(), table.feature_names), strict=True):
                if isinstance(table, TTEmbeddingBagConfig):
                    block = blocks.pop(0)[: sizes[place]]
                else:
                    bags = jagged[name]
                    weights = bags.weights() if self.is_weighted() else None
                    block = self.embedding_bags[table.name](bags.values(), bags.offsets(), weights).float()
                outputs.append(per_sample(features, name, block))
        return outputs
