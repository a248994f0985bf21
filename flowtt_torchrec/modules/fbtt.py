"""Loads the checkpoints of FBTT-Embedding into TT tables.

There, `tt_cores.<k>` is `[tables, p_k, r_(k-1) * q_k * r_k]`, without the first axis in old files. Where
`cache_state[slot]` is not negative, it is the row of `cache_weight` that stands in for the id `hashtbl[slot]`.
"""

import dataclasses
import math
import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from flowtt_torchrec.modules.collection import TTCollection, tables_of
from flowtt_torchrec.modules.table import TTTable
from flowtt_torchrec.tt.rebuild import rebuild
from flowtt_torchrec.tt.shape import TTShape
from flowtt_torchrec.tt.svd import tt_svd


class CachedRows(NamedTuple):
    ids: Tensor
    rows: Tensor


@torch.no_grad()
def load_fbtt(
    checkpoint: str | os.PathLike[str] | Mapping[str, Any],
    collection: TTCollection,
    tables: Mapping[str, str | Sequence[str]],
    *,
    cached_rows: Literal["refuse", "skip", "refit"] = "refuse",
) -> dict[str, CachedRows]:
    """Copy FBTT-Embedding's cores into an unsharded `collection`, and return the cached rows of each table with any.

    On an error the collection is left as it was.

    Args:
        checkpoint: a state dict, or a file of one from `torch.save`.
        collection: its configs supply the shapes, which the checkpoint lacks.
        tables: from the path of each FBTT module in the state dict ("" for the root) to its table's name, or to a list
            of names if the module is table-batched.
        cached_rows: what to do about rows that were trained in FBTT's cache, apart from the cores. "refuse" raises,
            "skip" loads the cores alone, and "refit" fits the cores by TT-SVD to the table with those rows in it.
            A table with `hot_rows` needs neither: by default it keeps those rows exactly, as its hot ones.

    Raises:
        ValueError: if the checkpoint does not fit the configs, or has cached rows that would be lost.

    Example::

        load_fbtt("fbtt.pt", collection, {"emb_l.2": "item"})
    """
    if cached_rows not in ("refuse", "skip", "refit"):
        raise ValueError(f"cached_rows must be 'refuse', 'skip' or 'refit', got {cached_rows!r}")
    if not isinstance(collection, TTCollection):
        raise ValueError(f"load_fbtt needs an unsharded TT collection, got {type(collection).__name__}")
    state = checkpoint if isinstance(checkpoint, Mapping) else _read(checkpoint)
    loaded: dict[str, list[Tensor]] = {}
    caches = {}
    for path, given in tables.items():
        names = [given] if isinstance(given, str) else list(given)
        prefix = f"{path.removesuffix('.')}." if path else ""
        for name, saved in zip(names, _saved_cores(state, prefix, len(names)), strict=True):
            if name in loaded:
                raise ValueError(f"table {name!r} is named twice")
            if _target(collection, name).order is not None:
                raise ValueError(f"table {name!r} has a tt_order, but FBTT's cores were trained without one")
            if _target(collection, name).hashed:
                raise ValueError(f"table {name!r} has tt_hash_ids, but FBTT's cores were trained without a hash")
            shape = _target(collection, name).shape
            loaded[name] = _shaped(saved, shape, name)
            if (cache := _cache(state, prefix, shape, len(names))) is None:
                continue
            if cached_rows == "refuse" and len(cache.ids) > _exact_hot_rows(_target(collection, name)):
                raise ValueError(
                    f"table {name!r}: {len(cache.ids)} rows were trained in FBTT's cache, and its cores lack that "
                    f"training. Give its config hot_rows={len(cache.ids)} or more, in 32 bits, to keep them exactly, "
                    "or pass cached_rows='refit' to fit them in, or 'skip' to load the cores alone"
                )
            caches[name] = cache
            if cached_rows == "refit":
                loaded[name] = _refit(loaded[name], shape, cache)
    for name, cores in loaded.items():
        table = _target(collection, name)
        for core, values in zip(table.cores, cores, strict=True):
            core.copy_(values)
        if _exact_hot_rows(table) and name in caches and cached_rows == "refuse":
            table.keep_rows(*caches[name])
        elif table.hot_rows:
            table.hot.reset_parameters()
    return caches


def _read(path: str | os.PathLike[str]) -> Mapping[str, Any]:
    with open(path, "rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
            raise ValueError(f"{path}: damaged, or holds more than tensors; save the model's state_dict()") from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{path}: holds a {type(state).__name__}, not a state dict")
    # DLRM's training script nests the model's state under this key.
    return state.get("state_dict", state)


def _exact_hot_rows(table: TTTable) -> int:
    return 0 if table.hot_width else table.hot_rows


def _target(collection: TTCollection, name: str) -> TTTable:
    known = {key: table for key, table in tables_of(collection).items() if isinstance(table, TTTable)}
    if name not in known:
        raise ValueError(f"the collection has no TT table {name!r}; it has {list(known)}")
    if known[name].cores[0].is_meta:
        raise ValueError(f"table {name!r} is on the meta device, which holds no values")
    return known[name]


def _saved_cores(state: Mapping[str, Any], prefix: str, count: int) -> list[tuple[Tensor, ...]]:
    """The `[p, r * q * r]` cores of each of a module's `count` tables."""
    cores: list[Tensor] = []
    while (key := f"{prefix}tt_cores.{len(cores)}") in state:
        core = state[key]
        if not isinstance(core, Tensor) or core.dim() not in (2, 3):
            raise ValueError(f"{key} must be a tensor with 2 or 3 axes")
        cores.append(core.detach() if core.dim() == 3 else core.detach()[None])
        if len(cores[-1]) != count:
            raise ValueError(f"{key} holds {len(cores[-1])} tables, but {count} are named for it")
    if not cores:
        paths = [key.removesuffix("tt_cores.0").removesuffix(".") for key in map(str, state) if "tt_cores.0" in key]
        raise ValueError(f"the checkpoint has no {key}; the paths of its FBTT modules are {paths}")
    return list(zip(*cores, strict=True))


def _shaped(saved: Sequence[Tensor], shape: TTShape, name: str) -> list[Tensor]:
    p, widths = zip(*(core.shape for core in saved), strict=True)
    if p != shape.p:
        raise ValueError(f"table {name!r} was saved with tt_p_shapes={p}, but its config has {shape.p}")
    if widths != (expected := tuple(math.prod(core[1:]) for core in shape.core_shapes)):
        raise ValueError(
            f"table {name!r}: the saved cores have {widths} values a slice, but tt_q_shapes={shape.q} and "
            f"tt_ranks={shape.ranks} give {expected}. Give its config the values that FBTT was trained with"
        )
    return [core.reshape(size) for core, size in zip(saved, shape.core_shapes, strict=True)]


def _cache(state: Mapping[str, Any], prefix: str, shape: TTShape, tables: int) -> CachedRows | None:
    places = state.get(f"{prefix}cache_state")
    if places is None or not (used := places >= 0).any():
        return None
    keys, weights = state.get(f"{prefix}hashtbl"), state.get(f"{prefix}cache_weight")
    problem = f"{prefix}cache_state marks {int(used.sum())} rows as trained in FBTT's cache, but"
    if tables > 1:
        raise ValueError(f"{problem} not which of the {tables} tables they belong to")
    if keys is None or weights is None or keys.shape != places.shape or places.max() >= len(weights):
        raise ValueError(f"{problem} hashtbl and cache_weight do not hold them")
    ids, rows = keys[used].long(), weights.detach()[places[used].long()]
    if ids.min() < 0 or ids.max() >= shape.rows or rows.shape[1:] != (shape.dim,):
        raise ValueError(f"{problem} they do not fit a table of {shape.rows} rows by {shape.dim}")
    if len(ids.unique()) < len(ids):
        raise ValueError(f"{problem} hashtbl holds some of their ids twice")
    return CachedRows(ids, rows)


def _refit(cores: Sequence[Tensor], shape: TTShape, cache: CachedRows) -> list[Tensor]:
    # With the padding, whose loss would raise the table's ranks. For three cores, TT-SVD fills in that of the rows.
    rows = shape.rows if shape == shape.reduced else math.prod(shape.p)
    padded = dataclasses.replace(shape, rows=rows, dim=math.prod(shape.q))
    table = rebuild(cores, padded)
    table[cache.ids, : shape.dim] = cache.rows.to(table)
    return tt_svd(table, padded)
