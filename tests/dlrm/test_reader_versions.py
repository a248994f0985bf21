"""Stored runs and prepared rows keep the ids that they were made with."""

import json
import shutil
from unittest import mock

import pytest

from flowtt_torchrec.data.prepare import prepare, prepare_table
from flowtt_torchrec.data.table import Schema
from flowtt_torchrec.data.tabular import Reading
from flowtt_torchrec.dlrm import trainer
from flowtt_torchrec.errors import InputError, InputWarning
from tests.communities import communities
from tests.data.logs import assert_rows_are_those_of_fields, fields, text
from tests.data.test_table import hashed
from tests.dlrm.predict.scoring import assert_reproduces
from tests.dlrm.runs import flowtt, train
from tests.processes import ROOT

SCHEMA = Schema("click", (), ("user",), "|")
TABLE = ["--dataset", "table", "--label", "click", "--sparse", "user"]
LATER_FIELDS = ("columns", "reader_version", "is_plain", "bag_sizes", "checksums")


@pytest.fixture
def clicks(tmp_path):
    """The versions disagree on all of its users."""
    rows = [f"{row % 2},{['NA', 'True', '31.00'][row % 3]}\n" for row in range(200)]
    (tmp_path / "clicks.csv").write_text("click,user\n" + "".join(rows))
    return tmp_path / "clicks.csv"


def train_as_released(output, *flags):
    """By version 1 of the reader, which recorded neither itself nor the layout that it chose."""
    settings_of = trainer.settings_of

    def unrecorded(*arguments):
        settings = settings_of(*arguments) | {"columns": None}
        del settings["reader_version"]
        return settings

    with mock.patch.object(trainer, "settings_of", unrecorded):
        return train(output, *flags, "--reader-version", 1)


def as_released(folder, format_version, **changes):
    manifest = json.loads((folder / "manifest.json").read_text()) | {"format_version": format_version} | changes
    (folder / "manifest.json").write_text(json.dumps({key: manifest[key] for key in manifest.keys() - LATER_FIELDS}))


def test_a_stored_run_on_a_table_scores_and_resumes_with_its_ids(clicks, tmp_path):
    run = tmp_path / "run"
    metrics = train_as_released(run, *TABLE, "--data", clicks)
    shutil.rmtree(run / "prepared")
    assert_reproduces(metrics, run, tmp_path, data=clicks)
    flowtt("prepare", *TABLE, "--data", clicks, "--output", tmp_path / "rows")
    with pytest.raises(InputError, match="prepare them again with --reader-version 1"):
        assert_reproduces(metrics, run, tmp_path, data=tmp_path / "rows")
    flowtt("prepare", *TABLE, "--data", clicks, "--output", tmp_path / "rows", "--overwrite", "--reader-version", 1)
    assert_reproduces(metrics, run, tmp_path, data=tmp_path / "rows")
    metrics = train(run, "--resume", "--epochs", 2)
    assert_reproduces(metrics, run, tmp_path, data=clicks)


def test_a_stored_run_takes_newly_prepared_rows_whose_values_are_plain(tmp_path):
    stored = shutil.copytree(ROOT / "tests" / "released" / "92f4351", tmp_path / "stored")
    columns = ["--dataset", "table", "--label", "click", "--dense", "price", "--sparse", "user,tags"]
    flowtt("prepare", *columns, "--data", stored / "clicks.csv", "--output", tmp_path / "rows")
    for name in "rows.bin", "hashes.bin":
        assert (tmp_path / "rows" / name).read_bytes() == (stored / "prepared" / name).read_bytes()
    metrics = json.loads((stored / "table" / "metrics.json").read_text())
    assert_reproduces(metrics, stored / "table", tmp_path, data=tmp_path / "rows")


def test_stored_rows_keep_their_ids_and_a_run_on_them_takes_their_version(clicks, tmp_path):
    rows = tmp_path / "rows"
    prepare_table(clicks, SCHEMA, rows, reading=Reading(version=1))
    as_released(rows, 2)
    with pytest.warns(InputWarning, match="keeps the rows of version 1"):
        assert prepare_table(clicks, SCHEMA, rows, overwrite=False).hashes[:2].tolist() == hashed(["NA", "True"])
    metrics = train(tmp_path / "run", "--dataset", "table", "--data", rows)
    assert_reproduces(metrics, tmp_path / "run", tmp_path, data=clicks)
    assert prepare_table(clicks, SCHEMA, rows).hashes[:2].tolist() == hashed(["true", "31"])


def test_rows_that_an_earlier_format_left_unfinished_are_begun_again(tmp_path):
    (tmp_path / "a.tsv").write_text("\n\n" + text(fields(10)))
    prepare(tmp_path / "a.tsv", tmp_path / "rows")
    as_released(tmp_path / "rows", 1, finished=False, files_done=0, rows=4, position=6)
    assert_rows_are_those_of_fields(prepare(tmp_path / "a.tsv", tmp_path / "rows", reading=Reading(version=1)), 10)


@pytest.mark.parametrize(("name", "is_released"), [("rows.bin", False), ("hashes.bin", False), ("hashes.bin", True)])
def test_damaged_prepared_rows_are_refused(clicks, tmp_path, name, is_released):
    prepare_table(clicks, SCHEMA, tmp_path / "rows")
    if is_released:
        as_released(tmp_path / "rows", 2)
    path = tmp_path / "rows" / name
    path.write_bytes(bytes(64) + path.read_bytes()[64:])
    with pytest.raises(SystemExit, match="damaged"):
        train(tmp_path / "run", "--dataset", "table", "--data", tmp_path / "rows")


def test_a_stored_run_on_a_log_without_a_header_needs_no_new_flag(tmp_path):
    users, items, _ = communities()
    rows = [f"i{item},{user or 'NA'},5.0,{time}\n" for time, (user, item) in enumerate(zip(users, items, strict=True))]
    log = tmp_path / "log.csv"
    log.write_text("".join(rows))
    run = tmp_path / "run"
    layout = ["--columns", "item,user,rating,timestamp"]
    metrics = train_as_released(run, "--dataset", "amazon", "--data", log, "--epochs", 1, *layout)
    shutil.rmtree(run / "prepared")
    assert_reproduces(metrics, run, tmp_path, data=log)
    assert train(run, "--resume", "--epochs", 2)["steps"] == 2 * metrics["steps"]
