import json
import os
import re
import subprocess
import sys

import pytest
import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from flowtt_torchrec import cli
from flowtt_torchrec.commands.doctor import doctor
from flowtt_torchrec.environment import STACKS, Installation, InstallationError
from tests.processes import job_environment


def installation(torch="2.13.0", fbgemm="1.8.0", variant="cpu", cuda=False):
    return Installation(torch, fbgemm, variant, torchrec="1.8.0", can_load_cuda=cuda, cuda="13.0")


@pytest.mark.parametrize("stack", STACKS.values())
@pytest.mark.parametrize(("variant", "cuda"), [("cpu", False), ("cpu", True), ("cuda", True)])
def test_matching_stacks_are_accepted(stack, variant, cuda):
    assert installation(stack.torch + "+cu130", stack.fbgemm, variant, cuda).problem() is None


def test_fbgemm_for_another_torch_names_the_versions_that_match():
    problem = installation("2.11.0", "1.9.0", "cuda", cuda=True).problem()
    assert "FBGEMM 1.9.0 was built for another torch than the installed 2.11.0" in problem
    assert "pip install --force-reinstall --no-deps fbgemm-gpu==1.6.0 torchrec==1.6.1" in problem


def test_cuda_fbgemm_without_a_driver_is_told_to_take_the_cpu_build():
    assert "--no-deps fbgemm-gpu-cpu==1.8.0 torchrec==1.8.0" in installation(variant="cuda").problem()


def test_missing_fbgemm_is_named():
    assert installation(fbgemm=None, variant=None).problem().startswith("FBGEMM is not installed")


def test_untested_torch_release_gets_a_quoted_version_range():
    assert "'fbgemm-gpu-cpu==1.7.*'" in installation("2.12.0").problem()


@pytest.mark.parametrize("release", ["2.15.0", "2.16.0", "3.0.0"])
@pytest.mark.parametrize("fbgemm", ["1.9.0", None])
def test_a_torch_newer_than_any_fbgemm_is_sent_to_a_stack_that_exists(release, fbgemm):
    torch, others = installation(release, fbgemm, "cuda", cuda=True).problem().splitlines()[-2:]
    assert torch.endswith("pip install torch==2.14.1")
    assert others.endswith("--no-deps fbgemm-gpu==1.9.0 torchrec==1.9.2")


@pytest.mark.parametrize("release", ["1.13.1", "2.4.1", "2.10.0"])
def test_a_torch_older_than_any_stack_is_sent_to_the_oldest(release):
    torch, others = installation(release).problem().splitlines()[-2:]
    assert torch.endswith("pip install torch==2.11.0")
    assert others.endswith("--no-deps fbgemm-gpu-cpu==1.6.0 torchrec==1.6.1")


@pytest.mark.parametrize(("cuda", "index"), [(None, "cpu"), ("12.8", "cu128")])
def test_another_torch_is_of_the_same_build(cuda, index):
    problem = installation("2.16.0")._replace(cuda=cuda).problem()
    assert f"torch==2.14.1 --index-url https://download.pytorch.org/whl/{index}\n" in problem


@pytest.mark.parametrize(("package", "field"), [("torch", "torch"), ("fbgemm-gpu", "fbgemm"), ("torchrec", "torchrec")])
def test_the_dependencies_are_bounded_to_the_tested_stacks(pytestconfig, package, field):
    project = (pytestconfig.rootpath / "pyproject.toml").read_text()
    bounds = SpecifierSet(re.search(rf'"{package}([<>=].*?)"', project)[1])
    tested = [Version(getattr(stack, field)) for stack in STACKS.values()]
    assert tested == sorted(tested)
    assert all(version in bounds for version in tested)
    oldest, *_, newest = tested
    assert f"{oldest.major}.{oldest.minor - 1}.99" not in bounds
    assert f"{newest.major}.{newest.minor + 1}.0" not in bounds


@pytest.mark.parametrize(("torch", "fbgemm"), [("2.15.0.dev20261201", "1.8.0"), ("2.13.0", "2026.12.1")])
def test_nightly_builds_are_left_alone(torch, fbgemm):
    assert installation(torch, fbgemm).problem() is None


def test_a_cpu_build_beside_a_gpu_is_told_to_take_the_cuda_build():
    problem = installation(cuda=True)._replace(sees_gpu=True).problem()
    assert "is a CPU build" in problem and "--no-deps fbgemm-gpu==1.8.0 torchrec==1.8.0" in problem


@pytest.mark.parametrize("release", ["12.6", "12.8"])
def test_torch_for_cuda_12_takes_fbgemm_from_the_matching_index(release):
    fbgemm, torchrec = installation(fbgemm=None, cuda=True)._replace(cuda=release).problem().splitlines()[-2:]
    assert fbgemm.endswith(f"fbgemm-gpu==1.8.0 --index-url https://download.pytorch.org/whl/cu12{release[-1]}")
    assert torchrec.endswith("--no-deps torchrec==1.8.0")


@pytest.fixture
def beside_fbgemm(tmp_path, pytestconfig):
    """Runs Python with an FBGEMM of the given version that does not load."""

    def run(version, *arguments):
        (tmp_path / "fbgemm_gpu" / "docs").mkdir(parents=True)
        (tmp_path / "fbgemm_gpu" / "__init__.py").write_text("raise OSError('libcudart.so.13 is missing')")
        (tmp_path / "fbgemm_gpu/docs/target.default.json.py").write_text(json.dumps({"version": version}))
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)

    return run


def test_import_reports_a_wrong_fbgemm_before_loading_it(beside_fbgemm):
    result = beside_fbgemm("1.2.0", "-c", "import flowtt_torchrec")
    assert "FBGEMM 1.2.0 was built for another torch" in result.stderr
    assert "libcudart" not in result.stderr


def test_doctor_gives_the_message_alone_when_fbgemm_does_not_load(beside_fbgemm):
    result = beside_fbgemm(Installation.find().fbgemm, "-m", "flowtt_command", "doctor")
    assert result.returncode == 1 and result.stderr.startswith("Error: FBGEMM")
    assert "libcudart.so.13 is missing" in result.stderr and "pip install" in result.stderr


def test_help_works_when_fbgemm_does_not_load(beside_fbgemm):
    result = beside_fbgemm("1.2.0", "-m", "flowtt_command", "train", "--help")
    assert result.returncode == 0 and result.stdout.startswith("Usage: flowtt train")


def test_a_script_named_flowtt_gets_the_whole_package(tmp_path):
    script = tmp_path / "flowtt"
    script.write_text(
        "import flowtt_torchrec, torch\n"
        "print(torch.ops.flowtt.lookup, flowtt_torchrec.compress.__name__)\n"
        "from flowtt_torchrec import *\n"
    )
    result = subprocess.run([sys.executable, script], env=job_environment(), capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "flowtt.lookup compress\n"), result.stderr


def test_doctor_runs_an_fbgemm_operator(monkeypatch, capsys):
    doctor()
    assert "runs on the CPU" in capsys.readouterr().out

    def fail(_):
        raise RuntimeError("no kernel image is available\nand much advice")

    monkeypatch.setattr(torch.ops.fbgemm, "asynchronous_complete_cumsum", fail)
    with pytest.raises(InstallationError, match=r"does not run on cpu .*: no kernel image is available\. TorchRec"):
        doctor()


@pytest.mark.parametrize("command", ["", *(name for name in cli.COMMANDS if name not in cli.IMPORT_TORCH)])
def test_help_does_not_wait_for_torch(pytestconfig, command):
    arguments = [sys.executable, "-X", "importtime", "-m", "flowtt_command", *command.split(), "--help"]
    result = subprocess.run(arguments, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.stdout.startswith(f"Usage: flowtt {command}")
    assert "torch" not in {line.split()[-1] for line in result.stderr.splitlines()}
