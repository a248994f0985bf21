"""Which ranks share a GPU, where their shards go, and how much memory they have."""

import os

import pytest
import torch
from torchrec.distributed.planner import ParameterConstraints, Topology

from flowtt_torchrec import get_default_sharders, make_planner
from flowtt_torchrec.distributed.planner import memory
from flowtt_torchrec.dlrm.parallel import place_on_own_gpus
from flowtt_torchrec.dlrm.world import Seat, World, joined
from flowtt_torchrec.errors import InputError
from tests.distributed.models import Model, dense, tt
from tests.dlrm.runs import train

# The ranks' seats, the GPU index of each, the most ranks on a GPU, and the ranks to a host that TorchRec is told.
JOBS = {
    "torchrun on two hosts": ([Seat(h, [h + "0", h + "1"], r) for h in "ab" for r in (0, 1)], [0, 1, 0, 1], 1, 2),
    "a pod for each GPU": ([Seat(pod, [pod]) for pod in "abcd"], [0] * 4, 1, 1),
    "an srun task for each GPU": ([Seat("ab"[r // 2], [f"gpu{r}"]) for r in range(4)], [0] * 4, 1, 2),
    "srun tasks that see all GPUs": ([Seat(h, [h + "0", h + "1"]) for h in "aabb"], [0, 1, 0, 1], 1, 2),
    "srun tasks dealt round the hosts": ([Seat(h, [h + "0", h + "1"]) for h in "abab"], [0, 0, 1, 1], 1, 1),
    "torchrun --virtual-local-rank": ([Seat("a", [f"gpu{r}"], 0) for r in range(4)], [0] * 4, 1, 4),
    "hosts of two sizes": ([Seat(h, "xyz") for h in "aaab"], [0, 1, 2, 0], 1, 1),
    "four ranks on two GPUs": ([Seat("a", "xy", r) for r in range(4)], [0, 1, 0, 1], 2, 1),
    "two hosts whose ranks share": ([Seat(h, [h], r) for h in "ab" for r in (0, 1)], [0] * 4, 2, 1),
}


@pytest.mark.parametrize("name", JOBS)
def test_sharing_is_decided_by_host_and_gpu_and_shards_go_to_each_ranks_own(name):
    seats, indices, sharing, group = JOBS[name]
    worlds = [World.of(seats, rank) for rank in range(4)]
    assert [world.device for world in worlds] == [torch.device("cuda", index) for index in indices]
    assert {(world.ranks_per_gpu, world.variables()["LOCAL_WORLD_SIZE"]) for world in worlds} == {(sharing, str(group))}
    assert len({world.variables().get("NCCL_HOSTID") for world in worlds}) == (4 if sharing > 1 else 1)
    assert ("NCCL_SOCKET_IFNAME" in worlds[1].variables()) == (name == "four ranks on two GPUs")

    constraints = {table: ParameterConstraints(sharding_types=["row_wise"]) for table in "ab"}
    planner = make_planner(Topology(4, "cuda", local_world_size=group), constraints=constraints)
    plan = planner.plan(Model([dense("a", 99), tt("b", 99)], device=torch.device("meta")), get_default_sharders())
    for table in place_on_own_gpus(plan, worlds[0]).get_plan_for_module("bags").values():
        placed = {shard.placement.rank(): shard.placement.device() for shard in table.sharding_spec.shards}
        assert placed == {world.rank: world.device for world in worlds}


def test_a_rank_without_a_gpu_among_ranks_with_one_is_named():
    with pytest.raises(InputError, match="rank 1, on b, sees no GPU"):
        World.of([Seat("a", "x"), Seat("b")], 0)


@pytest.mark.parametrize(
    ("groups", "files", "variables", "limit"),
    [
        ("0::/job/step", {"job/memory.max": "3000", "job/step/memory.max": "max"}, {}, 3000),
        ("0::/outside/the/container", {"memory.max": "2000"}, {}, 2000),
        ("5:cpu:/\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "1000"}, {}, 1000),
        ("0::/", {}, {"SLURM_MEM_PER_NODE": "5"}, 5 * 2**20),
        ("0::/", {}, {"SLURM_MEM_PER_CPU": "5", "SLURM_CPUS_ON_NODE": "2"}, 10 * 2**20),
        ("0::/", {"memory.max": "max"}, {"SLURM_MEM_PER_NODE": "0"}, None),
    ],
)
def test_memory_limits_are_found(tmp_path, monkeypatch, groups, files, variables, limit):
    for name, content in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "environ", variables)
    assert memory.memory_limit() == limit


def test_the_planners_keep_to_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"SLURM_MEM_PER_NODE": "500", "LOCAL_WORLD_SIZE": "1"})
    with joined(World(0, 1, 1, torch.device("cpu"))):
        assert make_planner()._topology.devices[0].storage.ddr == 500 * 2**20
    if not torch.cuda.is_available():
        with pytest.raises(SystemExit, match=r"do not fit in a rank's 0\.524 GB of host memory"):
            train(tmp_path, "--embedding", "dense")
