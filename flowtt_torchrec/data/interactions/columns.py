"""Finds the user, the item, the time and the click among a log's columns."""

import contextlib

import pyarrow as pa

from flowtt_torchrec.data.fields import BAD_VALUE
from flowtt_torchrec.data.tabular import TabularFile, plain
from flowtt_torchrec.data.values import as_clicks
from flowtt_torchrec.errors import InputError, warn

# Best first. The 2023 reviews have both `parent_asin` and `asin`, and their authors' splits use the former.
_NAMES = {
    "user": ("userid", "reviewerid", "user", "customerid"),
    "item": ("parentasin", "asin", "itemid", "movieid", "item", "movie", "productid"),
    "time": ("timestamp", "unixreviewtime", "time", "date", "datetime", "reviewdate"),
    "click": ("click", "clicked", "isclick", "isclicked", "clk", "label"),
}
USUAL_NAMES = {name for names in _NAMES.values() for name in names}
# What `--columns` says of a file with one line for each user.
LISTS = "user,items"
_ADVICE = (
    ". Name them in order, as in --columns user,item,rating,timestamp or item,user,rating,timestamp; "
    f"or by their header, as in user=uid,item=iid; or as {LISTS} if each line has all of a user's items"
)
_SAMPLE_ROWS = 10_000


def find_roles(file: TabularFile) -> dict[str, int]:
    """The places of the user and the item, and of the time and the click if the file has them."""
    file.check_assigned(_NAMES)
    roles = {}
    for role in _NAMES:
        place = _find(file, role)
        if place is not None:
            roles[role] = place
        elif role in ("user", "item"):
            raise file.lacks(f"{role} column, such as {role}_id,", _ADVICE)
    if roles["user"] == roles["item"]:
        raise InputError(f"{file.where}: column {file.names[roles['user']]!r} cannot be both the user and the item")
    return roles


def warn_of_unused(file: TabularFile, roles: dict[str, int], is_listed: bool) -> None:
    """Name the columns that may say when a row happened, or whether it was a click, but that are not read.

    `is_listed` says that the user has named every column.
    """
    places = [place for place in range(len(file.names)) if place not in roles.values()]
    open_roles = _NAMES.keys() - roles.keys() - file.assigned.keys()
    if not places or not open_roles:
        return
    first = next(file.blocks(places), None)
    if first is None:
        return
    flags = []
    others = []
    for place, column in zip(places, first.part(0, _SAMPLE_ROWS).columns(), strict=True):
        if _is_flag(column):
            flags.append(file.names[place])
        elif column.null_count < len(column) and "rating" not in file.names[place].lower():
            others.append(file.names[place])
    if others and "time" in open_roles and not is_listed:
        warn(
            f"{file.where}: no column has a usual name for the time, so the file's order counts. "
            f"If one of {others!r:.200} is the time, say so with --columns time=NAME"
        )
    for name in flags:
        # Amazon marks the reviews that follow a purchase and counts their votes; the others are reviews all the same.
        if "click" in open_roles and not name.lower().startswith(("verified", "helpful")):
            warn(
                f"{file.where}: every row counts as a positive, even where {name!r} is 0. "
                "If it tells clicks from other rows, call it click in --columns"
            )


def _find(file: TabularFile, role: str) -> int | None:
    if role in file.assigned:
        return file.find(role)
    names = [plain(name) for name in file.names]
    for name in _NAMES[role]:
        if names.count(name) > 1:
            raise InputError(f"{file.where}: column {file.names[names.index(name)]!r} appears more than once")
        if name in names:
            return names.index(name)
    return None


def _is_flag(column: pa.Array) -> bool:
    """Whether all values could be clicks, and some would be none."""
    with contextlib.suppress(*BAD_VALUE):
        return bool((as_clicks(column) <= 0).any())
    return False
