"""Named buffers within one allocation, and kernel arguments that point to them."""

import ctypes
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor

from flowtt_torchrec.ops.cuda.tiling import round_up

ALIGNMENT = 256

Record = TypeVar("Record", bound=ctypes.Structure)


class Buffers:
    """Buffers of these sizes in bytes, one after another."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.offsets: dict[str, int] = {}
        self.size = 0
        for name, size in sizes.items():
            self.offsets[name] = self.size
            self.size += round_up(size, ALIGNMENT)


class Pointers:
    """Makes kernel arguments that point to `buffers`, and points them all at another allocation when asked.

    Making arguments takes the host longer than a launch does, so they are made once and serve call after call.
    """

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self.start = 0
        self._fields: list[tuple[Any, str, int]] = []

    def record(self, kind: type[Record], **buffer_of_field: str) -> Record:
        """A record in which each field points to the buffer of its own name, if there is one, or to the given one."""
        record = kind()
        for field, *_ in kind._fields_:
            name = buffer_of_field.get(field, field)
            if name in self.buffers.offsets:
                self._attach(record, field, self.buffers.offsets[name])
        return record

    def pointer(self, name: str, offset: int = 0) -> ctypes.c_uint64:
        """To the byte at `offset` of a buffer."""
        pointer = ctypes.c_uint64()
        self._attach(pointer, "value", self.buffers.offsets[name] + offset)
        return pointer

    def point_to(self, memory: Tensor) -> None:
        start = memory.data_ptr()
        if start == self.start:
            return
        self.start = start
        for argument, field, offset in self._fields:
            setattr(argument, field, start + offset)

    def _attach(self, argument: Any, field: str, offset: int) -> None:
        self._fields.append((argument, field, offset))
        setattr(argument, field, self.start + offset)
