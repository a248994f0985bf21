"""Keeps track of where the cores are. Any of them may have been replaced or moved between two calls."""

import weakref
from collections.abc import Sequence

from torch import Tensor

from flowtt_torchrec.ops.cuda.runtime import Gpu, check_operand
from flowtt_torchrec.ops.layout import Layout
from flowtt_torchrec.tt.shape import NUM_CORES

# From this many cores on, going over them takes the host long enough to leave the GPU idle.
MANY_CORES = 512


class CoreAddresses:
    def __init__(self, gpu: Gpu, layout: Layout) -> None:
        self._gpu, self._layout = gpu, layout
        self._addresses: list[int] = []
        self._storages: list[weakref.ref[object]] = []
        self._freed: list[object] = []
        self._stayed = False

    @property
    def likely(self) -> list[int] | None:
        """Addresses that a kernel may read before `locate` has confirmed them: the last ones, if still allocated."""
        return self._addresses if self._stayed and not self._freed and len(self._addresses) >= MANY_CORES else None

    def locate(self, cores: Sequence[Tensor]) -> list[int]:
        """The cores' addresses; the same list for as long as they stay."""
        addresses = list(map(Tensor.data_ptr, cores))
        self._stayed = addresses == self._addresses and not self._freed
        if not self._stayed:
            for index, (core, shape) in enumerate(zip(cores, self._layout.core_shapes, strict=True)):
                what = f"table {self._layout.names[index // NUM_CORES]!r}: core {index % NUM_CORES}"
                check_operand(core, self._gpu, what)
                if core.shape != shape:
                    raise RuntimeError(f"{what} must have the shape {shape}, got {tuple(core.shape)}")
            self._addresses, self._freed = addresses, []
            self._storages = [weakref.ref(core.untyped_storage(), self._freed.append) for core in cores]
        return self._addresses
