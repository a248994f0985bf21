"""Lays points out in a line by recursive bisection, with every cut on the edge of a prefix group."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# A cut's direction is fitted to at most this many points, so each level of cuts reads the others only once.
SAMPLE_POINTS = 4096
# Steps of 2-means that turn the principal direction towards the gap between the two sides.
REFINEMENTS = 3
BLOCK_POINTS = 65_536
# For `arrange_graph`, chosen on Gowalla's validation split. Inertia keeps an id without neighbours on its side.
GRAPH_REFINEMENTS, GRAPH_ROUNDS, CUTS_PER_EMBEDDING, INERTIA = 10, 8, 4, 1e-3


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
        cut = _cut(len(part), p)
        direction = _direction(points[part[:: -(-len(part) // SAMPLE_POINTS)]], cut / len(part), REFINEMENTS)
        scores = [points[part[at : at + BLOCK_POINTS]] @ direction for at in range(0, len(part), BLOCK_POINTS)]
        part[:] = part[np.argpartition(np.concatenate(scores), cut)]
        pending += part[:cut], part[cut:]
    return sequence


def arrange_graph(
    graph: Any,
    weights: np.ndarray,
    p: Sequence[int],
    embed: Callable[[Any], np.ndarray],
    advance: Callable[[float], object],
) -> np.ndarray:
    """As `arrange`, for the rows of a CSR matrix of ids by contexts. Each cut is then improved on the matrix itself.

    A few components cannot tell many small communities apart, so parts are embedded anew from their own rows.
    `embed(part of graph)` gives its points, and `advance` takes each share of the work as it is done.
    """
    sequence = np.arange(graph.shape[0])
    pending, levels = [(sequence, graph, None, 0)], max(math.log2(len(sequence) / p[2]), 1)
    del graph
    while pending:
        part, graph, points, depth = pending.pop()
        if len(part) <= p[2]:
            part[:] = part[np.argsort(-weights[part], kind="stable")]
            continue
        points, cut = embed(graph) if points is None else points, _cut(len(part), p)
        direction = _direction(points[:: -(-len(part) // SAMPLE_POINTS)], cut / len(part), GRAPH_REFINEMENTS)
        places = _follow_neighbours(graph, np.argpartition(points @ direction, cut), cut)
        part[:] = part[places]
        for side in slice(cut), slice(cut, None):
            own = points[places[side]] if (depth + 1) % CUTS_PER_EMBEDDING else None
            pending.append((part[side], _rows_of(graph, places[side]), own, depth + 1))
        advance(len(part) / len(sequence) / levels)
    return sequence


def renumbered(values: np.ndarray) -> np.ndarray:
    """Each value's place among the distinct values."""
    if values.min() < 0 or values.max() > 2 * len(values):
        return np.unique(values, return_inverse=True)[1].astype(np.int32)
    present = np.zeros(int(values.max()) + 1, bool)
    present[values] = True
    return (np.cumsum(present, dtype=np.int32) - 1)[values]


def _rows_of(graph: Any, rows: np.ndarray) -> Any:
    """Those rows, with only the contexts that they have."""
    part = graph[rows]
    return type(part)((part.data, renumbered(part.indices), part.indptr))


def _follow_neighbours(graph: Any, places: np.ndarray, cut: int) -> np.ndarray:
    """`places` after each id has repeatedly gone to the side that shares most of its contexts; the sizes stay."""
    sizes = np.bincount(graph.indices).astype(np.float32)
    weights = 1 / (sizes + sizes.mean())
    of_itself = graph @ weights
    # Under this root, ids with many neighbours choose first.
    scale = np.maximum(graph @ (weights * sizes) - of_itself, 1e-3) ** -0.5
    for _ in range(GRAPH_ROUNDS):
        sides = np.full(len(places), 2 * cut / len(places), np.float32)
        sides[places[:cut]] -= 2
        pull = (graph @ (weights * (graph.T @ sides)) - of_itself * sides) * scale
        places = np.argpartition(pull + INERTIA * sides, cut)
    return places


def _cut(size: int, p: Sequence[int]) -> int:
    run = p[1] * p[2] if size > p[1] * p[2] else p[2]
    return -(-size // run) // 2 * run


def _direction(sample: np.ndarray, share: float, refinements: int) -> np.ndarray:
    """The direction along which the lowest `share` of `sample` stands apart from the rest."""
    sample = sample - sample.mean(0)
    cut = min(max(round(share * len(sample)), 1), len(sample) - 1)
    direction = np.linalg.eigh(sample.T @ sample)[1][:, -1]
    for _ in range(refinements):
        # The sample is centred, so one side's sum points along the line between the two means.
        direction = sample[np.argpartition(sample @ direction, cut)[cut:]].sum(0)
    return direction
