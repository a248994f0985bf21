"""A `Gpu` that runs the CUDA sources on the CPU, through the product's own launch code."""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from flowtt_torchrec.ops.cuda.compiler import SOURCES, cache_directory
from flowtt_torchrec.ops.cuda.runtime import Gpu, Launch

H100_SHARED_BYTES = 228 * 1024
# Python itself must have been started with the sanitizer's library for this to load.
SANITIZE = "libasan" in os.environ.get("LD_PRELOAD", "")


@functools.cache
def library(source, constants):
    files = [*SOURCES.glob("*.cu*"), *source.parent.glob("*.cu*"), Path(__file__).with_name("hardware.cuh")]
    texts = {path.name: path.read_text() for path in files}
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-fcf-protection=none"]
    flags += ["-Wl,-Bsymbolic", *(f"-D{name}={value}" for name, value in constants)]
    if SANITIZE:
        flags += ["-g", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0"]
    key = hashlib.sha256(repr((source.name, sorted(texts.items()), flags)).encode()).hexdigest()
    cached = cache_directory() / f"emulated-{source.stem}-{key[:32]}.so"
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as folder:
            for name, text in texts.items():
                Path(folder, name).write_text(text)
            exports = "".join(f"EXPORT_KERNEL({name})\n" for name in kernel_names(source.name, texts))
            Path(folder, "main.cpp").write_text(f'#include "hardware.cuh"\n#include "{source.name}"\n{exports}')
            subprocess.run(["g++", *flags, "main.cpp", "-o", "main.so"], cwd=folder, check=True)
            shutil.move(Path(folder, "main.so"), cached)
    return ctypes.CDLL(str(cached))


def kernel_names(name, texts):
    own = re.findall(r"(\w+)\(\s*const __grid_constant__", texts[name])
    return set(own).union(*(kernel_names(other, texts) for other in re.findall(r'#include "(.*)"', texts[name])))


class EmulatedGpu(Gpu):
    def __init__(self, shared_bytes=H100_SHARED_BYTES):
        self.device, self.processors, self.shared_bytes = torch.device("cpu"), 1, shared_bytes
        self.launched = []

    def for_requests(self):
        return self

    def current_stream(self):
        return contextlib.nullcontext()

    def kernel(self, source, name, constants, shared_bytes=0):
        return name, getattr(library(SOURCES / source, tuple(constants.items())), f"launch_{name}"), shared_bytes

    def launch(self, kernel, blocks, threads, argument, stream):
        name, function, shared_bytes = kernel
        self.launched.append(name)
        function(blocks, threads, shared_bytes, ctypes.byref(argument), ctypes.c_size_t(ctypes.sizeof(argument)))

    def clear(self, address, size, stream):
        ctypes.memset(address, 0, size)

    def graph(self, *chains):
        def replay(stream):
            for step in itertools.chain(*reversed(chains)):
                (self.launch if isinstance(step, Launch) else self.clear)(*step, stream)

        return replay

    def synchronize(self):
        pass

    def pinned(self, tensor):
        return tensor

    def allocate(self, size):
        return torch.full((size,), 0xFF, dtype=torch.uint8)
