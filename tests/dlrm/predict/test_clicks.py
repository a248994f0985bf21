"""`flowtt predict` on Criteo data."""

import gzip
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch

from flowtt_torchrec import save_checkpoint
from flowtt_torchrec.data import lines, parquet
from flowtt_torchrec.data.synthetic import synthetic_clicks
from flowtt_torchrec.dlrm.fingerprint import Fingerprint
from flowtt_torchrec.dlrm.predict import run as scorer
from flowtt_torchrec.errors import InputError
from tests.data.logs import HEADER, text
from tests.dlrm.doomed_job import signalling
from tests.dlrm.predict.scoring import assert_reproduces, predict, train_as_first_release
from tests.dlrm.runs import SMALL, flowtt, job, metrics, train

FLAGS = [*SMALL, "--limit-train-batches", "6", "--global-batch-size", "100", "--lr-warmup-steps", "0"]
ROWS = [
    [f"{row['label']:.0f}", *(f"{count:.0f}" for count in row["dense"]), *(f"{value:08x}" for value in row["sparse"])]
    for row in synthetic_clicks(2500)
]
FEW = ROWS[:30]
IDS = [f"{60_000_000 + number}" for number in range(len(FEW))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "train.txt"
    path.write_text(text(ROWS))
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory, data):
    output = tmp_path_factory.mktemp("run")
    train(output, *FLAGS, "--data", data)
    return output


@pytest.fixture(scope="module")
def expected(run, data, tmp_path_factory):
    return predict(run, tmp_path_factory.mktemp("expected"), data=data)[0]["probability"]


def test_the_trainers_figures_are_reproduced_from_the_file_and_from_prepared_rows(
    run, data, tmp_path, cpu, monkeypatch
):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 160_000)
    assert_reproduces(metrics(run), run, tmp_path, data=data, cpu=cpu, batch_size=64)
    assert_reproduces(metrics(run), run / "checkpoints", tmp_path, data=run / "prepared", cpu=cpu)


def test_scores_within_a_gpu_budget_are_the_same_and_too_small_a_one_is_refused(run, data, expected, tmp_path, cpu):
    columns, _ = predict(run, tmp_path, data=data, cpu=cpu, batch_size=1000, gpu_bytes=10**8)
    assert columns["probability"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(InputError, match="--gpu-bytes 5 cannot be met: the model needs at least"):
        predict(run, tmp_path, data=data, cpu=cpu, gpu_bytes=5)


@pytest.mark.parametrize(
    "flags",
    [
        "--embedding dense --limit-test-batches 3",
        "--interaction-type dcn --dcn-low-rank-dim 8 --test-fraction 0.01 --validation-fraction 0.01 "
        f"--multi-hot-distribution-type pareto --multi-hot-sizes {','.join('32' * 13)}",
    ],
    ids=["dense-limited", "dcn-multi-hot"],
)
def test_a_step_folder_alone_rebuilds_other_models(tmp_path, flags, cpu):
    trained = train(tmp_path / "run", *FLAGS, *flags.split())
    step = shutil.move(tmp_path / "run" / "checkpoints" / "step-6", tmp_path / "model")
    shutil.rmtree(tmp_path / "run")
    assert_reproduces(trained, step, tmp_path, cpu=cpu)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, data):
    output = tmp_path_factory.mktemp("two_ranks")
    result = job(2, Path(__file__).with_name("mixed_job.py"), "train", "--output", output, *FLAGS, "--data", data)
    assert result.returncode == 0, result.stderr
    return output


def test_a_checkpoint_of_two_ranks_is_scored_by_one_process(two_ranks, data, tmp_path, cpu):
    trained = metrics(two_ranks)
    assert {table["sharding"] for table in trained["tables"].values()} == {"table_wise", "row_wise", "data_parallel"}
    assert_reproduces(trained, two_ranks, tmp_path, data=data, cpu=cpu)


def test_a_checkpoint_of_the_first_release_is_scored_and_resumed(data, tmp_path, capsys):
    trained = train_as_first_release(tmp_path, *FLAGS, "--data", data)
    assert_reproduces(trained, tmp_path, tmp_path, data=data)
    train(tmp_path, *FLAGS, "--data", data, "--resume")
    assert "Resuming after step 6" in capsys.readouterr().out
    assert Fingerprint.of(np.arange(2500)) == "2500 rows with fingerprint 76d1b586a03e9da1"


def test_the_command_writes_a_row_for_each_row_and_prints_the_figures(run, data, expected, tmp_path, capsys):
    flowtt("predict", "--checkpoint", run, "--data", data, "--output", tmp_path / "new" / "a.csv", "--batch_size", 999)
    written = pyarrow.csv.read_csv(tmp_path / "new" / "a.csv").to_pydict()
    assert written == {"label": [int(row[0]) for row in ROWS], "probability": pytest.approx(expected, abs=1e-5)}
    assert "AUC 0." in capsys.readouterr().out


def with_ids(rows):
    return [[id_, *row] for id_, row in zip(IDS, rows, strict=True)]


UNLABELLED = [row[1:] for row in FEW]
FORMS = {
    "Kaggle's test.txt": (text(UNLABELLED), ""),
    "blank lines": (text(UNLABELLED, newline="\n" * 20), ""),
    "a header": (text([HEADER[1:], *UNLABELLED], ","), ""),
    "Kaggle's test.csv": (text([["Id", *HEADER[1:]], *with_ids(UNLABELLED)], ","), "Id"),
    "ids and labels": (text([["Id", *HEADER], *with_ids(FEW)]), "Id label"),
    "empty labels": (text([["", *row] for row in UNLABELLED]), "label"),
    "Parquet": (pa.table(list(zip(*with_ids(UNLABELLED), strict=True)), ["ID", *HEADER[1:]]), "Id"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_probabilities(run, expected, tmp_path, monkeypatch, form):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 16)
    content, kept = FORMS[form]
    if isinstance(content, str):
        (path := tmp_path / "test.gz").write_bytes(gzip.compress(content.encode()))
    else:
        pyarrow.parquet.write_table(content, path := tmp_path / "test.parquet")
    columns, scores = predict(run, tmp_path, data=path, batch_size=11)
    assert list(columns) == [*kept.split(), "probability"]
    assert columns["probability"] == pytest.approx(expected[: len(FEW)], abs=1e-5)
    assert columns.get("Id", IDS) == IDS
    assert (scores is not None) == (form == "ids and labels")


def test_torchrecs_arrays_without_labels_are_scored(run, expected, tmp_path):
    rows = synthetic_clicks(2500)[:30]
    for part, array in {
        "labels": np.full(30, -1),
        "dense": rows["dense"].astype(int),
        "sparse": rows["sparse"],
    }.items():
        np.save(tmp_path / f"test_{part}.npy", array)
    columns, _ = predict(run, tmp_path, data=tmp_path / "test_dense.npy")
    assert columns == {"probability": pytest.approx(expected[:30], abs=1e-5)}


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ([[*FEW, ["2", *FEW[0][1:]]]], {}, "line 31: label must be 0, 1 or empty"),
        ([[row[:-1] for row in ROWS[:200]]], {}, "the first looks like a label"),
        ([with_ids(UNLABELLED)], {}, "line 1: label must be 0, 1 or empty"),
        ([FEW, UNLABELLED], {}, "differ in their label or Id columns"),
        ([[HEADER]], {}, "there are no rows"),
        ([ROWS[::-1]], {"test_rows": True}, "needs the run's training data, 2500 rows"),
        ([FEW], {"columns": "user,item"}, "--columns names 2 columns, but there are 40"),
    ],
)
def test_unusable_data_is_named_and_leaves_the_earlier_output(run, tmp_path, files, flags, message):
    (tmp_path / "data").mkdir()
    for number, rows in enumerate(files):
        (tmp_path / "data" / f"day_{number}").write_text(text(rows))
    (tmp_path / "scores.parquet").write_text("earlier")
    with pytest.raises(InputError, match=message):
        predict(run, tmp_path, data=tmp_path / "data", **flags)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "scores.parquet"]
    assert (tmp_path / "scores.parquet").read_text() == "earlier"


def test_the_output_is_never_the_input_or_the_checkpoint(run, data, tmp_path):
    (tmp_path / "link.csv").symlink_to(data)
    for output, source, message in (
        (data, data, "would replace the input"),
        (tmp_path / "link.csv", data, "would replace the input"),
        (data.with_name("scores.csv"), data.parent, "would be inside the input"),
        (run / "checkpoints" / "latest.json", data, "would be inside the input"),
        (tmp_path, data, "must be a regular file"),
    ):
        with pytest.raises(SystemExit, match=message):
            flowtt("predict", "--checkpoint", run, "--data", source, "--output", output)
    assert data.read_text() == text(ROWS)


def test_an_unusable_checkpoint_is_named(run, data, tmp_path):
    save_checkpoint(tmp_path / "foreign", torch.nn.Linear(2, 2))
    cut = shutil.copytree(run / "checkpoints" / "step-6", tmp_path / "cut")
    for path in cut.glob("*.distcp"):
        path.write_bytes(path.read_bytes()[:1000])
    for checkpoint, message in (
        (tmp_path / "absent", "no such folder"),
        (tmp_path, "holds no complete checkpoint"),
        (tmp_path / "foreign", "not saved by flowtt train"),
        (cut, "cannot be read"),
    ):
        with pytest.raises(InputError, match=message):
            predict(checkpoint, tmp_path, data=data)


def test_a_page_of_ones_in_the_checkpoint_is_an_error(run, data, tmp_path):
    (file,) = shutil.copytree(run / "checkpoints" / "step-6", tmp_path / "step").glob("*.distcp")
    with file.open("r+b") as content:
        content.seek(file.stat().st_size // 2)
        content.write(b"\xff" * 4096)
    with pytest.raises(InputError, match=r"\.distcp cannot be read: .* is damaged"):
        predict(file.parent, tmp_path, data=data)


def test_a_signal_leaves_no_partial_file(run, data, tmp_path, monkeypatch):
    monkeypatch.setattr(scorer, "_logits", signalling(scorer._logits, 2, signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        predict(run, tmp_path, data=data, batch_size=100)
    assert not list(tmp_path.iterdir())
