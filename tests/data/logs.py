"""Made-up Criteo logs."""

import numpy as np

from flowtt_torchrec.data.criteo import COLUMNS

HEADER = list(COLUMNS)


def fields(count):
    """Row i has label i % 2, first count i, and first category i + 0xA0000000; the last of each kind is missing."""
    return [
        [str(i % 2), str(i), "-1", *["7"] * 10, "", f"{i + 0xA0000000:x}", *["0e123456"] * 24, ""] for i in range(count)
    ]


def text(rows, delimiter="\t", newline="\n"):
    return "".join(delimiter.join(row) + newline for row in rows)


def assert_rows_are_those_of_fields(rows, count):
    assert rows["label"].tolist() == [i % 2 for i in range(count)]
    np.testing.assert_array_equal(rows["dense"], [[i, -1, *[7] * 10, np.nan] for i in range(count)])
    assert rows["sparse"].tolist() == [[i + 0xA0000000, *[0x0E123456] * 24, 0] for i in range(count)]
