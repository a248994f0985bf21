"""Any table with named columns reads alike in every form, or is refused with its place and cause."""

import gzip
import hashlib
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from flowtt_torchrec.data import lines, parquet
from flowtt_torchrec.data.census import Census
from flowtt_torchrec.data.prepare import prepare, prepare_table
from flowtt_torchrec.data.table import Schema
from flowtt_torchrec.errors import InputError

SCHEMA = Schema("click", ("age", "price"), ("user", "tags"), "|")
HEADER = ["click", "note", "age", "price", "user", "tags"]
ROWS = [
    ["1", "a", "31", "-2.5", "18446744073709551615", "x|y z"],
    ["0", "b", "", "1e300", "007", ""],
    ["0", "", "8", "0.25", "", "é"],
    ["1", "d", "9", "", "7", "x|x|5"],
] * 3
BAGS = [[["18446744073709551615"], ["x", "y z"]], [["007"], []], [[], ["é"]], [["7"], ["x", "x", "5"]]] * 3


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 70)
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 5)


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", schema=SCHEMA, **more):
        if isinstance(content, dict):
            pyarrow.parquet.write_table(pa.table(content), tmp_path / (name := "a.parquet"))
        elif content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return prepare_table(tmp_path / name, schema, tmp_path / "prepared", **more)

    return read


def text(rows=ROWS, delimiter=",", header=HEADER):
    return "".join(delimiter.join(row) + "\n" for row in [header, *rows])


def by_column(rows=ROWS):
    return dict(zip(HEADER, zip(*rows, strict=True), strict=True))


def changed(column, value, row=6):
    return [
        [value if (at, name) == (row, column) else old for name, old in zip(HEADER, each, strict=True)]
        for at, each in enumerate(ROWS)
    ]


def hashed(names):
    return [int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little") for name in names]


def assert_holds_the_rows(table):
    assert table.rows["label"].tolist() == [1, 0, 0, 1] * 3
    np.testing.assert_array_equal(table.rows["dense"], [[31, -2.5], [np.nan, 1e300], [8, 0.25], [9, np.nan]] * 3)
    assert table.rows["lengths"].tolist() == [list(map(len, bags)) for bags in BAGS]
    for row, (users, tags) in zip(table.rows, BAGS, strict=True):
        assert table.hashes[row["start"] :][: len(users + tags)].tolist() == hashed(users + tags)
    assert (table.distinct, table.bag_sizes) == ([3, 4], [0.75, 1.5])


FORMS = {
    "commas": text(),
    "accents as separate characters": text().replace("é", "e\u0301"),
    "tabs": text(delimiter="\t"),
    "Windows": "\ufeff" + text(delimiter=";").replace("\n", "\r\n"),
    "no final line break": text()[:-1],
    "padded": text(delimiter=" , "),
    "quoted": text([[f'"{value}"' for value in row] for row in ROWS], header=[f'"{name}"' for name in HEADER]),
    "quoted, with tabs": text([[f'"{value}"' for value in row] for row in ROWS], "\t"),
    "a quotation mark in a TSV": text(changed("note", '"12 inch'), "\t"),
    "a quotation mark inside a value": text(changed("note", '12" long')),
    "line breaks in a note": text(changed("note", '"one,\n\n""two""' + "\nmore" * 40 + '"')),
    "blank rows": "\n" + text().replace("\n0", "\n\n,,,,,\n \n0"),
    "joined files": text(ROWS[:5]) + "\ufeff" + text(ROWS[5:]),
    "another order and case": text([row[::-1] for row in ROWS], header=[name.upper() for name in HEADER[::-1]]),
    "a data frame's spellings": text().replace("\n1,", "\nTrue,").replace(",7,", ",7.0,").replace(",b,,", ",b,NaN,"),
    "printed lists": text(delimiter="\t").replace("x|y z", "['x', 'y z']").replace("x|x|5", '["x","x",5]'),
    "another encoding in an unused column": text(changed("note", "?")).encode().replace(b"?", b"\xe9"),
    "Parquet of text": by_column(),
    "Parquet of types": {
        "click": [True, False, False, True] * 3,
        "age": [31, None, 8, 9] * 3,
        "price": [-2.5, 1e300, 0.25, float("nan")] * 3,
        "user": pa.array(by_column()["user"]).dictionary_encode(),
        "tags": [["x", "y z"], None, ["é", None], ["x", "x", "5"]] * 3,
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(read, form):
    assert_holds_the_rows(read(FORMS[form]))


@pytest.mark.parametrize(
    "ids",
    [
        [5, None, -7],
        [5.0, float("nan"), -7.0],
        [[5], [], [-7]],
        pa.array([[5], None, [-7]], pa.large_list(pa.int8())),
        ["[5]", "[]", "-7.0"],
    ],
)
def test_an_integer_is_the_same_id_however_it_is_stored(read, ids):
    table = read({"click": [0, 1, 0], "user": ids}, schema=Schema("click", (), ("user",), "|"))
    assert (table.hashes.tolist(), table.rows["lengths"].ravel().tolist()) == (hashed(["5", "-7"]), [1, 0, 1])


def test_without_a_separator_no_text_is_a_list(read):
    assert read("c,u\n1,a|b\n0,[c]\n", schema=Schema("c", (), ("u",), "")).hashes.tolist() == hashed(["a|b", "[c]"])


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("click", "2"),
        ("click", ""),
        ("click", "-1"),
        ("age", "old"),
        ("price", "1,5"),
        ("price", "inf"),
        ("user", "1.23457E+11"),
        ("tags", "a|" * 70_000),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_value_is_reported_with_its_file_row_and_column(read, column, value):
    with pytest.raises(InputError, match=f"a.csv, row 7, line 9: column '{column}' must be") as error:
        read("\n" + text(changed(column, value), ";"))
    assert repr(value)[:50] in str(error.value)
    with pytest.raises(InputError, match=f"a.parquet, row 7: column '{column}' must be"):
        read(by_column(changed(column, value)))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (text().replace("price", "cost"), "a.csv", "line 1: there is no column 'price' among .*'cost'"),
        (text().replace("note", "age"), "a.csv", "'age' appears more than once"),
        ("Clicks of May\n" + text(), "a.csv", "The first line must name the columns"),
        (text(changed("note", "a,b")), "a.csv", "line 8: expected 6 fields, found 7"),
        (text(changed("tags", '"x')), "a.csv", "line 8: a quotation mark is not closed"),
        (text(changed("tags", '"x', 11))[:-1], "a.csv", "line 13: a quotation mark is not closed"),
        (text().replace(",a,", ',"a,').replace(",b,", ',"b,'), "a.csv", "line 2: a quotation mark is not closed"),
        (text().encode("latin-1"), "a.csv", "row 3, line 4: column 'tags'.* is not UTF-8 text"),
        (text().encode("utf-16"), "a.csv", "not UTF-8 text"),
        (gzip.compress(text().encode())[:-9], "a.csv.gz", "cut short"),
        (text([]), "a.csv", "there are no rows"),
        (b"PAR1", "a.parquet", "cut short"),
        (by_column() | {"user": [0.5] * 12}, "a.parquet", "row 1: column 'user' must be"),
        (by_column() | {"user": [2.0**60] * 12}, "a.parquet", "row 1: column 'user' must be"),
        (by_column() | {"tags": [{"a": 1}] * 12}, "a.parquet", "row 1: column 'tags' must be"),
        (by_column() | {"age": [[1]] * 12}, "a.parquet", "row 1: column 'age' must be"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_an_unusable_file_is_reported_with_the_cause(read, content, name, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(content, name)


def test_an_interrupted_preparation_resumes_even_in_other_blocks(read, tmp_path, monkeypatch):
    def interrupt(rows):
        if rows > 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        read(text(), on_progress=interrupt)
    with (tmp_path / "prepared" / "hashes.bin").open("ab") as file:
        file.write(b"half of the next block")
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1000)
    assert_holds_the_rows(read(None))


def test_prepared_rows_are_not_taken_for_other_columns(read, tmp_path):
    read(text())
    other = Schema("click", (), ("user",), "|")
    with pytest.raises(InputError, match="was prepared with --label click --dense age,price"):
        read(None, "prepared", other)
    with pytest.raises(InputError, match="holds other columns"):
        read(None, schema=other, overwrite=False)
    with pytest.raises(InputError, match="need --dataset table"):
        prepare(tmp_path / "prepared", tmp_path)
    assert read(None, schema=other).distinct == [3]


@pytest.mark.parametrize("count", [300, 3000, 300_000])
def test_different_ids_are_counted_closely(count):
    census = Census()
    census.add(np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64))
    assert Census(str(census)).estimate() == pytest.approx(count, rel=0.08)


def test_memory_does_not_grow_with_the_file(read, monkeypatch, tmp_path):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 30_000)

    def peak(rows):
        (tmp_path / "a.csv").write_text(text([["1", "", "2", "3", f"{row:06}", "a|b"] for row in range(rows)]))
        arrow_bytes = []
        tracemalloc.start()
        read(None, on_progress=lambda rows: arrow_bytes.append(pa.total_allocated_bytes()))
        python_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return python_bytes + max(arrow_bytes)

    # tracemalloc sees the whole process, so single peaks vary. Holding the larger file would double the least.
    assert peak(5000) * 1.5 > min(peak(50_000) for _ in range(2))
