"""`flowtt train`, `prepare` and `predict` with `--dataset table`."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from flowtt_torchrec.data import lines
from flowtt_torchrec.dlrm.table import Scaling
from tests.data.avazu import SPARSE, write_avazu
from tests.dlrm.predict.scoring import assert_reproduces, predict
from tests.dlrm.runs import flowtt, train

# Two of the names are no names for a module.
COLUMNS = ["--dataset", "table", "--label", "click", "--dense", "price", "--sparse", "user.id,type"]


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """A tiny number, a user and a list of tags each explain a third of the log-odds."""
    random, rows = np.random.default_rng(0), 8000
    prices, users, tags = random.normal(size=rows), random.integers(40, size=rows), random.integers(10, size=(rows, 2))
    log_odds = 2 * prices + 4 * (users % 2) + 3 * (tags % 2).sum(axis=1) - 5
    columns = {
        "id": np.arange(rows),
        "click": (random.logistic(size=rows) < log_odds).astype(int),
        "price": pa.array(prices * 1e-6, mask=np.arange(rows) % 50 == 0),
        "user.id": users,
        "type": [f"t{first}|t{second}" for first, second in tags],
    }
    pyarrow.csv.write_csv(pa.table(columns), path := tmp_path_factory.mktemp("data") / "clicks.csv")
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory, clicks):
    output = tmp_path_factory.mktemp("run")
    sizes = ["--num-embeddings-per-feature", "60000,500", "--tt-ratio", 20, "--hot-share", 0.5]
    return output, train(output, *COLUMNS, "--data", clicks, *sizes, "--global-batch-size", 128)


def test_numbers_ids_and_lists_are_all_learned_within_the_ratio(run):
    metrics = run[1]
    assert metrics["test_auc"] > 0.89
    assert 20 * metrics["embedding_bytes"] <= metrics["dense_embedding_bytes"] == 60_500 * 64
    assert metrics["tables"].keys() == {"1_user_id", "2_type"} and metrics["tables"]["1_user_id"]["hot_rows"] > 500


def test_predict_reproduces_the_test_from_the_file_and_from_prepared_rows(run, clicks, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 20_000)
    output, metrics = run
    assert_reproduces(metrics, output, tmp_path, data=output / "prepared")
    tested = assert_reproduces(metrics, output, tmp_path, data=clicks)
    unlabelled = pyarrow.csv.read_csv(clicks).drop_columns("click")[7200:]
    pyarrow.parquet.write_table(unlabelled, tmp_path / "new.parquet")
    columns, scores = predict(output, tmp_path, data=tmp_path / "new.parquet", batch_size=77)
    assert columns == {"id": list(range(7200, 8000)), "probability": pytest.approx(tested["probability"], abs=1e-5)}
    assert scores is None


def test_avazus_layout_is_prepared_and_then_trains_without_naming_its_columns_again(tmp_path, capsys):
    data, rows = write_avazu(tmp_path / "train.gz", 3000), tmp_path / "rows"
    flowtt(
        "prepare",
        "--dataset",
        "table",
        "--label",
        "click",
        "--sparse",
        ",".join(SPARSE),
        "--data",
        data,
        "--output",
        rows,
    )
    assert "banner_pos: about 7 different ids, 1 to a row" in capsys.readouterr().out
    flags = [
        "--dataset",
        "table",
        "--data",
        rows,
        "--embedding",
        "none",
        "--min-rows",
        5000,
        "--limit-train-batches",
        2,
    ]
    metrics = train(tmp_path, *flags)
    assert list(metrics["tables"]) == SPARSE
    assert [metrics["tables"][name]["rows"] for name in ("C1", "device_ip")] == [350, 1]
    assert_reproduces(metrics, tmp_path, tmp_path, data=data)
    assert train(tmp_path, "--resume", "--epochs", 2)["steps"] == 4


def test_numbers_of_any_size_become_bounded_features():
    rows = np.array([([1e300, 5, np.nan],), ([-1e300, 5, np.nan],)], [("dense", "f8", 3)])
    features = Scaling.of(rows)(torch.tensor([[1e300, 5, 1e300], [np.nan, 5, np.nan]], dtype=torch.float64))
    assert features.tolist() == [[1, 0, 10, 0, 0, 0], [0, 0, 0, 1, 0, 1]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset table --label click", "needs --label and --sparse"),
        ("--label click --sparse type", "--label does not apply to --dataset criteo, only to table"),
        ("--dataset table --label click --sparse type,click", "'click' is the label"),
        ("--dataset table --label click --sparse type,type", "different names"),
        ("--dataset table --label click --sparse type --num-embeddings-per-feature 5,5", "takes 1 numbers, got 2"),
        ("--dataset table --label click --sparse type --hot-share 0.5 --tt-ranks 8", "leave --tt-ranks out"),
        ("", "other columns need --dataset table"),
    ],
)
def test_unusable_flags_are_named(clicks, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        train(tmp_path, "--data", clicks, *flags.split())
