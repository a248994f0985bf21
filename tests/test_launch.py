import subprocess
import sys

import pytest

from tests.dlrm.runs import BRIEF, metrics
from tests.processes import ROOT, job_environment


def torchx_run(*arguments):
    command = [sys.executable, "-m", "torchx.cli.main", "run", *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT / "launch", env=job_environment(), capture_output=True, text=True, timeout=300
    )


def test_a_local_job_trains_on_two_ranks_and_keeps_its_arguments_as_typed(tmp_path):
    output = tmp_path / "it's $HOME; a b"
    result = torchx_run("--", "--ranks", 2, "--", "--output", output, *BRIEF)
    assert result.returncode == 0, result.stderr
    assert metrics(output)["world_size"] == 2
    assert {rank for table in metrics(output)["tables"].values() for rank in table["ranks"]} == {0, 1}


def test_a_slurm_job_requests_its_nodes_and_resumes_when_retried():
    result = torchx_run("-s", "slurm", "--dryrun", "--", "--nodes", 2, "--ranks", 8, "--retries", 3, "--", "--seed", 1)
    script = result.stdout.partition("SCHEDULER REQUEST")[2]
    assert script.count("--gpus-per-task=8") == 2, result.stderr
    assert script.count("--nnodes 2 --nproc_per_node 8") == 2
    assert script.count("-m flowtt_torchrec train --seed 1 --resume") == 2
    assert "TORCHX_MAX_RETRIES=3" in script


def test_a_kubernetes_job_has_its_image_gpus_and_volume():
    pytest.importorskip("kubernetes")
    job = ["--nodes", 2, "--ranks", 4, "--image", "example/flowtt:1", "--mounts", "type=volume,src=logs,dst=/shared"]
    result = torchx_run("-s", "kubernetes", "--dryrun", "--", *job, "--", "--data", "/shared/train.txt")
    request = " ".join(result.stdout.partition("SCHEDULER REQUEST")[2].split())
    for expected in ("image: example/flowtt:1", "claimName: logs", "train --data /shared/train.txt"):
        assert request.count(expected) == 2, result.stderr
    assert "nvidia.com/gpu: '4'" in request


def test_torchrun_gives_the_ranks_time_to_save():
    for options, seconds in ([], 600), (["--save_seconds", 45], 45):
        result = torchx_run("-s", "slurm", "--dryrun", "--", *options)
        assert f"TORCH_ELASTIC_SHUTDOWN_TIMEOUT={seconds}" in result.stdout, result.stderr
        assert "torchrun --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1" in result.stdout


def test_retries_that_would_discard_the_checkpoint_are_refused():
    result = torchx_run("--dryrun", "--", "--retries", 1, "--", "--overwrite")
    assert result.returncode != 0
    assert "--overwrite would discard" in result.stderr
