"""Lets the ranks take each step in the same way.

NCCL requires that all ranks of a collective capture it, or that none does, and that all replay the same capture.
"""

import weakref

import torch
import torch.distributed as dist

# The ways to take a step, beside replaying the capture of some number, which is 0 or more.
STOCK, EAGER, CAPTURE = -3, -2, -1
_GLOO_GROUPS: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = weakref.WeakKeyDictionary()


class Agreement:
    """The hosts talk through gloo, so that none of them waits for its GPU."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        if group not in _GLOO_GROUPS:
            ranks = dist.get_process_group_ranks(group)
            _GLOO_GROUPS[group] = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
        self._hosts = _GLOO_GROUPS[group]

    def __call__(self, wish: int) -> int:
        """The most cautious of the ranks' wishes. If they would replay different captures, they make a new one."""
        extremes = torch.tensor([wish, -wish], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MIN, self._hosts)
        lowest, negated_highest = extremes.tolist()
        return int(lowest if lowest == -negated_highest else min(lowest, CAPTURE))
