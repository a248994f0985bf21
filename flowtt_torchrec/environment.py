"""Which torch, FBGEMM and TorchRec belong together, and whether the installed ones do.

Imports only the standard library at the top, since the set-up script reads it before anything is installed.
"""

import ctypes
import importlib.metadata
import importlib.util
import json
import re
import shlex
import sys
from pathlib import Path
from typing import NamedTuple


class Stack(NamedTuple):
    torch: str
    fbgemm: str
    torchrec: str


# The tested stacks, by torch release.
STACKS = {
    "2.11": Stack("2.11.0", "1.6.0", "1.6.1"),
    "2.13": Stack("2.13.0", "1.8.0", "1.8.0"),
    "2.14": Stack("2.14.1", "1.9.0", "1.9.2"),
}
# FBGEMM 1.n is built against torch 2.(n + 5), and does not load beside any other.
_TORCH_MINOR_AHEAD = 5


class Installation(NamedTuple):
    """What is installed. A version is None where the package is missing."""

    torch: str
    fbgemm: str | None
    fbgemm_variant: str | None
    torchrec: str | None
    # FBGEMM's CUDA build links against both the NVIDIA driver and a CUDA build of torch.
    can_load_cuda: bool

    @classmethod
    def find(cls) -> "Installation":
        import torch

        build = _fbgemm_build()
        return cls(
            torch=str(torch.__version__),
            fbgemm=build.get("version"),
            fbgemm_variant=build.get("variant"),
            torchrec=installed_version("torchrec"),
            can_load_cuda=torch.version.cuda is not None and has_nvidia_driver(),
        )

    def problem(self) -> str | None:
        """Why TorchRec cannot load, with the command that fixes it; None if nothing is known to be wrong."""
        torch_minor = _minor(self.torch, major=2)
        if torch_minor is None or "dev" in self.torch or "git" in self.torch:
            return None
        stack = STACKS.get(f"2.{torch_minor}")
        fbgemm_minor = torch_minor - _TORCH_MINOR_AHEAD
        fbgemm = stack.fbgemm if stack else f"1.{fbgemm_minor}.*"
        torchrec = stack.torchrec if stack else f"1.{fbgemm_minor}.*"

        if self.fbgemm is None:
            cause = "FBGEMM is not installed"
        elif _minor(self.fbgemm, major=1) not in (None, fbgemm_minor):
            cause = f"FBGEMM {self.fbgemm} was built for another torch than the installed {self.torch}"
        elif self.fbgemm_variant == "cuda" and not self.can_load_cuda:
            cause = f"FBGEMM {self.fbgemm} is a CUDA build, which needs an NVIDIA driver and a CUDA build of torch"
        else:
            return None
        return (
            f"{cause}. torch {self.torch} goes with FBGEMM {fbgemm} and TorchRec {torchrec}. To fix it, run:\n\n"
            f"    {install_command(fbgemm, torchrec, cuda=self.can_load_cuda)}\n"
        )


def install_command(fbgemm: str, torchrec: str, cuda: bool) -> str:
    """FBGEMM's two builds own the same files, so one overwrites the other only when forced."""
    packages = [f"{fbgemm_package(cuda)}=={fbgemm}", f"torchrec=={torchrec}"]
    return shlex.join([sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps", *packages])


def fbgemm_package(cuda: bool) -> str:
    return "fbgemm-gpu" if cuda else "fbgemm-gpu-cpu"


def check_environment() -> None:
    if problem := Installation.find().problem():
        raise ImportError(problem, name="fbgemm_gpu")


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _fbgemm_build() -> dict[str, str]:
    """Read the record beside FBGEMM's libraries: pip may list both builds, but the files are of one."""
    spec = importlib.util.find_spec("fbgemm_gpu")
    if spec is None or spec.origin is None:
        return {}
    record = Path(spec.origin).parent / "docs" / "target.default.json.py"
    if record.exists():
        return json.loads(record.read_text(encoding="utf-8"))
    version = installed_version("fbgemm-gpu") or installed_version("fbgemm-gpu-cpu")
    return {"version": version or "unknown", "variant": "unknown"}


def _minor(version: str, major: int) -> int | None:
    """The minor number of a release; None for nightly and source builds, whose owners know their versions."""
    match = re.match(rf"{major}\.(\d+)\.", version)
    return int(match[1]) if match and "+git" not in version else None
