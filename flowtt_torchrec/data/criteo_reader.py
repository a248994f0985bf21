"""Streams Criteo rows from a file of any form."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data.criteo import COLUMNS, DENSE_NAMES, SPARSE_NAMES, Block
from flowtt_torchrec.data.criteo_values import PUBLISHED_DIGITS, are_decimal, to_rows
from flowtt_torchrec.data.fields import Fields
from flowtt_torchrec.data.npy import read_arrays
from flowtt_torchrec.data.sources import is_array
from flowtt_torchrec.data.tabular import DEFAULT_READING, Reading, TabularFile, after, open_file, plain
from flowtt_torchrec.data.threads import map_ahead
from flowtt_torchrec.data.values import Clicks, read_row_ids
from flowtt_torchrec.errors import InputError

# What Criteo's Parquet release calls the columns.
_LONG_NAMES = {name: f"integer_feature_{name[1:]}" for name in DENSE_NAMES}
_LONG_NAMES |= {name: f"categorical_feature_{name[1:]}" for name in SPARSE_NAMES}
_USUAL_NAMES = {plain(name) for name in (*COLUMNS, *_LONG_NAMES.values())}
# The rows that show how a file writes its categories, and whether its first column holds labels.
_HEAD_ROWS = 100


def read_criteo(
    path: Path, skip: int = 0, scoring: bool = False, reading: Reading = DEFAULT_READING
) -> Iterator[Block]:
    """Yield the blocks after the first `skip` rows. For `scoring`, labels are optional, and an `Id` column is kept."""
    if is_array(path):
        if reading.columns:
            raise InputError(f"{path}: --columns does not apply to arrays")
        yield from read_arrays(path, skip, scoring)
        return
    file = open_file(path, reading, _USUAL_NAMES)
    is_bare = file.trusts_first_line and not file.assigned and _USUAL_NAMES.isdisjoint(map(plain, file.own_names))
    if is_bare:
        file = open_file(path, dataclasses.replace(reading, columns=",".join(_published_names(file, scoring))))
    places = _places(file, scoring)
    has_labels = len(places) == len(COLUMNS)
    row_id = file.find("Id") if scoring else None
    wanted = list(places)
    if row_id is not None:
        wanted.append(row_id)

    blocks = file.blocks(wanted, scoring and reading.scores_empty_rows)
    first = next(blocks, None)
    if first is None:
        return
    head = first.part(0, _HEAD_ROWS).columns()[: len(places)]
    if is_bare and not has_labels:
        _check_unlabelled(head[0], file.where)
    has_numbers = are_decimal(head[-len(SPARSE_NAMES) :])
    decimal = has_numbers and reading.version > 1
    ends_with_category = len(file.own_names) - 1 in places[-len(SPARSE_NAMES) :]

    def convert(fields: Fields) -> tuple[Block, Fields]:
        columns = fields.columns()
        values = columns[: len(places)]
        rows = to_rows(values, fields.locate, scoring, decimal)
        if fields.open_ended and ends_with_category:
            _check_last_row(dict(zip(places, values, strict=True)), fields)
        row_ids = None
        if row_id is not None:
            row_ids = read_row_ids(columns[-1], fields.locate)
        return Block(rows, has_labels, row_ids, is_plain=not has_numbers), fields

    clicks = Clicks("label")
    for block, fields in map_ahead(convert, after(itertools.chain([first], blocks), skip)):
        block.rows["label"] = clicks.binary(block.rows["label"], fields.locate)
        yield block


def _published_names(file: TabularFile, scoring: bool) -> Sequence[str]:
    """The columns of Criteo's own text files, which have no header: all 40, or for scoring all but the label."""
    fields = file.own_names
    if len(fields) == len(COLUMNS) or fields[len(COLUMNS) :] == [""]:
        return COLUMNS
    problem = f"{file.where}: expected {len(COLUMNS)} fields, found {len(fields)}"
    if len(fields) != len(COLUMNS) - 1:
        raise InputError(
            f"{problem} in {fields!r:.60}. Criteo's columns in another layout need a header on the first line or "
            "--columns, and other columns need --dataset table"
        )
    if not scoring:
        raise InputError(f"{problem}. Is it a test set, without labels?")
    return COLUMNS[1:]


def _places(file: TabularFile, scoring: bool) -> list[int]:
    """The place of each of `COLUMNS` in `file`. For `scoring`, a label that is not there is left out."""
    file.check_assigned([*COLUMNS, "Id"])
    places = {}
    for name in COLUMNS:
        place = file.find(name)
        if place is None and name in _LONG_NAMES:
            place = file.find(_LONG_NAMES[name])
        if place is not None:
            places[name] = place
    missing = [name for name in COLUMNS[1:] if name not in places]
    if missing:
        raise InputError(
            f"{file.where}: the columns must include I1 to I13 and C1 to C26, and other columns need --dataset table; "
            f"missing: {missing}"
        )
    if "label" not in places and not scoring:
        raise InputError(f"{file.where}: there is no label column, and training needs labels")
    return list(places.values())


def _check_unlabelled(first_column: pa.Array, where: str) -> None:
    if len(first_column) == _HEAD_ROWS and set(first_column.to_pylist()) == {b"0", b"1"}:
        raise InputError(
            f"{where}: there are {len(COLUMNS) - 1} fields, as in a file without labels, but the first looks like a "
            "label. Is a column missing? If not, add a header"
        )


def _check_last_row(columns: dict[int, pa.Array], fields: Fields) -> None:
    """Raise if the file's very last value is the only category of its row with fewer digits than Criteo writes."""
    places = list(columns)[-len(SPARSE_NAMES) :]
    lengths = {place: pc.binary_length(columns[place][-1:].cast(pa.binary()))[0].as_py() or 0 for place in places}
    short = [place for place, length in lengths.items() if 0 < length < PUBLISHED_DIGITS]
    if short == [max(places)]:
        raise InputError(f"{fields.locate(len(fields) - 1)}: the file is cut short, inside its last value")
