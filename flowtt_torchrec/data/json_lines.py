"""Reads a file of one JSON object a line as columns of text."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from flowtt_torchrec.data.fields import Fields
from flowtt_torchrec.data.lines import line_blocks
from flowtt_torchrec.errors import InputError

# The columns are the keys that occur in this many of the first objects.
_HEAD_ROWS = 10_000


def json_names(path: Path) -> list[str]:
    head = next(json_blocks(path, [])).part(0, _HEAD_ROWS)
    return list(dict.fromkeys(name for record in _records(head) for name in record))


def json_blocks(path: Path, names: Sequence[str]) -> Iterator[Fields]:
    """The values of the keys `names`. A key that an object lacks has a missing value."""
    done = 0
    for lines in line_blocks(path):
        lines = lines.where(~lines.are_blank())
        if len(lines.text):
            yield Fields(path, done, lines.text, partial(_split, names=names), lines.numbers)
            done += len(lines.text)


def _split(fields: Fields, names: Sequence[str]) -> list[pa.Array]:
    records = list(_records(fields))
    return [pa.array([_text(record.get(name)) for record in records], pa.binary()) for name in names]


def _records(fields: Fields) -> Iterator[dict[str, Any]]:
    for index, line in enumerate(fields.stored.to_pylist()):
        try:
            record = json.loads(line.decode(errors="surrogateescape"))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{fields.locate(index)}: cut short, or not one JSON object a line: {error}") from None
        if not isinstance(record, dict):
            raise InputError(f"{fields.locate(index)}: expected one JSON object a line")
        yield record


def _text(value: object) -> bytes | None:
    if value is None:
        return None
    if isinstance(value, list | dict):
        # On several lines, so that it can be read as a list but never passes for one id.
        return json.dumps(value, indent=0).encode()
    # Half a character stays invalid, and is refused if its column is used.
    return str(value).encode(errors="surrogatepass")
