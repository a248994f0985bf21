"""A `Gpu` that runs the CUDA sources on the CPU, through the product's own launch code."""

import contextlib
import ctypes
import itertools

import torch

from flowtt_torchrec.ops.cuda.compiler import SOURCES
from flowtt_torchrec.ops.cuda.notices import NoticeBoard
from flowtt_torchrec.ops.cuda.runtime import Gpu, Kernel, Launch, addresses_of
from tests.emulation.compiler import library

RESIDENT_BLOCKS = 2


class EmulatedGpu(Gpu):
    def __init__(self):
        self.device, self.processors = torch.device("cpu"), 1
        self.launched = []
        self._notices = NoticeBoard(self.pinned)
        self._captured_sources = {}

    def for_requests(self):
        return self

    def current_stream(self):
        return contextlib.nullcontext()

    def stream_handle(self):
        return 0

    def kernel(self, source, name, constants, threads, shared_bytes=0):
        function = getattr(library(SOURCES / source, tuple(constants.items())), f"launch_{name}")
        return Kernel(function, threads, shared_bytes, RESIDENT_BLOCKS)

    def launch(self, kernel, blocks, stream, *arguments):
        self.launched.append(kernel.function.__name__.removeprefix("launch_"))
        sizes = (ctypes.c_int * (len(arguments) + 1))(*map(ctypes.sizeof, arguments))
        kernel.function(blocks, kernel.threads, kernel.shared_bytes, addresses_of(arguments), sizes)

    def bind(self, kernel, blocks, *arguments):
        return lambda stream: self.launch(kernel, blocks, stream, *arguments)

    def clear(self, address, size, stream):
        ctypes.memset(address, 0, size)

    def graph(self, *chains):
        def replay(stream):
            for step in itertools.chain(*reversed(chains)):
                if isinstance(step, Launch):
                    self.launch(step.kernel, step.blocks, stream, *step.arguments)
                else:
                    self.clear(*step, stream)

        return replay

    def synchronize(self):
        pass

    def is_capturing(self):
        return False

    def pinned(self, tensor):
        return tensor

    def allocate(self, size):
        return torch.full((size,), 0xFF, dtype=torch.uint8)
