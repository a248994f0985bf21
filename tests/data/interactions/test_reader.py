import gzip
from pathlib import Path

import pytest

from flowtt_torchrec.data.interactions.reader import read_interactions
from flowtt_torchrec.errors import InputError

REAL = Path(__file__).parents[4] / "shared" / "data"
ROWS = [("AKM1MP6P0OYPR", "0132793040", 1365811200), ("A2CX7LUOHB2NDG", "B00005N7P0", 1341100800)]
CSV = "".join(f"{user},{item},5.0,{time}\n" for user, item, time in ROWS)
HEADER = "user_id,parent_asin,rating,timestamp\n"


def read(tmp_path, text, columns=None, name="log.csv"):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    log = read_interactions(tmp_path / name, columns)
    names = log.user_names.take(log.users).to_pylist(), log.item_names.take(log.items).to_pylist()
    return list(zip(*names, *([] if log.times is None else [log.times]), strict=True))


def lines(template):
    return "".join(template.format(user=user, item=item, time=time) + "\n" for user, item, time in ROWS)


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        CSV.rstrip(),
        "\ufeff" + (HEADER.upper() + CSV).replace("\n", "\r\n"),
        "\n" + CSV.replace("\n", "\n,,,\n\n"),
        lines("{user};{item};4,5;{time}"),
        lines('"{user}", "{item}", "5", "{time}"'),
        lines("{item},{user},5.0,{time}"),
        lines("{user}::{item}::5::{time}"),
        "Timestamp,movieId,userId\n" + lines("{time},{item},{user}"),
        "user_id:token\titem_id:token\ttimestamp:float\n" + lines("{user}\t{item}\t{time}"),
        lines('{{"asin": "{item}", "reviewerID": "{user}", "reviewTime": "1 2, 2003", "unixReviewTime": {time}}}'),
        lines('{{"asin": "variant", "parent_asin": "{item}", "user_id": "{user}", "timestamp": {time}}}'),
        CSV.replace("1365811200", "2013-04-13").replace("1341100800", "2012-07-01T00:00:00Z"),
    ],
)
def test_every_form_gives_the_same_rows(tmp_path, text):
    assert read(tmp_path, text) == ROWS


def test_sequences_without_times_are_read_user_first(tmp_path):
    assert read(tmp_path, "1 7\n1 8.0\n2 7\n") == [("1", "7"), ("1", "8"), ("2", "7")]


@pytest.mark.parametrize("text", ["7 1\n8 1\n7 2\n", "7,1,5,1000\n7,2,5,1000\n8,1,5,1000\n", "a,b,c\n1,2,3\n"])
def test_columns_that_could_go_either_way_need_the_flag(tmp_path, text):
    with pytest.raises(InputError, match="--columns"):
        read(tmp_path, text)


def test_the_flag_names_the_columns(tmp_path):
    assert read(tmp_path, "7,1,5,1000\n", "item,user,rating,timestamp") == [("1", "7", 1000)]
    with pytest.raises(InputError, match="names 2 columns, but there are 4"):
        read(tmp_path, "7,1,5,1000\n", "item,user")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV[:-5], "line 2: cut short"),
        (CSV[:-16], "line 2: expected 4 fields"),
        (lines('{{"asin": "{item}", "reviewerID": "{user}"}}')[:-9], "line 2: cut short"),
        (CSV.replace("1341100800", "1.3411E+09"), "line 2: the time must be"),
        (HEADER + CSV.replace("B00005N7P0", ""), "line 3: the item is empty"),
        ("user_id,rating\n1,5\n", "no item column"),
        (HEADER, "no rows"),
        ("Exported ratings\n" + HEADER + CSV, "the header is on line 2"),
        (CSV.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files_get_their_cause_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


def test_a_truncated_gzip_file_is_an_error(tmp_path):
    assert read(tmp_path, gzip.compress(CSV.encode()), name="log.gz") == ROWS
    with pytest.raises(InputError, match="cut short"):
        read(tmp_path, gzip.compress(CSV.encode())[:-5], name="log.gz")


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
    log = read_interactions(REAL / name)
    assert (len(log.users), len(log.user_names), len(log.item_names))[: len(counts)] == counts
