"""How a value becomes an id, or a list of ids: one rule, whichever format held the value.

An id is text. A value of another type is first written as text, and text that programs spell in several ways then gets
one spelling. These functions raise `ValueError` for a value that is no id, and are best given each value only once.
"""

import ast
import json
import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data.values import MISSING, as_text

ID_DEMAND = "one line of text or a whole number with all its digits"
# A spreadsheet saves a long id as 1.23457E+11, after which different ids are one.
_SHORTENED = r"^-?\d([.,]\d*)?[eE]\+\d+$"
_TRUTHS = ("True", "TRUE", "False", "FALSE")
# A whole number as a float or a decimal: 31.00, NumPy's 31. and a decimal's zero, 0E-18.
_WHOLE = r"(-?[0-9]+)\.0*|(0)E-[0-9]+"
# Java's floats from ten million on, which may or may not have all their digits.
_EXPONENT = r"-?[0-9]\.[0-9]+E[0-9]+"
_MOMENT = r"(?:([0-9]{4}-[0-9]{2}-[0-9]{2})[T ])?([0-9]{2}:[0-9]{2}:[0-9]{2})(\.[0-9]+)?(Z|[-+][0-9]{2}:?[0-9]{2})?"
# Digits as East Asian keyboards type them.
_FULL_WIDTH = "[\uff10-\uff19]+"
# What a spreadsheet leaves where a formula has failed. Different ids have then become one.
_FAILED = r"#(?:DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)"
_RESPELLED = f"^(?:{_WHOLE}|{_EXPONENT}|{_MOMENT}|{_FULL_WIDTH}|{_FAILED}|.*\\x00)$"

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
# NumPy 2 prints the elements of a Python list as np.int64(5).
_ELEMENT = re.compile(rf"np\.\w+\(({_QUOTED}|[^)]*)\)|({_QUOTED})(?=[,\s]|$)|([^,\s][^,]*?(?=\s*(?:,|$|\s['\"])))")
# The usual case: every element stands in one kind of quotation marks, and has no escapes.
_ALL_QUOTED = re.compile(r"""(?:'[^'\\]*',? ?)+|(?:"[^"\\]*",? ?)+""")
_NUMPY_NUMBERS = re.compile(r"(?:\s*(?:[-+.\d][-+.\de]*|nan|None|True|False)(?!\S))*\s*")


def as_ids(column: pa.Array) -> pa.Array:
    """The id of each value, or null if it is missing."""
    return respelled(checked(written(column)))


def written(column: pa.Array) -> pa.Array:
    """Values as trimmed text. Data frames turn whole numbers into floats once a column has a gap, so 31.0 is 31."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        exact_up_to = 2.0 ** {16: 11, 32: 24, 64: 53}[column.type.bit_width]
        if pc.any(pc.greater(pc.abs(column), exact_up_to)).as_py():
            raise ValueError("a float this large has lost digits")
        column = column.cast(pa.int64())
    text = column.cast(pa.string())
    if pa.types.is_integer(column.type) or _are_alphanumeric(text):
        return text
    text = as_text(text)
    if pc.any(pc.match_substring(text, ".")).as_py():
        return pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
    return text


def checked(text: pa.Array) -> pa.Array:
    """`text` in Unicode's form NFC, unless it spans lines or has been shortened."""
    if _are_alphanumeric(text):
        return text
    if pc.any(pc.match_substring_regex(text, rf"{_SHORTENED}|[\r\n]")).as_py():
        raise ValueError("not an id")
    is_unicode = pc.invert(pc.string_is_ascii(text)).fill_null(False)
    composed = [unicodedata.normalize("NFC", value) for value in text.filter(is_unicode).to_pylist()]
    return _replaced(text, is_unicode, composed)


def respelled(text: pa.Array) -> pa.Array:
    """With one spelling of each number, truth value and time, and null for the words that mean a missing value."""
    is_odd = pc.is_in(text, pa.array([*MISSING, *_TRUTHS]))
    if pc.any(pc.match_substring_regex(text.filter(pc.invert(pc.ascii_is_alnum(text))), _RESPELLED)).as_py():
        is_odd = pc.or_(is_odd, pc.match_substring_regex(text, _RESPELLED).fill_null(False))
    return _replaced(text, is_odd, [_respell(value) for value in text.filter(is_odd).to_pylist()])


def is_bracketed(text: str) -> bool:
    return text.startswith("[") and text.endswith("]")


def split_list(text: str, separator: str) -> list[str]:
    """The elements of `a|b`, or of a list as JSON, Python, NumPy or Spark prints it."""
    if not is_bracketed(text):
        return text.split(separator)
    inside = text[1:-1].strip()
    if inside.startswith(("[", "{")):
        raise ValueError("a list of lists or of objects")
    if '"' in inside or "'" in inside or "np." in inside:
        elements = _quoted_elements(inside)
    elif "]" in inside:
        elements = text.split(separator)
    elif "," not in inside and _NUMPY_NUMBERS.fullmatch(inside):
        elements = inside.split()
    else:
        elements = inside.split(",")
    if "..." in inside and re.search(r"[\s,]\.\.\.[\s,]", re.sub(_QUOTED, "", inside)):
        raise ValueError("a long list that was printed without its middle")
    return elements


def _are_alphanumeric(text: pa.Array) -> bool:
    """Most ids are, and then need none of the slower checks."""
    return bool(pc.all(pc.ascii_is_alnum(text), min_count=0).as_py())


def _quoted_elements(inside: str) -> list[str]:
    if _ALL_QUOTED.fullmatch(inside):
        return inside.split(inside[0])[1::2]
    elements = ["".join(groups) for groups in _ELEMENT.findall(inside)]
    return [_unescaped(element) for element in elements]


def _unescaped(element: str) -> str:
    if len(element) < 2 or element[0] not in "'\"" or element[-1] != element[0]:
        return element
    if "\\" not in element:
        return element[1:-1]
    try:
        return str(json.loads(element))
    except ValueError:
        pass
    try:
        return str(ast.literal_eval(element))
    except SyntaxError as error:
        raise ValueError("neither JSON's escapes nor Python's") from error


def _replaced(text: pa.Array, is_replaced: pa.Array, values: list[str] | list[str | None]) -> pa.Array:
    if not values:
        return text
    return pc.replace_with_mask(text, is_replaced, pa.array(values, pa.string()))


def _respell(value: str) -> str | None:
    # Columns of a fixed width are padded so.
    if value.endswith("\0"):
        return value.rstrip("\0 ") or None
    if value in MISSING:
        return None
    if value in _TRUTHS:
        return value.lower()
    if re.fullmatch(_FULL_WIDTH, value):
        return unicodedata.normalize("NFKC", value)
    whole = re.fullmatch(_WHOLE, value)
    if whole:
        return whole[1] or whole[2]
    moment = re.fullmatch(_MOMENT, value)
    if not moment:
        raise ValueError("a number with an exponent, or a spreadsheet's error")
    date, time, fraction, zone = moment.groups("")
    time += fraction.rstrip("0").rstrip(".") + zone.replace(":", "").replace("+0000", "Z")
    # A data frame holds a date as its midnight.
    if date and time == "00:00:00":
        return date
    return f"{date} {time}".lstrip()
