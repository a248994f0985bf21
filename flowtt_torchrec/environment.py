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
# PyPI's FBGEMM links against this major version of CUDA. Builds for the others are on PyTorch's index.
_PYPI_CUDA_MAJOR = "13"


class InstallationError(ImportError):
    """The installed packages do not work together; the message has the command that fixes it."""


class Installation(NamedTuple):
    """What is installed. A version is None where the package is missing."""

    torch: str
    fbgemm: str | None
    fbgemm_variant: str | None
    torchrec: str | None
    # FBGEMM's CUDA build links against both the NVIDIA driver and a CUDA build of torch.
    can_load_cuda: bool
    # The CUDA release that torch was built for.
    cuda: str | None = None
    sees_gpu: bool = False

    @classmethod
    def find(cls) -> "Installation":
        import torch

        build = _fbgemm_build()
        can_load_cuda = torch.version.cuda is not None and has_nvidia_driver()
        return cls(
            torch=str(torch.__version__),
            fbgemm=build.get("version"),
            fbgemm_variant=build.get("variant"),
            torchrec=installed_version("torchrec"),
            can_load_cuda=can_load_cuda,
            cuda=torch.version.cuda,
            # Unlike `is_available`, this leaves the process able to fork.
            sees_gpu=can_load_cuda and torch.cuda.device_count() > 0,
        )

    @property
    def is_release(self) -> bool:
        """False for nightly and source builds of torch, whose owners know their versions."""
        return _minor(self.torch, major=2) is not None and "dev" not in self.torch and "git" not in self.torch

    def problem(self) -> str | None:
        """Why TorchRec cannot work, with the command that fixes it; None if nothing is known to be wrong."""
        if not self.is_release:
            return None
        if self.fbgemm is None:
            return self.with_fix("FBGEMM is not installed")
        if _minor(self.fbgemm, major=1) not in (None, self._fbgemm_minor):
            return self.with_fix(f"FBGEMM {self.fbgemm} was built for another torch than the installed {self.torch}")
        if self.fbgemm_variant == "cuda" and not self.can_load_cuda:
            return self.with_fix(
                f"FBGEMM {self.fbgemm} is a CUDA build, which needs an NVIDIA driver and a CUDA build of torch. "
                "If it is meant for a cluster's GPU nodes, run this on one of them"
            )
        if self.fbgemm_variant == "cpu" and self.sees_gpu:
            return self.with_fix(
                f"FBGEMM {self.fbgemm} is a CPU build, with which TorchRec cannot use this host's GPU. "
                'To stay on the CPU, set CUDA_VISIBLE_DEVICES=""'
            )
        return None

    def with_fix(self, cause: str) -> str:
        """`cause`, followed by the command that installs the FBGEMM and TorchRec for this torch and host."""
        stack = STACKS.get(f"2.{_minor(self.torch, major=2)}")
        fbgemm, torchrec = (stack.fbgemm, stack.torchrec) if stack else (f"1.{self._fbgemm_minor}.*",) * 2
        # FBGEMM's two builds own the same files, so one overwrites the other only when forced.
        pip = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps"]
        own, other = fbgemm_arguments(fbgemm, self.cuda, self.can_load_cuda), [f"torchrec=={torchrec}"]
        commands = [own, other] if len(own) > 1 else [own + other]
        return (
            f"{cause}. torch {self.torch} goes with FBGEMM {fbgemm} and TorchRec {torchrec}. To fix it, run:\n\n"
            + "".join(f"    {shlex.join(pip + arguments)}\n" for arguments in commands)
        )

    @property
    def _fbgemm_minor(self) -> int:
        return (_minor(self.torch, major=2) or 0) - _TORCH_MINOR_AHEAD


def fbgemm_arguments(version: str, torch_cuda: str | None, for_gpu: bool) -> list[str]:
    """What to tell `pip install`, beside a torch that was built for the CUDA release `torch_cuda`."""
    if not for_gpu:
        return [f"fbgemm-gpu-cpu=={version}"]
    if torch_cuda is None or torch_cuda.split(".")[0] == _PYPI_CUDA_MAJOR:
        return [f"fbgemm-gpu=={version}"]
    index = "https://download.pytorch.org/whl/cu" + torch_cuda.replace(".", "")
    return [f"fbgemm-gpu=={version}", "--index-url", index]


def check_environment(may_use_gpu: bool = True) -> None:
    """Raise `InstallationError` unless FBGEMM fits torch and this host, and loads."""
    found = Installation.find()
    if problem := found._replace(sees_gpu=found.sees_gpu and may_use_gpu).problem():
        raise InstallationError(problem, name="fbgemm_gpu")
    try:
        importlib.import_module("fbgemm_gpu")
    except OSError as error:
        if not found.is_release:
            raise
        cause = f"FBGEMM {found.fbgemm} does not load: {error.__cause__ or error}"
        raise InstallationError(found.with_fix(cause), name="fbgemm_gpu") from error


def started_as_command() -> bool:
    """Whether this process is `flowtt`, or `python -m flowtt_torchrec` while Python looks for that module."""
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv) :][:1] == ["flowtt_torchrec"]
    return any(Path(program).name == "flowtt" for program in sys.argv[:1])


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
