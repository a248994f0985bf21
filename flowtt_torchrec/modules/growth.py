"""Gives TT tables more rows. The first digit of a row is its most significant, so only the first core gets longer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flowtt_torchrec import internals
from flowtt_torchrec.modules.added_fields import keep_added_fields
from flowtt_torchrec.modules.collection import TTCollection, configs_of, tables_of
from flowtt_torchrec.modules.config import TTConfig
from flowtt_torchrec.modules.in_backward import fit_optimizers
from flowtt_torchrec.modules.swap import TT_EMBEDDINGS, Model, find_tables
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.ops.hot import starting_state
from flowtt_torchrec.tt.stored_order import least_order_bits, pack_order, unpack_order


@torch.no_grad()
def grow(model: Model, num_embeddings: Mapping[str, int], optimizer: Optimizer | Sequence[Optimizer] = ()) -> Model:
    """Give the named TT tables of an unsharded `model` more rows, in place, and return the model.

    Every old row keeps its exact values, and the cores stay the same parameters. The new rows start at random, about as
    large as the old ones. To grow a sharded job, call this before sharding, and pass `allow_growth` to
    `load_checkpoint`.

    Args:
        num_embeddings: the new number of rows, by table. A plain embedding's name is its path.
        optimizer: your own optimizers that hold the cores, whose state grows too. In-backward ones are found.

    Raises:
        ValueError: for a name that is no TT table's, a table that hashes its ids, or a size that is too small or too
            large. The model is then left as it was.

    Example::

        grow(model, {"item": 50_000_000}, optimizer)
    """
    advice = "grow it before sharding, and load its checkpoint with allow_growth=True"
    collections, bare = find_tables(model, (TTCollection,), TT_EMBEDDINGS, advice)
    planned: dict[Any, list[Any]] = {
        collection: [_grown(config, num_embeddings.get(config.name)) for config in configs_of(collection)]
        for collection in [*collections, *bare]
    }
    known = [config.name for configs in planned.values() for config in configs if isinstance(config, TTConfig)]
    if unknown := sorted(num_embeddings.keys() - set(known)):
        raise ValueError(f"the model has no TT table {unknown[0]!r}; it has {known}")
    fit_optimizers(model)
    for collection, configs in planned.items():
        for old, new in zip(configs_of(collection), configs, strict=True):
            if new is not old:
                _extend(
                    tables_of(collection)[new.name], new, [optimizer] if isinstance(optimizer, Optimizer) else optimizer
                )
        if collection in bare:
            collection.module.follow(configs[0])
        else:
            internals.set_configs(collection, configs)
            collection.derive()
    return model


def extended_order(order: Tensor, rows: int) -> Tensor:
    """The int32 order of a grown table, from its stored one. Each new id takes the row of its own number."""
    order = unpack_order(order)
    return torch.cat([order, torch.arange(len(order), rows, dtype=order.dtype, device=order.device)])


def _grown(config: Any, rows: int | None) -> Any:
    if rows is None or not isinstance(config, TTConfig):
        return config
    try:
        if config.tt_hash_ids:
            raise ValueError("it hashes its ids by its number of rows, so growing would move every id to another row")
        shape = config.tt_shape.grown(rows)
    except ValueError as error:
        raise ValueError(f"table {config.name!r}: {error}") from None
    order = None if config.tt_order is None else extended_order(config.tt_order, rows)
    bits = max(config.tt_order_bits, least_order_bits(rows))
    changes: Any = {"num_embeddings": rows, "tt_p_shapes": shape.p, "tt_order": order, "tt_order_bits": bits}
    return keep_added_fields(config, dataclasses.replace(config, **changes))


def _extend(table: TTTable, config: TTConfig, optimizers: Sequence[Optimizer]) -> None:
    core: nn.Parameter = table.cores[0]
    added = config.tt_shape.p[0] - len(core)
    (in_backward,) = internals.tagged_optimizers([core])
    for optimizer in {*in_backward, *optimizers}:
        _extend_state(optimizer, core, added)
    gradient = None if core.grad is None else _extended(core.grad, added, 0)
    new_slices = core.new_empty(added, *core.shape[1:]).normal_() * core.square().mean().sqrt()
    internals.resize(core, torch.cat([core, new_slices]))
    core.grad = gradient
    order = table.order
    if order is not None:
        order = pack_order(extended_order(order, config.num_embeddings), config.tt_order_bits)
    table.define(config.tt_shape, order)


def _extend_state(optimizer: Optimizer, core: Tensor, added: int) -> None:
    """Lengthen each tensor of the core's state that has an entry for each slice, as Adafactor's factors do too."""
    for options in optimizer.param_groups:
        if not any(core is held for held in options["params"]):
            continue
        state = optimizer.state.get(core, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape[:1] == core.shape[:1]:
                state[name] = _extended(value, added, starting_state(name, options))


def _extended(values: Tensor, added: int, start: float) -> Tensor:
    return torch.cat([values, values.new_full((added, *values.shape[1:]), start)])
