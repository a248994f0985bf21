"""Opens a file of rows in any format, and names its columns by its header, by `--columns` and by its partition."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from flowtt_torchrec.data import parquet
from flowtt_torchrec.data.fields import Fields
from flowtt_torchrec.data.json_lines import json_blocks, json_names
from flowtt_torchrec.data.lines import first_line
from flowtt_torchrec.data.sources import partition_of
from flowtt_torchrec.data.text import TextFile
from flowtt_torchrec.errors import InputError

# The version of the rules that turn values into ids and clicks. A run keeps the one that it began with.
READER_VERSION = 2


@dataclasses.dataclass(frozen=True)
class Reading:
    """How the files of one data set are read."""

    # The flag `--columns`: all names in order, as in `user,item`, or some by their header, as in `user=uid`.
    columns: str | None = None
    version: int = READER_VERSION
    # The `--data` that a file was found in. The folders between the two may name a partition.
    root: Path | None = None
    # Whether a line of bare delimiters is a row when it is scored. In training it never is.
    scores_empty_rows: bool = True

    @property
    def listed(self) -> list[str]:
        """The names that `columns` gives in order."""
        if not self.columns or "=" in self.columns:
            return []
        return [name.strip() for name in self.columns.split(",")]

    @property
    def assigned(self) -> dict[str, str]:
        """For each name that `columns` assigns, the column of the header; "" for none."""
        if not self.columns or "=" not in self.columns:
            return {}
        pairs = [part.split("=", 1) for part in self.columns.split(",")]
        if min(map(len, pairs)) < 2:
            raise InputError(f"--columns takes either names in order or name=column pairs, got {self.columns!r}")
        return {name.strip(): column.strip() for name, column in pairs}


DEFAULT_READING = Reading()


@dataclasses.dataclass(frozen=True)
class TabularFile:
    # The file, and for text the line that has its header.
    where: str
    # The names of the file's own columns.
    own_names: list[str]
    # Streams the file's own columns at some places; the second argument keeps empty rows.
    read: Callable[[Sequence[int], bool], Iterator[Fields]]
    # Whether the names are those on the first line of a text file, which may be no header after all.
    trusts_first_line: bool = False
    # Further columns, which have one value throughout the file.
    partition: dict[str, str | None] = dataclasses.field(default_factory=dict)
    assigned: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.own_names, *self.partition]

    def find(self, name: str) -> int | None:
        """The place of the column that stands for `name`."""
        if name not in self.assigned:
            return self._place(name)
        if not self.assigned[name]:
            return None
        place = self._place(self.assigned[name])
        if place is None:
            raise self.lacks(f"column {self.assigned[name]!r}")
        return place

    def check_assigned(self, known: Collection[str]) -> None:
        """Raise if `--columns` assigns a name that the data has no use for."""
        for name in self.assigned:
            if name not in known:
                raise InputError(f"--columns assigns {', '.join(known):.200}, but not {name!r}")

    def lacks(self, what: str, advice: str = "") -> InputError:
        """The error for a column that is not there."""
        message = f"{self.where}: there is no {what} among {self.names!r:.400}"
        if self.trusts_first_line:
            message += ". The first line must name the columns, unless --columns does"
        return InputError(message + advice)

    def blocks(self, places: Sequence[int], keeps_empty_rows: bool = False) -> Iterator[Fields]:
        """All rows, with the columns at `places`."""
        own = [place for place in places if place < len(self.own_names)]
        if len(own) == len(places):
            yield from self.read(places, keeps_empty_rows)
            return
        # A file with no column to read would not tell how many rows it has.
        own = own or [0]
        for fields in self.read(own, keeps_empty_rows):
            yield self._with_partition(fields, own, places)

    def _with_partition(self, fields: Fields, own: Sequence[int], places: Sequence[int]) -> Fields:
        def split(part: Fields) -> list[pa.Array]:
            columns = dict(zip(own, fields.split(part), strict=True))
            for place, value in enumerate(self.partition.values(), len(self.own_names)):
                columns[place] = pa.repeat(pa.scalar(value, pa.string()), len(part))
            return [columns[place] for place in places]

        return dataclasses.replace(fields, split=split)

    def _place(self, wanted: str) -> int | None:
        """As it is spelled, or else in any case and with any of space, _ and - between words."""
        for spell in str.strip, _loosely:
            spelled = list(map(spell, self.names))
            if spelled.count(spell(wanted)) > 1:
                raise InputError(f"{self.where}: column {wanted!r} appears more than once")
            if spell(wanted) in spelled:
                return spelled.index(spell(wanted))
        return None


def open_file(path: Path, reading: Reading = DEFAULT_READING, usual_names: Collection[str] = ()) -> TabularFile:
    """`usual_names` are those, as `plain` spells them, that show a first line to be a header despite `--columns`."""
    if path.suffix.lower() in parquet.SUFFIXES:
        file = _open_parquet(path, reading.listed)
    elif re.match(rb'\s*(\{\s*["\'}]|\[\s*(\{|$))', first_line(path)[1]):
        file = _open_json(path)
    else:
        file = _open_text(path, reading.listed, usual_names)
    partition = partition_of(path, reading.root)
    partition = {name: value for name, value in partition.items() if name not in file.own_names}
    return dataclasses.replace(file, partition=partition, assigned=reading.assigned)


def after(blocks: Iterator[Fields], skip: int) -> Iterator[Fields]:
    """`blocks` without the file's first `skip` rows."""
    for fields in blocks:
        if fields.rows_before + len(fields) > skip:
            yield fields.part(max(skip - fields.rows_before, 0))


def is_header(fields: Sequence[str], listed: Sequence[str], usual_names: Collection[str]) -> bool:
    """Whether a first line holds names. A single one among several fields may be a value, such as a film "Movie"."""
    names = {*map(plain, listed), *usual_names} - {""}
    matches = sum(plain(field) in names and not field.isdecimal() for field in fields)
    return matches >= min(2, len(fields))


def plain(name: str) -> str:
    """Without case, punctuation, or the type that RecBole adds after a colon."""
    return re.sub(r"[\W_]", "", name.partition(":")[0]).lower()


def _open_parquet(path: Path, listed: list[str]) -> TabularFile:
    stored = parquet.parquet_names(path)

    def read(places: Sequence[int], keeps_empty_rows: bool) -> Iterator[Fields]:
        return parquet.parquet_blocks(path, [stored[place] for place in places])

    return TabularFile(str(path), _renamed(stored, listed, str(path)), read)


def _open_json(path: Path) -> TabularFile:
    """An object's keys have no order, so names that are listed in order do not apply."""
    names = json_names(path)

    def read(places: Sequence[int], keeps_empty_rows: bool) -> Iterator[Fields]:
        return json_blocks(path, [names[place] for place in places])

    return TabularFile(str(path), names, read)


def _open_text(path: Path, listed: list[str], usual_names: Collection[str]) -> TabularFile:
    text = TextFile(path, len(listed))
    where = f"{path}, line {text.first_number}"
    has_header = not listed or is_header(text.first_fields, listed, usual_names)
    names = text.first_fields
    # Some programs write a delimiter after the last field too.
    if listed and names[len(listed) :] == [""]:
        listed = [*listed, ""]
    if not has_header:
        names = [""] * len(names)

    def read(places: Sequence[int], keeps_empty_rows: bool) -> Iterator[Fields]:
        return text.blocks(places, has_header, keeps_empty_rows)

    return TabularFile(where, _renamed(names, listed, where), read, trusts_first_line=not listed)


def _renamed(names: list[str], listed: list[str], where: str) -> list[str]:
    """The `listed` names, if there are any, in place of the file's own."""
    if not listed:
        return names
    if len(listed) != len(names):
        raise InputError(f"{where}: --columns names {len(listed)} columns, but there are {len(names)}")
    own = list(map(_loosely, names))
    for place, name in enumerate(map(_loosely, listed)):
        if name and name in own and own[place] != name:
            raise InputError(f"{where}: the file has {listed[place]!r} in another place than --columns; leave that out")
    return listed


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()
