"""`flowtt doctor`."""

import platform

import torch

from flowtt_torchrec.environment import Installation, installed_version
from flowtt_torchrec.ops.lookup import describe_backend


def doctor() -> None:
    """Report the installed versions and the backend in use."""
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
