"""`flowtt doctor`."""

import platform

import torch

from flowtt_torchrec.environment import Installation, InstallationError, installed_version
from flowtt_torchrec.ops.lookup import describe_backend


def doctor() -> None:
    """Report the installed versions and the backend in use, and try FBGEMM on each device."""
    found = Installation.find()
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    lines = {
        "flowtt_torchrec": installed_version("flowtt-torchrec") or "run from source",
        "python": platform.python_version(),
        "torch": found.torch,
        "fbgemm": f"{found.fbgemm} ({found.fbgemm_variant} build)",
        "torchrec": found.torchrec,
        "torchx": installed_version("torchx") or "not installed",
        "gpus": ", ".join(gpus) or "none",
        "backend": describe_backend(torch.device("cuda" if gpus else "cpu")),
    }
    for name, value in lines.items():
        print(f"{name:<16} {value}")
    for device in ("cpu", *(f"cuda:{index}" for index in range(len(gpus)))):
        _try_fbgemm(torch.device(device))
    print(f"{'fbgemm operator':<16} runs on the CPU" + (" and on each GPU" if gpus else ""))


def _try_fbgemm(device: torch.device) -> None:
    """A build of FBGEMM loads even on a GPU for which it has no code."""
    try:
        sums = torch.ops.fbgemm.asynchronous_complete_cumsum(torch.tensor([1, 2, 3], device=device)).tolist()
        cause = None if sums == [0, 1, 3, 6] else f"it gave {sums} as the running sums of 1, 2 and 3"
    except (RuntimeError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
    if cause:
        kind = "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if device.type == "cuda" else "CPU"
        raise InstallationError(
            f"FBGEMM does not run on {device} ({kind}, {platform.machine()}): {cause}. TorchRec needs a build of "
            "FBGEMM with code for this hardware: take one from PyTorch's index, or build it from source"
        )
