"""The process group and this rank's device, with or without torchrun."""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_size: int
    device: torch.device
    ranks_per_gpu: int = 1

    @classmethod
    def from_environment(cls) -> "World":
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        local_rank, local_size = int(os.environ.get("LOCAL_RANK", rank)), int(os.environ.get("LOCAL_WORLD_SIZE", size))
        if not torch.cuda.is_available():
            return cls(rank, size, local_size, torch.device("cpu"))
        gpus = torch.cuda.device_count()
        return cls(rank, size, local_size, torch.device("cuda", local_rank % gpus), -(-local_size // gpus))

    def pose_as_own_host(self) -> dict[str, str]:
        """NCCL refuses two ranks on one GPU of one host, so each rank poses as a host and they talk over sockets."""
        variables = {"NCCL_HOSTID": f"{socket.gethostname()}-rank{self.rank}", "NCCL_IB_DISABLE": "1"}
        if self.local_size == self.size:
            variables["NCCL_SOCKET_IFNAME"] = "lo"
        return variables | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


@contextlib.contextmanager
def joined(world: World) -> Iterator[None]:
    """Set up the default process group; TorchRec needs one even for a single rank."""
    backend = "gloo"
    if world.device.type == "cuda":
        backend = "nccl"
        torch.cuda.set_device(world.device)
    # TorchRec reads these, and assumes eight ranks to a host without them.
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(world.local_size))
    os.environ.setdefault("LOCAL_RANK", str(world.rank % world.local_size))
    if world.ranks_per_gpu > 1:
        os.environ.update(world.pose_as_own_host())
    if world.size == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        dist.init_process_group(backend)
    try:
        yield
    except BaseException:
        # Other ranks may be inside a collective, where an orderly shutdown would wait for them.
        if world.size == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
