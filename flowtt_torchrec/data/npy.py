"""Streams Criteo rows from the arrays that TorchRec's `tsv_to_npys` writes, or from MLPerf's, which have bags."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from flowtt_torchrec.data.criteo import DENSE_NAMES, SPARSE_NAMES, Block, row_type
from flowtt_torchrec.data.criteo_values import to_rows
from flowtt_torchrec.data.multi_hot import Bags, open_bags
from flowtt_torchrec.data.sources import parts_of
from flowtt_torchrec.data.values import Clicks
from flowtt_torchrec.errors import InputError, warn

# A block has at most this many rows, and this many ids.
BLOCK_ROWS = 65_536
_BLOCK_IDS = 2**22
_OFFSET_ROWS = 65_536
# TorchRec stores log(count - least + 2), with the least count of the file. In the Terabyte set that is -1.
LOG_OFFSET = 3


def read_arrays(path: Path, skip: int = 0, scoring: bool = False) -> Iterator[Block]:
    """Yield the blocks after the first `skip` rows of the triple that `path` belongs to."""
    labels_path, dense_path, sparse_path = parts_of(path)
    with contextlib.ExitStack() as stack:
        bags = None
        block_rows = BLOCK_ROWS
        if sparse_path.suffix == ".npz":
            bags = stack.enter_context(open_bags(sparse_path))
            block_rows = min(BLOCK_ROWS, _BLOCK_IDS // sum(bags.sizes) + 1)
            bags.skip(skip)
        count = _count_rows(labels_path, dense_path, sparse_path, bags)
        has_labels = _has_labels(labels_path)
        if count and not has_labels and not scoring:
            raise InputError(f"{labels_path}: all -1, which TorchRec writes for a test set without labels")
        offset = _offset(dense_path)
        clicks = Clicks("label")
        for start in range(skip, count, block_rows):
            # Mapped anew for each block, so that the pages already read are let go.
            part = slice(start, start + block_rows)
            counts = _shifted_counts(_mapped(dense_path, len(DENSE_NAMES))[part], dense_path, start) - offset
            if bags is None:
                categories = _mapped(sparse_path, len(SPARSE_NAMES))[part]
            else:
                categories = np.zeros((len(counts), len(SPARSE_NAMES)), np.uint32)
            columns = [*counts.T, *categories.T]
            if has_labels:
                columns.insert(0, _mapped(labels_path, 1)[part, 0])
            locate = partial(_locate, path, start)
            rows = to_rows([_as_arrow(column) for column in columns], locate, scoring)
            rows["label"] = clicks.binary(rows["label"], locate)
            if bags is not None:
                rows = _with_bags(rows, bags)
            yield Block(rows, has_labels)


def _count_rows(labels_path: Path, dense_path: Path, sparse_path: Path, bags: Bags | None) -> int:
    lengths = {
        labels_path.name: len(_mapped(labels_path, 1)),
        dense_path.name: len(_mapped(dense_path, len(DENSE_NAMES))),
        sparse_path.name: bags.rows if bags else len(_mapped(sparse_path, len(SPARSE_NAMES))),
    }
    if len(set(lengths.values())) > 1:
        raise InputError(f"{labels_path}: the arrays differ in their numbers of rows: {lengths}")
    return lengths[labels_path.name]


def _has_labels(path: Path) -> bool:
    starts = range(0, len(_mapped(path, 1)), BLOCK_ROWS)
    return any((_mapped(path, 1)[start : start + BLOCK_ROWS] != -1).any() for start in starts)


def _as_arrow(column: np.ndarray) -> pa.Array:
    """Arrow takes only this machine's byte order."""
    return pa.array(column.astype(column.dtype.newbyteorder("="), copy=False))


def _with_bags(rows: np.ndarray, bags: Bags) -> np.ndarray:
    """`rows` with the next bags in place of their categories."""
    wide = np.empty(len(rows), row_type(bags.sizes))
    wide["label"] = rows["label"]
    wide["dense"] = rows["dense"]
    for name, ids in zip(SPARSE_NAMES, bags.read(len(rows)), strict=True):
        wide["sparse"][name] = ids
    return wide


def _mapped(path: Path, width: int) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, EOFError, ValueError) as error:
        raise InputError(f"{path}: not an array of numbers, or cut short: {error}") from error
    if array.shape == (array.size,) and width == 1:
        array = array.reshape(-1, 1)  # type: ignore[assignment]
    if array.shape[1:] != (width,) or array.dtype.kind not in "biuf":
        raise InputError(f"{path}: expected numbers of shape (rows, {width}), found {array.dtype} of {array.shape}")
    return array


def _offset(path: Path) -> int:
    """What was added to the counts. Most of Criteo's columns have zeros and nothing below, so they show it."""
    dense = _mapped(path, len(DENSE_NAMES))[:_OFFSET_ROWS]
    if dense.dtype.kind != "f" or not len(dense):
        return 0
    ((least, columns),) = Counter(_shifted_counts(dense, path, 0).min(axis=0).tolist()).most_common(1)
    is_clear = 2 * columns > len(DENSE_NAMES)
    offset = int(least) if is_clear else LOG_OFFSET
    if offset != LOG_OFFSET or not is_clear:
        reason = f"{columns} columns then have a least count of 0" if is_clear else "that holds if the least was -1"
        message = (
            f"{path} does not record what TorchRec added to its counts. It is read as log(count + {offset}): {reason}"
        )
        warn(message)
    return offset


def _shifted_counts(dense: np.ndarray, path: Path, start: int) -> np.ndarray:
    if dense.dtype.kind != "f":
        return dense.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        shifted = np.exp(dense, dtype=np.float64)
        whole = np.rint(shifted)
        wrong = ~(np.abs(shifted - whole) <= 1e-5 * whole) | (whole > 2**33)
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        raise InputError(
            f"{_locate(path, start, row)}: {DENSE_NAMES[column]} must be the logarithm of a whole number, "
            f"as TorchRec writes it, not {dense[row, column]}"
        )
    return whole


def _locate(path: Path, first: int, index: int) -> str:
    return f"{path}, row {first + index + 1}"
