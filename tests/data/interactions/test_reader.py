import gzip
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from flowtt_torchrec.data.interactions.reader import read_interactions
from flowtt_torchrec.errors import InputError, InputWarning

REAL = Path(__file__).parents[4] / "shared" / "data"
ROWS = [("AKM1MP6P0OYPR", "0132793040", 1365811200), ("A2CX7LUOHB2NDG", "B00005N7P0", 1341100800)]
CSV = "".join(f"{user},{item},5.0,{time}\n" for user, item, time in ROWS)
HEADERLESS = {
    "amazon/CDs_and_Vinyl_HGN_sequences.txt.gz": "user,item",
    "amazon/Video_Games_SASRec_Video.txt.gz": "user,item",
    "amazon/Toys_and_Games_5core_2014.csv.gz": "user,item,rating,timestamp",
    "amazon/forms/2014_ratings_Electronics.csv": "user,item,rating,timestamp",
    "amazon/forms/2018_Magazine_Subscriptions.csv": "item,user,rating,timestamp",
}
HEADER = "user_id,parent_asin,rating,timestamp\n"


def read(tmp_path, text, columns=None, name="log.csv", scoring=False):
    if isinstance(text, dict):
        pyarrow.parquet.write_table(pa.table(text), tmp_path / (name := "log.parquet"))
    else:
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    log = read_interactions(tmp_path / name, columns, scoring)
    names = log.user_names.take(log.users).to_pylist(), log.item_names.take(log.items).to_pylist()
    return list(zip(*names, *([] if log.times is None else [log.times]), strict=True))


def lines(template):
    return "".join(template.format(user=user, item=item, time=time) + "\n" for user, item, time in ROWS)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + CSV.rstrip(),
        "\ufeff" + (HEADER.upper() + CSV).replace("\n", "\r\n"),
        "Timestamp,movieId,userId\n" + lines("{time},{item},{user}"),
        "user_id:token\titem_id:token\ttimestamp:float\n" + lines("{user}\t{item}\t{time}"),
        lines('{{"asin": "{item}", "reviewerID": "{user}", "reviewTime": "1 2, 2003", "unixReviewTime": {time}}}'),
        lines('{{"asin": "variant", "parent_asin": "{item}", "user_id": "{user}", "timestamp": {time}}}'),
        HEADER + CSV.replace("1365811200", "2013-04-13").replace("1341100800", "2012-07-01T00:00:00Z"),
    ],
)
def test_every_form_gives_the_same_rows(tmp_path, text):
    assert read(tmp_path, text) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        HEADER + CSV,
        "\n" + CSV.replace("\n", "\n,,,\n\n"),
        CSV.replace("\n", ",\n"),
        lines("{user};{item};4,5;{time}"),
        lines('"{user}", "{item}", "5", "{time}"'),
        lines("{user}::{item}::5::{time}"),
        lines(" {user}   {item} 5  {time} "),
        lines("{user}\t{item}\ta|b|c|d|e\t{time}"),
    ],
)
def test_every_form_gives_the_same_rows_with_the_flag(tmp_path, text):
    assert read(tmp_path, text, "user,item,rating,timestamp") == ROWS


def test_sequences_without_times_are_read(tmp_path):
    assert read(tmp_path, "1 7\n1 8.0\n2 7\n", "user,item") == [("1", "7"), ("1", "8"), ("2", "7")]


@pytest.mark.parametrize(
    "text", [CSV, "1 7\n1 8\n2 7\n", "1 7 8 9\n2 8\n", "7,1,5,1000\n7,2,5,1000\n8,1,5,1000\n", "a,b,c\n1,2,3\n"]
)
def test_a_log_without_a_known_header_needs_the_flag(tmp_path, text):
    with pytest.raises(InputError, match="--columns"):
        read(tmp_path, text)


def test_the_flag_names_the_columns(tmp_path):
    assert read(tmp_path, "7,1,5,1000\n", "item,user,rating,timestamp") == [("1", "7", 1000)]
    with pytest.raises(InputError, match="names 2 columns, but there are 4"):
        read(tmp_path, "7,1,5,1000\n", "item,user")
    with pytest.raises(InputError, match="has 'item' in another place"):
        read(tmp_path, "user,item\n7,1\n", "item,user")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + CSV[:-5], "line 3: cut short"),
        (HEADER + CSV[:-16], "line 3: expected 4 fields"),
        (lines('{{"asin": "{item}", "reviewerID": "{user}"}}')[:-9], "line 2: cut short"),
        (HEADER + CSV.replace("1341100800", "1.3411E+09"), "line 3: the time must be"),
        (HEADER + CSV.replace("B00005N7P0", ""), "line 3: the item must be .* cannot be missing, not ''"),
        (HEADER + CSV.replace("A2CX7LUOHB2NDG", "NA"), "line 3: the user must be .* cannot be missing, not 'NA'"),
        (HEADER + CSV.replace("B00005N7P0", "9.78014E+12"), "line 3: the item must be .* all its digits"),
        ('{"user": 1, "item": 2}\n{"user": 1, "item": [3]}\n', "line 2: the item must be"),
        ('{"user": 1, "item": 2}\n{"user": 1}\n', "line 2: the item must be"),
        ('[{"user": 1, "item": 2}]', "line 1: expected one JSON object a line"),
        ("user_id,rating\n1,5\n", "no item column"),
        (HEADER, "no rows"),
        ("Exported ratings\n" + HEADER + CSV, "The first line must name the columns"),
        (CSV.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files_get_their_cause_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("title", ['Ruler, 12" long', '"Weird Al', '"A" and "B"'])
def test_a_quotation_mark_in_a_tsv_is_text(tmp_path, title):
    assert read(tmp_path, "user\ttitle\titem\ttime\n" + lines(f"{{user}}\t{title}\t{{item}}\t{{time}}")) == ROWS


@pytest.mark.parametrize(
    "text", ["1 7 8 9\n2 8\n3\n4 9 7 \n", "1,7,8,9\n2,8,,\n4,9,7,\n", 'user,items\n\n1,"7",8,9\n2,8\n4,9,7']
)
def test_one_line_for_each_user_is_read(tmp_path, text):
    assert ["".join(pair) for pair in read(tmp_path, text, "user,items")] == ["17", "18", "19", "28", "49", "47"]


@pytest.mark.parametrize("kind", [pa.int64(), pa.float64(), pa.timestamp("ns", "UTC"), pa.date32()])
def test_parquet_is_read(tmp_path, kind):
    times = pa.array([2, 1], pa.int32() if kind == pa.date32() else pa.int64()).cast(kind)
    first, second = read(
        tmp_path, {"user_id": [1.0, 2.0], "item_id": pa.array("ab").dictionary_encode(), "time": times}
    )
    assert (first[:2], second[:2]) == (("1", "a"), ("2", "b")) and first[2] == 2 * second[2]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("user,item,click\n1,a,1\n1,b,0\n", None),
        ("1,a,1\n1,b,0\n", "user,item,click"),
        ("user,item,bought\n1,a,1\n1,b,0\n", "click=bought"),
        ({"user": [1, 1], "item": ["a", "b"], "is_click": [True, False]}, None),
        ('{"user": 1, "item": "a", "label": 1}\n{"user": 1, "item": "b", "label": 0}\n', None),
    ],
)
def test_rows_that_are_no_clicks_are_left_out_of_training_but_are_scored(tmp_path, text, columns):
    with pytest.warns(InputWarning, match="1 of 2 rows are left out"):
        assert read(tmp_path, text, columns) == [("1", "a")]
    assert read(tmp_path, text, columns, scoring=True) == [("1", "a"), ("1", "b")]


@pytest.mark.parametrize(
    "text",
    [
        "user,item,bought\n1,a,1\n1,b,0\n",
        "user,item,bought\n1,a,yes\n1,b,NO\n",
        "user,item,bought\n1,a,1.0\n1,b,-1.0\n",
        "user,item,bought\n1,a,1\n1,b,\n",
        '{"user": 1, "item": "a", "bought": true}\n{"user": 1, "item": "b", "bought": false}\n',
        {"user": [1, 1], "item": ["a", "b"], "bought": [True, False]},
    ],
)
def test_a_click_under_another_name_is_refused_until_the_flag_settles_it(tmp_path, text):
    with pytest.raises(InputError, match=r"'bought' could be it.* --columns click=bought\. .* --columns click=$"):
        read(tmp_path, text)
    with pytest.warns(InputWarning, match="1 of 2 rows are left out"):
        assert read(tmp_path, text, "click=bought") == [("1", "a")]
    assert read(tmp_path, text, "click=") == [("1", "a"), ("1", "b")]
    assert read(tmp_path, text, scoring=True) == [("1", "a"), ("1", "b")]


def test_a_listed_column_that_could_be_the_click_is_refused_unless_its_name_is_left_empty(tmp_path):
    text = "1,a,1,7\n1,b,0,8\n"
    with pytest.raises(InputError, match=r"'rating' could be it.* call it click in --columns.* leave its name empty"):
        read(tmp_path, text, "user,item,rating,timestamp")
    assert read(tmp_path, text, "user,item,,timestamp") == [("1", "a", 7), ("1", "b", 8)]


def test_all_rows_decide_whether_a_column_could_be_the_click(tmp_path):
    clicks = "user,item,seen\n" + "1,a,1\n" * 20_000
    assert len(read(tmp_path, clicks)) == 20_000
    with pytest.raises(InputError, match="click=seen"):
        read(tmp_path, clicks + "1,b,0\n")
    assert len(read(tmp_path, clicks.replace("1,a,1", "1,a,0", 1) + "1,b,2\n")) == 20_001


@pytest.mark.parametrize("is_partition", [False, True])
def test_a_click_that_differs_only_between_files_is_refused(tmp_path, is_partition):
    for value in 0, 1:
        if is_partition:
            (tmp_path / f"seen={value}").mkdir()
            (tmp_path / f"seen={value}" / "log.csv").write_text(f"user,item\n1,{value}\n")
        else:
            (tmp_path / f"{value}.csv").write_text(f"user,item,seen\n1,{value},{value}\n")
    with pytest.raises(InputError, match="click=seen"):
        read_interactions(tmp_path)


def test_amazons_marks_on_reviews_are_no_clicks(tmp_path):
    text = "user,item,time,verified_purchase,vine,helpful_vote\n1,a,7,Y,N,0\n1,b,8,N,Y,1\n"
    assert read(tmp_path, text) == [("1", "a", 7), ("1", "b", 8)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("event_time", "user,item,event_time\n1,a,9\n1,b,8\n"),
        ("createdAt", "user,item,price,createdAt\n1,a,3,9\n1,b,4,8\n"),
        ("when", "user,item,when\n1,a,1970-01-01T00:00:09\n1,b,1970-01-01T00:00:08\n"),
        ("ts", {"user": [1, 1], "item": ["a", "b"], "ts": [9, 8]}),
        ("when", {"user": [1, 1], "item": ["a", "b"], "when": pa.array([9, 8], pa.timestamp("s"))}),
    ],
)
def test_a_time_under_another_name_is_refused_until_the_flag_settles_it(tmp_path, name, text):
    with pytest.raises(InputError, match=rf"'{name}' could be it.* --columns time={name}\. .* --columns time=$"):
        read(tmp_path, text)
    assert read(tmp_path, text, f"time={name}") == [("1", "a", 9), ("1", "b", 8)]
    assert read(tmp_path, text, "time=") == [("1", "a"), ("1", "b")]


def test_a_log_without_a_time_names_its_other_columns(tmp_path):
    with pytest.warns(InputWarning, match=r"one of \['step'\] is the time, say so with --columns time=NAME"):
        assert read(tmp_path, "user,item,step\n1,a,9\n1,b,8\n") == [("1", "a"), ("1", "b")]


@pytest.mark.parametrize("columns", ["time=event_time", "user,item,time"])
def test_the_flag_names_the_time_of_a_file_with_a_header(tmp_path, columns):
    assert read(tmp_path, "user_id,item_id,event_time\n1,a,9\n", columns) == [("1", "a", 9)]


def test_a_first_row_whose_item_is_named_like_a_column_is_kept(tmp_path):
    assert read(tmp_path, "1,Movie\n2,Item\n", "user,item") == [("1", "Movie"), ("2", "Item")]


def test_times_play_no_part_in_scoring(tmp_path):
    assert read(tmp_path, "user,item,time\n1,a,\n1,b,1/9/2021\n", scoring=True) == [("1", "a"), ("1", "b")]


def test_a_truncated_gzip_file_is_an_error(tmp_path):
    assert read(tmp_path, gzip.compress((HEADER + CSV).encode()), name="log.gz") == ROWS
    with pytest.raises(InputError, match="cut short"):
        read(tmp_path, gzip.compress((HEADER + CSV).encode())[:-5], name="log.gz")


@pytest.mark.skipif(not REAL.is_dir(), reason="needs the real data")
@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("amazon/CDs_and_Vinyl_HGN_sequences.txt.gz", (472_265, 17_052, 35_118)),
        ("amazon/Video_Games_SASRec_Video.txt.gz", (287_107, 31_013, 23_715)),
        ("amazon/Toys_and_Games_5core_2014.csv.gz", (167_597, 19_412, 11_924)),
        ("movielens/ml-latest-small-2016_ratings.csv.gz", (100_004, 671, 9066)),
        ("amazon/forms/2014_ratings_Electronics.csv", (1000, 1000, 39)),
        ("amazon/forms/2018_Magazine_Subscriptions.csv", (546, 535, 22)),
        ("amazon/forms/2023_All_Beauty.csv.gz", (2535, 253, 356)),
        ("amazon/forms/2014_reviews.json.gz", (12,)),
        ("amazon/forms/2018_All_Beauty_5.json.gz", (200,)),
        ("amazon/forms/2023_reviews.jsonl.gz", (200,)),
        ("amazon/forms/recbole_Office.inter", (500, 36, 400)),
    ],
)
def test_published_files_have_their_known_counts(name, counts):
    log = read_interactions(REAL / name, HEADERLESS.get(name))
    assert (len(log.users), len(log.user_names), len(log.item_names))[: len(counts)] == counts
