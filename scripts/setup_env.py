"""Install the project, with a matching torch, FBGEMM and TorchRec, into the environment that runs this script.

A plain `pip install` always takes FBGEMM's CUDA build, which does not load without a GPU. So TorchRec and the
project go in without their dependencies, and those follow with the right FBGEMM in its place.
"""

import argparse
import importlib
import importlib.metadata
import re
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Run as a file, because importing the package would import torch.
environment = runpy.run_path(str(ROOT / "flowtt_torchrec" / "environment.py"))


def pip_install(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *arguments]
    if subprocess.run(command, check=False).returncode:
        sys.exit("Set-up stopped: pip failed, for the reason above.")
    importlib.invalidate_caches()


def requirements(package: str, extras: list[str]) -> list[str]:
    """What `package` needs with those extras, except TorchRec and FBGEMM."""
    needed = []
    for line in importlib.metadata.requires(package) or []:
        extra = re.search(r"""; *extra == ['"](.+)['"]$""", line)
        if not line.startswith(("torchrec", "fbgemm")) and (extra is None or extra[1] in extras):
            needed.append(line[: extra.start()] if extra else line)
    return needed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stack", choices=environment["STACKS"], required=True, help="the torch release")
    parser.add_argument("--extras", nargs="*", default=[], help="optional dependency groups of pyproject.toml")
    parser.add_argument(
        "--fbgemm", choices=["cpu", "cuda"], help="FBGEMM's build; by default, CUDA if this host has an NVIDIA driver"
    )
    arguments = parser.parse_args()
    stack = environment["STACKS"][arguments.stack]

    print(f"Installing torch {stack.torch}, FBGEMM {stack.fbgemm} and TorchRec {stack.torchrec}", flush=True)
    pip_install("--no-deps", f"torchrec=={stack.torchrec}", "--editable", str(ROOT))
    pip_install(
        f"torch=={stack.torch}", *requirements("torchrec", []), *requirements("flowtt-torchrec", arguments.extras)
    )
    found = environment["Installation"].find()
    variant = arguments.fbgemm or ("cuda" if found.can_load_cuda else "cpu")
    if variant == "cuda" and found.cuda is None:
        sys.exit(f"Set-up stopped: FBGEMM's CUDA build needs a CUDA build of torch, and {found.torch} is none.")
    if ((found.fbgemm or "").partition("+")[0], found.fbgemm_variant) != (stack.fbgemm, variant):
        package = environment["fbgemm_arguments"](stack.fbgemm, found.cuda, variant == "cuda")
        pip_install("--force-reinstall", "--no-deps", *package)


if __name__ == "__main__":
    main()
