"""A run's copy of who took which item, which scoring needs.

It lies beside the checkpoints and not in them, so that a step folder can be shared without the log.
"""

import contextlib
from pathlib import Path

import numpy as np

from flowtt_torchrec.data.interactions.prepare import FILES, HISTORIES, Prepared
from flowtt_torchrec.errors import InputError


class Histories:
    def __init__(self, output: Path, is_claimed: bool) -> None:
        """`is_claimed` says that a run has begun to write the folder, which may have been cut short."""
        self._folder = output / HISTORIES
        self._is_claimed = is_claimed
        self._is_current = False

    def refuse_foreign(self) -> None:
        if self._is_claimed:
            return
        present = [name for name in FILES if (self._folder / name).exists()]
        if present and self._read() is None:
            raise InputError(
                f"{self._folder / present[0]} was not written by flowtt, and would be replaced: "
                "move it, or choose another --output"
            )

    def keep(self, log: Prepared) -> None:
        """Write `log`, unless the folder holds it already."""
        if self._is_current:
            return
        stored = self._read()
        if stored is None or not _are_equal(stored, log):
            self.remove()
            log.write(self._folder)
        self._is_claimed = True
        self._is_current = True

    def remove(self) -> None:
        """Whatever else has been put into the folder stays."""
        if not self._is_claimed and self._read() is None:
            return
        for name in FILES:
            (self._folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self._folder.rmdir()
        self._is_claimed = False
        self._is_current = False

    def _read(self) -> Prepared | None:
        with contextlib.suppress(InputError):
            return Prepared.read(self._folder)
        return None


def _are_equal(first: Prepared, second: Prepared) -> bool:
    if first.user_names != second.user_names or first.item_names != second.item_names:
        return False
    arrays = zip(vars(first.sequences).values(), vars(second.sequences).values(), strict=True)
    return all(np.array_equal(*pair) for pair in arrays)
