"""Swaps the large tables of a model for TT tables, and back."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from flowtt_torchrec import internals
from flowtt_torchrec.modules.collection import (
    TTCollection,
    TTEmbeddingBagCollection,
    TTEmbeddingCollection,
    configs_of,
    meta_twin,
    tables_of,
)
from flowtt_torchrec.modules.config import TTConfig, stock_config
from flowtt_torchrec.modules.sizing import choose_sizing, require_memory
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.tt.rebuild import relative_error
from flowtt_torchrec.tt.svd import tt_svd

Model = TypeVar("Model", bound=nn.Module)

_COLLECTIONS = (EmbeddingBagCollection, EmbeddingCollection)
# These reach into the rows of the tables that they wrap. They go by name, since not every TorchRec has them all.
_ROW_WRAPPERS = {"ITEPEmbeddingBagCollection", "ITEPEmbeddingCollection", "PECEmbeddingCollection"}


def compress(
    model: Model,
    *,
    min_rows: int = 50_000,
    tt_ranks: int | Sequence[int] | None = None,
    ratio: float | None = None,
    max_bytes: int | None = None,
    from_weights: bool = True,
    report: Callable[[str, float], object] | None = None,
    orders: Mapping[str, Tensor] | None = None,
    allow_tf32: bool = False,
    sequences: bool = False,
    hot_share: float = 0.0,
    id_counts: Mapping[str, Tensor] | None = None,
    group_size: int | None = None,
) -> Model:
    """Replace the large tables of every `EmbeddingBagCollection` in `model` with TT tables, and return the model.

    Call it before sharding. The cores start from each table's weights, by TT-SVD; other tables keep their parameters.
    `model` is changed in place, unless it is itself a collection. On an error it is left as it was.

    Args:
        min_rows: tables with fewer rows stay dense, as do those whose cores would not be smaller.
        tt_ranks: the ranks of the new tables; 32 if neither `ratio` nor `max_bytes` is given.
        ratio: take the highest rank that makes the model's tables, all together, this many times smaller.
        max_bytes: take the highest rank that fits the model's tables, all together, in this many bytes.
        from_weights: False starts the cores at random, as suits an untrained model. Meta tables always start so.
        report: takes each converted table's name and relative error, in place of the warning that states them.
        orders: the `tt_order` of some of the new tables, by name. Its bytes count towards `ratio` and `max_bytes`.
        allow_tf32: trades accuracy for speed on a GPU, as in `TTEmbeddingBagCollection`.
        sequences: swaps the tables of every `EmbeddingCollection` too. Without it, a warning names the large ones.
        hot_share: the new tables spend this share of the bytes that `ratio` or `max_bytes` gives them on hot rows.
        id_counts: how often each id of some of the new tables is used, by name. With `hot_share`, the most used rows
            of those tables start out hot, and keep their weights exactly.
        group_size: the rows of a prefix group in the new tables, by default near the cube root of all rows.
            Take 16 for ordered ids, and learn the order with the same value.

    Raises:
        ValueError: if the model is sharded or holds no collection, a size cannot be met, or a table cannot be swapped.

    Example::

        model = compress(model, tt_ranks=32)
        model = DistributedModelParallel(model, sharders=get_default_sharders())
    """
    collections = find_collections(model, _COLLECTIONS, "call compress before DistributedModelParallel")
    collections = [each for each in collections if sequences or isinstance(each, EmbeddingBagCollection)]
    tables = [table for collection in collections for table in configs_of(collection)]
    _refuse_misplaced_configs(collections)
    orders, id_counts = orders or {}, id_counts or {}
    sizing = choose_sizing(tables, min_rows, orders, tt_ranks, ratio, max_bytes, hot_share, group_size)
    planned = {}
    for collection in collections:
        configs = list(map(sizing.config_for, configs_of(collection)))
        if configs != configs_of(collection):
            _check_swappable(model, collection, configs)
            planned[collection] = configs
    made = {new.name: new for old in planned for new in planned[old] if all(new is not table for table in tables)}
    for argument, given in ("orders", orders), ("id_counts", id_counts):
        if unused := sorted(given.keys() - made.keys()):
            raise ValueError(
                f"{argument} has {unused}, but no dense table of that name has min_rows rows and would shrink"
            )
    kept = {name: _most_used(made[name], counts, from_weights) for name, counts in id_counts.items()}
    if not planned:
        warnings.warn(f"compress changed nothing: no dense table of {min_rows} rows or more would shrink", stacklevel=2)
    _warn_of_other_tables(model, collections, min_rows)
    errors: list[tuple[str, float]] = []
    swapped = {old: _rebuild(old, new, from_weights, allow_tf32, kept, errors) for old, new in planned.items()}
    for name, error in errors:
        if report is None:
            warnings.warn(f"table {name!r}: its cores fit its weights with relative error {error:.3g}", stacklevel=2)
        else:
            report(name, error)
    return replace_modules(model, swapped)


def decompress(model: Model) -> Model:
    """Replace every TT collection in `model` with a stock one of equal output, and return the model.

    Each table is rebuilt on the device of its cores; dense tables keep their parameters.
    `model` is changed in place, unless it is itself a collection. On an error it is left as it was.

    Raises:
        ValueError: if the model is sharded, a table hashes its ids, or the dense tables would not fit their device.

    Example::

        torch.save(decompress(model).state_dict(), "dense.pt")
    """
    advice = "load its checkpoint into an unsharded model, and decompress that"
    collections = find_collections(model, (TTEmbeddingBagCollection, TTEmbeddingCollection), advice)
    refuse_subclasses(collections)
    return replace_modules(model, {collection: _stock(collection) for collection in collections})


def find_collections(model: nn.Module, kinds: tuple[type, ...], if_sharded: str) -> list[Any]:
    """The modules of `kinds` in an unsharded model. `if_sharded` says what to do instead."""
    if any(isinstance(module, ShardedModule) for module in model.modules()):
        raise ValueError(f"the model is already sharded; {if_sharded}")
    collections = [module for module in model.modules() if isinstance(module, kinds)]
    if not collections:
        raise ValueError(f"{type(model).__name__} holds no {' or '.join(kind.__name__ for kind in kinds)}")
    return collections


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
    return replacements.get(model, model)


def _is_subclass(collection: nn.Module) -> bool:
    return type(collection) not in (*_COLLECTIONS, TTEmbeddingBagCollection, TTEmbeddingCollection)


def _refuse_misplaced_configs(collections: list[nn.Module]) -> None:
    for collection in collections:
        for table in configs_of(collection):
            if isinstance(table, TTConfig) and not isinstance(collection, TTCollection):
                kind = (
                    TTEmbeddingCollection if isinstance(collection, EmbeddingCollection) else TTEmbeddingBagCollection
                )
                raise ValueError(
                    f"table {table.name!r} has a TT config, but is dense in a stock collection; "
                    f"give that config to {kind.__name__}"
                )


def _warn_of_other_tables(model: nn.Module, collections: list[nn.Module], min_rows: int) -> None:
    """Name the large tables of other kinds of module, such as `EmbeddingCollection`."""
    seen = {table for collection in collections for table in tables_of(collection).values()}
    for path, module in model.named_modules():
        in_collection = path.split(".")[-2:-1] in (["embeddings"], ["embedding_bags"])
        if module not in seen and (in_collection or isinstance(module, nn.Embedding | nn.EmbeddingBag)):
            weight = getattr(module, "weight", None)
            if isinstance(weight, Tensor) and weight.dim() == 2 and len(weight) >= min_rows:
                warnings.warn(
                    f"table {path!r} stays dense, and its {weight.nbytes:,} bytes do not count towards ratio or "
                    "max_bytes: compress swaps only the tables of an EmbeddingBagCollection, and with "
                    "sequences=True those of an EmbeddingCollection",
                    stacklevel=3,
                )


def _most_used(config: Any, counts: Tensor, from_weights: bool) -> Tensor:
    """As many of the ids that are used at all as `config` has hot rows."""
    what, counts = f"id_counts[{config.name!r}]", torch.as_tensor(counts, device="cpu")
    if not config.hot_rows or not from_weights:
        raise ValueError(f"{what} chooses the trained rows that stay hot, so it needs hot_share and from_weights")
    if counts.shape != (config.num_embeddings,):
        raise ValueError(f"{what} must have {config.num_embeddings} counts, got the shape {tuple(counts.shape)}")
    if not (counts >= 0).all():
        raise ValueError(f"{what} has a count that is negative or not a number")
    most, ids = counts.topk(config.hot_rows)
    return ids[most > 0]


def _check_swappable(model: nn.Module, collection: nn.Module, configs: list[BaseEmbeddingConfig]) -> None:
    names = [new.name for old, new in zip(configs_of(collection), configs, strict=True) if new is not old]
    if _is_subclass(collection):
        raise ValueError(f"table {names[0]!r} is in a {type(collection).__name__}, whose own methods would be lost")
    for module in model.modules():
        if collection in module.children() and _ROW_WRAPPERS & {kind.__name__ for kind in type(module).__mro__}:
            raise ValueError(f"table {names[0]!r} is in a {type(module).__name__}, which cannot hold TT tables")
    children = (child for module in model.modules() for child in internals.every_child(module))
    uses = Counter(parameter for module in (model, *children) for parameter in module.parameters(recurse=False))
    for name in names:
        if uses[tables_of(collection)[name].weight] > 1:
            raise ValueError(f"table {name!r} shares its weight with another module, which TT cores cannot do")


def _rebuild(
    collection: nn.Module,
    configs: list[BaseEmbeddingConfig],
    from_weights: bool,
    allow_tf32: bool,
    kept: Mapping[str, Tensor],
    errors: list[tuple[str, float]],
) -> Any:
    """The collection with the tables of `configs`. It adds each converted one's error to `errors`.

    `kept` has the ids that are to be hot, by table.
    """
    options = collection.options if isinstance(collection, TTCollection) else {}
    options |= {"allow_tf32": True} if allow_tf32 else {}
    rebuilt = meta_twin(collection, configs, tt=True, **options)
    for old, new in zip(configs_of(collection), configs, strict=True):
        bag = tables_of(collection)[old.name]
        if new is not old and isinstance(new, TTConfig):
            weight = bag.weight
            bag = _new_table(new, weight)
            if from_weights and not weight.is_meta:
                errors.append((new.name, _fit(new.name, bag, weight, kept.get(new.name))))
            elif not weight.is_meta:
                bag.initialize(new)
        tables_of(rebuilt)[old.name] = bag
    return rebuilt.train(collection.training)


def _new_table(config: TTConfig, weight: nn.Parameter) -> TTTable:
    """Empty cores that take over the device of `weight`, whether it is frozen, and its in-backward optimizers."""
    table = TTTable.of(config, weight.device)
    for kind, arguments in internals.tagged_arguments(weight):
        internals.apply_optimizer_in_backward(
            kind, table.parameters(), arguments, bool(internals.optimizer_hooks(weight))
        )
    return table.requires_grad_(weight.requires_grad)


@torch.no_grad()
def _fit(name: str, table: TTTable, weight: nn.Parameter, kept: Tensor | None) -> float:
    """Set the cores by TT-SVD, make the ids `kept` hot, and return the table's relative error."""
    try:
        cores = tt_svd(weight, table.shape, table.order)
    except ValueError as error:
        raise ValueError(f"table {name!r}: {error}") from None
    for core, values in zip(table.cores, cores, strict=True):
        core.copy_(values)
    corrected = 0.0 if kept is None else float(table.keep_rows(kept, weight[kept]).square().sum())
    return relative_error(cores, table.shape, weight, table.order, corrected)


def _stock(collection: TTCollection) -> Any:
    stock = meta_twin(collection, list(map(stock_config, configs_of(collection))), tt=False)
    for name, table in tables_of(collection).items():
        if isinstance(table, TTTable):
            if table.hashed:
                raise ValueError(f"table {name!r} has tt_hash_ids, which a stock table cannot do")
            trains = any(core.requires_grad for core in table.parameters())
            size = 4 * table.shape.rows * table.shape.dim
            require_memory(f"table {name!r}, decompressed,", size, table.cores[0].device)
            rows = table.rebuild()
            tables_of(stock)[name].weight = nn.Parameter(rows.to(tables_of(stock)[name].weight.dtype), trains)
        else:
            tables_of(stock)[name] = table
    internals.set_device(stock, collection.device)
    return stock.train(collection.training)
