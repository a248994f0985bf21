"""Lays points out in a line by recursive bisection, with every cut on the edge of a prefix group."""

from collections.abc import Sequence

import numpy as np

# A cut's direction is fitted to at most this many points, so each level of cuts reads the others only once.
SAMPLE_POINTS = 4096
# Steps of 2-means that turn the principal direction towards the gap between the two sides.
REFINEMENTS = 3
BLOCK_POINTS = 65_536


def arrange(points: np.ndarray, weights: np.ndarray, p: Sequence[int]) -> np.ndarray:
    """The indices of `points`, with close ones in the same run of `p[2]`, and of `p[1] * p[2]`.

    Each run of `p[2]` goes from the largest of `weights` to the least, so the last digit means the same in all.
    """
    sequence = np.arange(len(points))
    pending = [sequence]
    while pending:
        part = pending.pop()
        if len(part) <= p[2]:
            part[:] = part[np.argsort(-weights[part], kind="stable")]
            continue
        run = p[1] * p[2] if len(part) > p[1] * p[2] else p[2]
        cut = -(-len(part) // run) // 2 * run
        direction = _direction(points[part[:: -(-len(part) // SAMPLE_POINTS)]], cut / len(part))
        scores = [points[part[at : at + BLOCK_POINTS]] @ direction for at in range(0, len(part), BLOCK_POINTS)]
        part[:] = part[np.argpartition(np.concatenate(scores), cut)]
        pending += part[:cut], part[cut:]
    return sequence


def _direction(sample: np.ndarray, share: float) -> np.ndarray:
    """The direction along which the lowest `share` of `sample` stands apart from the rest."""
    sample = sample - sample.mean(0)
    cut = min(max(round(share * len(sample)), 1), len(sample) - 1)
    direction = np.linalg.eigh(sample.T @ sample)[1][:, -1]
    for _ in range(REFINEMENTS):
        # The sample is centred, so one side's sum points along the line between the two means.
        direction = sample[np.argpartition(sample @ direction, cut)[cut:]].sum(0)
    return direction
