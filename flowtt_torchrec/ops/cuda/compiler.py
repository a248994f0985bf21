"""Compiles the sources in csrc/ with NVRTC, through a disk cache."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[2]
# A wheel holds the sources inside the package; a checkout, beside it.
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"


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


def compile_cubin(source: Path, constants: Mapping[str, int], architecture: int) -> bytes:
    """Machine code for `source`, in which each of `constants` is a macro."""
    headers = {path.name: path.read_bytes() for path in sorted([*SOURCES.glob("*.cu*"), *source.parent.glob("*.cu*")])}
    options = ["-std=c++17", "-default-device", "-lineinfo", f"-arch=sm_{architecture}"]
    options += [f"-D{name}={value}" for name, value in constants.items()]
    key = hashlib.sha256(repr((source.name, headers, options, nvrtc_version())).encode()).hexdigest()
    cached = cache_directory() / f"{source.stem}-{key[:32]}.cubin"
    if cached.is_file():
        return cached.read_bytes()
    cubin = _run_nvrtc(source.name, headers, options)
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        # All ranks compile at once, so a file appears only when it is whole.
        with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as file:
            file.write(cubin)
        os.replace(file.name, cached)
    except OSError as error:
        warnings.warn(f"compiled kernels are not cached ({error}); set FLOWTT_CACHE_DIR", RuntimeWarning, stacklevel=2)
    return cubin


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
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
