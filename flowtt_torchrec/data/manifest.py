"""The `manifest.json` of a prepared folder, which says what its files hold and how much of them is valid."""

import dataclasses
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from flowtt_torchrec.data.criteo import row_type
from flowtt_torchrec.data.table import Schema
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.records import read_record, write_record

MANIFEST, ROWS, HASHES = "manifest.json", "rows.bin", "hashes.bin"
FORMAT_VERSION = 3
# Criteo's rows, and a table's. They lack the fields from `columns` on, whose defaults describe them.
_EARLIER_VERSIONS = (1, 2)
_HASH = np.dtype("<u8")
# A checksum covers all of a small file, and this many evenly spaced pieces of a large one, so opening stays quick.
_PIECES = 1024
_PIECE_BYTES = 2**16


@dataclasses.dataclass
class Manifest:
    # Path, size and modification time of each file.
    sources: list[list[str | int]]
    rows: int = 0
    files_done: int = 0
    # The rows of the next file that are done.
    position: int = 0
    finished: bool = False
    # The fields of a table's `Schema`, and for each sparse column its number of ids and its `Census`.
    table: dict[str, Any] | None = None
    ids: list[int] = dataclasses.field(default_factory=list)
    censuses: list[str] = dataclasses.field(default_factory=list)
    # How the files were read, and whether every version of the reader is sure to give the same rows.
    columns: str | None = None
    reader_version: int = 1
    is_plain: bool = False
    # For Criteo's rows, if they hold whole bags.
    bag_sizes: list[int] | None = None
    # Of each file, once the work is finished. None if the format has none.
    checksums: dict[str, int] | None = None

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            return cls(**read_record(folder / MANIFEST, *_EARLIER_VERSIONS, FORMAT_VERSION))
        except TypeError as error:
            raise InputError(f"{folder / MANIFEST}: not the manifest of prepared rows") from error

    def write(self, folder: Path) -> None:
        write_record(folder / MANIFEST, FORMAT_VERSION, vars(self))

    def finish(self, folder: Path) -> None:
        self.finished = True
        self.checksums = {name: self._checksum(folder, name) for name in self.arrays}
        self.write(folder)

    @property
    def schema(self) -> Schema | None:
        if self.table is None:
            return None
        table = self.table
        return Schema(table["label"], tuple(table["dense"]), tuple(table["sparse"]), table["separator"])

    @property
    def arrays(self) -> dict[str, tuple[np.dtype, int]]:
        """The type and the valid length of each file."""
        if self.schema is None:
            return {ROWS: (row_type(self.bag_sizes), self.rows)}
        return {ROWS: (self.schema.row, self.rows), HASHES: (_HASH, sum(self.ids))}

    def suits(self, reader_version: int) -> bool:
        """Whether that version of the reader would have given these rows."""
        return self.reader_version == reader_version or (self.finished and self.is_plain)

    def damage(self, folder: Path) -> str | None:
        """What is wrong with the folder's files, if anything."""
        for name, (kind, count) in self.arrays.items():
            path = folder / name
            stored = 0
            if path.exists():
                stored = path.stat().st_size // kind.itemsize
            if stored < count:
                return f"{path}: cut short, at {stored:,} of {count:,} {path.stem}"
            if self.checksums and self.checksums.get(name) != self._checksum(folder, name):
                return f"{path}: damaged, for its checksum has changed; prepare the data again"
        return None

    def _checksum(self, folder: Path, name: str) -> int:
        kind, count = self.arrays[name]
        size = count * kind.itemsize
        checksum = 0
        if size:
            with (folder / name).open("rb") as file:
                for start in range(0, size, max(_PIECE_BYTES, size // _PIECES)):
                    file.seek(start)
                    checksum = zlib.crc32(file.read(min(_PIECE_BYTES, size - start)), checksum)
        return checksum
