"""Finds the user, item and time among a file's columns."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from flowtt_torchrec.errors import InputError

# Best first. The 2023 reviews have both `parent_asin` and `asin`, and their authors' splits use the former.
_USER_NAMES = ("userid", "reviewerid", "user", "customerid")
_ITEM_NAMES = ("parentasin", "asin", "itemid", "movieid", "item", "movie", "productid")
_TIME_NAMES = ("timestamp", "unixreviewtime", "time", "date", "datetime", "reviewdate")

# Amazon's reviewer ids start with A; its item ids start with B or are ISBNs.
_REVIEWER = re.compile(r"A[0-9A-Z]{7,}")
_RATING = re.compile(r"(\d|10)([.,]\d+)?|")
_ASK = "Name the columns in order with --columns, such as user,item,rating,timestamp or item,user,rating,timestamp"


class Columns(NamedTuple):
    user: int
    item: int
    time: int | None


def is_header(fields: Sequence[str]) -> bool:
    return any(_plain(field) in _USER_NAMES + _ITEM_NAMES for field in fields)


def named_columns(names: Sequence[str], where: str) -> Columns:
    plain = [_plain(name) for name in names]

    def find(choices: Sequence[str]) -> int | None:
        name = next((name for name in choices if name in plain), None)
        if name is not None and plain.count(name) > 1:
            raise InputError(f"{where}: column {names[plain.index(name)]!r} appears more than once")
        return None if name is None else plain.index(name)

    user, item = find(_USER_NAMES), find(_ITEM_NAMES)
    if user is None or item is None:
        missing = "user column, such as user_id" if user is None else "item column, such as item_id"
        raise InputError(f"{where}: there is no {missing}, among {list(names)!r:.200}")
    return Columns(user, item, find(_TIME_NAMES))


def unnamed_columns(rows: Sequence[Sequence[str]], delimiter: str, where: str) -> Columns:
    """The columns of a file with no header, from its first rows. Raises where those leave any doubt."""
    if len(rows[0]) < 2:
        raise InputError(f"{where}: expected a user and an item, found only {rows[0][0]!r:.60}")
    columns = list(zip(*(row for row in rows if len(row) == len(rows[0])), strict=True))
    others = [k for k in range(2, len(columns)) if not _mostly(_RATING, columns[k])]
    if len(others) > 1:
        raise InputError(f"{where}: there is no known header, and it is unclear which column is the time. {_ASK}")
    time = others[0] if others else None
    reviewers = [_mostly(_REVIEWER, column) for column in columns[:2]]
    if reviewers[0] != reviewers[1]:
        return Columns(reviewers.index(True), reviewers.index(False), time)
    # Only MovieLens uses "::". Pairs without times are of use only as one user's sequence after another.
    is_sequences = not any(map(any, columns[2:])) and _in_runs(columns[0]) and not _in_runs(columns[1])
    if delimiter == "::" or is_sequences:
        return Columns(0, 1, time)
    raise InputError(f"{where}: there is no known header, and the ids do not show which column is the user. {_ASK}")


def _plain(name: str) -> str:
    """Without case, punctuation, or the type that RecBole adds after a colon."""
    return re.sub(r"[\W_]", "", name.partition(":")[0]).lower()


def _mostly(pattern: re.Pattern[str], column: Sequence[str]) -> bool:
    return 2 * sum(pattern.fullmatch(value) is not None for value in column) > len(column)


def _in_runs(column: Sequence[str]) -> bool:
    """Whether values repeat, and only next to one another."""
    return sum(1 for _ in groupby(column)) == len(set(column)) < len(column)
