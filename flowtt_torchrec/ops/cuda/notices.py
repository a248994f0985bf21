"""Lets the host learn a count from the device if that is already known, without ever waiting for it."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Far more than can be under way at once. A notice whose place has been taken again simply stays unknown.
PLACES = 1024


class Notice(NamedTuple):
    """A kernel writes `serial` above a count of 32 bits to `address`, in host memory."""

    address: int
    serial: int
    board: np.ndarray

    def read(self) -> int | None:
        """The count, or None if the kernel has not run yet."""
        serial, count = divmod(self.board.item(self.serial % PLACES), 2**32)
        return count if serial == self.serial else None


class NoticeBoard:
    def __init__(self, pin: Callable[[Tensor], Tensor]) -> None:
        self._memory = pin(torch.zeros(PLACES, dtype=torch.int64, device="cpu"))
        self._board = self._memory.numpy()
        self._serials = itertools.count()

    def new_notice(self) -> Notice:
        # A serial fits 31 bits, and is never the 0 that the board starts with.
        serial = next(self._serials) % (2**31 - 1) + 1
        return Notice(self._memory.data_ptr() + 8 * (serial % PLACES), serial, self._board)
