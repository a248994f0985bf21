"""Finds the files of a data set, and the partition that each belongs to."""

import filecmp
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset

from flowtt_torchrec.data.lines import COMPRESSIONS, reading
from flowtt_torchrec.data.parquet import SUFFIXES
from flowtt_torchrec.errors import InputError, warn

# Names that start so are no data, like Spark's _SUCCESS.
_IGNORED = (".", "_", "README", "LICENSE")
# A folder that holds one of these is the `--output` or the `--cache` of a command.
_OWN_MARKS = (".flowtt-lock", ".flowtt-owner")
_FORMAT_SUFFIXES = (*COMPRESSIONS, *SUFFIXES, ".snappy", ".csv", ".tsv", ".txt", ".json", ".jsonl")
_ARRAY_SUFFIXES = (".npy", ".npz")
_ARRAY_NAME = re.compile(r"(.*?)(labels\.npy|dense\.npy|sparse\.npy|sparse_multi_hot\.npz)")


def list_files(data: Path) -> list[Path]:
    """`data` itself, or the files in and below that folder, with numbers in order (day_2 before day_10).

    A triple of arrays is listed once, by its sparse file.
    """
    if data.is_file():
        return parts_of(data)[-1:]
    if not data.exists():
        raise InputError(f"{data}: no such file or folder")
    if not data.is_dir():
        raise InputError(f"{data}: not a regular file or a folder")
    found = _discovered(data)
    if not found:
        raise InputError(f"{data}: the folder holds no data files")
    if len(set(map(is_array, found))) > 1:
        other = next(path for path in found if not is_array(path))
        raise InputError(
            f"{data}: the folder holds both .npy arrays and other files, such as {other.name}, "
            "which may be the same rows twice"
        )
    files = sorted({parts_of(path)[-1] for path in found}, key=_natural_order)
    _check_depths(files, data)
    _check_copies(files, data)
    return files


def stamps(files: list[Path]) -> list[list[str | int]]:
    """The path, size and modification time of all that reading `files` opens, by which a change is noticed."""
    parts = [part for file in files for part in parts_of(file)]
    return [[str(part.resolve()), part.stat().st_size, part.stat().st_mtime_ns] for part in parts]


def is_array(path: Path) -> bool:
    return path.suffix in _ARRAY_SUFFIXES


def parts_of(path: Path) -> list[Path]:
    """Every file that reading `path` opens. For any array of a triple, they are its labels, dense and sparse files."""
    if not is_array(path):
        return [path]
    match = _ARRAY_NAME.fullmatch(path.name)
    if not match:
        raise InputError(
            f"{path}: an array's name must end in labels.npy, dense.npy, sparse.npy or sparse_multi_hot.npz"
        )
    parts = {part: path.with_name(f"{match[1]}{part}.npy") for part in ("labels", "dense", "sparse")}
    bags = path.with_name(f"{match[1]}sparse_multi_hot.npz")
    if path == bags or (bags.is_file() and not parts["sparse"].is_file()):
        parts["sparse"] = bags
    for part, file in parts.items():
        if not file.is_file():
            raise InputError(f"{path}: its {part} file, {file.name}, is missing")
    return list(parts.values())


def partition_of(path: Path, root: Path | None) -> dict[str, str | None]:
    """The columns that folders like `day=2015-02-15` between `root` and `path` stand for. Their values stay text."""
    if root is None or not root.is_dir():
        return {}
    relative = path.relative_to(root)
    names = dict.fromkeys(folder.partition("=")[0] for folder in relative.parent.parts if "=" in folder)
    if not names:
        return {}
    partitioning = pyarrow.dataset.HivePartitioning(pa.schema([(name, pa.string()) for name in names]))
    with reading(path):
        values = pyarrow.dataset.get_partition_keys(partitioning.parse(relative.as_posix()))
    return {name: values.get(name) for name in names}


def _discovered(data: Path) -> list[Path]:
    root = data.resolve()
    with reading(data):
        # With a schema, no file is opened, so the format plays no part.
        dataset = pyarrow.dataset.dataset(root, pa.schema([]), "csv", ignore_prefixes=list(_IGNORED))
    files = [data / Path(name).relative_to(root) for name in dataset.files]
    own = set()
    for path in data.rglob("*"):
        if path.name in _OWN_MARKS and path.parent != data:
            own.add(path.parent)
        # Pyarrow passes over a link whose target is gone.
        if not path.exists() and not any(part.startswith(_IGNORED) for part in path.relative_to(data).parts):
            raise InputError(f"{path}: a link to a file that is not there")
    files = [path for path in files if own.isdisjoint(path.parents)]
    # Spark writes an empty file for a part without rows. Anywhere else, an empty file is a failed export.
    if (data / "_SUCCESS").exists():
        files = [path for path in files if path.stat().st_size]
    return files


def _natural_order(path: Path) -> tuple[list[str], Path]:
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts], path


def _check_depths(files: list[Path], data: Path) -> None:
    """A subfolder beside data files, unless it is a partition, is more often a backup or a test set than more rows."""
    folders = {path.parent for path in files}
    for path in files:
        for folder in list(path.relative_to(data).parents)[:-1]:
            if "=" not in folder.name and data / folder.parent in folders:
                raise InputError(
                    f"{data / folder.parent} holds both data files and the subfolder {folder.name}. To leave that out, "
                    "start its name with _. To read both, move the files into a subfolder too"
                )


def _check_copies(files: list[Path], data: Path) -> None:
    """Refuse a file beside a link to it, or beside itself in another format. Equal content may be chance."""
    by_name: dict[Path, Path] = {}
    by_target: dict[Path, Path] = {}
    by_size: dict[tuple[Path, int], Path] = {}
    for path in files:
        bare = parts_of(path)[0]
        while bare.suffix.lower() in _FORMAT_SUFFIXES:
            bare = bare.with_suffix("")
        for other in by_name.setdefault(bare, path), by_target.setdefault(path.resolve(), path):
            if other != path:
                names = f"{other.relative_to(data)} and {path.relative_to(data)}"
                raise InputError(f"{data}: {names} look like the same rows twice; move one away")
        other = by_size.setdefault((path.parent, path.stat().st_size), path)
        if other != path and filecmp.cmp(other, path, shallow=False):
            warn(f"{other} and {path.name} have the same content, and both are read")
