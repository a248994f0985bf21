"""Finds the user, the item, the time and the click among a log's columns."""

from flowtt_torchrec.data.tabular import TabularFile, plain
from flowtt_torchrec.errors import InputError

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
