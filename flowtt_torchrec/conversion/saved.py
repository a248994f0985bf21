"""Reads which tables a checkpoint, a frozen model or a state dict holds, without reading their weights."""

import os
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from flowtt_torchrec.distributed.checkpoint.folder import Folder
from flowtt_torchrec.distributed.checkpoint.index import INDEX_FILE
from flowtt_torchrec.distributed.checkpoint.reader import Reader
from flowtt_torchrec.distributed.checkpoint.writer import wait_for_saves
from flowtt_torchrec.distributed.state import with_whole_tensors
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.modules.table import Definition
from flowtt_torchrec.serving.description import read_description
from flowtt_torchrec.serving.folder import MANIFEST, read_folder

Source = str | os.PathLike[str] | Mapping[str, Any]
# The attributes under which a pooled and a sequence collection keep their tables.
POOLED, SEQUENCES = "embedding_bags", "embeddings"


class SavedTable(NamedTuple):
    rows: int
    dim: int
    # None for a dense table.
    definition: Definition | None = None
    order: Tensor | None = None


def saved_tables(source: Source) -> dict[str, SavedTable]:
    """The tables of `source`, by their paths in the model that was saved, such as `sparse.embedding_bags.item`.

    Every matrix named `weight` is among them, since its key does not say whether it was an embedding's.
    """
    if isinstance(source, Mapping):
        return _of_state_dict(with_whole_tensors(source))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"like takes a folder or a state dict, got a {type(source).__name__}")
    wait_for_saves()
    folder = Folder(source)
    if folder.holds(INDEX_FILE):
        with Reader(folder) as reader:
            return _of_checkpoint(reader)
    if folder.holds(MANIFEST):
        return _of_frozen_model(folder)
    if Path(source).is_file():
        raise InputError(f"{folder} is a file. If it holds a state dict, pass like=torch.load(file, weights_only=True)")
    raise InputError(
        f"{folder} is neither the folder of a complete checkpoint, which has a {INDEX_FILE} file, "
        f"nor the folder of a frozen model, which has a {MANIFEST}"
    )


def _of_state_dict(state: Mapping[str, Any]) -> dict[str, SavedTable]:
    sizes = {key: value.size() for key, value in state.items() if isinstance(value, Tensor)}
    return _tables(sizes, state)


def _of_checkpoint(reader: Reader) -> dict[str, SavedTable]:
    sizes = {key: reader.size(key) or () for key in reader.entries}
    values = reader.read(key for key in sizes if _describes_cores(key, sizes))
    tables = _tables(sizes, values)
    return {f"{path}.".removeprefix("model.").removesuffix("."): table for path, table in tables.items()}


def _of_frozen_model(folder: Folder) -> dict[str, SavedTable]:
    stored = read_folder(folder, wanted=lambda key: key.endswith((".order", ".definition")))
    # A stock sequence collection is not frozen, so its tables are among the model's other tensors.
    others = {key.removeprefix("model/"): size for key, size in stored.sizes.items() if key.startswith("model/")}
    tables = _tables(others, {key.removeprefix("model/"): value for key, value in stored.tensors.items()})
    for place, (path, collection) in enumerate(stored.record["collections"].items()):
        for name, text in collection["tables"].items():
            described = read_description(text)
            attribute = POOLED if described.is_pooled else SEQUENCES
            order = stored.tensors.get(f"{place}/{name}.order")
            table = SavedTable(described.rows, described.dim, described.definition, order)
            tables[f"{path}.{attribute}.{name}".removeprefix(".")] = table
    return tables


def _tables(sizes: Mapping[str, Sequence[int]], values: Mapping[str, Any]) -> dict[str, SavedTable]:
    """`sizes` has the size of every tensor of a state dict, and `values` at least its definitions and orders."""
    tables = {}
    for key, size in sizes.items():
        dense_path = _table_of(key, "weight")
        if dense_path is not None and len(size) == 2:
            tables[dense_path] = SavedTable(rows=size[0], dim=size[1])
        tt_path = _table_of(key, "cores.0")
        if tt_path is not None and (is_in_collection(tt_path) or _key(tt_path, "definition") in values):
            tables[tt_path] = _tt_table(tt_path, values)
    return tables


def _tt_table(path: str, values: Mapping[str, Any]) -> SavedTable:
    key = _key(path, "definition")
    if key not in values:
        raise InputError(f"{key} was not saved, and a table's cores alone do not say how its ids are read")
    definition = Definition.decode(key, values[key])
    order = values.get(_key(path, "order"))
    if definition.order_version and order is None:
        raise InputError(f"{path}.order was not saved, though the table's definition says that it has an order")
    return SavedTable(definition.shape.rows, definition.shape.dim, definition, order)


def _table_of(key: str, entry: str) -> str | None:
    """The path of the table whose `entry` is saved under `key`; None if `key` is anything else."""
    if f".{key}".endswith(f".{entry}"):
        return key.removesuffix(entry).removesuffix(".")
    return None


def _key(path: str, entry: str) -> str:
    return f"{path}.{entry}".removeprefix(".")


def _describes_cores(key: str, keys: Container[str]) -> bool:
    path, _, entry = key.rpartition(".")
    return entry in ("definition", "order") and _key(path, "cores.0") in keys


def is_in_collection(path: str) -> bool:
    return path.split(".")[-2:-1] in ([POOLED], [SEQUENCES])
