"""Streams Criteo rows from the `_dense`, `_sparse` and `_labels` arrays that TorchRec's `tsv_to_npys` writes."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from flowtt_torchrec.data.criteo import DENSE_NAMES, SPARSE_NAMES, Block, to_rows
from flowtt_torchrec.errors import InputError, warn

BLOCK_ROWS = _OFFSET_ROWS = 65_536
# TorchRec stores log(count - least + 2), with the least count of the file. In the Terabyte set that is -1.
LOG_OFFSET = 3
_WIDTHS = {"labels": 1, "dense": len(DENSE_NAMES), "sparse": len(SPARSE_NAMES)}


def triple(path: Path) -> list[Path]:
    """The labels, dense and sparse files, given any one of them."""
    match = re.fullmatch(r"(.*)(?:labels|dense|sparse)\.npy", path.name)
    if not match:
        raise InputError(f"{path}: an array's name must end in labels.npy, dense.npy or sparse.npy")
    paths = [path.with_name(f"{match[1]}{part}.npy") for part in _WIDTHS]
    for part, other in zip(_WIDTHS, paths, strict=True):
        if not other.is_file():
            raise InputError(f"{path}: its {part} file, {other.name}, is missing")
    return paths


def read_npy(path: Path, skip: int = 0, scoring: bool = False) -> Iterator[Block]:
    """Yield blocks of rows, each with the number of rows read so far, after the first `skip` rows."""
    widths = dict(zip(triple(path), _WIDTHS.values(), strict=True))
    labels_path, dense_path, _ = widths
    lengths = {file.name: len(_mapped(file, width)) for file, width in widths.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"{path}: the arrays differ in their numbers of rows: {lengths}")
    offset = _offset(dense_path)
    for start in range(skip, lengths[path.name], BLOCK_ROWS):
        # Mapped anew for each block, so that the pages already read are let go.
        labels, dense, sparse = (_mapped(file, width)[start : start + BLOCK_ROWS] for file, width in widths.items())
        has_labels = bool((labels != -1).any())
        if not has_labels and not scoring:
            raise InputError(f"{labels_path}: all -1, which TorchRec writes for a test set without labels")
        columns = [
            *(labels.T if has_labels else ()),
            *(_shifted_counts(dense, dense_path, start) - offset).T,
            *sparse.T,
        ]
        rows = to_rows(list(map(pa.array, columns)), partial(_locate, path, start), scoring)
        yield Block(rows, start + len(rows), has_labels)


def _mapped(path: Path, width: int) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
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
