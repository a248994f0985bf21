import shutil

import pytest
from typer.testing import CliRunner

from flowtt_torchrec.cli import app
from flowtt_torchrec.data import lines
from flowtt_torchrec.data.prepare import prepare
from flowtt_torchrec.errors import InputError
from tests.data.logs import assert_rows_are_those_of_fields, fields, text


@pytest.fixture
def run(tmp_path):
    def run(name, content, *flags):
        (tmp_path / name).write_text(content)
        arguments = ["prepare", "--data", str(tmp_path / name), "--output", str(tmp_path / "[red]out"), *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).output

    return run


def test_the_output_serves_as_data_after_a_move_and_without_its_source(run, tmp_path):
    output = run("a.tsv", text(fields(10)))
    assert output.startswith("10 rows")
    assert "[red]out" in output
    (tmp_path / "a.tsv").unlink()
    shutil.move(tmp_path / "[red]out", tmp_path / "moved")
    assert_rows_are_those_of_fields(prepare(tmp_path / "moved", tmp_path / "unused"), 10)
    assert not (tmp_path / "unused").exists()


def test_the_rows_of_another_file_are_kept_unless_overwrite_is_given(run, tmp_path):
    run("a.tsv", text(fields(10)))
    with pytest.raises(InputError, match=r"holds the rows of .*a\.tsv"):
        run("b.tsv", text(fields(3)))
    assert len(prepare(tmp_path / "[red]out", tmp_path)) == 10
    assert run("b.tsv", text(fields(3)), "--overwrite").startswith("3 rows")


def test_an_unfinished_or_shortened_output_is_not_trained_on(run, tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1100)
    with pytest.raises(InputError, match="line 11"):
        run("a.tsv", text(fields(10)) + "oops\n")
    with pytest.raises(InputError, match="stopped after 8 rows"):
        prepare(tmp_path / "[red]out", tmp_path)
    run("a.tsv", text(fields(10)))
    (tmp_path / "[red]out" / "rows.bin").write_bytes(bytes(500))
    with pytest.raises(InputError, match="cut short, at 3 of 10 rows"):
        prepare(tmp_path / "[red]out", tmp_path)


def test_the_users_own_files_are_never_replaced(run, tmp_path):
    (tmp_path / "[red]out").mkdir()
    for name in "rows.bin", "lock":
        (tmp_path / "[red]out" / name).write_text("theirs")
    with pytest.raises(InputError, match=r"rows\.bin was not written by flowtt"):
        run("a.tsv", text(fields(10)), "--overwrite")
    assert [(tmp_path / "[red]out" / name).read_text() for name in ("rows.bin", "lock")] == ["theirs"] * 2
