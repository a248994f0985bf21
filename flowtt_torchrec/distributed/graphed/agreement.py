"""Lets the ranks take each step in the same way.

NCCL requires that all ranks of a collective capture it, or that none does, and that all replay the same capture.
"""

from flowtt_torchrec.ops.peers import Peers

# The ways to take a step, beside replaying the capture of some number, which is 0 or more.
STOCK, EAGER, CAPTURE = -3, -2, -1


def agree(peers: Peers, wish: int) -> int:
    """The most cautious of the ranks' wishes. If they would replay different captures, they make a new one."""
    highest, negated_lowest = peers.largest([wish, -wish])
    lowest = -negated_lowest
    return lowest if lowest == highest else min(lowest, CAPTURE)
