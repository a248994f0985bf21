"""Finds the user, the item, the time and the click among a file's columns."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from flowtt_torchrec.data.columns import find_column
from flowtt_torchrec.errors import InputError, warn

# Best first. The 2023 reviews have both `parent_asin` and `asin`, and their authors' splits use the former.
_NAMES = {
    "user": ("userid", "reviewerid", "user", "customerid"),
    "item": ("parentasin", "asin", "itemid", "movieid", "item", "movie", "productid"),
    "time": ("timestamp", "unixreviewtime", "time", "date", "datetime", "reviewdate"),
    "click": ("click", "clicked", "isclick", "isclicked", "clk", "label"),
}
# What `--columns` says of a file with one line for each user.
LISTS = "user,items"
# How a row says that the user did not take the item, in lower case.
NO, _YES = ("0", "0.0", "false", "no", "-1", "-1.0"), ("1", "1.0", "true", "yes")

# Amazon's reviewer ids start with A; its item ids start with B or are ISBNs.
_REVIEWER = re.compile(r"A[0-9A-Z]{7,}")
_RATING = re.compile(r"(\d|10)([.,]\d+)?|")
_ASK = (
    "Name the columns in order with --columns, such as user,item,rating,timestamp or item,user,rating,timestamp; "
    f"or by their header, as in user=uid,item=iid; or as {LISTS} if each line has all of a user's items"
)


class Columns(NamedTuple):
    user: int
    item: int
    time: int | None = None
    click: int | None = None


def known_names(fields: Sequence[str]) -> int:
    """Of the user and the item, how many have a usual name among `fields`."""
    return sum(any(_plain(field) in _NAMES[role] for field in fields) for role in ("user", "item"))


def is_header_of(fields: Sequence[str], flag: str) -> bool:
    """Whether the first line of a file is a header, given that `--columns` is `flag`. One name may be a value."""
    if "=" in flag:
        return True
    given, usual = flag.split(","), {name for names in _NAMES.values() for name in names}
    pairs = zip(map(_plain, fields), map(_plain, given), strict=False)
    return sum(bool(field) and (field in usual or field == name) for field, name in pairs) > 1


def named_columns(names: Sequence[str], flag: str | None, where: str) -> Columns:
    """The columns among `names`. `flag` either renames all of them in order, or assigns some, as in time=sent_at."""
    assigned = {}
    if flag and "=" in flag:
        assigned = {role.strip(): name for role, _, name in (part.partition("=") for part in flag.split(","))}
        if unknown := assigned.keys() - _NAMES.keys():
            raise InputError(f"--columns assigns {', '.join(_NAMES)}, but not {min(unknown)!r}")
    elif flag:
        if (count := flag.count(",") + 1) != len(names):
            raise InputError(f"{where}: --columns names {count} columns, but there are {len(names)}")
        names, where = flag.split(","), "--columns"
    plain = [_plain(name) for name in names]

    def find(role: str) -> int | None:
        if role in assigned:
            place = find_column(names, assigned[role], where) if assigned[role] else None
            if place is None and assigned[role]:
                raise InputError(f"{where}: there is no column {assigned[role]!r} among {list(names)!r:.200}")
            return place
        name = next((name for name in _NAMES[role] if name in plain), None)
        if name is not None and plain.count(name) > 1:
            raise InputError(f"{where}: column {names[plain.index(name)]!r} appears more than once")
        return None if name is None else plain.index(name)

    user, item, time, click = map(find, _NAMES)
    if user is None or item is None:
        missing = "user column, such as user_id" if user is None else "item column, such as item_id"
        raise InputError(f"{where}: there is no {missing}, among {list(names)!r:.200}. {_ASK}")
    return Columns(user, item, time, click)


def unnamed_columns(rows: Sequence[Sequence[str]], delimiter: str, where: str) -> Columns:
    """The columns of a published layout that has no header, from its first rows. Raises for any other."""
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


def are_lists(rows: Sequence[Sequence[str]]) -> bool:
    """Whether each row is another user with their items, as LightGCN and S3-Rec have them, and no table with a flaw."""
    ((width, count),) = Counter(map(len, rows)).most_common(1)
    is_no_table = count <= 0.75 * len(rows) or width > 5
    return is_no_table and max(map(len, rows)) > 2 and 1 < len({row[0] for row in rows}) == len(rows)


def warn_of_unused(
    names: Sequence[str], sample: Sequence[Sequence[str]], columns: Columns, flag: str | None, where: str
) -> None:
    """Name the columns that may say when a row happened, or whether it was a click, but that are not read."""
    assigned = {part.partition("=")[0].strip() for part in (flag or "").split(",") if "=" in part}
    unused = {
        name: {row[at].lower() for row in sample if at < len(row)} - {""}
        for at, name in enumerate(names)
        if at not in columns
    }
    flags = [name for name, values in unused.items() if values & {*NO} and values <= {*NO, *_YES}]
    others = [name for name in unused if unused[name] and name not in flags and "rating" not in name.lower()]
    if others and columns.time is None and "time" not in assigned and (not flag or assigned):
        warn(
            f"{where}: no column has a usual name for the time, so the file's order counts. "
            f"If one of {others!r:.200} is the time, say so, as in --columns time={others[-1]}"
        )
    for name in flags if columns.click is None and "click" not in assigned else ():
        # Amazon marks the reviews that follow a purchase; the others are reviews all the same.
        if not name.lower().startswith("verified"):
            warn(
                f"{where}: every row counts as a positive, even where {name!r} is 0. "
                "If it tells clicks from other rows, call it click in --columns"
            )


def _plain(name: str) -> str:
    """Without case, punctuation, or the type that RecBole adds after a colon."""
    return re.sub(r"[\W_]", "", name.partition(":")[0]).lower()


def _mostly(pattern: re.Pattern[str], column: Sequence[str]) -> bool:
    return 2 * sum(pattern.fullmatch(value) is not None for value in column) > len(column)


def _in_runs(column: Sequence[str]) -> bool:
    """Whether values repeat, and only next to one another."""
    return sum(1 for _ in groupby(column)) == len(set(column)) < len(column)
