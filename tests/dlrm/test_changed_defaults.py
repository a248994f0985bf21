"""Stored runs resume and predict as they were, though a new run would now get other tables."""

import csv
import json
import signal
from unittest import mock

import pytest

from flowtt_torchrec.commands.train import train as command
from flowtt_torchrec.data.interactions import sequences
from flowtt_torchrec.dlrm import options, steps
from flowtt_torchrec.modules import sizing
from flowtt_torchrec.tt import shape
from tests.communities import communities, write_log
from tests.data.avazu import write_avazu
from tests.dlrm.doomed_job import signalling_at_step
from tests.dlrm.runs import BRIEF, flowtt, train
from tests.dlrm.test_compare import compare

TABLE = ["--dataset", "table", "--label", "click", "--sparse", "site_id,device_id", "--over-arch-layer-sizes", "8,1"]
TABLE += ["--num-embeddings-per-feature", "1000,60000"]
LOG = ["--dataset", "amazon", "--min-rows", "1", "--tt-ratio", "4", "--global-batch-size", "512"]


def change_defaults(monkeypatch):
    """Other factors and groups, another split of the bytes, another id order, and other values of idle flags."""
    monkeypatch.setattr(shape, "_column_factors", lambda dim, depth: (*[1] * (depth - 2), 4, -(-dim // 4)))
    monkeypatch.setattr(options, "ORDERED_GROUP_SIZE", 8)
    monkeypatch.setattr(sizing, "ORDERED_CORE_SHARE", 0.5)
    learn = sequences.order_from_interactions
    monkeypatch.setattr(sequences, "order_from_interactions", lambda *given, **named: learn(*given, **named).flip(0))
    for name, value in ("history", 50), ("list_separator", ";"):
        change_flag_default(monkeypatch, name, value)


def change_flag_default(monkeypatch, name, value):
    signature = command.__signature__
    parameters = dict(signature.parameters)
    parameters[name] = parameters[name].replace(default=value)
    monkeypatch.setattr(command, "__signature__", signature.replace(parameters=list(parameters.values())))
    defaults = [value if each == name else default for each, default in vars(options.Options()).items()]
    monkeypatch.setattr(options.Options, name, value)
    monkeypatch.setattr(options.Options.__init__, "__defaults__", tuple(defaults))


def flags_for(kind, folder):
    if kind == "criteo":
        return BRIEF
    if kind == "table":
        return [*TABLE, "--tt-ratio", 20, "--hot-share", 0.5, "--data", write_avazu(folder / "train.gz", 1000)]
    return [*LOG, "--data", write_log(folder / "log.csv", *communities()[:2])]


@pytest.mark.parametrize("kind", ["criteo", "table", "amazon"])
def test_a_run_resumes_with_its_stored_tables(tmp_path, monkeypatch, kind):
    flags = flags_for(kind, tmp_path)
    tested = ["--limit-test-batches", 2]
    unbroken = train(tmp_path / "unbroken", *flags, "--epochs", 2, *tested)
    train(tmp_path / "run", *flags, "--epochs", 1)
    change_defaults(monkeypatch)
    assert train(tmp_path / "new", *flags, "--epochs", 1)["tables"] != unbroken["tables"]

    resumed = train(tmp_path / "run", "--epochs", 2, "--resume", "--cache", tmp_path / "empty", *tested)
    assert resumed["tables"] == unbroken["tables"]
    assert resumed["steps"] == unbroken["steps"]
    assert resumed["test_logloss"] == pytest.approx(unbroken["test_logloss"], abs=1e-5)


def test_a_run_resumes_where_a_new_one_would_not_meet_its_ratio(tmp_path, monkeypatch):
    flags = flags_for("amazon", tmp_path)
    first = train(tmp_path, *flags, "--epochs", 1)
    monkeypatch.setattr(sizing, "_last", lambda values, fits: None)
    with pytest.raises(SystemExit, match="cannot fit"):
        train(tmp_path / "new", *flags)
    assert train(tmp_path, *flags, "--epochs", 2, "--resume")["steps"] == 2 * first["steps"]


def test_a_resumed_run_still_refuses_another_log(tmp_path):
    train(tmp_path, *flags_for("amazon", tmp_path), "--epochs", 1)
    other = write_log(tmp_path / "other.csv", *communities(seed=1)[:2])
    with pytest.raises(SystemExit, match=r"cannot resume .* --data was"):
        train(tmp_path, "--resume", "--data", other)


@pytest.mark.parametrize("kind", ["table", "amazon"])
def test_a_run_predicts_the_same(tmp_path, monkeypatch, kind):
    flags = flags_for(kind, tmp_path)
    train(tmp_path / "run", *flags, "--epochs", 1)

    def scores(name):
        flowtt("predict", "--checkpoint", tmp_path / "run", "--data", flags[-1], "--output", tmp_path / name)
        with (tmp_path / name).open() as file:
            return [float(row["probability"]) for row in csv.DictReader(file)]

    before = scores("before.csv")
    change_defaults(monkeypatch)
    assert scores("after.csv") == before


def test_a_comparison_finishes_the_run_that_it_began_and_says_that_later_seeds_differ(tmp_path, monkeypatch):
    flags = [*TABLE, "--data", write_avazu(tmp_path / "train.gz", 1000), "--ratios", 20, "--hot-share", 0]
    output = tmp_path / "compare"
    name = "tt-20x-plain-from50000-seed0"
    results = compare(output, *flags, "--seeds", 1)[1]
    unbroken = results["runs"].pop(name)
    (output / "compare.json").write_text(json.dumps(results))
    interrupt = signalling_at_step(1, signal.SIGTERM)
    with mock.patch.object(steps, "rate_factor", interrupt), pytest.raises(SystemExit, match="143"):
        compare(output, *flags, "--seeds", 1)

    monkeypatch.setattr(shape, "_column_factors", lambda dim, depth: (1, 4, 4))
    printed, results = compare(output, *flags, "--seeds", 2)
    assert results["runs"][name]["bytes"] == unbroken["bytes"]
    assert results["runs"][name]["logloss"] == pytest.approx(unbroken["logloss"], abs=1e-5)
    assert "seed 1: its tables are not the size of the first seed's" in printed
    assert "the call now gives other tables" in printed
