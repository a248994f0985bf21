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
from filelock import FileLock

from flowtt_torchrec.ops.cuda.compiler import SOURCES, cache_directory, source_files
from flowtt_torchrec.ops.cuda.notices import NoticeBoard
from flowtt_torchrec.ops.cuda.runtime import Gpu, Kernel, Launch, addresses_of

# Python itself must have been started with the sanitizer's library for this to load.
SANITIZE = "libasan" in os.environ.get("LD_PRELOAD", "")
HERE = Path(__file__).parent
# The headers that stand in for those of csrc/, and for CUDA itself.
STAND_INS = {
    "cuda.h": HERE / "cuda.h",
    "common/hardware.cuh": HERE / "hardware.cuh",
    "common/tensor_cores.cuh": HERE / "tensor_cores.cuh",
}
RESIDENT_BLOCKS = 2
# Compiling the kernels takes longer than running them, so they get -Og. Running them is mostly running the stand-ins.
PRELUDE = """
#pragma GCC push_options
#pragma GCC optimize("O2", "no-strict-aliasing")
#include "common/tensor_cores.cuh"
#pragma GCC pop_options
"""


@functools.cache
def library(source, constants):
    files = source_files(source)
    names = re.findall(r"^KERNEL\(.*\)\s+(\w+)\(", b"".join(files.values()).decode(), re.MULTILINE)
    exports = "".join(f"EXPORT_KERNEL({name})\n" for name in names)
    files["main.cpp"] = f'{PRELUDE}#include "{source.name}"\n{exports}'.encode()
    files |= {name: path.read_bytes() for name, path in STAND_INS.items()}
    flags = ["-std=c++20", "-Og", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-fcf-protection=none"]
    flags += ["-I.", "-fvisibility=hidden", "-pipe", *(f"-D{name}={value}" for name, value in constants)]
    # A quarter of the compiler's time would go into tables for exceptions, and into collecting its own garbage.
    flags += ["-fno-exceptions", "-fno-asynchronous-unwind-tables", "--param=ggc-min-heapsize=1000000"]
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        flags.append("-mavx2")
    if SANITIZE:
        flags += ["-g1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0"]
    key = hashlib.sha256(repr((sorted(files.items()), flags)).encode()).hexdigest()
    cached = cache_directory() / f"emulated-{source.stem}-{key[:32]}.so"
    cached.parent.mkdir(parents=True, exist_ok=True)
    # The ranks of a job all ask for a library at the same moment. One compiles it, and the others wait.
    with FileLock(cached.with_suffix(".lock")):
        if not cached.exists():
            build(files, flags, cached)
    return ctypes.CDLL(str(cached))


def build(files, flags, target):
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(text)
        # The compiler is far slower under the sanitizer's malloc.
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        subprocess.run(["g++", *flags, "main.cpp", "-o", "main.so"], cwd=folder, env=environment, check=True)
        shutil.move(Path(folder, "main.so"), target)


class EmulatedGpu(Gpu):
    def __init__(self):
        self.device, self.processors = torch.device("cpu"), 1
        self.launched = []
        self._notices = NoticeBoard(self.pinned)

    def for_requests(self):
        return self

    def current_stream(self):
        return contextlib.nullcontext()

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
