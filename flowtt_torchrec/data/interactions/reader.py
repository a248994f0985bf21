"""Reads who interacted with what, and when."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data import ids, parquet, version_1
from flowtt_torchrec.data.fields import Fields, converted
from flowtt_torchrec.data.interactions.columns import LISTS, USUAL_NAMES, find_roles
from flowtt_torchrec.data.interactions.lists import open_lists
from flowtt_torchrec.data.interactions.times import TIME_DEMAND, as_times
from flowtt_torchrec.data.interactions.unused import UnusedColumns
from flowtt_torchrec.data.sources import list_files
from flowtt_torchrec.data.tabular import READER_VERSION, Reading, TabularFile, open_file
from flowtt_torchrec.data.values import Clicks, read_labels
from flowtt_torchrec.errors import InputError, warn


class Interactions(NamedTuple):
    """The rows of a log. Users and items are numbered by the sorted order of their names."""

    users: np.ndarray
    items: np.ndarray
    # In the file's own unit. A file without times is taken to be in time order.
    times: np.ndarray | None
    user_names: pa.Array
    item_names: pa.Array


class _Names(NamedTuple):
    """A block's column of ids: the names that occur in it, and the place of each row's among them."""

    names: pa.Array
    places: np.ndarray


class _Block(NamedTuple):
    users: _Names
    items: _Names
    times: np.ndarray | None
    is_click: np.ndarray


def read_interactions(
    data: Path, columns: str | None = None, scoring: bool = False, version: int = READER_VERSION, is_new: bool = True
) -> Interactions:
    """The log in the file or folder `data`. `columns` is the flag of that name, and `version` is the reader's.

    For `scoring`, every row is kept, and only its user and item are read. A log that `is_new` is refused if its
    click or time seems to be in a column that is not read. That of a stored run is read as it was then.
    """
    reading = Reading(columns, version, root=data)
    blocks: list[_Block] = []
    first_roles: dict[str, int] = {}
    click_name = None
    unused = None
    paths = list_files(data)
    for path in paths:
        file = _open(path, reading)
        roles = find_roles(file)
        if scoring:
            roles = {role: roles[role] for role in ("user", "item")}
        elif is_new and unused is None:
            unused = UnusedColumns(file, roles, bool(reading.listed))
        first_roles = first_roles or roles
        if roles.keys() != first_roles.keys():
            raise InputError(f"only one of {paths[0]} and {path} has a {min(roles.keys() ^ first_roles.keys())} column")
        if "click" in roles:
            click_name = file.names[roles["click"]]
        blocks += _blocks(file, roles, version, unused)
    if not blocks:
        raise InputError(f"{data}: there are no rows")
    if unused is not None:
        unused.check_for_click()

    is_click = np.concatenate([block.is_click for block in blocks])
    left_out = int((~is_click).sum())
    if left_out == len(is_click):
        raise InputError(f"{data}: column {click_name!r} says that none of its rows is a click")
    if left_out:
        share = f"{left_out:,} of {len(is_click):,} rows"
        warn(f"{data}: {share} are left out, since {click_name!r} says that they are no clicks")
    users, user_names = _numbered([block.users for block in blocks], is_click)
    items, item_names = _numbered([block.items for block in blocks], is_click)
    times = None
    if "time" in first_roles:
        times = np.concatenate([block.times for block in blocks if block.times is not None])[is_click]
    return Interactions(users, items, times, user_names, item_names)


def _open(path: Path, reading: Reading) -> TabularFile:
    if reading.listed == LISTS.split(",") and path.suffix.lower() not in parquet.SUFFIXES:
        return open_lists(path)
    return open_file(path, reading, USUAL_NAMES)


def _blocks(file: TabularFile, roles: dict[str, int], version: int, unused: UnusedColumns | None) -> Iterator[_Block]:
    clicks = Clicks("the click")
    to_names = partial(_names, version=version)
    ends_with_time = roles.get("time") == len(file.own_names) - 1
    shortest_time = None
    possible_clicks = {}
    if unused is not None:
        possible_clicks = unused.possible_clicks(file)
    for fields in file.blocks([*roles.values(), *possible_clicks.values()]):
        read = fields.columns()
        columns = dict(zip(roles, read[: len(roles)], strict=True))
        if unused is not None:
            for name, column in zip(possible_clicks, read[len(roles) :], strict=True):
                unused.follow(name, column)
        demand = f"must be {ids.ID_DEMAND}, and cannot be missing"
        users = converted(columns["user"], to_names, fields.locate, f"the user {demand}")
        items = converted(columns["item"], to_names, fields.locate, f"the item {demand}")
        times = None
        if "time" in roles:
            if ends_with_time and fields.lines is not None:
                shortest_time = _check_last_time(columns["time"], fields, shortest_time)
            times = converted(columns["time"], as_times, fields.locate, TIME_DEMAND)
        values = np.ones(len(fields), np.int8)
        if "click" in roles and version == 1:
            values = converted(columns["click"], version_1.as_clicks, fields.locate, "the click must be 0 or 1")
        elif "click" in roles:
            values = read_labels(columns["click"], fields.locate, clicks.name, may_be_missing=True)
            values = clicks.binary(values, fields.locate)
        yield _Block(users, items, times, values == 1)


def _names(column: pa.Array, version: int) -> _Names:
    column = column.dictionary_encode()
    if version == 1:
        names = ids.written(column.dictionary)
    else:
        names = ids.as_ids(column.dictionary)
    if column.null_count or names.null_count:
        raise ValueError("missing")
    return _Names(names.cast(pa.large_string()), column.indices.to_numpy())


def _check_last_time(times: pa.Array, fields: Fields, shortest: int | None) -> int | None:
    """A file that stops inside its last time would make that row the oldest. Returns the new `shortest` length.

    A last line without its line break is a block of its own.
    """
    length = pc.min(pc.binary_length(times)).as_py() or 0
    if shortest is None:
        return length
    if fields.open_ended and length < shortest:
        raise InputError(f"{fields.locate(len(times) - 1)}: cut short in the middle of the time")
    return min(length, shortest)


def _numbered(blocks: list[_Names], is_kept: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    """The number of each kept row's name, and the sorted names of those rows."""
    merged = pa.chunked_array([block.names for block in blocks]).dictionary_encode().combine_chunks()
    ends = np.cumsum([len(block.names) for block in blocks])
    codes_by_block = np.split(merged.indices.to_numpy(), ends[:-1])
    codes = np.concatenate([own[block.places] for own, block in zip(codes_by_block, blocks, strict=True)])[is_kept]
    is_used = np.zeros(len(merged.dictionary), bool)
    is_used[codes] = True
    order = pc.sort_indices(merged.dictionary).to_numpy()
    order = order[is_used[order]]
    numbers = np.empty(len(is_used), np.int64)
    numbers[order] = np.arange(len(order))
    return numbers[codes], merged.dictionary.take(order)
