"""Shares a memory budget among tables."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    kind: str
    cached_rows: int
    bytes: int
    ms: float


def choose(options: Sequence[Sequence[Option]], budget: int) -> list[Option]:
    """One option for each table, whose first takes no bytes. Bytes go, step by step, where they save the most time."""
    chosen = [own[0] for own in options]
    steps: list[tuple[float, int, Option]] = []

    def propose(table: int) -> None:
        now = chosen[table]
        open_ = [
            ((option.ms - now.ms) / max(option.bytes - now.bytes, 1), table, option)
            for option in options[table]
            if option.ms < now.ms and option.bytes - now.bytes <= budget
        ]
        if open_:
            heapq.heappush(steps, min(open_))

    for table in range(len(options)):
        propose(table)
    while steps:
        _, table, option = heapq.heappop(steps)
        if option.bytes - chosen[table].bytes <= budget:
            budget -= option.bytes - chosen[table].bytes
            chosen[table] = option
        propose(table)
    return chosen
