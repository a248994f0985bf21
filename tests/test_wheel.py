import os
import re
import subprocess
import sys

import pytest

from flowtt_torchrec.environment import STACKS
from tests.processes import ROOT


def test_the_wheel_is_pure_python_and_works_outside_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    subprocess.run([*pip, "install", "--no-deps", "--no-compile", "--target", site, wheel], check=True)

    def output(*command):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True).stdout

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    sources = output(sys.executable, "-c", "from flowtt_torchrec.ops.cuda.compiler import SOURCES; print(SOURCES)")
    assert sources.strip() == str(site / "flowtt_torchrec" / "csrc")
    assert files(site / "flowtt_torchrec" / "csrc") == files(ROOT / "csrc")
    report = dict(line.split(maxsplit=1) for line in output(site / "bin" / "flowtt", "doctor").splitlines())
    assert report["flowtt_torchrec"] == wheel.name.split("-")[1]
    assert report["backend"].startswith(("PyTorch operators", "CUDA kernels"))


def test_the_steps_beside_a_working_torchrec_install_every_dependency_but_its_stack():
    steps = (ROOT / "docs/install.md").read_text().partition("pip install --no-deps .")[2].partition("```")[0]
    declared = (ROOT / "pyproject.toml").read_text().partition("dependencies = [")[2].partition("]")[0]
    documented, needed = (set(re.findall(r'"(.+?)"', text)) for text in (steps, declared))
    stack = {each for each in needed if each.startswith(("torch", "fbgemm", "filelock"))}
    assert documented == needed - stack


def test_the_steps_for_a_new_environment_take_the_cpu_build_of_the_newest_stack():
    *_, newest = STACKS.values()
    assert f"--no-deps fbgemm-gpu-cpu=={newest.fbgemm}\n" in (ROOT / "docs/install.md").read_text()
