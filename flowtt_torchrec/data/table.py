"""Turns any table of clicks, whose columns the user names, into rows of numbers and hashed ids."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data import ids, version_1
from flowtt_torchrec.data.fields import converted
from flowtt_torchrec.data.parquet import decoded
from flowtt_torchrec.data.tabular import DEFAULT_READING, Reading, TabularFile, after, open_file
from flowtt_torchrec.data.values import Clicks, as_numbers, read_labels, read_row_ids
from flowtt_torchrec.errors import InputError

MAX_LIST = 2**16 - 1
_NUMBER_DEMAND = "must be empty or a finite number, written like -1234.5"
_BAG_DEMAND = f"must be {ids.ID_DEMAND}, or a list of up to {MAX_LIST:,} of those"


@dataclass(frozen=True)
class Schema:
    label: str
    dense: tuple[str, ...]
    sparse: tuple[str, ...]
    # What stands between the ids of a list in text; "" if no text is a list.
    separator: str

    @property
    def row(self) -> np.dtype:
        """A row's ids start at `start` among all hashes, column after column. `check` is their sum."""
        numbers = [("label", "<f4"), ("dense", "<f8", (len(self.dense),))]
        return np.dtype([*numbers, ("start", "<i8"), ("lengths", "<u2", (len(self.sparse),)), ("check", "<u4")])

    def __str__(self) -> str:
        dense = f" --dense {','.join(self.dense)}" * bool(self.dense)
        return f"--label {self.label}{dense} --sparse {','.join(self.sparse)} --list-separator {self.separator!r}"


class TableBlock(NamedTuple):
    """Consecutive rows of a file, whose `start` counts from the block's first hash."""

    rows: np.ndarray
    has_labels: bool
    # The `id` column, if there is one and the rows are read for scoring.
    ids: pa.Array | None
    hashes: np.ndarray
    # Each sparse column's different hashes.
    distinct: Sequence[np.ndarray] = ()
    # Whether every version of the reader is sure to give these rows.
    is_plain: bool = False


def read_table(
    path: Path, schema: Schema, skip: int = 0, scoring: bool = False, reading: Reading = DEFAULT_READING
) -> Iterator[TableBlock]:
    """Yield the blocks after the first `skip` rows. For `scoring`, labels may be empty or absent."""
    file = open_file(path, reading)
    places = _places(file, schema, scoring)
    row_id = file.find("id") if scoring else None
    wanted = list(places.values())
    if row_id is not None:
        wanted.append(row_id)
    clicks = Clicks(f"column {schema.label!r}")
    to_bags = partial(_bags, separator=schema.separator, version=reading.version)
    for fields in after(file.blocks(wanted, scoring and reading.scores_empty_rows), skip):
        columns = fields.columns()
        named = dict(zip(places, columns, strict=False))
        rows = np.zeros(len(fields), schema.row)
        rows["label"] = np.nan
        if schema.label in named:
            labels = read_labels(named[schema.label], fields.locate, clicks.name, scoring)
            rows["label"] = clicks.binary(labels, fields.locate)
        for place, name in enumerate(schema.dense):
            demand = f"column {name!r} {_NUMBER_DEMAND}"
            rows["dense"][:, place] = converted(named[name], as_numbers, fields.locate, demand)
        bags = [
            converted(named[name], to_bags, fields.locate, f"column {name!r} {_BAG_DEMAND}") for name in schema.sparse
        ]
        row_ids = None
        if row_id is not None:
            row_ids = read_row_ids(columns[-1], fields.locate)
        hashes = _interleaved(bags, rows)
        distinct = [bag.distinct for bag in bags]
        yield TableBlock(rows, schema.label in named, row_ids, hashes, distinct, all(bag.is_plain for bag in bags))


def _places(file: TabularFile, schema: Schema, scoring: bool) -> dict[str, int]:
    """The place of each of the schema's columns in `file`. For `scoring`, a label that is not there is left out."""
    features = (*schema.dense, *schema.sparse)
    file.check_assigned([schema.label, *features, "id"])
    places = {}
    for name in schema.label, *features:
        place = file.find(name)
        if place is not None:
            places[name] = place
        elif name in features or not scoring:
            raise file.lacks(f"column {name!r}")
    if places.get(schema.label) in [places[name] for name in features]:
        raise InputError(f"{file.where}: column {schema.label!r} is the label, so it cannot also be a feature")
    return places


class _Bags(NamedTuple):
    lengths: np.ndarray
    hashes: np.ndarray
    distinct: np.ndarray
    is_plain: bool


def _bags(column: pa.Array, separator: str, version: int) -> _Bags:
    """The work is done once for each different value."""
    count = len(column)
    owners = np.arange(count)
    is_plain = True
    if not pa.types.is_nested(column.type):
        column = column.dictionary_encode()
        names = ids.written(column.dictionary)
        is_printed = bool(separator) and bool(pc.any(pc.starts_with(names, "[")).as_py())
        if is_printed or (separator and pc.any(pc.match_substring(names, separator)).as_py()):
            column = _lists(names, separator, is_printed, version).take(column.indices)
            is_plain = not is_printed
    if pa.types.is_nested(column.type):
        owners = np.repeat(owners, pc.list_value_length(column).fill_null(0))
        column = decoded(pc.list_flatten(column)).dictionary_encode()
        names = ids.written(column.dictionary)
    names = ids.checked(names)
    respelled = names
    if version > 1:
        respelled = ids.respelled(names)
    is_plain = is_plain and version > 1 and respelled.equals(names)

    texts = respelled.fill_null("").view(pa.binary()).to_pylist()
    hashes = np.frombuffer(b"".join([hashlib.blake2b(text, digest_size=8).digest() for text in texts]), "<u8")
    # A null has the place after the last name.
    places = column.indices.fill_null(len(names)).to_numpy()
    is_id = np.append(respelled.is_valid().to_numpy(zero_copy_only=False), False)
    is_present = is_id[places]
    lengths = np.bincount(owners[is_present], minlength=count)
    if lengths.max(initial=0) > MAX_LIST:
        raise ValueError("too long a list")
    return _Bags(lengths, hashes[places[is_present]], hashes[is_id[:-1]], is_plain)


def _lists(names: pa.Array, separator: str, is_printed: bool, version: int) -> pa.Array:
    """`is_printed` says that some of them may stand in brackets."""
    if not is_printed:
        return pc.split_pattern(names, separator)
    split = ids.split_list
    if version == 1:
        split = version_1.split_list
    return pa.array([split(name or "", separator) for name in names.to_pylist()], pa.list_(pa.string()))


def _interleaved(bags: Sequence[_Bags], rows: np.ndarray) -> np.ndarray:
    """All hashes, row after row. Fills in the fields of `rows` that describe them."""
    lengths = np.stack([bag.lengths for bag in bags], axis=1)
    starts = lengths.cumsum().reshape(lengths.shape) - lengths
    hashes = np.empty(lengths.sum(), "<u8")
    for place, bag in enumerate(bags):
        hashes[spans(starts[:, place], bag.lengths)] = bag.hashes
    sums = np.append(np.uint64(0), hashes.cumsum())
    rows["start"], rows["lengths"] = starts[:, 0], lengths
    rows["check"] = sums[starts[:, -1] + lengths[:, -1]] - sums[starts[:, 0]]
    return hashes


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The positions from each start on, for its length, one span after another."""
    return np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())  # type: ignore[no-any-return]
