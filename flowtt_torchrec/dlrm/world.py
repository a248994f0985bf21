"""The ranks of a job, their hosts and their devices, under torchrun, under any other launcher, or alone."""

import collections
import contextlib
import json
import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from flowtt_torchrec.dlrm.job import Job, agent_pid
from flowtt_torchrec.errors import InputError

_SECONDS_BETWEEN_ROLL_CALLS = 0.05


class Seat(NamedTuple):
    """What a rank knows of where it runs. Two ranks' `cuda:0` may or may not be one GPU, so GPUs go by their UUIDs."""

    host: str
    gpus: Sequence[str] = ()
    local_rank: int | None = None

    @classmethod
    def here(cls) -> "Seat":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
        return cls(socket.gethostname(), gpus, int(rank) if (rank := os.environ.get("LOCAL_RANK")) else None)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    # The ranks on this host.
    local_size: int
    device: torch.device
    # The most ranks on any one GPU of the job.
    ranks_per_gpu: int = 1
    # The host of each rank, and the index of its GPU as it sees them.
    hosts: tuple[str, ...] = ("",)
    gpu_indices: tuple[int, ...] = ()
    store: dist.Store | None = None
    job: Job = field(default_factory=Job.here)
    # The torchrun process that started this rank, if one did.
    agent_pid: int | None = field(default_factory=agent_pid)

    @classmethod
    def from_environment(cls) -> "World":
        """Waits for the other ranks, which tell one another their seats."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls.of([Seat.here()], 0)
        try:
            store, rank, size = next(dist.rendezvous("env://"))
        except ValueError as error:
            raise InputError(f"WORLD_SIZE is above 1, but the ranks cannot meet. {error}") from error
        store = _fresh_store(dist.PrefixStore("flowtt", store), rank, size)
        seats = [Seat(*each) for each in _exchange(store, rank, size, Seat.here())]
        views = [Job(*each) for each in _exchange(store, rank, size, Job.here())]
        return replace(cls.of(seats, rank, store), job=Job.merged(views))

    @classmethod
    def of(cls, seats: Sequence[Seat], rank: int, store: dist.Store | None = None) -> "World":
        hosts = tuple(seat.host for seat in seats)
        shared = rank, len(seats), hosts.count(hosts[rank])
        if not any(seat.gpus for seat in seats):
            return cls(*shared, torch.device("cpu"), 1, hosts, (), store)
        indices = []
        for place, seat in enumerate(seats):
            if not seat.gpus:
                raise InputError(f"rank {place}, on {seat.host}, sees no GPU, but other ranks do")
            local_rank = hosts[:place].count(seat.host) if seat.local_rank is None else seat.local_rank
            indices.append(local_rank % len(seat.gpus))
        users = collections.Counter((seat.host, seat.gpus[index]) for seat, index in zip(seats, indices, strict=True))
        return cls(*shared, torch.device("cuda", indices[rank]), max(users.values()), hosts, tuple(indices), store)

    @property
    def group_size(self) -> int:
        """The ranks to a host, as TorchRec is told. It needs hosts of one size, each with consecutive ranks."""
        first_of_own = [self.hosts[rank - rank % self.local_size] for rank in range(len(self.hosts))]
        regular = set(collections.Counter(self.hosts).values()) == {self.local_size} and first_of_own == [*self.hosts]
        return self.local_size if regular and self.ranks_per_gpu == 1 else 1

    def variables(self) -> dict[str, str]:
        """What TorchRec and NCCL read from the environment."""
        variables = {"LOCAL_RANK": str(self.rank % self.group_size), "LOCAL_WORLD_SIZE": str(self.group_size)}
        if self.ranks_per_gpu > 1:
            # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host and they talk over sockets.
            variables |= {"NCCL_HOSTID": f"{self.hosts[self.rank]}-rank{self.rank}", "NCCL_IB_DISABLE": "1"}
            variables |= {"NCCL_SOCKET_IFNAME": "lo"} if self.local_size == self.size else {}
        return variables

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's `value`, as JSON holds it. It needs no process group."""
        if self.store is None:
            return [value]
        return _exchange(self.store, self.rank, self.size, value)

    def barrier(self) -> None:
        dist.barrier(device_ids=[self.device.index] if self.device.type == "cuda" else None)


def _fresh_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of `store` that the living ranks agree on, and that no ranks before them have used.

    torchrun keeps its store through a restart, and its count of restarts differs from node to node. So each rank leaves
    a random ticket, and the first rank answers whatever tickets it finds, until every rank has arrived.
    """
    ticket = uuid.uuid4().hex
    if rank > 0:
        store.set(f"ticket/{rank}", ticket)
        fresh = dist.PrefixStore(store.get(f"answer/{ticket}").decode(), store)
        fresh.set(f"arrived/{rank}", "")
        return fresh
    fresh = dist.PrefixStore(ticket, store)
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    absent = list(range(1, size))
    while absent:
        if time.monotonic() > deadline:
            raise InputError(f"rank {absent[0]} of {size} did not start within {dist.default_pg_timeout}")
        for other in absent:
            if store.check([f"ticket/{other}"]):
                store.set(f"answer/{store.get(f'ticket/{other}').decode()}", ticket)
        time.sleep(_SECONDS_BETWEEN_ROLL_CALLS)
        absent = [other for other in absent if not fresh.check([f"arrived/{other}"])]
    return fresh


def _exchange(store: dist.Store, rank: int, size: int, value: Any) -> list[Any]:
    # Each rank counts its calls, so that no two exchanges share their keys.
    topic = store.add(f"exchanges/{rank}", 1)
    store.set(f"{topic}/{rank}", json.dumps(value))
    values = [json.loads(store.get(f"{topic}/{other}")) for other in range(size)]
    # The first rank may host the store, so it does not leave before all have read.
    store.set(f"{topic}/{rank}/read", "")
    if rank == 0:
        store.wait([f"{topic}/{other}/read" for other in range(size)])
    return values


@contextlib.contextmanager
def joined(world: World) -> Iterator[None]:
    """Set up the default process group, unless there is one. TorchRec needs it even for a single rank."""
    if dist.is_initialized():
        yield
        return
    backend = "gloo"
    if world.device.type == "cuda":
        backend = "nccl"
        torch.cuda.set_device(world.device)
    os.environ.update(world.variables())
    store = dist.PrefixStore("group", world.store) if world.store else dist.HashStore()
    dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size)
    try:
        yield
    except BaseException:
        # Other ranks may be inside a collective, where an orderly shutdown would wait for them.
        if world.size == 1:
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
