import numpy as np
import pytest

from flowtt_torchrec.data import npy
from flowtt_torchrec.data.prepare import prepare
from flowtt_torchrec.errors import InputError, InputWarning

COUNTS = np.arange(130).reshape(10, 13) ** 2 - 1
IDS = np.arange(260).reshape(10, 26) + 0xA0000000
LABELS = np.arange(10, dtype=np.int32)[:, None] % 2


@pytest.fixture
def days(tmp_path, monkeypatch):
    monkeypatch.setattr(npy, "BLOCK_ROWS", 4)
    folder = tmp_path / "days"
    folder.mkdir()
    for day, rows in (2, slice(7)), (10, slice(7, 10)):
        for part, array in {"dense": np.log(COUNTS + 3, dtype=np.float32), "sparse": IDS, "labels": LABELS}.items():
            np.save(folder / f"day_{day}_{part}.npy", array[rows])
    return folder


def test_triples_are_read_in_order_and_resume(days, tmp_path):
    def interrupt(rows):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(days, tmp_path / "out", interrupt)
    seen = []
    rows = prepare(days, tmp_path / "out", seen.append)
    assert seen == [7, 10]
    for name, expected in {"label": LABELS[:, 0], "dense": COUNTS, "sparse": IDS}.items():
        np.testing.assert_array_equal(rows[name], expected)


def test_one_file_stands_for_its_triple_and_a_change_to_any_is_noticed(days, tmp_path):
    assert len(prepare(days / "day_10_dense.npy", tmp_path / "out")) == 3
    np.save(days / "day_10_sparse.npy", IDS[:3].astype(np.int32))
    np.testing.assert_array_equal(prepare(days / "day_10_dense.npy", tmp_path / "out")["sparse"], IDS[:3])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("day_2_labels.npy", None, "labels file, day_2_labels.npy, is missing"),
        ("day_2_labels.npy", np.full(7, -1), "without labels"),
        ("day_2_labels.npy", LABELS[:6], "differ in their numbers of rows"),
        ("day_2_labels.npy", np.full(7, None), "not an array of numbers"),
        ("day_2_sparse.npy", IDS[:7, :20], r"shape \(rows, 26\)"),
        ("day_2_sparse.npy", "cut", "day_2_sparse.npy: .*cut short"),
        ("day_2_dense.npy", np.full((7, 13), 0.5), "row 1: I1 must be the logarithm"),
        ("day_2", "", "both .npy arrays and other files"),
    ],
)
def test_an_unusable_triple_is_reported_with_the_cause(days, tmp_path, name, content, message):
    path = days / name
    if content is None:
        path.unlink()
    elif isinstance(content, str):
        path.write_bytes(path.read_bytes()[:-9] if content else b"")
    else:
        np.save(path, content)
    with pytest.raises(InputError, match=message):
        prepare(days, tmp_path / "out")


def test_torchrecs_arrays_give_the_rows_of_their_text_but_for_missing_counts(tmp_path, pytestconfig):
    folder = pytestconfig.rootpath.parent / "shared" / "data" / "criteo"
    if not folder.exists():
        pytest.skip("needs the real data")
    rows = prepare(folder / "npy", tmp_path / "npy")
    text = np.array(prepare(folder / "terabyte_day_0_head.gz", tmp_path / "text"))
    text["dense"] = np.nan_to_num(text["dense"])
    assert (len(rows), rows["label"].sum()) == (1000, 21)
    np.testing.assert_array_equal(rows, text)


@pytest.mark.parametrize("least", [-3, 0])
def test_counts_come_back_unshifted_whatever_their_least(days, tmp_path, least):
    counts = np.arange(7)[:, None] * np.arange(13)
    counts[3, 1] = least
    np.save(days / "day_2_dense.npy", np.log(counts - least + 2, dtype=np.float32))
    with pytest.warns(InputWarning, match=rf"read as log\(count \+ {2 - least}\)"):
        np.testing.assert_array_equal(prepare(days / "day_2_dense.npy", tmp_path / "out")["dense"], counts)
