"""Finds a model's collections among saved tables, and gives them the configs that those were saved with."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import EmbeddingCollection

from flowtt_torchrec import internals
from flowtt_torchrec.conversion.saved import POOLED, SEQUENCES, SavedTable, Source, saved_tables
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.modules.added_fields import keep_added_fields
from flowtt_torchrec.modules.collection import configs_of, tables_of
from flowtt_torchrec.modules.config import TTConfig, stock_config, tt_config
from flowtt_torchrec.modules.swap import Plan
from flowtt_torchrec.modules.table import Definition

# The names that lead from a model to the tables of one collection, as in ("sparse", "embedding_bags").
Route = tuple[str, ...]
# Where DDP, `torch.compile`, FSDP and activation checkpointing keep the module that they wrap.
_WRAPPED = {"module", *internals.WRAPPED_MODULES}


def plan_like(model: nn.Module, found: Sequence[nn.Module], source: Source) -> Plan:
    """The configs under which the collections `found` in `model` have the tables of `source`."""
    paths = {module: path for path, module in model.named_modules()}
    routes = [_route(paths[collection], collection) for collection in found]
    saved: dict[Route, dict[str, SavedTable]] = collections.defaultdict(dict)
    for path, table in saved_tables(source).items():
        *route, name = path.split(".")
        saved[tuple(route)][name] = table

    try:
        chosen = _best_match(found, routes, saved)
    except InputError as error:
        shown = "the state dict" if isinstance(source, Mapping) else source
        raise InputError(f"{shown} does not fit the model: {error}") from None
    return {
        collection: [_config_like(collection, config, tables[config.name]) for config in configs_of(collection)]
        for collection, tables in zip(found, chosen, strict=True)
    }


def _route(path: str, collection: nn.Module) -> Route:
    names = path.split(".") if path else []
    if isinstance(collection, EmbeddingCollection):
        return (*names, SEQUENCES)
    return (*names, POOLED)


def _best_match(
    found: Sequence[nn.Module], routes: list[Route], saved: Mapping[Route, dict[str, SavedTable]]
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
    return ", ".join(".".join(route) for route in routes) or "no collection"


def _misfits(found: Sequence[nn.Module], saved: Sequence[Mapping[str, SavedTable]]) -> Iterator[str]:
    """Yield each difference that no choice of TT fields removes."""
    for collection, tables in zip(found, saved, strict=True):
        configs = {config.name: config for config in configs_of(collection)}
        for name, config in configs.items():
            if name not in tables:
                yield f"the model's table {name!r} was not saved; that collection had {list(tables)}"
            elif (tables[name].rows, tables[name].dim) != (config.num_embeddings, config.embedding_dim):
                yield (
                    f"table {name!r} was saved with num_embeddings={tables[name].rows} and "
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
        "tt_order": saved.order,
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
