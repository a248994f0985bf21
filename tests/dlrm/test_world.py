import pytest
import torch

from flowtt_torchrec.dlrm.world import World


def world(monkeypatch, gpus, rank, size, local_size):
    variables = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % local_size, "LOCAL_WORLD_SIZE": local_size}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    return World.from_environment()


@pytest.mark.parametrize(("gpus", "index", "sharing"), [(8, 1, 1), (2, 1, 1), (1, 0, 2)])
def test_ranks_share_a_gpu_only_when_there_are_too_few(monkeypatch, gpus, index, sharing):
    found = world(monkeypatch, gpus, rank=3, size=4, local_size=2)
    assert (found.device, found.ranks_per_gpu) == (torch.device("cuda", index), sharing)


def test_ranks_that_share_a_gpu_pose_as_different_hosts(monkeypatch):
    first, second = (world(monkeypatch, 1, rank, size=2, local_size=2).pose_as_own_host() for rank in range(2))
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"]
    assert (second["LOCAL_RANK"], second["LOCAL_WORLD_SIZE"], second["NCCL_SOCKET_IFNAME"]) == ("0", "1", "lo")
