import gzip
import re
import tracemalloc
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flowtt_torchrec.data import lines, parquet
from flowtt_torchrec.data.interactions.reader import read_interactions
from flowtt_torchrec.data.prepare import prepare
from flowtt_torchrec.data.table import Schema, read_table
from flowtt_torchrec.errors import InputError
from tests.data.logs import HEADER, assert_rows_are_those_of_fields, fields, text

ROWS = fields(10)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1100)
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 4)


@pytest.fixture
def read(tmp_path):
    def read(content, name="train.txt"):
        path = tmp_path / name
        if isinstance(content, pa.Table):
            pq.write_table(content, path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return prepare(path, tmp_path / "prepared")

    return read


def table(rows):
    return pa.table(dict(zip(HEADER, zip(*rows, strict=True), strict=True)))


def changed(row, column, value):
    rows = fields(10)
    rows[row][HEADER.index(column)] = value
    return rows


FORMS = {
    "plain": text(ROWS),
    "no final newline": text(ROWS)[:-1],
    "crlf": text(ROWS, newline="\r\n"),
    "a delimiter after the last field": text(ROWS, newline="\t\n"),
    "byte-order mark": "\ufeff" + text(ROWS),
    "blank lines": "\n" + text(ROWS, newline="\n\n") + "\t" * 39 + "\n" * 9,
    "commas and a header": text([HEADER, *ROWS], ","),
    "semicolons and an upper-case header": text([[name.upper() for name in HEADER], *ROWS], ";"),
    "an Id column": text([["Id", *HEADER], *[["1", *row] for row in ROWS]], ","),
    "categories without their leading zeros": text(ROWS).replace("0e123456", "e123456"),
    "columns in another order": text([HEADER[::-1], *[row[::-1] for row in ROWS]]),
    "quotes": text([[f'"{field}"' for field in row] for row in [HEADER, *ROWS]], ","),
    "padded fields": text(ROWS, ", "),
    "counts with a point": text(ROWS).replace("\t7", "\t7.0"),
    "upper-case categories": text(ROWS).upper(),
}


@pytest.mark.parametrize("form", FORMS)
def test_text_reads_alike_however_it_was_saved(read, form):
    assert_rows_are_those_of_fields(read(FORMS[form]), 10)


def test_gzipped_text_is_read(read):
    assert_rows_are_those_of_fields(read(gzip.compress(text(ROWS).encode()), "day_0.gz"), 10)


def test_parquet_of_strings_is_read(read):
    assert_rows_are_those_of_fields(read(table(ROWS), "part.parquet"), 10)


def test_parquet_of_numbers_and_nulls_is_read(read):
    numbers = [[int(field, 10 if at < 14 else 16) if field else None for at, field in enumerate(row)] for row in ROWS]
    assert_rows_are_those_of_fields(read(table(numbers), "part.parquet"), 10)


def test_a_folder_is_read_in_numeric_order_without_its_markers(tmp_path):
    (tmp_path / "days").mkdir()
    for name, content in {"day_10": text(ROWS[3:]), "day_2": text(ROWS[:3]), "_SUCCESS": "", ".crc": "x"}.items():
        (tmp_path / "days" / name).write_text(content)
    assert_rows_are_those_of_fields(prepare(tmp_path / "days", tmp_path / "prepared"), 10)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("label", "2"),
        ("label", ""),
        ("I3", "1,5"),
        ("I3", "1.369"),
        ("I3", "inf"),
        ("C7", "zz"),
        ("C7", "0e12345z"),
        ("C7", "123456789"),
        ("C7", "1.0E+05"),
    ],
)
def test_a_bad_value_is_reported_with_its_file_position_and_column(read, column, value):
    with pytest.raises(InputError, match=f"train.txt, row 7, line 8: {column} must be") as error:
        read("\n" + text(changed(6, column, value)))
    assert repr(value) in str(error.value)
    with pytest.raises(InputError, match=f"part.parquet, row 7: {column} must be"):
        read(table(changed(6, column, value)), "part.parquet")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (text([*ROWS[:6], ROWS[6][:20], *ROWS[7:]]), "a.tsv", "line 7: expected 40 fields, found 20"),
        (text(ROWS)[:-50], "a.tsv", "line 10: expected 40 fields"),
        (text(changed(9, "C26", "0e123456"))[:-4], "a.tsv", "line 10: the file is cut short"),
        (text(changed(6, "C2", '"ab'), ","), "a.csv", "line 7: a quotation mark is not closed"),
        (text(changed(6, "C2", '"ab')), "a.tsv", "line 7: C2 must be"),
        (text(row[1:] for row in ROWS), "a.tsv", "without labels"),
        (text(row[1:] for row in [HEADER, *ROWS]), "a.tsv", "no label column"),
        (text(row[:-1] for row in [HEADER, *ROWS]), "a.tsv", "missing: .'C26'"),
        (text([str(at), *row] for at, row in enumerate(changed(0, "C26", "ab"))), "a.tsv", "found 41 .* need a header"),
        ("", "a.tsv", "the file is empty"),
        (text([HEADER]), "a.tsv", "there are no rows"),
        (text(ROWS).encode("utf-16"), "a.tsv", "not UTF-8"),
        (gzip.compress(text(ROWS).encode(), mtime=0), "a.tsv", "must end in .gz"),
        (gzip.compress(text(ROWS).encode(), mtime=0)[:-20], "a.gz", "cut short"),
        (b"PAR1", "a.parquet", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_an_unusable_file_is_reported_with_its_name_and_the_cause(read, content, name, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(content, name)


def test_terabyte_rows_equal_those_of_torchrecs_own_reader(tmp_path, pytestconfig):
    folder = pytestconfig.rootpath.parent / "shared" / "data" / "criteo"
    if not folder.exists():
        pytest.skip("needs the real data")
    rows = prepare(folder / "terabyte_day_0_head.gz", tmp_path)
    assert (len(rows), rows["label"].sum()) == (1000, 21)
    (sparse,) = (folder / "npy").glob("*sparse.npy")
    np.testing.assert_array_equal(rows["sparse"], np.load(sparse).astype(np.uint32))


@pytest.mark.parametrize("values", [[5, 2**32 + 5], [5, -(2**32) + 5], pa.array([5.0, 2.0**25], pa.float32())])
def test_categories_that_would_wrap_or_have_been_rounded_are_refused(read, values):
    with pytest.raises(InputError, match="row 2: C1 must be"):
        read(pa.table(dict.fromkeys(HEADER, (0, 1)) | {"C1": values}), "a.parquet")


@pytest.mark.parametrize("copy", ["day_0.gz", "day_0.parquet", "day_0.tsv.gz", "link"])
def test_a_day_and_its_copy_are_not_both_read(tmp_path, copy):
    (tmp_path / "day_0").write_text(text(ROWS))
    (tmp_path / copy).symlink_to("day_0") if copy == "link" else (tmp_path / copy).write_text(text(ROWS))
    with pytest.raises(InputError, match=f"day_0 and {re.escape(copy)} look like the same rows twice"):
        prepare(tmp_path, tmp_path / "prepared")


def test_an_endless_line_is_refused_at_once_by_every_reader(tmp_path, monkeypatch):
    monkeypatch.undo()
    path = tmp_path / "a.gz"
    path.write_bytes(
        gzip.compress(text([[*HEADER, "user", "item", "a", "b"]]).encode()) + gzip.compress(b"a" * 2**24) * 200
    )
    for reader in (
        partial(prepare, folder=tmp_path / "rows"),
        read_interactions,
        lambda path: list(read_table(path, Schema("a", (), ("b",), ""))),
    ):
        tracemalloc.start()
        with pytest.raises(InputError, match="line 2: longer than the limit of 4,194,304 bytes"):
            reader(path)
        assert tracemalloc.get_traced_memory()[1] < 60e6
        tracemalloc.stop()
