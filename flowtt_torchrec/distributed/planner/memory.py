"""How much of a host's memory a job may take, under the limits of Kubernetes, Docker or Slurm."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_memory() -> int:
    """The bytes that all of this job's processes on this host may take together."""
    return min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), memory_limit() or 2**63)


def memory_limit() -> int | None:
    return min((*_control_group_limits(), *_slurm_limits()), default=None)


def _control_group_limits() -> Iterator[int]:
    """Those of this process's group and of the groups above it, in either version of cgroups."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(path.lstrip("/"))
        for group in own, *own.parents:
            # A container sees only part of the tree, and a group without a limit has "max".
            with contextlib.suppress(OSError, ValueError):
                yield int((_GROUPS / controllers / group / name).read_text())


def _slurm_limits() -> Iterator[int]:
    """Slurm may enforce these by polling, with no control group."""

    def number(name: str) -> int:
        return int(text) if (text := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0

    if megabytes := number("MEM_PER_NODE") or number("MEM_PER_CPU") * number("CPUS_ON_NODE"):
        yield megabytes * 2**20
