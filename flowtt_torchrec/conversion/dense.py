"""Moves dense weights into and out of a model with TT tables, sharded or not, under the stock model's keys."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec.distributed.types import Shard, ShardedTensor, ShardedTensorMetadata, ShardMetadata, TensorProperties

from flowtt_torchrec import internals
from flowtt_torchrec.distributed.collection import ShardedTTCollection
from flowtt_torchrec.distributed.state import assembled
from flowtt_torchrec.modules.bags import single_bag
from flowtt_torchrec.modules.host import lookup_for
from flowtt_torchrec.modules.sizing import require_memory
from flowtt_torchrec.modules.swap import fit_table
from flowtt_torchrec.modules.table import ModuleTables, TTTable
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.layout import Feature

# Where TorchRec, DDP, `torch.compile`, FSDP and activation checkpointing keep the module that they wrap.
_WRAPPED = {"module", internals.SHARDED_MODULE, *internals.WRAPPED_MODULES}
# The rows that one lookup gives.
_BLOCK_ROWS = 65_536


class _Place(NamedTuple):
    """A TT table, and the sharded collection that has it under `name`, if there is one."""

    name: str
    table: Any
    sharded: ShardedTTCollection | None


def load_dense(
    model: nn.Module, state_dict: Mapping[str, Any], *, report: Callable[[str, float], object] | None = None
) -> None:
    """Load all or part of the state dict of the model as it was before `compress`. Every rank calls this.

    The cores of each TT table are fitted to its `weight`, as `compress` fits them, and its hot rows are emptied. Other
    entries are loaded as they are. What the state dict lacks stays as it is, and so does all optimizer state.

    Args:
        state_dict: a TT table's `weight` is the whole table, the same on every rank, or a `ShardedTensor`.
        report: takes each fitted table's name and relative error, in place of a warning, on the ranks that hold it.

    Raises:
        ValueError: before anything is changed, for a key that the model lacks, a wrong shape, a weight that is not
            finite, or a table that hashes its ids or is on the meta device.

    Example::

        model = DistributedModelParallel(compress(model), sharders=get_default_sharders())
        load_dense(model, {"sparse.embedding_bags.item.weight": pretrained})
    """
    state = model.state_dict()
    places = {f"{prefix}weight": place for prefix, place in _tt_tables(model, state).items()}
    weights = {}
    others = {}
    for key, value in state_dict.items():
        if key in places:
            weights[key] = _checked_weight(key, value, places[key])
        elif key not in state:
            raise ValueError(f"the model has no entry {key!r}; its TT tables take {list(places)}")
        elif isinstance(value, Tensor) and value.size() != state[key].size():
            raise ValueError(f"{key} has the shape {tuple(value.size())}, but the model's {tuple(state[key].size())}")
        else:
            others[key] = value
    model.load_state_dict(others, strict=False)  # type: ignore[arg-type]

    errors = []
    for key, weight in weights.items():
        name, table, sharded = places[key]
        if sharded is None or table.has_cores:
            if table.hot_rows:
                table.hot.reset_parameters()
            errors.append((name, fit_table(name, table, weight, None)))
    for sharded in dict.fromkeys(places[key].sharded for key in weights):
        if sharded is not None:
            sharded.broadcast_cores()
    for name, error in errors:
        if report is None:
            warnings.warn(f"table {name!r}: its cores fit its weights with relative error {error:.3g}", stacklevel=2)
        else:
            report(name, error)


def dense_state_dict(model: nn.Module) -> dict[str, Any]:
    """Return the state dict that the model would have if its TT tables were dense, with the same outputs.

    Each TT table becomes a new `weight` on the device of its cores. In a sharded model that is a `ShardedTensor`
    with the plan's shards, of which a rank builds only its own. Other entries are those of `model.state_dict()`.

    Raises:
        ValueError: if a table hashes its ids, or its rows would not fit the device.

    Example::

        state_dict_gather(dense_state_dict(sharded), stock_model.state_dict())
    """
    state = model.state_dict()
    places = _tt_tables(model, state)
    for place in places.values():
        _refuse_hashed(place)
    entries = {f"{prefix}{key}": prefix for prefix, place in places.items() for key in place.table.state_dict()}
    dense = {}
    for key, value in state.items():
        if key not in entries:
            dense[key] = value
        elif key.endswith("cores.0"):
            dense[f"{entries[key]}weight"] = _dense_weight(places[entries[key]])
    return dense


def _tt_tables(model: nn.Module, state: Mapping[str, Any]) -> dict[str, _Place]:
    """By what their keys start with in `state`, which lacks the names of some of the model's wrappers."""
    holders: dict[nn.Module, ShardedTTCollection] = {}
    for module in model.modules():
        if isinstance(module, ShardedTTCollection):
            module.join_written_shards()
            holders |= {module.table_modules[name]: module for name in module.tt_configs}
    prefixes = [key.removesuffix("cores.0") for key in state if f".{key}".endswith(".cores.0")]
    by_route = {_route(prefix): prefix for prefix in prefixes}
    places = {}
    for path, table in model.named_modules(remove_duplicate=False):
        if isinstance(table, TTTable) and _route(path) in by_route:
            name = path.rpartition(".")[2]
            places[by_route[_route(path)]] = _Place(name, table, holders.get(table))
    return places


def _route(path: str) -> tuple[str, ...]:
    return tuple(name for name in path.split(".") if name and name not in _WRAPPED)


def _refuse_hashed(place: _Place) -> None:
    if place.table.hashed:
        raise ValueError(f"table {place.name!r} has tt_hash_ids, which a stock table cannot do")


def _checked_weight(key: str, value: Any, place: _Place) -> Tensor:
    _refuse_hashed(place)
    shape = place.table.shape
    device = place.table.cores[0].device
    if device.type == "meta":
        raise ValueError(f"table {place.name!r} is on the meta device; first shard the model, or call to_empty")
    if not isinstance(value, Tensor) or tuple(value.size()) != (shape.rows, shape.dim):
        found = tuple(value.size()) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{key} must be a tensor of the shape {(shape.rows, shape.dim)}, got {found}")
    if isinstance(value, ShardedTensor):
        value = assembled(value, getattr(place.table, "group", None), device)
    if not value.is_floating_point() or not torch.stack(value.aminmax()).isfinite().all():
        raise ValueError(f"{key} must hold finite floating-point values")
    return value.detach()  # type: ignore[no-any-return]


def _dense_weight(place: _Place) -> Tensor:
    name, table, sharded = place
    rows = table.shape.rows
    dim = table.shape.dim
    spec = None if sharded is None else sharded.module_sharding_plan[name].sharding_spec
    if spec is None:
        return _block(place, ShardMetadata([0, 0], [rows, dim]))
    own = [part for part in spec.shards if part.placement.rank() == torch.distributed.get_rank()]
    shards = [Shard(_block(place, part), part) for part in own]
    metadata = ShardedTensorMetadata(spec.shards, torch.Size([rows, dim]), TensorProperties(dtype=torch.float32))
    return internals.sharded_tensor(shards, metadata, table.group)  # type: ignore[no-any-return]


@torch.no_grad()
def _block(place: _Place, part: ShardMetadata) -> Tensor:
    """Some rows and columns of the table, which is never built whole."""
    (row, column), (rows, columns) = part.shard_offsets, part.shard_sizes
    device = place.table.cores[0].device
    require_memory(f"table {place.name!r}, decompressed,", 4 * rows * columns, device)
    dtype = place.table.output_dtype if place.sharded is None else torch.float32
    block = torch.empty(rows, columns, dtype=dtype, device=device)
    if device.type != "meta":
        read = _row_reader(place)
        for start in range(0, rows, _BLOCK_ROWS):
            ids = torch.arange(row + start, row + min(start + _BLOCK_ROWS, rows), device=device)
            block[start : start + len(ids)] = read(ids)[:, column : column + columns]
    return block


def _row_reader(place: _Place) -> Callable[[Tensor], Tensor]:
    name, table, sharded = place
    if sharded is None:
        return table.row_reader()  # type: ignore[no-any-return]
    lookup = lookup_for([sharded.tt_configs[name]], [Feature(0, 0)], sequences=True, options={})
    tables = ModuleTables(sharded.table_modules, lookup.layout, table.order is not None)
    return lambda ids: lookup(tables, Batch(ids, single_bag(ids), None, 1, (0,)))
