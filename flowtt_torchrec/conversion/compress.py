"""Chooses the tables that become TT tables, by a size or as they were saved, and has them swapped."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torchrec.modules.embedding_modules import EmbeddingBagCollection, EmbeddingCollection

from flowtt_torchrec.conversion.like import plan_like
from flowtt_torchrec.conversion.saved import Source, is_in_collection
from flowtt_torchrec.modules.bare import EMBEDDINGS, BareTable
from flowtt_torchrec.modules.collection import (
    TTCollection,
    TTEmbeddingBagCollection,
    TTEmbeddingCollection,
    configs_of,
    tables_of,
)
from flowtt_torchrec.modules.config import TTConfig
from flowtt_torchrec.modules.sizing import choose_sizing
from flowtt_torchrec.modules.swap import (
    COLLECTIONS,
    Model,
    Plan,
    Swap,
    find_tables,
    obstacles,
    refuse_obstacles,
    replace_modules,
)
from flowtt_torchrec.modules.table import TTTable


def compress(
    model: Model,
    *,
    like: Source | None = None,
    min_rows: int | None = None,
    tt_ranks: int | Sequence[int] | None = None,
    ratio: float | None = None,
    max_bytes: int | None = None,
    from_weights: bool = True,
    report: Callable[[str, float], object] | None = None,
    orders: Mapping[str, Tensor] | None = None,
    allow_tf32: bool = False,
    sequences: bool = True,
    hot_share: float | None = None,
    id_counts: Mapping[str, Tensor] | None = None,
    group_size: int | None = None,
) -> Model:
    """Replace the large tables of `model` with TT tables, and return the model.

    It takes the tables of every collection, and each `nn.Embedding` and `nn.EmbeddingBag`, whose name is its path.
    Call it before sharding. The cores start from each table's weights, by TT-SVD; other tables keep their parameters.
    `model` is changed in place, unless it is itself one of those. On an error it is left as it was.

    Args:
        like: build the tables that a checkpoint's folder or URL, a frozen model's folder or a state dict holds, so that
            it can be loaded. It decides all that `min_rows`, `tt_ranks`, `ratio`, `max_bytes`, `orders`, `sequences`,
            `hot_share` and `group_size` would, and may not be given with them. No weight is loaded.
        min_rows: tables with fewer rows stay dense, as do those whose cores would not be smaller. By default it is
            50,000, or less where such tables would take over half of the bytes that `ratio` or `max_bytes` allows.
        tt_ranks: gives the new tables cores of these ranks and no hot rows, in place of a size.
        ratio: makes the model's tables, all together, this many times smaller. The new ones get cores of rank 32 or
            less, and 8-bit hot rows in the other bytes. With no size given, all get rank 32, and the ratio is 100
            if those cores leave room for it.
        max_bytes: as `ratio`, for the bytes of the model's tables, all together.
        from_weights: False starts the cores at random, as suits an untrained model. Meta tables always start so.
        report: takes each converted table's name and relative error, in place of the warning that states them.
        orders: the `tt_order` of some of the new tables, by name. Its bytes count towards `ratio` and `max_bytes`:
            2 a row up to 65,536 rows, and 4 in a larger table or beside `tt_ranks`.
        allow_tf32: as in `TTEmbeddingBagCollection`.
        sequences: False leaves every `EmbeddingCollection` and `nn.Embedding` dense, and out of any size.
        hot_share: the most of the new tables' bytes that hot rows take, in place of the default split; 0 gives none.
        id_counts: how often each id of some of the new tables is used, by name. Those tables get fp32 hot rows, in
            which the most used rows start out and keep their weights exactly.
        group_size: the rows of a prefix group in the new tables. By default it is 16 in a table of `orders`, and else
            near the cube root of all rows. Give 16 where an order is applied to the data.

    Raises:
        ValueError: if the model is sharded or holds no table, a size cannot be met, a table cannot be swapped,
            or `like` does not fit the model.

    Example::

        model = compress(model, ratio=30)
        model = DistributedModelParallel(model, sharders=get_default_sharders())

        model = compress(build_model(), like="runs/a/step-1000")
        load_checkpoint("runs/a/step-1000", model)
    """
    collections, bare = find_tables(model, COLLECTIONS, EMBEDDINGS, "call compress before DistributedModelParallel")
    _refuse_misplaced_configs(collections)
    orders = orders or {}
    id_counts = id_counts or {}
    if like is None:
        swappable = [each for each in collections if sequences or isinstance(each, EmbeddingBagCollection)]
        asked = [each for each in bare if sequences or each.is_pooled]
        left_dense = obstacles(model, asked)
        swappable += [each for each in asked if each not in left_dense]
        tables = [table for collection in swappable for table in configs_of(collection)]
        sizing = choose_sizing(tables, min_rows, orders, tt_ranks, ratio, max_bytes, hot_share, group_size, id_counts)
        plan: Plan = {each: [sizing.config_for(table) for table in configs_of(each)] for each in swappable}
    else:
        _refuse_beside_like(
            min_rows=min_rows is not None,
            tt_ranks=tt_ranks is not None,
            ratio=ratio is not None,
            max_bytes=max_bytes is not None,
            orders=bool(orders),
            sequences=not sequences,
            hot_share=hot_share is not None,
            group_size=group_size is not None,
        )
        plan = plan_like(model, collections, bare, like)

    swap = Swap(model, plan)
    for argument, given in ("orders", orders), ("id_counts", id_counts):
        unused = sorted(given.keys() - swap.new_tt_configs.keys())
        if unused:
            raise ValueError(
                f"{argument} has {unused}, but no dense table of that name has min_rows rows and would shrink"
            )
    if like is None:
        min_rows = sizing.min_rows
        large = {each: reason for each, reason in left_dense.items() if each.module.num_embeddings >= min_rows}
        if not swap.plan:
            refuse_obstacles(model, large)
            message = f"compress changed nothing: no dense table of {min_rows} rows or more would shrink"
            warnings.warn(message, stacklevel=2)
        _warn_of_other_tables(model, [*collections, *bare], large, min_rows)

    built = swap.build(from_weights, allow_tf32, id_counts)
    for name in built.restarted:
        message = f"table {name!r}: its weights cannot carry over to the saved kind of table, which starts at random"
        warnings.warn(message, stacklevel=2)
    for name, error in built.errors:
        if report is None:
            warnings.warn(f"table {name!r}: its cores fit its weights with relative error {error:.3g}", stacklevel=2)
        else:
            report(name, error)
    return replace_modules(model, built.collections)


def _refuse_beside_like(**is_given: bool) -> None:
    names = [name for name, given in is_given.items() if given]
    if names:
        raise ValueError(f"like builds every table as it was saved, so leave out {' and '.join(names)}")


def _refuse_misplaced_configs(collections: list[nn.Module]) -> None:
    for collection in collections:
        for table in configs_of(collection):
            if isinstance(table, TTConfig) and not isinstance(collection, TTCollection):
                kind: type = TTEmbeddingBagCollection
                if isinstance(collection, EmbeddingCollection):
                    kind = TTEmbeddingCollection
                raise ValueError(
                    f"table {table.name!r} has a TT config, but is dense in a stock collection; "
                    f"give that config to {kind.__name__}"
                )


def _warn_of_other_tables(model: nn.Module, found: list[Any], refused: Mapping[BareTable, str], min_rows: int) -> None:
    """Name the large tables that were `refused`, and those of other kinds of collection than the `found` ones."""
    reasons = {table.module: reason for table, reason in refused.items()}
    seen = {table for collection in found for table in tables_of(collection).values()} - reasons.keys()
    for path, module in model.named_modules():
        is_table = is_in_collection(path) or isinstance(module, EMBEDDINGS)
        if module in seen or isinstance(module, TTTable) or not is_table:
            continue
        weight = getattr(module, "weight", None)
        if isinstance(weight, Tensor) and weight.dim() == 2 and len(weight) >= min_rows:
            reason = reasons.get(module, "it is in no EmbeddingBagCollection or EmbeddingCollection")
            warnings.warn(
                f"table {path!r} stays dense, and its {weight.nbytes:,} bytes do not count towards ratio or "
                f"max_bytes: {reason}",
                stacklevel=3,
            )
