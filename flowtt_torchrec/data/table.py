"""Turns any table of clicks, whose columns the user names, into rows of numbers and hashed ids."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data import columns
from flowtt_torchrec.data.columns import Fields, as_names, as_text, converted, find_column
from flowtt_torchrec.data.lines import DELIMITERS, first_lines
from flowtt_torchrec.errors import InputError

MAX_LIST = 2**16 - 1
_MISSING = pa.array(["na", "n/a", "#n/a", "nan", "null", "none", "\\n"])
_TRUTHS = pa.array(["false", "true"])
# An element of a list as Python, NumPy, JSON or Spark prints it.
_ELEMENT = re.compile(r""""([^"]*)"|'([^']*)'|([^,\s]+)""")
_ID_DEMAND = f"must be one line of text, a whole number with all its digits, or a list of up to {MAX_LIST:,} of those"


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
    # The `skip` that would continue after these rows.
    position: int
    has_labels: bool
    # The `id` column, if there is one and the rows are read for scoring.
    ids: pa.Array | None
    hashes: np.ndarray
    # Each sparse column's different hashes.
    distinct: Sequence[np.ndarray] = ()


def read_table(path: Path, schema: Schema, skip: int = 0, scoring: bool = False) -> Iterator[TableBlock]:
    """Yield the blocks after the first `skip` rows. For `scoring`, labels may be empty or absent."""
    blocks, has_labels, has_ids = _open(path, schema, scoring)
    for fields in blocks:
        count = len(fields.columns[0])
        if (position := fields.rows_before + count) <= skip:
            continue
        values, rows = iter(fields.columns), np.zeros(count, schema.row)
        rows["label"] = np.nan
        if has_labels:
            demand = f"column {schema.label!r} must be " + ("0, 1 or empty" if scoring else "0 or 1")
            rows["label"] = converted(next(values), partial(_labels, scoring=scoring), fields.locate, demand)
        for place, name in enumerate(schema.dense):
            demand = f"column {name!r} must be empty or a finite number, written like -1234.5"
            rows["dense"][:, place] = converted(next(values), _numbers, fields.locate, demand)
        bags = [
            converted(
                next(values), partial(_bags, separator=schema.separator), fields.locate, f"column {name!r} {_ID_DEMAND}"
            )
            for name in schema.sparse
        ]
        ids = converted(next(values), _row_ids, fields.locate, "column 'id' must be text") if has_ids else None
        hashes = _interleaved(bags, rows)
        first = max(skip - fields.rows_before, 0)
        rows, hashes = rows[first:], hashes[rows["start"][first] :]
        rows["start"] -= rows["start"][0]
        yield TableBlock(rows, position, has_labels, ids and ids[first:], hashes, [bag.distinct for bag in bags])


def _open(path: Path, schema: Schema, scoring: bool) -> tuple[Iterator[Fields], bool, bool]:
    """The label, dense, sparse and id columns in that order, and whether the first and the last are there."""
    if parquet := columns.is_parquet(path):
        names, where = columns.parquet_names(path), str(path)
    else:
        (header,) = first_lines(path, 1)
        delimiter = max(DELIMITERS, key=lambda mark: len(columns.split_line(header[1], mark)))
        names, where = columns.split_line(header[1], delimiter), f"{path}, line {header[0]}"
    label, *places = (find_column(names, name, where) for name in (schema.label, *schema.dense, *schema.sparse))
    missing = [schema.label] * (label is None and not scoring)
    missing += [name for name, place in zip(schema.dense + schema.sparse, places, strict=True) if place is None]
    if missing:
        advice = "" if parquet else ". The first line must name the columns, with commas, tabs, semicolons or bars"
        raise InputError(f"{where}: there is no column {missing[0]!r} among {names!r:.400}{advice}")
    if label is not None and label in places:
        raise InputError(f"{where}: column {schema.label!r} is the label, so it cannot also be a feature")
    ids = find_column(names, "id", where) if scoring else None
    found = [place for place in (label, *places, ids) if place is not None]
    if parquet:
        blocks = columns.parquet_fields(path, [names[place] for place in found])
    else:
        blocks = columns.text_fields(path, delimiter, len(names), found, header)
    return blocks, label is not None, ids is not None


def _numbers(column: pa.Array) -> np.ndarray:
    """NaN stands for a missing one."""
    if not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        text = pc.ascii_lower(as_text(column))
        text = pc.if_else(pc.is_in(text, _MISSING), None, text)
        column = pc.coalesce(pc.index_in(text, _TRUTHS).cast(pa.string()), text)
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if np.isinf(values).any():
        raise ValueError("not finite")
    return values  # type: ignore[no-any-return]


def _labels(column: pa.Array, scoring: bool) -> np.ndarray:
    values = _numbers(column)
    if not ((values == 0) | (values == 1) | (np.isnan(values) & scoring)).all():
        raise ValueError("not a label")
    return values


def _row_ids(column: pa.Array) -> pa.Array:
    return column if pa.types.is_integer(column.type) else column.cast(pa.string())


class _Bags(NamedTuple):
    lengths: np.ndarray
    hashes: np.ndarray
    distinct: np.ndarray


def _bags(column: pa.Array, separator: str) -> _Bags:
    """The work is done once for each different value."""
    count, owners = len(column), np.arange(len(column))
    if not pa.types.is_nested(column.type):
        column = column.dictionary_encode()
        names = as_names(column.dictionary)
        marked = pc.or_(pc.match_substring(names, separator), pc.starts_with(names, "[")) if separator else None
        if marked is not None and pc.any(marked).as_py():
            lists = [_split(name or "", separator) for name in names.to_pylist()]
            column = pa.array(lists, pa.list_(pa.string())).take(column.indices)
    if pa.types.is_nested(column.type):
        owners = np.repeat(owners, pc.list_value_length(column).fill_null(0))
        column = pc.list_flatten(column).dictionary_encode()
        names = as_names(column.dictionary)
    # A spreadsheet saves a long id as 1.23457E+11, after which different ids are one.
    if pc.any(pc.match_substring_regex(names, r"^\d([.,]\d+)?[eE]\+\d+$|\n")).as_py():
        raise ValueError("not an id")
    places = column.indices.fill_null(len(names)).to_numpy()
    present = np.append(names.is_valid().to_numpy(zero_copy_only=False), False)
    texts = (unicodedata.normalize("NFC", name).encode() for name in names.fill_null("").to_pylist())
    hashes = np.frombuffer(b"".join([hashlib.blake2b(text, digest_size=8).digest() for text in texts]), "<u8")
    lengths = np.bincount(owners[present[places]], minlength=count)
    if lengths.max(initial=0) > MAX_LIST:
        raise ValueError("too long a list")
    return _Bags(lengths, hashes[places[present[places]]], hashes[present[:-1]])


def _split(text: str, separator: str) -> list[str]:
    if not (text.startswith("[") and text.endswith("]")):
        return text.split(separator)
    if "," in text and "'" not in text and '"' not in text:
        return text[1:-1].split(",")
    return ["".join(groups) for groups in _ELEMENT.findall(text[1:-1])]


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


class Census:
    """Estimates how many different ids a column has, to about 3%, in a kilobyte. This is HyperLogLog."""

    BUCKETS, BITS = 1024, 50

    def __init__(self, saved: str = "") -> None:
        self._zeros = np.frombuffer(bytes.fromhex(saved) or bytes(self.BUCKETS), np.uint8).copy()

    def add(self, hashes: np.ndarray) -> None:
        lengths = np.frexp((hashes >> np.uint64(64 - self.BITS)).astype(np.float64))[1]
        np.maximum.at(self._zeros, hashes.view("<i8") % self.BUCKETS, (self.BITS + 1 - lengths).astype(np.uint8))

    def __str__(self) -> str:
        return self._zeros.tobytes().hex()

    def estimate(self) -> int:
        many = 0.7205 * self.BUCKETS**2 / np.exp2(-self._zeros.astype(np.float64)).sum()
        empty = int((self._zeros == 0).sum())
        return round(self.BUCKETS * math.log(self.BUCKETS / empty) if many < 2.5 * self.BUCKETS and empty else many)
