"""The drop-in `EmbeddingBagCollection` and `EmbeddingCollection` with TT tables."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, EmbeddingBagConfig, EmbeddingConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from flowtt_torchrec import internals
from flowtt_torchrec.modules.adapter import (
    Adapter,
    PooledAdapter,
    SequenceAdapter,
    bag_offsets,
    places_of,
    pooled_output,
    sequence_input,
    sequence_output,
)
from flowtt_torchrec.modules.bare import BareTable
from flowtt_torchrec.modules.config import TTConfig
from flowtt_torchrec.modules.embedding import table_for
from flowtt_torchrec.modules.evictions import follow_wrappers_of
from flowtt_torchrec.modules.host import LookupHost, is_exporting
from flowtt_torchrec.modules.mismatch import explain_dense_or_tt
from flowtt_torchrec.modules.plain_table import PlainTable
from flowtt_torchrec.modules.rewriters import RewriterGuard
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops.batch import ON_BAD_ID, Batch
from flowtt_torchrec.ops.lookup import DEFAULT_WORKSPACE_BYTES

torch.fx.wrap("bag_offsets")
torch.fx.wrap("places_of")
torch.fx.wrap("pooled_output")
torch.fx.wrap("sequence_input")
torch.fx.wrap("sequence_output")


def configs_of(collection: Any) -> list[Any]:
    """The configs of a stock or TT collection of either kind, or of a `BareTable`."""
    if isinstance(collection, BareTable):
        return [collection.config]
    sequences = isinstance(collection, EmbeddingCollection)
    return collection.embedding_configs() if sequences else collection.embedding_bag_configs()  # type: ignore[no-any-return]


def tables_of(collection: Any) -> Any:
    """Its tables by name, which a collection holds in a `ModuleDict`."""
    if isinstance(collection, BareTable):
        return {collection.name: collection.module}
    return collection.embeddings if isinstance(collection, EmbeddingCollection) else collection.embedding_bags


def adapter_for(collection: Any, looks_up_dense: bool) -> Adapter:
    looked_up = BaseEmbeddingConfig if looks_up_dense else TTConfig
    if isinstance(collection, EmbeddingCollection):
        return SequenceAdapter(configs_of(collection), looked_up, collection.need_indices())
    return PooledAdapter(configs_of(collection), looked_up)


class TTCollection(RewriterGuard, LookupHost):
    """What both kinds of collection add to the stock class, which they first build on the meta device."""

    if TYPE_CHECKING:  # The stock class has these.
        embedding_bags: Any
        embeddings: Any
        is_weighted: Any
        need_indices: Any
        _eager_forward: Any

    # For a model that was pickled before it had this option.
    allow_tf32 = False
    __jit_unused_properties__ = ("options", "device")

    def _materialize(self, device: torch.device | None, on_bad_id: str, workspace_bytes: int, allow_tf32: bool) -> None:
        if on_bad_id not in ON_BAD_ID:
            raise ValueError(f"on_bad_id must be one of {ON_BAD_ID}, got {on_bad_id!r}")
        self.on_bad_id, self.workspace_bytes, self.allow_tf32 = on_bad_id, workspace_bytes, allow_tf32
        device, tables = torch.get_default_device() if device is None else torch.device(device), tables_of(self)
        for config in configs_of(self):
            if isinstance(config, TTConfig):
                tables[config.name] = table_for(config, device)
            else:
                tables[config.name].to_empty(device=device)
        self.derive()
        self.reset_parameters()
        self.register_load_state_dict_post_hook(explain_dense_or_tt)

    def derive(self) -> None:
        """Set what follows from the configs and options. A pickle leaves it out, so it may change between releases."""
        self._adapter = adapter_for(self, looks_up_dense=False)
        adapter, sequences = self._adapter, isinstance(self, EmbeddingCollection)
        self.prepare_lookup(adapter.tables, adapter.features, sequences, self.options)
        self._knows_its_wrappers = False
        for config in adapter.tables:
            table = tables_of(self)[config.name]
            if isinstance(table, PlainTable):
                table.join(self, config)
        # The same as plain values, which a script can hold.
        self._names, self._keys, self._widths = adapter.names, adapter.output_keys, adapter.widths
        self._served, self._served_names = adapter.served, [adapter.names[place] for place in adapter.served]
        self._table_features = [list(config.feature_names) for config in configs_of(self)]
        self._has_tt, self._has_dense = bool(adapter.tables), bool(adapter.others)
        self._takes_weights = not sequences and self.is_weighted()
        self._gives_ids = sequences and self.need_indices()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name not in _DERIVED})
        tables = tables_of(self)
        for config in configs_of(self):
            # A pickled model may hold tables that cannot be called.
            if type(tables[config.name]) is TTTable:
                tables[config.name] = table_for(config, torch.device("meta")).take_over(tables[config.name])
        self.derive()

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that it was made with, beyond the stock ones."""
        return {"on_bad_id": self.on_bad_id, "workspace_bytes": self.workspace_bytes, "allow_tf32": self.allow_tf32}

    @property
    def device(self) -> torch.device:
        return next((parameter.device for parameter in self.parameters()), torch.device("cpu"))

    def reset_parameters(self) -> None:
        if self.device.type == "meta":
            return
        for config in configs_of(self):
            table = tables_of(self)[config.name]
            if isinstance(config, TTConfig):
                table.initialize(config)
            else:
                with torch.no_grad():
                    config.init_fn(table.weight)

    def held_tables(self) -> Any:
        return tables_of(self)

    def _look_up(self, batch: Batch) -> Tensor:
        if self.has_hot_rows and self.training and not self._knows_its_wrappers:
            self._knows_its_wrappers = True
            follow_wrappers_of(self)
        return self.look_up(batch).float()

    @torch.compiler.disable(reason="hot rows and gradient_clipping work outside the graph; pass fullgraph=False")
    def _forward_outside_graph(self, features: KeyedJaggedTensor) -> Any:
        return self._eager_forward(features)


class TTEmbeddingBagCollection(TTCollection, EmbeddingBagCollection):
    """An `EmbeddingBagCollection` in which each `TTEmbeddingBagConfig` is stored as Tensor-Train cores.

    Args:
        tables: TT and stock configs, in any mix.
        is_weighted: whether the input carries per-sample weights.
        device: where the parameters are made; on "meta" nothing is allocated.
        on_bad_id: "warn" or "raise": what a later call does once a GPU has met a bad id or a malformed batch.
        workspace_bytes: the scratch memory that a call may take.
        allow_tf32: permits products as inexact as TF32. The kernels gain nothing from that, and stay within 1e-5.

    Raises:
        ValueError: for an option outside its range, or two tables of one name.

    Example::

        item = TTEmbeddingBagConfig(40_000_000, 128, "item", feature_names=["item"], tt_ranks=32)
        pooled = TTEmbeddingBagCollection([item])(features)["item"]
    """

    def __init__(
        self,
        tables: list[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | None = None,
        *,
        on_bad_id: str = "warn",
        workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
        allow_tf32: bool = False,
    ) -> None:
        super().__init__(tables, is_weighted, torch.device("meta"))
        self._materialize(device, on_bad_id, workspace_bytes, allow_tf32)

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        features = maybe_td_to_kjt(features, None)
        if not torch.jit.is_scripting():
            if self.trains_outside_graph():
                return self._forward_outside_graph(features)  # type: ignore[no-any-return]
            if not self.needs_graph(features.values()):
                return self._eager_forward(features)
        lists: list[list[Tensor]] = [[], [], [], []]
        dense: list[Tensor] = []
        jagged: dict[str, JaggedTensor] = features.to_dict() if self._has_dense else {}
        for place, table in enumerate(self.embedding_bags.values()):
            if hasattr(table, "cores"):
                table.list_tensors(lists)
            else:
                for name in self._table_features[place]:
                    own = jagged[name].weights() if self._takes_weights else None
                    dense.append(table(jagged[name].values(), jagged[name].offsets(), own).float())
        pooled: Tensor | None = None
        if self._has_tt:
            bags, keys = bag_offsets(features), places_of(features, self._served_names)
            weights = features.weights().flatten().to(lists[0][0].dtype).contiguous() if self._takes_weights else None
            pooled = self.call_operator(lists, features.values().contiguous(), bags[0], weights, bags[1], keys).float()
        return pooled_output(features, self._names, self._keys, self._widths, self._served, pooled, dense)

    def _eager_forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """It goes over no TT table in Python, and updates the cores in backward."""
        pooled = weights = None
        if self._has_tt:
            if self._takes_weights:
                weights = features.weights().to(self.first_core().dtype)
            pooled = self._look_up(self._adapter.batch(features, weights))
        jagged, dense = features.to_dict() if self._has_dense else {}, []
        for table, name in self._adapter.others:
            weights = jagged[name].weights() if self._takes_weights else None
            dense.append(self.embedding_bags[table](jagged[name].values(), jagged[name].offsets(), weights).float())
        return self._adapter.output(features, pooled, dense)


class TTEmbeddingCollection(TTCollection, EmbeddingCollection):
    """An `EmbeddingCollection` in which each `TTEmbeddingConfig` is stored as Tensor-Train cores.

    Args:
        tables: TT and stock configs of one dimension, in any mix.
        device: where the parameters are made; on "meta" nothing is allocated.
        need_indices: puts each feature's ids into the `weights` of its output.
        on_bad_id, workspace_bytes, allow_tf32: as in `TTEmbeddingBagCollection`.

    Further arguments go to the stock class.

    Raises:
        ValueError: for an option outside its range, two tables of one name, or tables of different dimensions.

    Example::

        item = TTEmbeddingConfig(10**9, 512, "item", feature_names=["history"], tt_ranks=32)
        rows = TTEmbeddingCollection([item])(features)["history"].values()
    """

    def __init__(
        self,
        tables: list[EmbeddingConfig],
        device: torch.device | None = None,
        need_indices: bool = False,
        *stock: Any,
        on_bad_id: str = "warn",
        workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
        allow_tf32: bool = False,
        **named: Any,
    ) -> None:
        super().__init__(tables, torch.device("meta"), need_indices, *stock, **named)
        self._materialize(device, on_bad_id, workspace_bytes, allow_tf32)

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        features = maybe_td_to_kjt(features, None)
        if not torch.jit.is_scripting():
            if self.trains_outside_graph():
                return self._forward_outside_graph(features)  # type: ignore[no-any-return]
            if not self.needs_graph(features.values()):
                return self._eager_forward(features)
        lists: list[list[Tensor]] = [[], [], [], []]
        dense: list[Tensor] = []
        jagged: dict[str, JaggedTensor] = features.to_dict() if self._has_dense else {}
        for place, table in enumerate(self.embeddings.values()):
            if hasattr(table, "cores"):
                table.list_tensors(lists)
            else:
                for name in self._table_features[place]:
                    if torch.jit.is_scripting():
                        dense.append(table(jagged[name].values()).float())
                    else:
                        dense.append(_traced_rows(table, jagged[name].values()).float())
        rows: Tensor | None = None
        if self._has_tt:
            batch = sequence_input(features, places_of(features, self._served_names))
            keys = list(range(len(self._served)))
            rows = self.call_operator(lists, batch[0], batch[1], None, batch[2], keys).float()
        places, width = places_of(features, self._names), self._widths[0]
        return sequence_output(features, places, self._keys, width, self._served, rows, dense, self._gives_ids)

    def _eager_forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        rows = self._look_up(self._adapter.batch(features, None)) if self._has_tt else None
        jagged = features.to_dict() if self._has_dense else {}
        dense = [self.embeddings[table](jagged[name].values()).float() for table, name in self._adapter.others]
        return self._adapter.output(features, rows, dense)  # type: ignore[no-any-return]


def _traced_rows(table: Any, ids: Tensor) -> Tensor:
    """AOTInductor tunes its GPU kernel for `nn.Embedding` on made-up ids, whose bounds check then ends the process."""
    if not is_exporting():
        return table(ids)  # type: ignore[no-any-return]
    offsets = torch.arange(ids.shape[0] + 1, dtype=ids.dtype, device=ids.device)
    return torch.nn.functional.embedding_bag(ids, table.weight, offsets, mode="sum", include_last_offset=True)


def meta_twin(collection: Any, configs: list[Any], tt: bool, **options: Any) -> Any:
    """A stock or TT collection of `configs` on the meta device, of the kind and stock arguments of `collection`."""
    return twin_maker(collection, configs, tt, **options)()


def twin_maker(collection: Any, configs: list[Any], tt: bool, **options: Any) -> Callable[[], Any]:
    """What makes a `meta_twin`, and holds no weights."""
    if isinstance(collection, EmbeddingCollection):
        kind, stock = TTEmbeddingCollection if tt else EmbeddingCollection, internals.sequence_arguments(collection)
    else:
        kind, stock = (
            TTEmbeddingBagCollection if tt else EmbeddingBagCollection,
            {"is_weighted": collection.is_weighted()},
        )
    return functools.partial(kind, configs, device=torch.device("meta"), **stock, **options)


# With the names that the first release's pickles hold.
_DERIVED = {
    *("_adapter", "_knows_its_wrappers"),
    *("_names", "_keys", "_widths", "_served", "_served_names", "_table_features", "_has_tt", "_has_dense"),
    *("_takes_weights", "_gives_ids"),
    *("_tt_names", "_tt_features", "_lookup", "_last_keys", "_output_keys", "_output_widths"),
}
