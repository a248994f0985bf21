"""How a checkpoint recognizes its data, wherever that has moved."""

import hashlib

import numpy as np

# The data is recognized by its length and this many evenly spaced rows.
_SAMPLE_ROWS = 1000


class Fingerprint:
    """Takes rows block by block. Its text is what a checkpoint records."""

    def __init__(self, expected_rows: int) -> None:
        self._stride, self._hash, self.rows = -(-expected_rows // _SAMPLE_ROWS), hashlib.sha256(), 0

    @classmethod
    def of(cls, rows: np.ndarray) -> str:
        fingerprint = cls(len(rows))
        fingerprint.add(rows)
        return str(fingerprint)

    @staticmethod
    def rows_in(text: str) -> int:
        return int(text.split()[0])

    def add(self, rows: np.ndarray) -> None:
        sample = np.array(rows[-self.rows % self._stride :: self._stride])
        # Where a table's row finds its ids depends on the block that it is in.
        if "start" in (rows.dtype.names or ()):
            sample["start"] = 0
        self._hash.update(sample.tobytes())
        self.rows += len(rows)

    def __str__(self) -> str:
        return f"{self.rows} rows with fingerprint {self._hash.hexdigest()[:16]}"
