import json
import os
import subprocess
import sys

import pytest

from flowtt_torchrec.environment import STACKS, Installation


def installation(torch="2.13.0", fbgemm="1.8.0", variant="cpu", cuda=False):
    return Installation(torch, fbgemm, variant, torchrec="1.8.0", can_load_cuda=cuda)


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


@pytest.mark.parametrize(("torch", "fbgemm"), [("2.15.0.dev20261201", "1.8.0"), ("2.13.0", "2026.12.1")])
def test_nightly_builds_are_left_alone(torch, fbgemm):
    assert installation(torch, fbgemm).problem() is None


def test_import_reports_a_wrong_fbgemm_before_loading_it(tmp_path, pytestconfig):
    (tmp_path / "fbgemm_gpu" / "docs").mkdir(parents=True)
    (tmp_path / "fbgemm_gpu" / "__init__.py").write_text("raise OSError('undefined symbol')")
    (tmp_path / "fbgemm_gpu/docs/target.default.json.py").write_text(json.dumps({"version": "1.2.0", "variant": "cpu"}))
    result = subprocess.run(
        [sys.executable, "-c", "import flowtt_torchrec"],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert "FBGEMM 1.2.0 was built for another torch" in result.stderr
    assert "undefined symbol" not in result.stderr
