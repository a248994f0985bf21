"""`flowtt compare`."""

import contextlib
import io
import json
import re
import shutil
import signal
from unittest import mock

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from flowtt_torchrec import compress
from flowtt_torchrec.dlrm import steps
from flowtt_torchrec.dlrm.compare.advice import advise
from flowtt_torchrec.dlrm.compare.candidates import Kind, choose_candidates
from flowtt_torchrec.dlrm.options import Options
from flowtt_torchrec.modules.config import table_bytes
from tests.communities import communities, write_log
from tests.data.avazu import write_avazu
from tests.dlrm.doomed_job import signalling, signalling_at_step
from tests.dlrm.runs import FLOWTT, flowtt, job
from tests.processes import ROOT

ROWS = {"site_id": 1000, "device_id": 60_000, "device_ip": 60_000}
FLAGS = ["--dataset", "table", "--label", "click", "--sparse", ",".join(ROWS), "--ratios", 12, "--seeds", 1]
FLAGS += ["--num-embeddings-per-feature", "1000,60000,60000", "--lr-warmup-steps", 3, "--over-arch-layer-sizes", "32,1"]


def compare(output, *flags):
    """What it printed, and compare.json."""
    with contextlib.redirect_stdout(printed := io.StringIO()):
        flowtt("compare", "--output", output, *flags)
    return printed.getvalue(), json.loads((output / "compare.json").read_text())


def bytes_of_the_call(printed, table_rows, dim):
    """Of the tables that the last line of `printed` makes."""
    tables = [EmbeddingBagConfig(rows, dim, name) for name, rows in table_rows.items()]
    names = {"compress": compress, "model": EmbeddingBagCollection(tables, device=torch.device("meta"))}
    exec(printed.splitlines()[-1], names)
    return sum(map(table_bytes, names["model"].embedding_bag_configs()))


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return [*FLAGS, "--data", write_avazu(tmp_path_factory.mktemp("data") / "train.gz", 8000)]


@pytest.fixture(scope="module")
def finished(tmp_path_factory, flags):
    output = tmp_path_factory.mktemp("compare")
    return output, *compare(output, *flags)


def test_it_shows_that_only_the_large_tables_matter_and_ends_with_a_call_that_gives_its_choice(finished):
    output, printed, results = finished
    aucs = {name.split("-")[0]: run["auc"] for name, run in results["runs"].items()}
    assert min(aucs["dense"], aucs["tt"], aucs["hashed"]) > 0.65 > 0.56 > aucs["none"]
    sizes = {name.split("-")[0]: run["bytes"] for name, run in results["runs"].items()}
    assert 0.99 * sizes["tt"] < sizes["hashed"] <= sizes["tt"]
    assert sizes["narrow"] == 4 * (1000 * 16 + 2 * (60_000 + 16)) <= sizes["tt"]
    assert "Large: device_id, device_ip" in printed and "The large tables are worth" in printed
    chosen = results["runs"][results["recommendation"]["candidate"] + "-seed0"]
    assert bytes_of_the_call(printed, ROWS, 16) == chosen["bytes"] <= 121_000 * 64 / 12
    assert (output / "compare.png").read_bytes().startswith(b"\x89PNG")
    assert not list(output.rglob("*.distcp"))


def test_it_resumes_inside_a_run_and_repeats_none(finished, flags, tmp_path):
    expected = finished[2]["runs"]
    output = shutil.copytree(finished[0], tmp_path / "copy")
    fewer = {name: run for name, run in expected.items() if name != "dense-seed0"}
    (output / "compare.json").write_text(json.dumps(finished[2] | {"runs": fewer}))
    with (
        mock.patch.object(steps, "rate_factor", signalling_at_step(9, signal.SIGTERM)),
        pytest.raises(SystemExit, match="143"),
    ):
        compare(output, *flags)
    assert "recommendation" not in json.loads((output / "compare.json").read_text())
    with mock.patch.object(steps, "rate_factor", wraps=steps.rate_factor) as rates:
        printed, results = compare(output, *flags)
    assert min(call.args[1] for call in rates.call_args_list) > 8 and printed.count("from an earlier run") == 4
    assert results["runs"]["dense-seed0"]["logloss"] == pytest.approx(expected["dense-seed0"]["logloss"], abs=1e-5)
    with pytest.raises(SystemExit, match=r"holds another comparison.*--epochs was 1 and is now 2"):
        compare(output, *flags, "--epochs", 2)


def test_a_training_run_under_its_output_is_left_alone(flags, tmp_path):
    run = tmp_path / "runs" / "dense-seed0"
    run.mkdir(parents=True)
    shutil.copytree(ROOT / "tests/released/92f4351/table/checkpoints", run / "checkpoints")
    for _ in range(2):
        with pytest.raises(SystemExit, match="dense-seed0 holds a checkpoint that is not this comparison's"):
            compare(tmp_path, *flags)
    assert (run / "checkpoints" / "step-5" / ".metadata").exists()


def test_a_signal_after_a_runs_last_batch_stops_the_comparison(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(steps.Scores, "of", signalling(steps.Scores.of, 1, signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        compare(tmp_path, *flags)
    assert [path.parts[-4] for path in tmp_path.rglob(".metadata")] == ["dense-seed0"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="limits the host's memory")
def test_two_ranks_go_on_where_dense_does_not_fit_and_a_ratio_cannot_be_met(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    more = ["--num-embeddings-per-feature", "1000,60000,100000000", "--ratios", "10000,1e8"]
    result = job(2, FLOWTT, "compare", "--output", tmp_path, *flags, *more, "--limit-train-batches", 2)
    assert "Dense: left out: the tables do not fit" in result.stdout, result.stderr
    assert "TT, 1e+08x: left out: the tables cannot fit" in result.stdout
    assert "Narrower, 10000x: left out: one column of 16 takes more" in result.stdout
    assert result.stdout.endswith("model = compress(model, ratio=10000, min_rows=50000)\n")


def test_a_log_of_users_and_items_is_compared_too(tmp_path):
    log = write_log(tmp_path / "log.csv", *communities(count=64)[:2])
    flags = ["--dataset", "amazon", "--data", log, "--ratios", 5, "--seeds", 1, "--global-batch-size", 1024]
    printed, results = compare(tmp_path, *flags, "--epochs", 1)
    dense, without, *compressed = results["runs"].values()
    assert without["auc"] == pytest.approx(0.5) and without["bytes"] == 2 * 32 * 4
    assert len(compressed) == 3 and all(5 * run["bytes"] <= dense["bytes"] for run in compressed)
    assert compressed[0]["auc"] > 0.7 and compressed[1]["auc"] > 0.7
    assert min(dense["recall@20"], compressed[0]["recall@20"]) > 3 * without["recall@20"]
    assert "Recall@20" in printed and "order_from_interactions" in printed
    assert bytes_of_the_call(printed, {"user": 1280, "item": 1024}, 32) == compressed[0]["bytes"]


def candidates_for(table_rows, ratios, given=(), **flags):
    tables = [EmbeddingBagConfig(rows, 16, f"t{place}") for place, rows in enumerate(table_rows)]
    return choose_candidates(Options(embedding="dense", **flags), tables, ratios, None, given)


@pytest.mark.parametrize(
    ("aucs", "call", "reason"),
    [
        # Dense, no large tables, then TT and hashing at 20x and at 100x.
        ((0.8, 0.7, 0.8, 0.7, 0.7992, 0.7), "ratio=100, min", "loses at most 0.001"),
        ((0.8, 0.7, 0.7995, 0.7, 0.7987, 0.8), "ratio=20, min", "loses at most 0.001 of AUC to dense tables.$"),
        ((0.8, 0.7, 0.75, 0.74, 0.71, 0.72), "ratio=20, min", "Keep the tables dense.*loses 0.0500. It keeps 50%"),
        ((0.8, 0.7, 0.75, 0.76, 0.71, 0.72), "ratio=20, min", "Hashing, 20x scores 0.0100 more than TT"),
        ((0.8, 0.8, 0.8, 0.8, 0.8, 0.7), "ratio=100, min", "cannot show what compression costs"),
        ((None, 0.7, 0.8, 0.7, 0.7995, 0.7), "ratio=100, min", "Dense tables did not fit"),
    ],
)
def test_the_advice_is_the_highest_ratio_that_keeps_up_and_says_what_it_cannot_know(aucs, call, reason):
    candidates = [each for each in candidates_for([10**7, 100], [100, 20]) if not each.obstacle]
    for candidate, auc in zip(candidates, aucs, strict=True):
        size = candidate.planned_bytes or 1000
        candidate.runs = [{"auc": auc + shift, "bytes": size} for shift in (-1e-4, 1e-4) if auc]
    advice = advise(candidates, 0.001)
    assert call in advice.call and re.search(reason, " ".join(advice.reasons))


def test_each_ratio_has_a_floor_that_drops_the_tables_that_it_compresses():
    candidates = candidates_for([10**6, 20_000, 3000], [10, 100])
    compressed = [each for each in candidates if each.kind == Kind.tt]
    assert [each.options.min_rows for each in compressed] == [50_000, 20_000]
    for each in compressed:
        assert each.floor in candidates
        assert {other.options.min_rows for other in (each.floor, *each.rivals)} == {each.options.min_rows}


def test_a_ratio_that_would_compress_nothing_is_not_tried():
    candidates = candidates_for([1000, 100], [1.0001, 100], ["min_rows"])
    assert [each.kind for each in candidates if not each.obstacle] == [Kind.dense]


@pytest.mark.parametrize("flags", [{}, {"dataset": "amazon"}])
def test_the_call_has_every_digit_of_its_size(flags):
    (choice,) = (each for each in candidates_for([10**9, 100], [100 / 3], **flags) if each.kind == Kind.tt)
    choice.runs = [{"auc": 0.8, "bytes": choice.planned_bytes}]
    call = advise([choice], 0.001).call
    assert bytes_of_the_call(call, {"a": 10**9, "b": 100}, 16) == choice.planned_bytes
