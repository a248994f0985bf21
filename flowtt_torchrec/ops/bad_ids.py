"""Reports of ids that lie outside their table."""

import warnings
from collections.abc import Callable

import torch

from flowtt_torchrec.ops.layout import Layout, PlacedFeature

ON_BAD_ID = ("warn", "raise")


def bad_id_message(layout: Layout, feature: PlacedFeature, value: int) -> str:
    rows = layout.shapes[feature.table].rows
    # A row shard sees a bad id only after TorchRec has turned it into another number.
    which = f"id {value}" if len(feature.rows) == rows else "an id"
    return f"table {layout.names[feature.table]!r}: {which} is out of range; valid ids are 0 to {rows - 1}"


class BadIdReports:
    """Host memory that kernels write to directly, so that reading it needs no synchronization.

    Entry 0 says that there is a report. Entry `1 + f` holds a bad id of feature `f`, plus 1 if it is not negative,
    so that 0 means none.
    """

    def __init__(self, layout: Layout, on_bad_id: str, pin: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._layout, self._on_bad_id = layout, on_bad_id
        self._tensor = pin(torch.zeros(1 + len(layout.features), dtype=torch.int64, device="cpu"))
        self._entries = self._tensor.numpy()
        self.address = self._tensor.data_ptr()

    def add(self, feature: int, value: int) -> None:
        """Report from the host, as a kernel would."""
        self._entries[1 + feature] = min(value + (value >= 0), 2**63 - 1)
        self._entries[0] = 1

    def poll(self) -> None:
        """Warn or raise for what the kernels have found since the last call."""
        if not self._entries[0]:
            return
        self._entries[0] = 0
        messages = []
        for index in self._entries[1:].nonzero()[0]:
            value, self._entries[1 + index] = int(self._entries[1 + index]), 0
            messages.append(bad_id_message(self._layout, self._layout.features[index], value - (value > 0)))
        if messages and self._on_bad_id == "raise":
            raise IndexError("; ".join(messages))
        for message in messages:
            warnings.warn(f"{message}. It contributed zeros.", RuntimeWarning, stacklevel=2)
