import gzip
import json
import tracemalloc
from concurrent.futures import Executor, Future

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flowtt_torchrec.data import lines, parquet, threads
from flowtt_torchrec.data.criteo_reader import read_criteo
from flowtt_torchrec.data.prepare import prepare
from flowtt_torchrec.errors import InputError
from tests.data.logs import HEADER, assert_rows_are_those_of_fields, fields, text


@pytest.fixture
def log(tmp_path):
    """A folder with 10 rows as gzipped text and 10 more as Parquet."""
    folder, rows = tmp_path / "log", fields(20)
    folder.mkdir()
    (folder / "0.gz").write_bytes(gzip.compress(text([HEADER, *rows[:10]]).encode()))
    pq.write_table(pa.table(dict(zip(HEADER, zip(*rows[10:], strict=True), strict=True))), folder / "1.parquet")
    return folder


@pytest.mark.parametrize("stop", [4, 10, 14, 20])
def test_an_interrupted_preparation_resumes_where_it_stopped(log, tmp_path, monkeypatch, stop):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 1200)
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 4)

    def interrupt(rows):
        if rows == stop:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(log, tmp_path / "prepared", interrupt)
    with (tmp_path / "prepared" / "rows.bin").open("ab") as file:
        file.write(b"half of the next block")
    seen = []
    assert_rows_are_those_of_fields(prepare(log, tmp_path / "prepared", seen.append), 20)
    assert seen == [rows for rows in (4, 8, 10, 14, 18, 20) if rows > stop]


def test_a_changed_file_is_read_again_and_the_old_rows_stay_valid(tmp_path):
    (tmp_path / "a.tsv").write_text(text(fields(9)))
    old = prepare(tmp_path / "a.tsv", tmp_path / "prepared")
    (tmp_path / "a.tsv").write_text(text(fields(3)))
    assert_rows_are_those_of_fields(prepare(tmp_path / "a.tsv", tmp_path / "prepared"), 3)
    assert_rows_are_those_of_fields(old, 9)


class ImmediateExecutor(Executor):
    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


@pytest.fixture
def full_read_ahead(monkeypatch):
    """A block is converted as soon as it is drawn. With real threads, the peak depends on how they take turns."""
    monkeypatch.setattr(threads, "ThreadPoolExecutor", lambda _: ImmediateExecutor())


@pytest.mark.usefixtures("full_read_ahead")
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 250_000)

    def peak(blocks):
        (tmp_path / "a.tsv").write_text(text(fields(1000)) * blocks)
        arrow_bytes = []
        tracemalloc.start()
        prepare(tmp_path / "a.tsv", tmp_path / "prepared", lambda rows: arrow_bytes.append(pa.total_allocated_bytes()))
        python_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return python_bytes + max(arrow_bytes)

    # The first call imports modules.
    peak(1)
    assert peak(10) * 1.5 > peak(200)


@pytest.mark.usefixtures("full_read_ahead")
def test_memory_does_not_grow_with_a_parquet_file(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 1000)
    group = pa.table(dict(zip(HEADER, zip(*fields(1000), strict=True), strict=True)))

    def peak(groups):
        path, before = tmp_path / "a.parquet", pa.total_allocated_bytes()
        pq.write_table(pa.concat_tables([group] * groups), path, 1000, use_dictionary=False, compression="none")
        return max(pa.total_allocated_bytes() for _ in read_criteo(path)) - before

    # Even the smaller file has more blocks than the threads hold at once.
    assert peak(8) * 1.5 > peak(80)


def test_a_prepared_folder_of_another_version_is_refused(log, tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        prepare(log, tmp_path)


def test_the_data_folder_is_never_written_to(log):
    with pytest.raises(InputError, match="is the data itself"):
        prepare(log, log)
    assert sorted(path.name for path in log.iterdir()) == ["0.gz", "1.parquet"]
