"""The drop-in `EmbeddingBagCollection` with TT tables."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from flowtt_torchrec import internals
from flowtt_torchrec.modules.adapter import Adapter
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig
from flowtt_torchrec.modules.in_backward import InBackwardUpdate, fit_optimizers
from flowtt_torchrec.modules.table import ModuleTables, TTTable
from flowtt_torchrec.ops.lookup import DEFAULT_WORKSPACE_BYTES, Lookup

_USE_OUR_SHARDERS = "sharders=flowtt_torchrec.get_default_sharders()"


class _NamesItsSharder(type(EmbeddingBagCollection)):  # type: ignore[misc]
    """Given a plan but not our sharder, TorchRec raises `KeyError(type(module))`. This makes that name the fix."""

    def __repr__(cls) -> str:
        return f"{super().__repr__()[:-1]}, for which DistributedModelParallel needs {_USE_OUR_SHARDERS}>"


class TTEmbeddingBagCollection(EmbeddingBagCollection, metaclass=_NamesItsSharder):  # type: ignore[misc]
    """An `EmbeddingBagCollection` in which each `TTEmbeddingBagConfig` is stored as Tensor-Train cores.

    Args:
        tables: TT and stock configs, in any mix.
        is_weighted: whether the input carries per-sample weights.
        device: where the parameters are made; on "meta" nothing is allocated.
        on_bad_id: "warn" or "raise": what a later call does once a GPU has met a bad id or a malformed batch.
        workspace_bytes: the scratch memory that a call may take.
        allow_tf32: lets a GPU round the factors of its matrix products to TF32, for a relative error of about 4e-4.

    Raises:
        ValueError: for an option outside its range, or two tables of one name.

    Example::

        item = TTEmbeddingBagConfig(40_000_000, 128, "item", feature_names=["item"], tt_ranks=32)
        pooled = TTEmbeddingBagCollection([item])(features)["item"]
    """

    # For a model that was pickled before it had this option.
    allow_tf32 = False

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
        self.on_bad_id, self.workspace_bytes, self.allow_tf32 = on_bad_id, workspace_bytes, allow_tf32
        device = torch.get_default_device() if device is None else torch.device(device)
        for table in tables:
            if isinstance(table, TTEmbeddingBagConfig):
                self.embedding_bags[table.name] = TTTable(table.tt_shape, device, table.tt_order)
            else:
                self.embedding_bags[table.name].to_empty(device=device)
        self._derive()
        self.reset_parameters()

    def _derive(self) -> None:
        """Set what follows from the configs and options. A pickle leaves it out, so it may change between releases."""
        self._adapter = Adapter(self.embedding_bag_configs(), lambda table: isinstance(table, TTEmbeddingBagConfig))
        tables = self._adapter.tables
        self._tt_names = [table.name for table in tables]
        self._has_orders = any(table.tt_order is not None for table in tables)
        shapes = [table.tt_shape for table in tables]
        self.lookup = Lookup(self._tt_names, shapes, self._adapter.features, **self.options)
        self._update = InBackwardUpdate(self._tt_names)
        _COLLECTIONS.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in _DERIVED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name not in _DERIVED})
        self._derive()

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments that it was made with."""
        return {"on_bad_id": self.on_bad_id, "workspace_bytes": self.workspace_bytes, "allow_tf32": self.allow_tf32}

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
        """Wait for the GPU and report, as `on_bad_id` says, the bad ids and batches that have not been reported yet."""
        self.lookup.check_ids()

    def tt_tables(self) -> ModuleTables:
        return ModuleTables(self.embedding_bags, self._tt_names, self._has_orders)

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        features = maybe_td_to_kjt(features, None)
        pooled = self._pool_compressed(features) if self._tt_names else None
        dense, jagged = {}, features.to_dict() if self._adapter.others else {}
        for place, (table, name) in self._adapter.others.items():
            weights = jagged[name].weights() if self.is_weighted() else None
            dense[place] = self.embedding_bags[table](jagged[name].values(), jagged[name].offsets(), weights).float()
        return self._adapter.output(features, pooled, dense)

    def _pool_compressed(self, features: KeyedJaggedTensor) -> Tensor:
        weights = None
        if self.is_weighted():
            weights = features.weights().to(self.embedding_bags[self._tt_names[0]].cores[0].dtype)
        batch = self._adapter.batch(features, weights)
        if not torch.compiler.is_compiling():
            return self.lookup(self.tt_tables(), batch, self._update.of).float()
        _fit_optimizers_while_tracing()
        tables = [self.embedding_bags[name] for name in self._tt_names]
        cores = [core for table in tables for core in table.cores]
        orders = [table.order_on(cores[0].device) for table in tables] if self._has_orders else []
        return self.lookup.traced(cores, orders, batch).float()

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        if not torch.compiler.is_compiling() and self._tt_names and internals.called_by_sharding_walk():
            raise ValueError(
                f"the TT tables {self._tt_names} would be left unsharded, without their optimizer or starting values. "
                f"Give both the planner and DistributedModelParallel {_USE_OUR_SHARDERS}."
            )
        return super().named_children()

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        if not torch.compiler.is_compiling() and internals.called_by_optimizer_fusion():
            raise ValueError(
                f"fuse_embedding_optimizer would turn the TT tables {self._tt_names} back into dense ones. "
                "Use apply_optimizer_in_backward, which fuses their update too."
            )
        return super().embedding_bag_configs()


# With the names that the first release's pickles hold.
_DERIVED = {
    *("_adapter", "_tt_names", "_has_orders", "lookup", "_update"),
    *("_tt_features", "_lookup", "_last_keys", "_output_keys", "_output_widths"),
}


_COLLECTIONS: weakref.WeakSet[TTEmbeddingBagCollection] = weakref.WeakSet()


@torch.compiler.assume_constant_result
def _fit_optimizers_while_tracing() -> bool:
    """The compiler runs this once, and leaves it out of the graph. Torch 2.11 cannot pass it a module."""
    for collection in list(_COLLECTIONS):
        fit_optimizers(collection)
    return True
