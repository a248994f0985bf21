"""Saves and loads a model with its optimizers.

The keys are `header`, `model.<state dict key>` and `optimizer.<parameter>.<kind of state>`.
"""

import collections
import contextlib
import json
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torchrec.distributed.types import ShardedTensor
from torchrec.optim.keyed import KeyedOptimizer

from flowtt_torchrec.distributed.checkpoint.folder import Folder
from flowtt_torchrec.distributed.checkpoint.optimizer_state import Slot, find_slots
from flowtt_torchrec.distributed.checkpoint.ranks import gather, on_every_rank, rank_and_size
from flowtt_torchrec.distributed.checkpoint.reader import Reader
from flowtt_torchrec.distributed.checkpoint.writer import wait_for_saves, write
from flowtt_torchrec.distributed.state import with_whole_tensors
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.modules.growth import extended_order
from flowtt_torchrec.modules.mismatch import is_of_a_table, like_advice
from flowtt_torchrec.modules.table import Definition, check_definition
from flowtt_torchrec.tt.shape import TTShape

FORMAT_VERSION = 1
# The last part of the key under which a state dict has what `get_extra_state` returns.
_EXTRA_STATE = "_extra_state"


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] = (),
    *,
    extra: Any = None,
    process_group: dist.ProcessGroup | None = None,
    background: bool = False,
) -> Future[None] | None:
    """Save `model`, with the state of its in-backward optimizers and of `optimizer`. Every rank calls this.

    Args:
        folder: a path, or an fsspec URL such as "s3://bucket/step-1000". One that holds a checkpoint is refused, so a
            failed save never damages one. Of two saves to one folder at the same time, one is refused.
        optimizer: one or several, of `torch.optim` or TorchRec's keyed ones.
        extra: anything that JSON can hold. The first rank's is stored, and `load_checkpoint` returns it.
        process_group: the ranks that take part; all by default.
        background: copies the state to host memory, then writes it on a thread while training goes on, and returns a
            future. Its `result()` waits, and raises what the save raised; call it before the process group is
            destroyed. The next save or load waits too.

    Raises:
        ValueError: on every rank, if `folder` holds a checkpoint, or a module's extra state could not be loaded again.
        OSError: on every rank, with the file and the cause, if one cannot write.

    Example::

        save_checkpoint("runs/a/step-1000", model, optimizer, extra={"step": 1000})
    """
    wait_for_saves()
    slots = find_slots(model, _listed(optimizer))
    rules = gather({slot.name: slot.rule for slot in slots}, process_group)
    classes = {name: rule for each in rules for name, rule in each.items() if rule}
    header = json.dumps({"version": FORMAT_VERSION, "optimizer_classes": classes, "extra": extra})
    values = values_to_save(model, slots)
    if rank_and_size(process_group)[0] == 0:
        values["header"] = torch.frombuffer(bytearray(header.encode()), dtype=torch.uint8)
    return write(Folder(folder), values, process_group, background)


def values_to_save(model: nn.Module, slots: Iterable[Slot]) -> dict[str, Any]:
    """This rank's weights and optimizer state, by their keys in a checkpoint."""
    values = {f"model.{key}": value for key, value in with_whole_tensors(model.state_dict()).items()}
    for slot in slots:
        values |= {f"optimizer.{slot.name}.{kind}": value for kind, value in slot.values().items()}
    return values


def load_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] = (),
    *,
    optimizer_state: bool = True,
    prefix: str = "",
    allow_growth: bool = False,
    process_group: dist.ProcessGroup | None = None,
) -> Any:
    """Load what `save_checkpoint` wrote, at any world size and under any plan, and return its `extra`.

    Every rank calls this. The checksums are verified first. From a URL, each rank fetches its part once, into a
    temporary file.

    Args:
        folder: a path, or an fsspec URL.
        optimizer_state: False loads the weights alone.
        prefix: the path of `model` inside the module that was saved, such as "model" for the DLRM of a `DLRMTrain`.
        allow_growth: accepts TT tables that have been through `grow` since. Their new rows keep their present values.

    Raises:
        ValueError: on every rank, before anything is changed, if the checkpoint is damaged or does not fit.
        OSError: on every rank, if the disk or the store fails.

    Example::

        step = load_checkpoint("runs/a/step-1000", model, optimizer)["step"]
    """
    wait_for_saves()
    prefix = prefix and f"{prefix.removesuffix('.')}."
    optimizers = _listed(optimizer) if optimizer_state else []
    slots = find_slots(model, optimizers) if optimizer_state else []
    state = with_whole_tensors(model.state_dict())
    with contextlib.ExitStack() as stack:
        with on_every_rank(process_group):
            _refuse_meta(state)
            reader = stack.enter_context(Reader(Folder(folder)))
            header = read_header(reader)
            values = {f"model.{prefix}{key}": value for key, value in state.items()}
            grown = _check_model(reader, values, f"model.{prefix}", allow_growth)
            # Extra state is not read in place, since its shape and its type may have changed.
            values |= _read_extra_state(reader, values)
            saved: dict[str, dict[str, str]] = collections.defaultdict(dict)
            for key in reader.entries:
                name, _, kind = key.rpartition(".")
                saved[name][kind] = key
            for slot in slots:
                name = prefix + slot.name
                values |= slot.targets(reader, header["optimizer_classes"].get(name), saved[f"optimizer.{name}"])
            objects = reader.read(key for key in values if reader.size(key) is None and not _is_extra_state(key))
            in_place = {key: value for key, value in values.items() if key not in objects and not _is_extra_state(key)}
            targets = _targets(reader, in_place, grown)
            _check_shapes(reader, targets)
            reader.verify(targets, *rank_and_size(process_group))
        with on_every_rank(process_group):
            reader.fill(targets)
    values |= in_place | objects
    for table, shape in grown.items():
        key = f"model.{table}.order"
        if key in targets:
            values[key] = extended_order(targets[key], shape.rows)
    state.update({key: values[f"model.{prefix}{key}"] for key in state})
    model.load_state_dict(state)
    for slot in slots:
        name = prefix + slot.name
        keys = saved[f"optimizer.{name}"]
        slot.drop_unsaved(header["optimizer_classes"].get(name), keys)
        slot.adopt({kind: values[key] for kind, key in keys.items() if key in values})
    for each in optimizers:
        if isinstance(each, KeyedOptimizer):
            each.post_load_state_dict()
    return header["extra"]


def _listed(optimizer: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    return [optimizer] if isinstance(optimizer, Optimizer) else list(optimizer)


def _refuse_meta(state: dict[str, Any]) -> None:
    for key, value in state.items():
        if any(isinstance(part, torch.Tensor) and part.is_meta for part in local_parts(value)):
            raise InputError(
                f"{key} is on the meta device. First shard the model, or call to_empty(device=...) on that "
                "collection alone: on the whole model, it would wipe the buffers that no checkpoint holds"
            )


def _is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == _EXTRA_STATE


def _read_extra_state(reader: Reader, present: dict[str, Any]) -> dict[str, Any]:
    """A tensor comes to the device of the one that it replaces."""
    loaded = reader.read(filter(_is_extra_state, present))
    for key, value in loaded.items():
        if isinstance(value, torch.Tensor) and isinstance(present[key], torch.Tensor):
            loaded[key] = value.to(present[key].device)
    return loaded


def _check_shapes(reader: Reader, targets: dict[str, Any]) -> None:
    for key, value in targets.items():
        if not isinstance(value, torch.Tensor):
            raise InputError(f"{key} was saved as a tensor, but is a {type(value).__name__}")
        if reader.size(key) != tuple(value.size()):
            problem = f"{key} was saved with shape {reader.size(key)}, but has shape {tuple(value.size())}"
            raise InputError(problem + _table_advice(reader, [key]))


def read_header(reader: Reader) -> Any:
    if "header" not in reader.entries:
        raise InputError(f"{reader.folder} was not written by save_checkpoint")
    header = json.loads(reader.read(["header"])["header"].numpy().tobytes())
    if header["version"] != FORMAT_VERSION:
        raise InputError(f"{reader.folder} has format version {header['version']}; this release reads {FORMAT_VERSION}")
    return header


def _targets(reader: Reader, values: dict[str, Any], grown: dict[str, TTShape]) -> dict[str, Any]:
    """What to read into: `values`, but for a grown table only the part that was saved."""
    targets = dict(values)
    for table, shape in grown.items():
        del targets[f"model.{table}.definition"]
        size, state = shape.core_shapes[0], f"optimizer.{table}.cores.0."
        order = f"model.{table}.order"
        if order in values:
            # The saved order may have fewer bits than the grown one.
            targets[order] = reader.empty(order)
        for key in values:
            if key != f"model.{table}.cores.0" and not key.startswith(state):
                continue
            if not (saved := reader.size(key)) or (key.startswith(state) and saved[1:] != size[1:]):
                continue
            if key.startswith(state) and len(values[key]) != size[0]:  # The optimizer had no state of its own yet.
                values[key] = values[key].new_zeros(size)
            del targets[key]
            for part in local_parts(values[key]):
                targets[key] = part[: saved[0]]
    return targets


def _check_model(reader: Reader, values: dict[str, Any], start: str, allow_growth: bool) -> dict[str, TTShape]:
    """Raise unless the checkpoint fits the model. Returns the shape of each table that has grown, by its path."""
    saved, grown = {key for key in reader.entries if key.startswith(start)}, {}
    tables = [key.removesuffix(".cores.0") for key in values if key.endswith(".cores.0")]
    definitions = [key for table in tables if (key := f"{table}.definition") in saved and key in values]
    for key, record in reader.read(definitions).items():
        if allow_growth and (own := Definition.decode(key, values[key])).has_grown_from(Definition.decode(key, record)):
            grown[key.removeprefix("model.").removesuffix(".definition")] = own.shape
        else:
            check_definition(key, record, values[key], str(reader.folder))
    lacking = {"the checkpoint": values.keys() - saved, "the model": saved - values.keys()}
    for side, keys in lacking.items():
        if keys:
            names = ", ".join(key.removeprefix("model.") for key in sorted(keys))
            advice = _prefix_advice(reader, [key.removeprefix(start) for key in values]) or _table_advice(reader, keys)
            raise InputError(f"{side} lacks {names}{advice}")
    return grown


def _table_advice(reader: Reader, keys: Iterable[str]) -> str:
    """Says how to build the saved tables, if any of the `keys` that do not fit is a table's."""
    if any(key.startswith("model.") and is_of_a_table(key) for key in keys):
        return f". {like_advice(str(reader.folder))}"
    return ""


def _prefix_advice(reader: Reader, keys: list[str]) -> str:
    """Names the prefix under which the checkpoint has all of `keys`, if there is one."""
    for entry in reader.entries if keys else ():
        start = entry.removesuffix(keys[0])
        if start.startswith("model.") and start != "model." and all(start + key in reader.entries for key in keys):
            return f". It holds this model inside another: pass prefix={start.removeprefix('model.')[:-1]!r}"
    return ""


def local_parts(value: Any) -> list[Any]:
    """This rank's shards of a sharded tensor, or else the value itself."""
    if isinstance(value, ShardedTensor):
        return [shard.tensor for shard in value.local_shards()]
    return [value]
