"""How a job knows its own checkpoint when Slurm or torchrun starts it again."""

import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

_NAME_VARIABLES = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "TORCHX_JOB_ID")
_COUNT_VARIABLES = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
# The place of a process's start time in /proc/<pid>/stat, counted from the end of its name.
_START_TIME_FIELD = 19


class Job(NamedTuple):
    # What the schedulers call it. A requeued job keeps its names, but a new one may be given the same.
    names: list[str]
    # Its torchrun processes, which outlive the ranks that they restart.
    agents: list[str]
    # Whether a scheduler has counted a restart. torchrun counts on each node by itself, and only failures there.
    is_restarted: bool

    @classmethod
    def here(cls) -> "Job":
        """As far as this rank can tell."""
        names = [f"{name}={os.environ[name]}" for name in _NAME_VARIABLES if os.environ.get(name, "none") != "none"]
        is_restarted = any(os.environ.get(name, "0") != "0" for name in _COUNT_VARIABLES)
        pid = agent_pid()
        if pid is None:
            return cls(names, [], is_restarted)
        started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[_START_TIME_FIELD]
        return cls(names, [f"{socket.gethostname()}/{pid}/{started}"], is_restarted)

    @classmethod
    def merged(cls, views: Sequence["Job"]) -> "Job":
        """From every rank's view, so that all ranks decide alike."""
        names = sorted({name for view in views for name in view.names})
        agents = sorted({agent for view in views for agent in view.agents})
        return cls(names, agents, any(view.is_restarted for view in views))

    def fields(self) -> dict[str, Any]:
        """What a record holds of the job that wrote it."""
        return {"job": self.names, "agents": self.agents}

    def shares_an_agent_with(self, record: dict[str, Any]) -> bool:
        return not set(self.agents).isdisjoint(record.get("agents", ()))


def agent_pid() -> int | None:
    """The torchrun process that started this one; None under any other launcher."""
    if "TORCHELASTIC_MAX_RESTARTS" not in os.environ:
        return None
    return os.getppid() or None
