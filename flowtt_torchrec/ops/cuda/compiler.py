"""Compiles the sources in csrc/ with NVRTC, through a disk cache."""

import contextlib
import hashlib
import os
import re
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the sources inside the package; a checkout, beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
# A cache entry is the compiled code, then its SHA-256.
_CHECKSUM_BYTES = 32
# Its `wgmma` instructions need a target of their own, whose code runs on no other GPU.
_HOPPER = 90


def cache_directory() -> Path:
    if chosen := os.environ.get("FLOWTT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flowtt_torchrec"


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a `cuda.bindings` call, which returns a status first."""
    status, *values = result
    if status:
        raise RuntimeError(f"a CUDA call failed with {status.name}")
    return values[0] if len(values) == 1 else values


def nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    return "{}.{}".format(*checked(nvrtc.nvrtcVersion()))


def nearest_target(architecture: int) -> str:
    """What to compile for, so that the result runs on a GPU of `architecture`, even one newer than NVRTC.

    Machine code runs on later GPUs of its major version. PTX runs on any later one, after the driver has compiled it.
    """
    from cuda.bindings import nvrtc

    known = max(
        (each for each in checked(nvrtc.nvrtcGetSupportedArchs()) if each <= architecture), default=architecture
    )
    if known == architecture == _HOPPER:
        return "sm_90a"
    return f"sm_{known}" if known // 10 == architecture // 10 else f"compute_{known}"


def source_files(source: Path) -> dict[str, bytes]:
    """`source` by its name, and all files that it includes by their paths within csrc/."""
    files = {source.name: source.read_bytes()}
    unread = [files[source.name]]
    while unread:
        for name in re.findall(r'^#include "(.+)"', unread.pop().decode(), re.MULTILINE):
            if name not in files:
                files[name] = (SOURCES / name).read_bytes()
                unread.append(files[name])
    return files


def compile_cubin(source: Path, constants: Mapping[str, int], architecture: int) -> bytes:
    """Machine code for `source`, in which each of `constants` is a macro."""
    headers = source_files(source)
    options = ["-std=c++17", "-default-device", "-lineinfo", f"-arch={nearest_target(architecture)}"]
    options += [f"-D{name}={value}" for name, value in constants.items()]
    key = hashlib.sha256(repr((source.name, headers, options, nvrtc_version())).encode()).hexdigest()
    cached = cache_directory() / f"{source.stem}-{key[:32]}.cubin"
    with contextlib.suppress(OSError):
        entry = cached.read_bytes()
        if entry == _with_checksum(cubin := entry[:-_CHECKSUM_BYTES]):
            return cubin
    cubin = _run_nvrtc(source.name, headers, options)
    try:
        _store(cached, _with_checksum(cubin))
    except OSError as error:
        warnings.warn(f"compiled kernels are not cached ({error}); set FLOWTT_CACHE_DIR", RuntimeWarning, stacklevel=2)
    return cubin


def _with_checksum(cubin: bytes) -> bytes:
    return cubin + hashlib.sha256(cubin).digest()


def _store(path: Path, entry: bytes) -> None:
    """All ranks compile at once, so a file appears only when it is whole. Users may share a cache, so all may read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(entry)
        partial.chmod(0o644)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _run_nvrtc(name: str, files: dict[str, bytes], options: list[str]) -> bytes:
    from cuda.bindings import nvrtc

    headers = {other.encode(): text for other, text in files.items() if other != name}
    program = checked(
        nvrtc.nvrtcCreateProgram(files[name], name.encode(), len(headers), list(headers.values()), list(headers))
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC could not compile {name} with {' '.join(options)}:\n{log.decode()}")
        is_ptx = any(option.startswith("-arch=compute_") for option in options)
        size, get = (
            (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX) if is_ptx else (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        )
        code = bytearray(checked(size(program)))
        checked(get(program, code))
        return bytes(code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
