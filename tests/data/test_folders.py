"""Every kind of data may be a folder, with partitions, and may take its columns' names from `--columns`."""

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest

from flowtt_torchrec.data.interactions.reader import read_interactions
from flowtt_torchrec.data.prepare import prepare, prepare_table
from flowtt_torchrec.data.sources import list_files
from flowtt_torchrec.data.table import Schema
from flowtt_torchrec.data.tabular import Reading
from flowtt_torchrec.errors import InputError, InputWarning
from tests.data.logs import HEADER, assert_rows_are_those_of_fields, fields, text
from tests.data.test_table import hashed


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def test_criteos_parquet_release_is_read_day_by_day(tmp_path):
    for number, day in enumerate(["2015-02-15", "2015-02-16"]):
        columns = {"label": pa.array([number, 1], pa.int32())}
        columns |= {f"integer_feature_{k}": pa.array([k, None], pa.int32()) for k in range(1, 14)}
        columns |= {f"categorical_feature_{k}": pa.array(["62770d79", None]) for k in range(1, 27)}
        folder = tmp_path / "release" / "data" / f"day={day}"
        folder.mkdir(parents=True)
        pyarrow.parquet.write_table(pa.table(columns), folder / "part-00000.snappy.parquet")
    write(tmp_path / "release", {"README.md": "About", ".gitattributes": "*", ".cache/a": "b"})
    rows = prepare(tmp_path / "release", tmp_path / "all")
    assert rows["label"].tolist() == [0, 1, 1, 1]
    assert rows["sparse"][:, 25].tolist() == [0x62770D79, 0] * 2
    assert rows["dense"][0].tolist() == list(range(1, 14))
    assert len(prepare(folder, tmp_path / "one")) == 2


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_partition_is_a_column_of_tables_and_of_logs(tmp_path, form):
    table = pa.table({"y": [1, 0, 1], "user": ["a", "b", "c"], "item": ["007", "x/y z", None]})
    data = tmp_path / "item=outside [1]"
    pyarrow.dataset.write_dataset(table, data, format=form, partitioning=["item"], partitioning_flavor="hive")
    missing = next(data.glob("*HIVE_DEFAULT*"))
    prepared = prepare_table(data, Schema("y", (), ("user", "item"), ""), tmp_path / "rows")
    assert prepared.hashes.tolist() == hashed(["a", "007", "c", "b", "x/y z"])
    with pytest.raises(InputError, match="the item must be"):
        read_interactions(data, "time=,click=")
    missing.rename(data / "_left_out")
    assert read_interactions(data, "time=,click=").item_names.to_pylist() == ["007", "x/y z"]


def test_a_log_that_spark_wrote_is_read(tmp_path):
    write(tmp_path, {"_SUCCESS": "", ".part-0.crc": "x", "part-0.csv": "", "part-1.csv": "a,x,2020-01-02\n"})
    times = pa.array([1_577_836_800_000], pa.timestamp("ms"))
    pyarrow.parquet.write_table(pa.table({"u": ["a"], "i": ["y"], "t": times}), tmp_path / "part-2.parquet")
    log = read_interactions(tmp_path, "user,item,time")
    assert (log.items.tolist(), log.times.tolist()) == ([0, 1], [1_577_923_200, 1_577_836_800])
    (tmp_path / "_SUCCESS").unlink()
    with pytest.raises(InputError, match=r"part-0\.csv: the file is empty"):
        read_interactions(tmp_path, "user,item,time")


def test_the_files_of_a_log_must_agree_on_their_columns(tmp_path):
    with pytest.raises(InputError, match=r"only one of .* has a click column"):
        read_interactions(write(tmp_path, {"0.csv": "user,item\na,b\n", "1.csv": "user,item,click\na,c,0\n"}))


def test_subfolders_are_read_in_order_without_the_commands_own(tmp_path):
    names = ["a.csv", "day=2/b.csv", "day=10/2/a.csv", "day=10/11/a.csv"]
    write(tmp_path, {name: name for name in [*names, "run/.flowtt-owner", "run/metrics.json", "_old/a.csv"]})
    assert list_files(tmp_path) == [tmp_path / name for name in names]


def test_a_plain_subfolder_beside_data_files_is_neither_dropped_nor_mixed_in(tmp_path):
    with pytest.raises(InputError, match="both data files and the subfolder test"):
        list_files(write(tmp_path, {"a.csv": "a", "test/b.csv": "b"}))


def test_a_file_that_is_gone_or_that_is_there_twice_is_named(tmp_path):
    with pytest.warns(InputWarning, match="have the same content"):
        list_files(write(tmp_path, {"a.csv": "a", "anything.csv": "a"}))
    (tmp_path / "b.csv").symlink_to("absent")
    with pytest.raises(InputError, match=r"b\.csv: a link to a file that is not there"):
        list_files(tmp_path)


@pytest.mark.parametrize(
    ("content", "columns"),
    [("u\t1\nv\t0\n", "who,done"), ("who,done\nu,1\nv,0\n", "who,done"), ("a,done\nu,1\nv,0\n", "who=a")],
)
def test_a_table_takes_its_names_from_the_flag(tmp_path, content, columns):
    data = write(tmp_path, {"a.txt": content}) / "a.txt"
    table = prepare_table(data, Schema("done", (), ("who",), "|"), tmp_path / "rows", reading=Reading(columns))
    assert (table.rows["label"].tolist(), table.hashes.tolist()) == ([1, 0], hashed("uv"))


def test_criteo_takes_its_names_from_the_flag_and_other_names_convert_it_again(tmp_path):
    data = write(tmp_path, {"a.txt": text(row[::-1] for row in fields(4))}) / "a.txt"
    names = HEADER[::-1]
    assert_rows_are_those_of_fields(prepare(data, tmp_path / "rows", reading=Reading(",".join(names))), 4)
    swapped = Reading(",".join([names[1], names[0], *names[2:]]))
    assert prepare(data, tmp_path / "rows", reading=swapped)["sparse"][0, -1] == 0x0E123456


@pytest.mark.parametrize(("suffix", "codec"), [("GZ", "gzip"), ("bz2", "bz2"), ("zst", "zstd")])
def test_compressed_text_is_read_unless_it_is_cut_short(tmp_path, suffix, codec):
    path = tmp_path / f"day_0.{suffix}"
    with pa.output_stream(path, codec) as file:
        file.write(text(fields(4)).encode())
    assert_rows_are_those_of_fields(prepare(path, tmp_path / "rows"), 4)
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match="cut short"):
        prepare(path, tmp_path / "rows")


@pytest.mark.parametrize("line", ["1 3:1 57:1", "-1 0:3:1 1:57:0.5"])
def test_libsvm_and_libffm_are_named(tmp_path, line):
    data = write(tmp_path, {"a.txt": line + "\n"}) / "a.txt"
    with pytest.raises(InputError, match="libSVM or libFFM"):
        prepare(data, tmp_path / "rows")
