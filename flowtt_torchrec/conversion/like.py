"""Finds a model's collections and plain embeddings among saved tables, and gives them the saved configs."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import EmbeddingCollection

from flowtt_torchrec import internals
from flowtt_torchrec.conversion.saved import POOLED, SEQUENCES, SavedTable, Source, is_in_collection, saved_tables
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.modules.added_fields import keep_added_fields
from flowtt_torchrec.modules.bare import BareTable
from flowtt_torchrec.modules.collection import configs_of, tables_of
from flowtt_torchrec.modules.config import TTConfig, stock_config, tt_config
from flowtt_torchrec.modules.swap import Plan
from flowtt_torchrec.modules.table import Definition

# The names that lead from a model to the tables of one collection, as in ("sparse", "embedding_bags").
Route = tuple[str, ...]
# What ends the route of a plain embedding, and names its one table. No module has an empty name.
_BARE = ""
# Where DDP, `torch.compile`, FSDP and activation checkpointing keep the module that they wrap.
_WRAPPED = {"module", *internals.WRAPPED_MODULES}


def plan_like(model: nn.Module, found: Sequence[nn.Module], bare: Sequence[BareTable], source: Source) -> Plan:
    """The configs under which the collections `found` in `model`, and its `bare` tables, have those of `source`."""
    paths = {module: path for path, module in model.named_modules()}
    routes: dict[Any, Route] = {collection: _route(paths[collection], collection) for collection in found}
    routes |= {table: (*_names(table.path), _BARE) for table in bare}
    saved = _by_route(saved_tables(source), bare)
    # The saved part of the model may hold just its collections.
    attempts: list[Sequence[Any]] = [[*found, *bare], found or bare]
    for holders in attempts:
        try:
            chosen = _best_match(holders, [routes[holder] for holder in holders], saved)
            break
        except InputError as error:
            problem = error
    else:
        shown = "the state dict" if isinstance(source, Mapping) else source
        raise InputError(f"{shown} does not fit the model: {problem}")
    return {
        holder: [_config_like(holder, config, tables[name]) for name, config in _configs(holder).items()]
        for holder, tables in zip(holders, chosen, strict=True)
    }


def _by_route(tables: Mapping[str, SavedTable], bare: Sequence[BareTable]) -> dict[Route, dict[str, SavedTable]]:
    """A table may be listed twice, since a model may keep plain embeddings under the same names as a collection."""
    sizes = {(table.module.num_embeddings, table.module.embedding_dim) for table in bare}
    paths = {table.path for table in bare}
    saved: dict[Route, dict[str, SavedTable]] = collections.defaultdict(dict)
    for path, table in tables.items():
        names = _names(path)
        if is_in_collection(path):
            saved[names[:-1]][names[-1]] = table
        if bare and (path in paths or table.definition or (table.rows, table.dim) in sizes):
            saved[(*names, _BARE)][_BARE] = table
    return saved


def _names(path: str) -> Route:
    return tuple(path.split(".")) if path else ()


def _route(path: str, collection: nn.Module) -> Route:
    if isinstance(collection, EmbeddingCollection):
        return (*_names(path), SEQUENCES)
    return (*_names(path), POOLED)


def _configs(holder: Any) -> dict[str, Any]:
    """By the names under which `_by_route` lists their tables."""
    if isinstance(holder, BareTable):
        return {_BARE: holder.config}
    return {config.name: config for config in configs_of(holder)}


def _best_match(
    found: Sequence[Any], routes: list[Route], saved: Mapping[Route, dict[str, SavedTable]]
) -> list[dict[str, SavedTable]]:
    """The saved tables of each collection."""
    if all(route in saved for route in routes):
        matches = [routes]
    else:
        matches = list(_shifted(routes, list(saved))) or list(_unwrapped(routes, list(saved)))
    if not matches:
        raise InputError(f"the model has its tables in {_listed(routes)}, and the saved ones are in {_listed(saved)}")

    fitting = []
    problems = []
    for match in matches:
        problem = next(_misfits(found, [saved[route] for route in match]), None)
        if problem is None:
            fitting.append(match)
        else:
            problems.append(problem)
    if not fitting:
        raise InputError(problems[0])

    first, *others = fitting
    for other in others:
        for route, other_route in zip(first, other, strict=True):
            if not all(_are_same(table, saved[other_route][name]) for name, table in saved[route].items()):
                raise InputError(
                    f"its tables could be those in {_listed([route])} or the different ones in "
                    f"{_listed([other_route])}. Call compress on the module that was saved, or pass only one part's "
                    "state dict"
                )
    return [saved[route] for route in first]


def _shifted(routes: list[Route], saved: list[Route]) -> Iterator[list[Route]]:
    """Yield the saved route of every one of `routes`, for each way in which one of the two models holds the other."""
    first = routes[0]
    for candidate in saved:
        extra = len(candidate) - len(first)
        if extra >= 0:
            match = [candidate[:extra] + route for route in routes]
        else:
            match = [route[-extra:] for route in routes if route[:-extra] == first[:-extra]]
        if len(match) == len(routes) and match[0] == candidate and set(match) <= set(saved):
            yield match


def _unwrapped(routes: list[Route], saved: list[Route]) -> Iterator[list[Route]]:
    """As `_shifted`, for models that also differ in the wrappers around their parts."""

    def bare(route: Route) -> Route:
        return tuple(name for name in route if name not in _WRAPPED)

    originals = {bare(route): route for route in saved}
    for match in _shifted([bare(route) for route in routes], list(originals)):
        yield [originals[route] for route in match]


def _listed(routes: Any) -> str:
    return ", ".join(".".join(route).removesuffix(".") or "the model itself" for route in routes) or "no collection"


def _misfits(found: Sequence[Any], saved: Sequence[Mapping[str, SavedTable]]) -> Iterator[str]:
    """Yield each difference that no choice of TT fields removes."""
    for collection, tables in zip(found, saved, strict=True):
        configs = _configs(collection)
        for name, config in configs.items():
            if name not in tables:
                yield f"the model's table {name!r} was not saved; that collection had {list(tables)}"
            elif (tables[name].rows, tables[name].dim) != (config.num_embeddings, config.embedding_dim):
                yield (
                    f"table {config.name!r} was saved with num_embeddings={tables[name].rows} and "
                    f"embedding_dim={tables[name].dim}, but has {config.num_embeddings} and {config.embedding_dim}"
                )
        for name in tables:
            if name not in configs:
                yield f"the saved table {name!r} is not in the model; that collection has {list(configs)}"


def _config_like(collection: nn.Module, config: BaseEmbeddingConfig, saved: SavedTable) -> BaseEmbeddingConfig:
    """`config` itself if its table is already as it was saved."""
    if _are_same(_as_saved(collection, config), saved):
        return config
    if saved.definition is None:
        return stock_config(config)
    fields: dict[str, Any] = {
        "tt_p_shapes": saved.definition.shape.p,
        "tt_q_shapes": saved.definition.shape.q,
        "tt_ranks": saved.definition.shape.ranks,
        "tt_hash_ids": bool(saved.definition.hash_version),
        "hot_rows": saved.definition.hot_rows,
        "hot_bits": 8 if saved.definition.hot_width else 32,
        "hot_width": saved.definition.hot_width or None,
        "tt_order": saved.order,
        "tt_order_bits": saved.definition.order_bits,
    }
    if isinstance(config, TTConfig):
        return keep_added_fields(config, dataclasses.replace(config, **fields))
    return tt_config(config, **fields)


def _as_saved(collection: nn.Module, config: BaseEmbeddingConfig) -> SavedTable:
    """What would be read back if the table of `config` were saved now."""
    if not isinstance(config, TTConfig):
        return SavedTable(config.num_embeddings, config.embedding_dim)
    table = tables_of(collection)[config.name]
    definition = Definition.decode(config.name, table.definition)
    return SavedTable(config.num_embeddings, config.embedding_dim, definition, table.order)


def _are_same(first: SavedTable, second: SavedTable) -> bool:
    """For two tables of equal rows and dimension."""
    if first.definition != second.definition:
        return False
    if isinstance(first.order, Tensor) and isinstance(second.order, Tensor):
        return torch.equal(first.order.cpu(), second.order.cpu())
    return True
