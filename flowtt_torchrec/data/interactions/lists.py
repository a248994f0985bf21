"""Reads a log that has one line for each user, `user item item ...`, as rows of a user and an item."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flowtt_torchrec.data.fields import Fields
from flowtt_torchrec.data.interactions.columns import LISTS, USUAL_NAMES
from flowtt_torchrec.data.lines import first_line, line_blocks
from flowtt_torchrec.data.quotes import unquoted
from flowtt_torchrec.data.tabular import TabularFile, is_header
from flowtt_torchrec.data.text import find_delimiter


def open_lists(path: Path) -> TabularFile:
    number, line = first_line(path)
    delimiter = find_delimiter(line)
    first = line.decode(errors="replace").strip().split(delimiter)
    if is_header(first, LISTS.split(","), USUAL_NAMES):
        number += 1

    def read(places: Sequence[int], keeps_empty_rows: bool) -> Iterator[Fields]:
        def split(fields: Fields) -> list[pa.Array]:
            return [fields.stored.column(place) for place in places]

        done = 0
        for lines in line_blocks(path):
            lines = lines.where(~lines.are_blank() & (lines.numbers >= number))
            pairs, owners = _pairs(lines.text, delimiter)
            if len(pairs):
                yield Fields(path, done, pairs, split, lines.numbers[owners])
                done += len(pairs)

    return TabularFile(str(path), ["user", "item"], read)


def _pairs(lines: pa.Array, delimiter: str) -> tuple[pa.RecordBatch, np.ndarray]:
    """Each user with each of their items, and the place of each pair's line."""
    text = lines.view(pa.string())
    if delimiter == " ":
        lists = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text))
    else:
        lists = pc.split_pattern(text, delimiter)
    values = unquoted(pc.ascii_trim_whitespace(lists.flatten()).view(pa.binary()))
    starts = lists.offsets.to_numpy()[:-1]
    # A spreadsheet fills the shorter lines with empty fields.
    is_item = pc.binary_length(values).to_numpy() > 0
    is_item[starts] = False
    owners = pc.list_parent_indices(lists).to_numpy()[is_item]
    return pa.record_batch([values.take(starts[owners]), values.filter(is_item)], ["user", "item"]), owners
