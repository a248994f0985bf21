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


# The tested stacks, by torch release, oldest first. pyproject.toml bounds the dependencies to their range.
STACKS = {
    "2.11": Stack("2.11.0", "1.6.0", "1.6.1"),
    "2.13": Stack("2.13.0", "1.8.0", "1.8.0"),
    "2.14": Stack("2.14.1", "1.9.0", "1.9.2"),
}
# FBGEMM 1.n is built against torch 2.(n + 5), and does not load beside any other.
_TORCH_MINOR_AHEAD = 5
# PyPI's torch and FBGEMM link against this major version of CUDA. Builds for the others are on PyTorch's index.
_PYPI_CUDA_MAJOR = "13"
_PYTORCH_INDEX = "https://download.pytorch.org/whl"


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
        return "dev" not in self.torch and "git" not in self.torch

    def problem(self) -> str | None:
        """Why TorchRec cannot work, with the command that fixes it; None if nothing is known to be wrong."""
        if not self.is_release:
            return None
        if self.fbgemm is None:
            return self.with_fix("FBGEMM is not installed")
        if _built_for(self.fbgemm) not in (None, _release(self.torch)):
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
        """`cause`, followed by the commands that install a stack for this host, with this torch if it has one."""
        stack = _nearest_stack(self.torch)
        pip = [sys.executable, "-m", "pip", "install"]
        commands = []
        if _release(stack.torch) == _release(self.torch):
            advice = f"torch {self.torch} goes with"
        else:
            advice = f"torch {self.torch} is not supported; the nearest that is, {stack.torch}, goes with"
            commands.append([*pip, f"torch=={stack.torch}", *_index_arguments(self.cuda)])

        # FBGEMM's two builds own the same files, so one overwrites the other only when forced.
        forced = [*pip, "--force-reinstall", "--no-deps"]
        fbgemm = fbgemm_arguments(stack.fbgemm, self.cuda, self.can_load_cuda)
        torchrec = f"torchrec=={stack.torchrec}"
        if "--index-url" in fbgemm:
            commands += [[*forced, *fbgemm], [*forced, torchrec]]
        else:
            commands.append([*forced, *fbgemm, torchrec])

        lines = "".join(f"    {shlex.join(command)}\n" for command in commands)
        return f"{cause}. {advice} FBGEMM {stack.fbgemm} and TorchRec {stack.torchrec}. To fix it, run:\n\n{lines}"


def _nearest_stack(torch: str) -> Stack:
    """The stack of a torch release; for one outside the tested range, the tested stack at that end of the range."""
    oldest, *_, newest = STACKS.values()
    release = _release(torch)
    if release < _release(oldest.torch):
        return oldest
    if release > _release(newest.torch):
        return newest
    major, minor = release
    line = f"1.{minor - _TORCH_MINOR_AHEAD}.*"
    return STACKS.get(f"{major}.{minor}", Stack(torch, fbgemm=line, torchrec=line))


def fbgemm_arguments(version: str, torch_cuda: str | None, for_gpu: bool) -> list[str]:
    """What to tell `pip install`, beside a torch that was built for the CUDA release `torch_cuda`."""
    if not for_gpu:
        return [f"fbgemm-gpu-cpu=={version}"]
    if torch_cuda is None:
        return [f"fbgemm-gpu=={version}"]
    return [f"fbgemm-gpu=={version}", *_index_arguments(torch_cuda)]


def _index_arguments(cuda: str | None) -> list[str]:
    """Where pip finds the builds for a CUDA release, or for the CPU if that is None."""
    if cuda is None:
        return ["--index-url", f"{_PYTORCH_INDEX}/cpu"]
    if cuda.split(".")[0] == _PYPI_CUDA_MAJOR:
        return []
    return ["--index-url", f"{_PYTORCH_INDEX}/cu{cuda.replace('.', '')}"]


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


def _release(version: str) -> tuple[int, int]:
    """The major and minor number of a version."""
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)


def _built_for(fbgemm: str) -> tuple[int, int] | None:
    """The torch release that an FBGEMM loads beside; None for nightly and source builds, which do not say."""
    match = re.match(r"1\.(\d+)\.", fbgemm)
    if match is None or "+git" in fbgemm:
        return None
    return 2, int(match[1]) + _TORCH_MINOR_AHEAD
