"""Compiles the CUDA sources with g++, through a disk cache. What all of them share is compiled once."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

from flowtt_torchrec.ops.cuda.compiler import SOURCES, cache_directory, source_files

HERE = Path(__file__).parent
# The headers that stand in for those of csrc/ and for CUDA itself, and the one of csrc/ that they include.
HEADERS = {
    "cuda.h": HERE / "cuda.h",
    "common/hardware.cuh": HERE / "hardware.cuh",
    "common/tensor_cores.cuh": HERE / "tensor_cores.cuh",
    "common/types.cuh": SOURCES / "common/types.cuh",
}
COMPILER = ["g++", "-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fno-gnu-unique", "-I."]
COMPILER += ["-fcf-protection=none", "-pipe"]
# A quarter of the compiler's time would go into tables for exceptions, and into collecting its own garbage.
COMPILER += ["-fno-exceptions", "-fno-asynchronous-unwind-tables", "--param=ggc-min-heapsize=1000000"]
if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
    COMPILER.append("-mavx2")
SANITIZER = []
# Python itself must have been started with the sanitizer's library for such code to load.
if "libasan" in os.environ.get("LD_PRELOAD", ""):
    SANITIZER = ["-g1", "-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0"]
# Compiling a kernel takes longer than running it.
KERNEL_COMPILER = [*COMPILER, *SANITIZER, "-Og"]


@functools.cache
def library(source, constants):
    """The kernels of `source`, each as a function `launch_NAME`."""
    files = source_files(source)
    names = re.findall(r"^KERNEL\(.*\)\s+(\w+)\(", b"".join(files.values()).decode(), re.MULTILINE)
    exports = "".join(f"EXPORT_KERNEL({name})\n" for name in names)
    files = {name: text for name, text in files.items() if name not in HEADERS}
    files["main.cpp"] = f'#include "{source.name}"\n{exports}'.encode()
    common = stand_ins()
    command = [*KERNEL_COMPILER, *(f"-D{name}={value}" for name, value in constants)]
    command += [f"-I{common}", "-include", f"{common}/prelude.h", "-shared"]
    command += ["main.cpp", f"{common}/threads.o", f"{common}/tensor_cores.o", "-o", "main.so"]
    return ctypes.CDLL(str(built(source.stem, files, [command]) / "main.so"))


@functools.cache
def stand_ins():
    """A folder with the stand-ins' headers, their precompiled form and their object files."""
    files = {name: path.read_bytes() for name, path in HEADERS.items()}
    files |= {path.name: path.read_bytes() for path in sorted(HERE.glob("*.cpp"))}
    files["prelude.h"] = b'#include "common/tensor_cores.cuh"\n'
    commands = [
        [*KERNEL_COMPILER, "-x", "c++-header", "prelude.h"],
        # The sanitizer cannot follow a switch of stacks.
        [*COMPILER, "-O2", "-c", "threads.cpp"],
        [*COMPILER, *SANITIZER, "-O3", "-c", "tensor_cores.cpp"],
    ]
    return built("stand-ins", files, commands)


def built(name, files, commands):
    """A folder of the cache in which `commands` have run on `files`."""
    key = hashlib.sha256(repr((sorted(files.items()), commands)).encode()).hexdigest()
    cached = cache_directory().absolute() / f"emulated-{name}-{key[:32]}"
    cached.parent.mkdir(parents=True, exist_ok=True)
    # The ranks of a job all ask for a library at the same moment. One compiles it, and the others wait.
    with FileLock(cached.with_suffix(".lock")):
        if not cached.exists():
            build(files, commands, cached)
    return cached


def build(files, commands, target):
    # The compiler is far slower under the sanitizer's malloc.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    with tempfile.TemporaryDirectory(dir=target.parent) as temporary:
        folder = Path(temporary, "build")
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)
        for command in commands:
            subprocess.run(command, cwd=folder, env=environment, check=True)
        folder.rename(target)
