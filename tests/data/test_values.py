"""One value is one id, one click or one missing value, in every format and every kind of data."""

import csv
import datetime
import json
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from flowtt_torchrec.data import lines
from flowtt_torchrec.data.interactions.reader import read_interactions
from flowtt_torchrec.data.prepare import prepare
from flowtt_torchrec.data.table import Schema, read_table
from flowtt_torchrec.data.tabular import Reading, open_file
from flowtt_torchrec.errors import InputError, InputWarning
from tests.data.logs import HEADER, fields, text
from tests.data.test_table import hashed

SCHEMA = Schema("y", (), ("u",), "|")
NOON = datetime.datetime(2020, 1, 31, 12, 30)


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def write_parquet(path, **columns):
    pyarrow.parquet.write_table(pa.table(columns), path)
    return path


def ids_of(path, version=2):
    (block,) = read_table(path, SCHEMA, reading=Reading(version=version))
    return block.hashes.tolist()


SINGLE = [
    (True, ["True", "TRUE", "true"], "true"),
    (Decimal("31.00"), ["31", "31.0", "31.00", "31.", " 31 "], "31"),
    (Decimal("0E-18"), ["0", "0.000"], "0"),
    (-7.0, ["-7", "-7.00"], "-7"),
    (70, ["70", "\uff17\uff10"], "70"),
    ("e\u0301", ["é", "e\u0301"], "é"),
    ("007", ["007"], "007"),
    (b"ab\0\0", ["ab"], "ab"),
    ("12e45678", ["12e45678"], "12e45678"),
    ("none", ["none"], "none"),
    (NOON, ["2020-01-31 12:30:00", "2020-01-31T12:30:00.000"], "2020-01-31 12:30:00"),
    (NOON.replace(tzinfo=datetime.timezone.utc), ["2020-01-31 12:30:00+00:00"], "2020-01-31 12:30:00Z"),
    (NOON.replace(hour=0, minute=0), ["2020-01-31"], "2020-01-31"),
    (NOON.date(), ["2020-01-31"], "2020-01-31"),
]
LISTS = [
    (["café"], [json.dumps(["café"]), "['café']", "['caf\\xe9']", "[café]"], ["café"]),
    (["😀"], [json.dumps(["😀"])], ["😀"]),
    (['5" nail', "b"], [json.dumps(['5" nail', "b"]), "['5\" nail', 'b']", '5" nail|b'], ['5" nail', "b"]),
    (["it's", "a, b"], [str(["it's", "a, b"]), str(np.array(["it's", "a, b"]))], ["it's", "a, b"]),
    (["O'Hara", "New York"], ["[O'Hara, New York]"], ["O'Hara", "New York"]),
    (["New York"], ["[New York]"], ["New York"]),
    ([1.0, 2.0], ["[1. 2.]", "[1.0, 2.0]", "[1\n 2]", "[np.int64(1), np.int64(2)]", "1.00|2"], ["1", "2"]),
    (["a", None], ['["a", null]', "['a', None]", "['a' nan]", "[np.str_('a')]", "a|NULL"], ["a"]),
    ([True, False], ["[ True False]", "[true, false]"], ["true", "false"]),
    (None, ["", "NA", "NaN", "nan", "NULL", "null", "None", "\\N", "<NA>", "[]"], []),
]


@pytest.mark.parametrize(("value", "spellings", "ids"), SINGLE + LISTS)
def test_a_value_has_the_same_ids_in_parquet_and_in_text(tmp_path, value, spellings, ids):
    expected = hashed(ids if isinstance(ids, list) else [ids])
    assert ids_of(write_parquet(tmp_path / "a.parquet", y=[0], u=[value])) == expected
    for spelling in spellings:
        assert ids_of(write_csv(tmp_path / "a.csv", [("y", "u"), (0, spelling)])) == expected, spelling


@pytest.mark.parametrize(("value", "ids"), [(value, ids) for value, _, ids in LISTS])
def test_a_table_may_be_json_lines(tmp_path, value, ids):
    (tmp_path / "a.jsonl").write_text(json.dumps({"y": False, "u": value}) + "\n")
    assert ids_of(tmp_path / "a.jsonl") == hashed(ids)


@pytest.mark.parametrize(("value", "spellings", "name"), SINGLE)
def test_a_log_names_a_value_as_a_table_does(tmp_path, value, spellings, name):
    stored = write_parquet(tmp_path / "a.parquet", user=[1], item=[value])
    written = write_csv(tmp_path / "a.csv", [("user", "item"), *((1, spelling) for spelling in spellings)])
    for path in stored, written:
        assert read_interactions(path).item_names.to_pylist() == [name]


@pytest.mark.parametrize(
    "value", ["1.2345678E7", "#REF!", "a|#DIV/0!", "[1.e+00 2.e+05]", "[0 1 ... 8 9]", "[[1], [2]]", '["a\\q\\N"]']
)
@pytest.mark.filterwarnings("ignore:invalid escape")
def test_a_value_whose_ids_are_in_doubt_is_refused(tmp_path, value):
    with pytest.raises(InputError, match="row 2, line 3: column 'u' must be"):
        ids_of(write_csv(tmp_path / "a.csv", [("y", "u"), (0, "a"), (0, value)]))


@pytest.mark.parametrize(
    ("value", "ids"),
    [("NA", ["NA"]), ("True", ["True"]), ("31.00", ["31.00"]), ("[1. 2.]", ["1.", "2."]), ("[a b]", ["a", "b"])],
)
def test_the_first_version_keeps_its_ids(tmp_path, value, ids):
    assert ids_of(write_csv(tmp_path / "a.csv", [("y", "u"), (0, value)]), version=1) == hashed(ids)


def labels_of(kind, folder, values):
    """For a log, whether each row is kept."""
    if kind == "criteo":
        rows = [[value, *row[1:]] for value, row in zip(values, fields(len(values)), strict=True)]
        return prepare(write_csv(folder / "a.csv", rows), folder / "rows")["label"].tolist()
    path = write_csv(folder / "a.csv", [("user", "item", "click"), *(("u", *pair) for pair in enumerate(values))])
    if kind == "table":
        return next(read_table(path, Schema("click", (), ("item",), ""))).rows["label"].tolist()
    kept = read_interactions(path).item_names.to_pylist()
    return [int(str(row) in kept) for row in range(len(values))]


@pytest.mark.parametrize("kind", ["criteo", "table", "log"])
@pytest.mark.filterwarnings("ignore:.*rows are left out")
def test_every_kind_of_data_has_the_same_clicks(tmp_path, kind):
    for no, yes in ("f", "t"), ("0.00", "1.00"), ("-1", "+1"), ("False", "TRUE"), ("N", "Y"), (" no", "yes "):
        assert labels_of(kind, tmp_path, [no, yes, no]) == [0, 1, 0]
    for other in "2", "0.5", "maybe", "-1":
        with pytest.raises(InputError, match=f"row 3, line .* must be 0.*not '{other}'"):
            labels_of(kind, tmp_path, ["0", "1", other])


@pytest.mark.parametrize("missing", ["", "NULL", "NA", "\\N", "None", "nan"])
def test_a_missing_click_is_no_positive_and_no_label(tmp_path, missing):
    with pytest.warns(InputWarning, match="1 of 2 rows are left out"):
        assert labels_of("log", tmp_path, [missing, "1"]) == [0, 1]
    for kind in "table", "criteo":
        with pytest.raises(InputError, match=r"row 1, .* must be 0 or 1"):
            labels_of(kind, tmp_path, [missing, "1"])


def test_criteo_takes_the_same_words_for_missing(tmp_path):
    rows = fields(3)
    plain = prepare(write_csv(tmp_path / "a.csv", rows), tmp_path / "a")
    worded = write_csv(tmp_path / "b.csv", [[value or "NULL" for value in row] for row in rows])
    assert prepare(worded, tmp_path / "b").tobytes() == plain.tobytes()


@pytest.mark.parametrize("ending", ["", ".0"])
def test_numbered_criteo_categories_are_the_same_in_text_and_in_parquet(tmp_path, ending):
    rows = [[str(row % 2), *(f"{row * 40 + place}{ending}" for place in range(39))] for row in range(5)]
    written = write_csv(tmp_path / "a.csv", [HEADER, *rows])
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(written), tmp_path / "a.parquet")
    found = prepare(written, tmp_path / "text")
    assert found["sparse"][1, 0] == 53
    assert found.tobytes() == prepare(tmp_path / "a.parquet", tmp_path / "stored").tobytes()
    assert prepare(written, tmp_path / "text", reading=Reading(version=1))["sparse"][1, 0] == 0x53


def test_a_hash_after_numbered_categories_is_refused(tmp_path):
    (tmp_path / "a.tsv").write_text(text([["1"] * 40] * 100 + fields(1)))
    with pytest.raises(InputError, match="line 101: C1 must be an integer"):
        prepare(tmp_path / "a.tsv", tmp_path / "rows")


@pytest.mark.parametrize(
    ("content", "lengths"), [("u,x\na,1\n,\n\nb,2\n,\n", [1, 0, 1, 0]), ('u\na\n""\nb\n', [1, 0, 1])]
)
def test_scoring_keeps_a_row_whose_features_are_all_missing(tmp_path, content, lengths):
    (tmp_path / "a.csv").write_text(content)
    with pytest.warns(InputWarning, match="line 3: all its fields are empty"):
        (block,) = read_table(tmp_path / "a.csv", SCHEMA, scoring=True)
    assert block.rows["lengths"].ravel().tolist() == lengths


@pytest.mark.parametrize("seed", range(10))
def test_any_text_that_pythons_csv_writes_comes_back_in_blocks_of_any_size(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(lines, "BLOCK_BYTES", draw.choice([7, 50, 10_000]))
    rows = [[f"r{row}", *("".join(draw.choices('a,"\n é', k=draw.randrange(5))) for _ in "bc")] for row in range(60)]
    file = open_file(write_csv(tmp_path / "a.csv", [["a", "b", "c"], *rows]))
    found = []
    for block in file.blocks([0, 1, 2]):
        found += zip(*(column.to_pylist() for column in block.columns()), strict=True)
    for row, written in zip(found, rows, strict=True):
        values = [(value or b"").decode().replace("\r", "\n") for value in row]
        assert [value.strip(" ") for value in values] == [value.strip(" ") for value in written]


def test_a_parquet_block_is_bounded_in_ids_and_not_only_in_rows(tmp_path):
    lists = pa.ListArray.from_arrays(np.arange(8193, dtype=np.int32) * 500, np.zeros(8192 * 500, np.int32))
    path = write_parquet(tmp_path / "a.parquet", y=np.zeros(8192, np.int8), u=lists)
    sizes = [len(block.hashes) for block in read_table(path, SCHEMA)]
    assert sum(sizes) == 8192 * 500
    assert max(sizes) <= 2**20
