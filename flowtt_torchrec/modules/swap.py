"""Swaps a model's tables, in collections and outside them, for others: dense ones for TT tables, and back."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollection,
    EmbeddingBagCollectionInterface,
    EmbeddingCollection,
    EmbeddingCollectionInterface,
)

from flowtt_torchrec import internals
from flowtt_torchrec.modules.attachments import Attachments, refuse_table_hooks
from flowtt_torchrec.modules.bare import BareTable, padding_row
from flowtt_torchrec.modules.collection import (
    TTCollection,
    TTEmbeddingBagCollection,
    TTEmbeddingCollection,
    configs_of,
    meta_twin,
    tables_of,
)
from flowtt_torchrec.modules.config import TTConfig, stock_config
from flowtt_torchrec.modules.embedding import TTEmbedding, TTEmbeddingBag, table_for
from flowtt_torchrec.modules.evictions import follow_evictions
from flowtt_torchrec.modules.plain_table import PlainTable
from flowtt_torchrec.modules.sizing import require_memory
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.tt.rebuild import relative_error
from flowtt_torchrec.tt.svd import tt_svd

Model = TypeVar("Model", bound=nn.Module)
# The configs that each collection or `BareTable` is to have. A table stays where it keeps its config object.
Plan = dict[Any, list[BaseEmbeddingConfig]]

COLLECTIONS = (EmbeddingBagCollection, EmbeddingCollection)
TT_EMBEDDINGS = (TTEmbedding, TTEmbeddingBag)
# Modules that read their tables themselves. TorchRec's fused and quantized collections have only the interfaces.
_HOLDERS = (EmbeddingBagCollectionInterface, EmbeddingCollectionInterface)
# These reach into the rows of the tables that they wrap. They go by name, since not every TorchRec has them all.
_ROW_WRAPPERS = {"ITEPEmbeddingBagCollection", "ITEPEmbeddingCollection", "PECEmbeddingCollection"}


@dataclass
class Built:
    """What a swap has made, before any of it is put into the model."""

    # What replaces each old collection or plain embedding.
    collections: dict[nn.Module, nn.Module] = field(default_factory=dict)
    # The name and relative error of each table whose cores were fitted to its weights.
    errors: list[tuple[str, float]] = field(default_factory=list)
    # The tables that were to start from their weights, but could not.
    restarted: list[str] = field(default_factory=list)


class Swap:
    """Makes the collections that `plan` asks for. Raises at once if the model does not allow that."""

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        # Only the collections in which a table changes.
        self.plan: Plan = {}
        self.new_tt_configs: dict[str, TTConfig] = {}
        for collection, configs in plan.items():
            changed = [new for old, new in zip(configs_of(collection), configs, strict=True) if new is not old]
            if changed:
                _check_swappable(model, collection, [config.name for config in changed])
                self.plan[collection] = configs
                self.new_tt_configs |= {config.name: config for config in changed if isinstance(config, TTConfig)}

    def build(self, from_weights: bool, allow_tf32: bool, id_counts: Mapping[str, Tensor]) -> Built:
        """The arguments are those of `compress`. The model is left as it is."""
        hot_ids = {
            name: _most_used(self.new_tt_configs[name], counts, from_weights) for name, counts in id_counts.items()
        }
        built = Built()
        for collection, configs in self.plan.items():
            if isinstance(collection, BareTable):
                kept = hot_ids.get(collection.name)
                built.collections[collection.module] = _swapped(collection, configs[0], from_weights, kept, built)
                continue
            twin = _empty_collection(collection, configs, allow_tf32)
            for old, new in zip(configs_of(collection), configs, strict=True):
                table = tables_of(collection)[old.name]
                if new is not old:
                    replacement = _new_table(new, table, tables_of(twin)[new.name])
                    _start(new, replacement, table, from_weights, hot_ids.get(new.name), built)
                    table = replacement
                tables_of(twin)[old.name] = table
            if isinstance(twin, TTCollection):
                twin.derive()
            else:
                internals.set_device(twin, collection.device)
            Attachments.of_collection_alone(collection).give_to(twin)
            built.collections[collection] = twin.train(collection.training)
        return built


def decompress(model: Model) -> Model:
    """Replace every TT collection or embedding in `model` with a stock one of equal output, and return the model.

    Each table is rebuilt on the device of its cores; dense tables keep their parameters.
    `model` is changed in place, unless it is itself one of those. On an error it is left as it was.

    Raises:
        ValueError: if the model is sharded, a table hashes its ids, or the dense tables would not fit their device.

    Example::

        torch.save(decompress(model).state_dict(), "dense.pt")
    """
    advice = "load its checkpoint into an unsharded model, and decompress that"
    collections, bare = find_tables(model, (TTEmbeddingBagCollection, TTEmbeddingCollection), TT_EMBEDDINGS, advice)
    refuse_subclasses(collections)
    refuse_obstacles(model, bare)
    replacements = {collection: _stock(collection) for collection in collections}
    return replace_modules(model, replacements | {each.module: _stock_embedding(each) for each in bare})


def find_collections(model: nn.Module, kinds: tuple[type, ...], if_sharded: str) -> list[Any]:
    """The modules of `kinds` in an unsharded model. `if_sharded` says what to do instead."""
    if any(isinstance(module, ShardedModule) for module in model.modules()):
        raise ValueError(f"the model is already sharded; {if_sharded}")
    collections = [module for module in model.modules() if isinstance(module, kinds)]
    if not collections:
        raise ValueError(f"{type(model).__name__} holds no {' or '.join(kind.__name__ for kind in kinds)}")
    return collections


def find_tables(
    model: nn.Module, kinds: tuple[type, ...], plain_kinds: tuple[type, ...], if_sharded: str
) -> tuple[list[Any], list[BareTable]]:
    """As `find_collections`, and also the embeddings of `plain_kinds` that belong to no collection."""
    found = find_collections(model, (*kinds, *plain_kinds), if_sharded)
    holders = [module for module in model.modules() if isinstance(module, _HOLDERS)]
    held = {table for holder in holders for table in holder.modules()}
    bare = [
        BareTable(path, module)
        for path, module in model.named_modules()
        if isinstance(module, plain_kinds) and module not in held
    ]
    return [module for module in found if isinstance(module, kinds)], bare


def obstacles(model: nn.Module, tables: Iterable[BareTable]) -> dict[BareTable, str]:
    """Those of the model's `tables` whose place no other kind of table can take, each with the reason."""
    uses = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    found = {}
    for table in tables:
        reason = table.obstacle()
        if reason is None and uses[_first_parameter(table.module)] > 1:
            reason = "it shares its weight with another module, which TT cores cannot do"
        if reason is not None:
            found[table] = reason
    return found


def refuse_obstacles(model: nn.Module, tables: Iterable[BareTable]) -> None:
    for table, reason in obstacles(model, tables).items():
        raise ValueError(f"table {table.name!r} cannot be swapped: {reason}")


def refuse_subclasses(collections: Iterable[nn.Module]) -> None:
    for collection in collections:
        if _is_subclass(collection):
            raise ValueError(f"the model holds a {type(collection).__name__}, whose own methods would be lost")


def refuse_meta(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device; load the trained weights first")


def replace_modules(model: Model, replacements: Mapping[Any, Any]) -> Model:
    """Put each replacement wherever `model` holds its key. Returns `model`, or its own replacement."""
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and module in replacements:
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, replacements[module])
    follow_evictions(model)
    return replacements.get(model, model)


def _is_subclass(collection: nn.Module) -> bool:
    return type(collection) not in (*COLLECTIONS, TTEmbeddingBagCollection, TTEmbeddingCollection)


def _most_used(config: Any, counts: Tensor, from_weights: bool) -> Tensor:
    """As many of the ids that are used at all as `config` has hot rows."""
    what, counts = f"id_counts[{config.name!r}]", torch.as_tensor(counts, device="cpu")
    if not config.hot_rows or not from_weights:
        raise ValueError(f"{what} chooses the trained rows that stay hot, so it needs hot rows and from_weights")
    if counts.shape != (config.num_embeddings,):
        raise ValueError(f"{what} must have {config.num_embeddings} counts, got the shape {tuple(counts.shape)}")
    if not (counts >= 0).all():
        raise ValueError(f"{what} has a count that is negative or not a number")
    most, ids = counts.topk(config.hot_rows)
    return ids[most > 0]


def _check_swappable(model: nn.Module, collection: Any, names: list[str]) -> None:
    if isinstance(collection, BareTable):
        refuse_obstacles(model, [collection])
        return
    if _is_subclass(collection):
        raise ValueError(f"table {names[0]!r} is in a {type(collection).__name__}, whose own methods would be lost")
    for module in model.modules():
        if collection in module.children() and _ROW_WRAPPERS & {kind.__name__ for kind in type(module).__mro__}:
            raise ValueError(f"table {names[0]!r} is in a {type(module).__name__}, which cannot hold TT tables")
    children = (child for module in model.modules() for child in internals.every_child(module))
    uses = Counter(parameter for module in (model, *children) for parameter in module.parameters(recurse=False))
    for name in names:
        refuse_table_hooks(name, tables_of(collection)[name])
        if uses[_first_parameter(tables_of(collection)[name])] > 1:
            raise ValueError(f"table {name!r} shares its weight with another module, which TT cores cannot do")


def _first_parameter(table: Any) -> nn.Parameter:
    """A dense table's weight, or a TT table's first core."""
    if isinstance(table, TTTable):
        return table.cores[0]
    return table.weight


def _empty_collection(collection: nn.Module, configs: list[BaseEmbeddingConfig], allow_tf32: bool) -> Any:
    """A collection of `configs` on the meta device, with the arguments of `collection`. It is stock if it can be."""
    if not any(isinstance(config, TTConfig) for config in configs):
        return meta_twin(collection, configs, tt=False)
    options = {}
    if isinstance(collection, TTCollection):
        options.update(collection.options)
    if allow_tf32:
        options["allow_tf32"] = True
    return meta_twin(collection, configs, tt=True, **options)


def _new_table(config: BaseEmbeddingConfig, old: nn.Module, on_meta: nn.Module) -> Any:
    """An empty table that takes over the device of `old`, whether it is frozen, and its in-backward optimizers."""
    parameter = _first_parameter(old)
    table: nn.Module
    if isinstance(config, TTConfig):
        table = table_for(config, parameter.device)
    else:
        table = on_meta.to_empty(device=parameter.device)
    return _trained_like(table, parameter)


def _swapped(bare: BareTable, config: Any, from_weights: bool, hot_ids: Tensor | None, built: Built) -> Any:
    """The table of `config` that replaces a plain embedding."""
    old = bare.module
    parameter = _first_parameter(old)
    table = _trained_like(bare.empty(config, parameter.device), parameter)
    _start(config, table, old, from_weights, hot_ids, built)
    if old.padding_idx is not None:
        padding_row(table).copy_(padding_row(old))
    Attachments.of(old).give_to(table)
    return table


def _trained_like(table: nn.Module, parameter: nn.Parameter) -> Any:
    """Returns `table`, now frozen if `parameter` is, and with its in-backward optimizers."""
    has_hooks = bool(internals.optimizer_hooks(parameter))
    for kind, arguments in internals.tagged_arguments(parameter):
        internals.apply_optimizer_in_backward(kind, table.parameters(), arguments, has_hooks)
    return table.requires_grad_(parameter.requires_grad)


@torch.no_grad()
def _start(
    config: BaseEmbeddingConfig, table: Any, old: nn.Module, from_weights: bool, hot_ids: Tensor | None, built: Built
) -> None:
    """Give the new `table` its first values, and note in `built` where they came from."""
    if _first_parameter(old).is_meta:
        return
    # A table that hashes its ids would not read the fitted rows under the ids that they had.
    can_fit = isinstance(config, TTConfig) and not config.tt_hash_ids and not isinstance(old, TTTable)
    if from_weights and can_fit:
        error = fit_table(config.name, table, _first_parameter(old), hot_ids)
        built.errors.append((config.name, error))
        return
    if from_weights:
        built.restarted.append(config.name)
    if isinstance(config, TTConfig):
        table.initialize(config)
    else:
        config.init_fn(table.weight)


@torch.no_grad()
def fit_table(name: str, table: TTTable, weight: Tensor, kept: Tensor | None) -> float:
    """Set the cores by TT-SVD, make the ids `kept` hot, and return the table's relative error."""
    try:
        cores = tt_svd(weight, table.shape, table.order)
    except ValueError as error:
        raise ValueError(f"table {name!r}: {error}") from None
    for core, values in zip(table.cores, cores, strict=True):
        core.copy_(values)
    if isinstance(table, PlainTable) and table.padding_idx is not None:
        table.padding_row.copy_(weight[table.padding_idx])
    corrected = 0.0 if kept is None else float(table.keep_rows(kept, weight[kept]).square().sum())
    return relative_error(cores, table.shape, weight, table.order, corrected)


def _stock(collection: TTCollection) -> Any:
    stock = meta_twin(collection, list(map(stock_config, configs_of(collection))), tt=False)
    for name, table in tables_of(collection).items():
        if isinstance(table, TTTable):
            tables_of(stock)[name].weight = _dense_weight(name, table, tables_of(stock)[name].weight.dtype)
        else:
            tables_of(stock)[name] = table
    internals.set_device(stock, collection.device)
    Attachments.of_collection_alone(collection).give_to(stock)
    return stock.train(collection.training)


def _stock_embedding(bare: BareTable) -> Any:
    stock = bare.empty(stock_config(bare.config), "meta")
    stock.weight = _dense_weight(bare.name, bare.module, bare.dtype)
    Attachments.of(bare.module).give_to(stock)
    return stock


def _dense_weight(name: str, table: TTTable, dtype: torch.dtype) -> nn.Parameter:
    if table.hashed:
        raise ValueError(f"table {name!r} has tt_hash_ids, which a stock table cannot do")
    trains = any(core.requires_grad for core in table.parameters())
    require_memory(f"table {name!r}, decompressed,", 4 * table.shape.rows * table.shape.dim, table.cores[0].device)
    return nn.Parameter(table.rebuild().to(dtype), trains)
