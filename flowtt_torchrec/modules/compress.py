"""Swaps the large tables of an existing model for TT tables."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.modules.embedding_configs import DATA_TYPE_NUM_BITS, DataType, EmbeddingBagConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.itep_embedding_modules import ITEPEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig
from flowtt_torchrec.modules.swap import Model, find_collections, replace_modules, stock_fields
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.tt.rebuild import relative_error
from flowtt_torchrec.tt.shape import MAX_RANK
from flowtt_torchrec.tt.svd import tt_svd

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
    """
    collections = find_collections(model, EmbeddingBagCollection, "call compress before DistributedModelParallel")
    tables = [table for collection in collections for table in collection.embedding_bag_configs()]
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
    errors: list[tuple[str, float]] = []
    swapped = {old: _rebuild(old, configs, from_weights, errors) for old, configs in planned.items()}
    for name, error in errors:
        if report is None:
            warnings.warn(f"table {name!r}: its cores fit its weights with relative error {error:.3g}", stacklevel=2)
        else:
            report(name, error)
    return replace_modules(model, swapped)


def table_bytes(table: EmbeddingBagConfig) -> int:
    if not isinstance(table, TTEmbeddingBagConfig):
        return dense_bytes(table)
    return 4 * table.tt_shape.numel + (0 if table.tt_order is None else table.tt_order.nbytes)


def dense_bytes(table: EmbeddingBagConfig) -> int:
    return table.num_embeddings * table.embedding_dim * DATA_TYPE_NUM_BITS[table.data_type] // 8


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
    for rank in range(MAX_RANK, 0, -1):
        size = sum(table_bytes(_compressed(table, min_rows, rank, orders)) for table in tables)
        if size <= max_bytes:
            return rank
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
    children = (child for module in model.modules() for child in module._modules.values() if child is not None)
    uses = Counter(parameter for module in (model, *children) for parameter in module.parameters(recurse=False))
    for name in names:
        if uses[collection.embedding_bags[name].weight] > 1:
            raise ValueError(f"table {name!r} shares its weight with another module, which TT cores cannot do")


def _rebuild(
    collection: EmbeddingBagCollection,
    configs: list[EmbeddingBagConfig],
    from_weights: bool,
    errors: list[tuple[str, float]],
) -> TTEmbeddingBagCollection:
    """The collection with the tables of `configs`. Adds each converted table's error to `errors`."""
    options: dict[str, Any] = {}
    if isinstance(collection, TTEmbeddingBagCollection):
        options = {"on_bad_id": collection.on_bad_id, "workspace_bytes": collection.workspace_bytes}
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
    optimizers = zip(getattr(weight, "_optimizer_classes", ()), getattr(weight, "_optimizer_kwargs", ()), strict=True)
    for optimizer_class, arguments in optimizers:
        _apply_optimizer_in_backward(optimizer_class, table.parameters(), arguments)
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
