"""Counts the different ids of a column in fixed memory."""

import math

import numpy as np


class Census:
    """Estimates how many different ids a column has, to about 3%, in a kilobyte. This is HyperLogLog."""

    BUCKETS, BITS = 1024, 50

    def __init__(self, saved: str = "") -> None:
        self._zeros = np.frombuffer(bytes.fromhex(saved) or bytes(self.BUCKETS), np.uint8).copy()

    def add(self, hashes: np.ndarray) -> None:
        lengths = np.frexp((hashes >> np.uint64(64 - self.BITS)).astype(np.float64))[1]
        np.maximum.at(self._zeros, hashes.view("<i8") % self.BUCKETS, (self.BITS + 1 - lengths).astype(np.uint8))

    def __str__(self) -> str:
        return self._zeros.tobytes().hex()

    def estimate(self) -> int:
        many = 0.7205 * self.BUCKETS**2 / np.exp2(-self._zeros.astype(np.float64)).sum()
        empty = int((self._zeros == 0).sum())
        return round(self.BUCKETS * math.log(self.BUCKETS / empty) if many < 2.5 * self.BUCKETS and empty else many)
