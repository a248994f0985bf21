"""Swaps the large tables of a model for TT tables, and back."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_configs import DataType, EmbeddingBagConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from flowtt_torchrec import internals
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig, dense_bytes, stock_fields, table_bytes
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.tt.rebuild import rebuild, relative_error
from flowtt_torchrec.tt.shape import highest_rank
from flowtt_torchrec.tt.svd import tt_svd

Model = TypeVar("Model", bound=nn.Module)

# TorchRec shards each of these as a whole, and expects a stock collection inside.
_WRAPPERS = (FeatureProcessedEmbeddingBagCollection, ITEPEmbeddingBagCollection, ManagedCollisionEmbeddingBagCollection)


def compress(
    model: Model,
    *,
    min_rows: int = 50_000,
    tt_ranks: int | tuple[int, int] | None = None,
    ratio: float | None = None,
    max_bytes: int | None = None,
    from_weights: bool = True,
    report: Callable[[str, float], object] | None = None,
    orders: Mapping[str, Tensor] | None = None,
    allow_tf32: bool = False,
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

    Raises:
        ValueError: if the model is sharded or holds no collection, a size cannot be met, or a table cannot be swapped.

    Example::

        model = compress(model, tt_ranks=32)
        model = DistributedModelParallel(model, sharders=get_default_sharders())
    """
    collections = find_collections(model, EmbeddingBagCollection, "call compress before DistributedModelParallel")
    tables = [table for collection in collections for table in collection.embedding_bag_configs()]
    _refuse_misplaced_configs(collections)
    orders = orders or {}
    ranks = _choose_ranks(tables, min_rows, orders, tt_ranks, ratio, max_bytes)
    planned = {}
    for collection in collections:
        configs = [_compressed(table, min_rows, ranks, orders) for table in collection.embedding_bag_configs()]
        if configs != collection.embedding_bag_configs():
            _check_swappable(model, collection, configs)
            planned[collection] = configs
    made = {new.name for old in planned for new in planned[old] if all(new is not table for table in tables)}
    if unused := sorted(orders.keys() - made):
        raise ValueError(f"orders has {unused}, but no dense table of that name has min_rows rows and would shrink")
    if not planned:
        warnings.warn(f"compress changed nothing: no dense table of {min_rows} rows or more would shrink", stacklevel=2)
    _warn_of_other_tables(model, collections, min_rows)
    errors: list[tuple[str, float]] = []
    swapped = {old: _rebuild(old, configs, from_weights, allow_tf32, errors) for old, configs in planned.items()}
    for name, error in errors:
        if report is None:
            warnings.warn(f"table {name!r}: its cores fit its weights with relative error {error:.3g}", stacklevel=2)
        else:
            report(name, error)
    return replace_modules(model, swapped)


def decompress(model: Model) -> Model:
    """Replace every `TTEmbeddingBagCollection` in `model` with a stock one of equal output, and return the model.

    Each table is rebuilt on the device of its cores; dense tables keep their parameters.
    `model` is changed in place, unless it is itself a collection. On an error it is left as it was.
    """
    advice = "load its checkpoint into an unsharded model, and decompress that"
    collections = find_collections(model, TTEmbeddingBagCollection, advice)
    refuse_subclasses(collections)
    return replace_modules(model, {collection: _stock(collection) for collection in collections})


def find_collections(model: nn.Module, kind: type[Model], if_sharded: str) -> list[Model]:
    """The modules of `kind` in an unsharded model. `if_sharded` says what to do instead."""
    if any(isinstance(module, ShardedModule) for module in model.modules()):
        raise ValueError(f"the model is already sharded; {if_sharded}")
    collections = [module for module in model.modules() if isinstance(module, kind)]
    if not collections:
        raise ValueError(f"{type(model).__name__} holds no {kind.__name__}")
    return collections


def refuse_subclasses(collections: Iterable[nn.Module]) -> None:
    for collection in collections:
        if type(collection) not in (EmbeddingBagCollection, TTEmbeddingBagCollection):
            raise ValueError(f"the model holds a {type(collection).__name__}, whose own methods would be lost")


def replace_modules(model: Model, replacements: Mapping[Any, Any]) -> Model:
    """Put each replacement wherever `model` holds its key. Returns `model`, or its own replacement."""
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if path and module in replacements:
            parent, _, name = path.rpartition(".")
            setattr(model.get_submodule(parent), name, replacements[module])
    return replacements.get(model, model)


def _refuse_misplaced_configs(collections: list[EmbeddingBagCollection]) -> None:
    for collection in collections:
        for table in collection.embedding_bag_configs():
            if isinstance(table, TTEmbeddingBagConfig) and not isinstance(collection, TTEmbeddingBagCollection):
                raise ValueError(
                    f"table {table.name!r} has a TT config, but is dense in a stock collection; "
                    "give that config to TTEmbeddingBagCollection"
                )


def _warn_of_other_tables(model: nn.Module, collections: list[EmbeddingBagCollection], min_rows: int) -> None:
    """Name the large tables of other kinds of module, such as `EmbeddingCollection`."""
    seen = {table for collection in collections for table in collection.embedding_bags.values()}
    for path, module in model.named_modules():
        in_collection = path.split(".")[-2:-1] in (["embeddings"], ["embedding_bags"])
        if module not in seen and (in_collection or isinstance(module, nn.Embedding | nn.EmbeddingBag)):
            weight = getattr(module, "weight", None)
            if isinstance(weight, Tensor) and weight.dim() == 2 and len(weight) >= min_rows:
                warnings.warn(
                    f"table {path!r} stays dense, and its {weight.nbytes:,} bytes do not count towards ratio or "
                    "max_bytes: compress swaps only the tables of an EmbeddingBagCollection",
                    stacklevel=3,
                )


def _choose_ranks(
    tables: list[EmbeddingBagConfig],
    min_rows: int,
    orders: Mapping[str, Tensor],
    tt_ranks: int | tuple[int, int] | None,
    ratio: float | None,
    max_bytes: int | None,
) -> int | tuple[int, int]:
    if sum(size is not None for size in (tt_ranks, ratio, max_bytes)) > 1:
        raise ValueError("give only one of tt_ranks, ratio and max_bytes")
    dense = sum(map(dense_bytes, tables))
    if ratio is not None:
        if not 1 <= ratio < math.inf:
            raise ValueError(f"ratio says how many times smaller the tables get, so it is 1 or more; got {ratio}")
        max_bytes = int(dense / ratio)
    if max_bytes is None:
        return 32 if tt_ranks is None else tt_ranks

    def size_at(rank: int) -> int:
        return sum(table_bytes(_compressed(table, min_rows, rank, orders)) for table in tables)

    if rank := highest_rank(lambda rank: size_at(rank) <= max_bytes):
        return rank
    size = size_at(1)
    raise ValueError(
        f"the tables cannot fit in {max_bytes} bytes: with min_rows={min_rows}, the least is {size} bytes, "
        f"a ratio of {dense / size:.1f}"
    )


def _compressed(
    table: EmbeddingBagConfig, min_rows: int, ranks: int | tuple[int, int], orders: Mapping[str, Tensor]
) -> EmbeddingBagConfig:
    """The TT config that replaces `table`, or `table` itself if it stays."""
    if isinstance(table, TTEmbeddingBagConfig) or table.num_embeddings < min_rows:
        return table
    fields = stock_fields(table) | {"data_type": DataType.FP32}
    config = TTEmbeddingBagConfig(**fields, tt_ranks=ranks, tt_order=orders.get(table.name))
    return config if table_bytes(config) < table_bytes(table) else table


def _check_swappable(model: nn.Module, collection: EmbeddingBagCollection, configs: list[EmbeddingBagConfig]) -> None:
    names = [new.name for old, new in zip(collection.embedding_bag_configs(), configs, strict=True) if new is not old]
    if type(collection) not in (EmbeddingBagCollection, TTEmbeddingBagCollection):
        raise ValueError(f"table {names[0]!r} is in a {type(collection).__name__}, whose own methods would be lost")
    for module in model.modules():
        if isinstance(module, _WRAPPERS) and collection in module.children():
            raise ValueError(f"table {names[0]!r} is in a {type(module).__name__}, which cannot hold TT tables")
    children = (child for module in model.modules() for child in internals.every_child(module))
    uses = Counter(parameter for module in (model, *children) for parameter in module.parameters(recurse=False))
    for name in names:
        if uses[collection.embedding_bags[name].weight] > 1:
            raise ValueError(f"table {name!r} shares its weight with another module, which TT cores cannot do")


def _rebuild(
    collection: EmbeddingBagCollection,
    configs: list[EmbeddingBagConfig],
    from_weights: bool,
    allow_tf32: bool,
    errors: list[tuple[str, float]],
) -> TTEmbeddingBagCollection:
    """The collection with the tables of `configs`. Adds each converted table's error to `errors`."""
    options = collection.options if isinstance(collection, TTEmbeddingBagCollection) else {}
    options |= {"allow_tf32": True} if allow_tf32 else {}
    rebuilt = TTEmbeddingBagCollection(configs, collection.is_weighted(), torch.device("meta"), **options)
    for old, new in zip(collection.embedding_bag_configs(), configs, strict=True):
        bag = collection.embedding_bags[old.name]
        if new is not old and isinstance(new, TTEmbeddingBagConfig):
            weight = bag.weight
            bag = _new_table(new, weight)
            if from_weights and not weight.is_meta:
                errors.append((new.name, _fit(new.name, bag, weight)))
            elif not weight.is_meta:
                new.init_cores(list(bag.cores))
        rebuilt.embedding_bags[old.name] = bag
    return rebuilt.train(collection.training)


def _new_table(config: TTEmbeddingBagConfig, weight: nn.Parameter) -> TTTable:
    """Empty cores that take over the device of `weight`, whether it is frozen, and its in-backward optimizers."""
    table = TTTable(config.tt_shape, weight.device, config.tt_order)
    for kind, arguments in internals.tagged_arguments(weight):
        internals.apply_optimizer_in_backward(
            kind, table.parameters(), arguments, bool(internals.optimizer_hooks(weight))
        )
    return table.requires_grad_(weight.requires_grad)


@torch.no_grad()
def _fit(name: str, table: TTTable, weight: nn.Parameter) -> float:
    """Set the cores by TT-SVD, and return their relative error."""
    try:
        cores = tt_svd(weight, table.shape, table.order)
    except ValueError as error:
        raise ValueError(f"table {name!r}: {error}") from None
    for core, values in zip(table.cores, cores, strict=True):
        core.copy_(values)
    return relative_error(cores, table.shape, weight, table.order)


def _stock(collection: TTEmbeddingBagCollection) -> EmbeddingBagCollection:
    configs = [EmbeddingBagConfig(**stock_fields(table)) for table in collection.embedding_bag_configs()]
    stock = EmbeddingBagCollection(configs, collection.is_weighted(), torch.device("meta"))
    for name, table in collection.embedding_bags.items():
        if isinstance(table, TTTable):
            trains = any(core.requires_grad for core in table.cores)
            rows = rebuild(list(table.cores), table.shape, table.order)
            stock.embedding_bags[name].weight = nn.Parameter(rows, trains)
        else:
            stock.embedding_bags[name] = table
    internals.set_device(stock, collection.device)
    return stock.train(collection.training)
