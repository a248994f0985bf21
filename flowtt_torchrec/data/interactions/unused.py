"""Refuses a log whose click or time seems to be in a column that is not read, since it would train the wrong model."""

import contextlib
import re
from collections.abc import Callable

import pyarrow as pa

from flowtt_torchrec.data.fields import BAD_VALUE
from flowtt_torchrec.data.interactions.times import as_times
from flowtt_torchrec.data.tabular import TabularFile
from flowtt_torchrec.data.values import as_clicks, as_numbers
from flowtt_torchrec.errors import InputError, warn

_SAMPLE_ROWS = 10_000
# Amazon marks the reviews that follow a purchase or a gift, and counts their votes. All are reviews just the same.
_REVIEW_MARKS = ("verified", "vine", "helpful", "vote", "total_votes")
# As in ts, sent_at, event_time, seenTime or DATE_KEY.
_TIME_WORD = re.compile(r"(^|[\W_])(?i:ts|at|time|timestamp|date|datetime)($|[\W_])|[a-z](At|Time|Timestamp|Date)$")


class UnusedColumns:
    """Follows the columns without a role through all files of a log. `is_listed` says that `--columns` names them all.

    All rows count, since a sorted log starts with one kind of row, and a column of counts can start with 0 and 1.
    """

    def __init__(self, file: TabularFile, roles: dict[str, int], is_listed: bool) -> None:
        self._where = file.where
        self._is_listed = is_listed
        # For each column whose values so far are all a yes or a no: which of the two it has had, as True and False.
        self._flags: dict[str, set[bool]] = {}
        settled = roles.keys() | file.assigned.keys()
        if {"click", "time"} <= settled:
            return
        sample = _sample(file, roles, is_listed)
        if "time" not in settled and not is_listed:
            _check_for_time(file.where, sample)
        if "click" not in settled:
            for name, column in sample.items():
                if not name.lower().startswith(_REVIEW_MARKS):
                    self._flags[name] = set()
                    self.follow(name, column)

    def possible_clicks(self, file: TabularFile) -> dict[str, int]:
        """The place in `file` of each column that has to be read for `follow`."""
        return {name: place for place, name in enumerate(file.names) if name in self._flags}

    def follow(self, name: str, column: pa.Array) -> None:
        """Take in the next rows of the column `name`."""
        if name not in self._flags:
            return
        try:
            is_click = as_clicks(column.unique()) == 1
        except BAD_VALUE:
            del self._flags[name]
        else:
            self._flags[name].update(is_click.tolist())

    def check_for_click(self) -> None:
        """Once all rows are read, raise if a column divides them as a click would."""
        names = [name for name, kinds in self._flags.items() if len(kinds) == 2]
        if not names:
            return
        if self._is_listed:
            fix = "call it click in --columns. If all rows are positives, leave its name empty there, as in user,item,"
        else:
            fix = f"pass --columns click={names[0]}. If all rows are positives, pass --columns click="
        raise InputError(
            f"{self._where}: no column has a usual name for the click, but {' and '.join(map(repr, names)):.200} "
            f"could be it: each value is a yes or a no. To train only on the rows where {names[0]!r} is a yes, {fix}"
        )


def _sample(file: TabularFile, roles: dict[str, int], is_listed: bool) -> dict[str, pa.Array]:
    """The first rows of each column that has no role, unless `--columns` has left its name empty."""
    places = [place for place in range(len(file.names)) if place not in roles.values()]
    if is_listed:
        places = [place for place in places if file.names[place]]
    if not places:
        return {}
    first = next(file.blocks(places), None)
    if first is None:
        return {}
    names = [file.names[place] for place in places]
    return dict(zip(names, first.part(0, _SAMPLE_ROWS).columns(), strict=True))


def _check_for_time(where: str, sample: dict[str, pa.Array]) -> None:
    """Raise if a column is named like a time or holds dates, and warn if there are others that could be the time."""
    others = []
    for name, column in sample.items():
        if _converts(as_clicks, column) or "rating" in name.lower():
            continue
        holds_dates = _converts(as_times, column) and not _converts(as_numbers, column)
        if holds_dates or _TIME_WORD.search(name):
            raise InputError(
                f"{where}: no column has a usual name for the time, but {name!r} could be it. To order the rows by it, "
                f"pass --columns time={name}. If they are in time order as they stand, pass --columns time="
            )
        others.append(name)
    if others:
        warn(
            f"{where}: no column has a usual name for the time, so the file's order counts. "
            f"If one of {others!r:.200} is the time, say so with --columns time=NAME"
        )


def _converts(convert: Callable[[pa.Array], object], column: pa.Array) -> bool:
    with contextlib.suppress(*BAD_VALUE):
        convert(column)
        return True
    return False
