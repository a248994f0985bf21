"""Jobs of several nodes, each a torchrun agent on loopback, that are killed and started again."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from flowtt_torchrec.dlrm import world
from flowtt_torchrec.dlrm.job import Job
from flowtt_torchrec.dlrm.run_folder import is_requeued, read_latest
from launch import component
from tests.dlrm.runs import FLOWTT, job, metrics
from tests.dlrm.test_resume import FLAGS, weights
from tests.processes import job_environment

SCRIPT = Path(__file__).with_name("doomed_job.py")


def wait_until(condition, log):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)


class Cluster:
    """Starts and kills nodes. Their ranks wait before each step that has a file in `gates`."""

    def __init__(self, folder):
        self.log = folder / "log"
        self.gates = folder / "gates"
        self.gates.mkdir()
        self._agents = []
        self._ranks = []
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.endpoint = f"127.0.0.1:{free.getsockname()[1]}"

    def start(self, command, variables):
        own = {"GATES": str(self.gates), "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}
        with self.log.open("a") as log:
            agent = subprocess.Popen(command, env=job_environment() | own | variables, stdout=log, stderr=log)
        self._agents.append(agent)
        return agent

    def start_node(self, *flags, hosts_rendezvous):
        """As a new interpreter. torchrun inspects the stack for each heartbeat, which a fork's many modules delay."""
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3"]
        command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={self.endpoint}", "--local-addr=127.0.0.1"]
        command += [f"--rdzv-conf=is_host={hosts_rendezvous},keep_alive_interval=1,keep_alive_max_attempt=5"]
        return self.start([*command, SCRIPT, "gated", "train", *map(str, flags)], component.TORCHRUN_VARIABLES)

    def ranks_of(self, agent):
        ranks = [int(pid) for pid in Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split()]
        self._ranks += map(os.pidfd_open, ranks)
        return ranks

    def wait_at_gate(self, step):
        wait_until(lambda: len(list(self.gates.glob(f"{step}-reached-*"))) == 2, self.log)

    def close(self):
        for agent in self._agents:
            if agent.poll() is None:
                self.ranks_of(agent)
                agent.kill()
                agent.wait()
        for rank in self._ranks:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(rank, signal.SIGKILL)
            os.close(rank)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with contextlib.closing(Cluster(tmp_path)) as cluster:
        yield cluster


def test_two_agents_that_are_killed_in_turn_end_with_the_weights_of_an_uninterrupted_job(cluster, tmp_path):
    output = tmp_path / "run"
    flags = [*FLAGS, "--epochs", 6]
    command = [*flags, "--output", output]
    for step in 6, 14:
        (cluster.gates / str(step)).touch()
    first = cluster.start_node(*command, "--overwrite", hosts_rendezvous=True)
    second = cluster.start_node(*command, "--overwrite", hosts_rendezvous=False)
    uninterrupted = job(2, FLOWTT, "train", *flags, "--output", tmp_path / "uninterrupted")
    assert uninterrupted.returncode == 0, uninterrupted.stderr

    # One node is lost and replaced. The other restarts its rank, and the job does not overwrite its own checkpoint.
    cluster.wait_at_gate(6)
    (rank,) = cluster.ranks_of(second)
    second.kill()
    os.kill(rank, signal.SIGKILL)
    (cluster.gates / "6").unlink()
    second = cluster.start_node(*command, "--overwrite", hosts_rendezvous=False)
    cluster.wait_at_gate(14)
    assert "Resuming after step 4" in cluster.log.read_text()

    # The agent that hosts the rendezvous is killed, but not its rank. That ends the job, which is submitted again.
    cluster.ranks_of(first)
    first.kill()
    (cluster.gates / "14").unlink()
    assert second.wait(240) != 0
    step = read_latest(output / "checkpoints")["step"]
    assert 12 < step < 30, cluster.log.read_text()
    nodes = [cluster.start_node(*command, "--resume", hosts_rendezvous=hosts) for hosts in (True, False)]
    assert [node.wait(240) for node in nodes] == [0, 0], cluster.log.read_text()

    assert f"Resuming after step {step}" in cluster.log.read_text()
    assert metrics(output)["world_size"] == 2
    torch.testing.assert_close(weights(output, 30), weights(tmp_path / "uninterrupted", 30), atol=0, rtol=0)


def test_sigusr1_to_the_torchrun_of_the_component_saves_and_stops(cluster, tmp_path):
    """Slurm's --signal=USR1 goes to the task, which is torchrun."""
    flags = [*FLAGS, "--epochs", "100", "--limit-train-batches", "10", "--checkpoint-every", "10000"]
    (role,) = component.train("--output", str(tmp_path), *flags, gpus=0).roles
    line = role.args[1].replace("${app_id}", "job").replace("torchrun", "torchrun --local-addr 127.0.0.1", 1)
    agent = cluster.start(["bash", "-c", line], role.env)
    wait_until(lambda: "Step " in cluster.log.read_text(), cluster.log)
    cluster.ranks_of(agent)
    agent.send_signal(signal.SIGUSR1)
    agent.wait(60)
    assert "Stopped by SIGUSR1" in cluster.log.read_text()
    assert read_latest(tmp_path / "checkpoints")["step"] < 1000


def test_ranks_meet_afresh_in_a_store_that_earlier_ranks_have_used():
    store = dist.HashStore()

    def meet(rank, attempt):
        # Whichever rank comes first finds only what the ranks before it have left.
        time.sleep(0.1 * ((rank + attempt) % 3))
        return world._exchange(world._fresh_store(store, rank, 3), rank, 3, [attempt, rank])

    with ThreadPoolExecutor(3) as pool:
        for attempt in range(3):
            seen = list(pool.map(meet, range(3), [attempt] * 3))
            assert seen == [[[attempt, rank] for rank in range(3)]] * 3


@pytest.mark.parametrize(
    ("views", "resumes"),
    [
        ([Job(["ID=a"], ["one"], False), Job(["ID=a"], ["new"], False)], True),
        ([Job(["ID=a"], ["new"], False), Job(["ID=a"], ["newer"], True)], True),
        ([Job(["ID=a"], ["new"], False), Job(["ID=a"], ["newer"], False)], False),
        ([Job(["ID=b"], ["new"], True), Job(["ID=b"], ["newer"], True)], False),
    ],
    ids=["no node counted the restart", "one node counted it", "a new job of the same name", "another job's restart"],
)
def test_all_nodes_know_a_restart_that_any_of_them_can_tell(views, resumes):
    record = Job(["ID=a"], ["one", "two"], False).fields()
    assert is_requeued(record, Job.merged(views)) == resumes
