"""Learns an order of a table's ids under which related ids share a prefix.

An order is an int32 permutation: id `i` takes row `order[i]`.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from tqdm import tqdm

from flowtt_torchrec.tt.ordering_bisect import arrange, arrange_graph, renumbered
from flowtt_torchrec.tt.shape import ORDERED_GROUP_SIZE, TTShape, group_factors

MAX_ORDERED_ROWS = 2**31 - 1
# On Amazon CDs, twice the components or twice the iterations order no better.
COMPONENTS, POWER_ITERATIONS = 32, 10
# With `refine`, a part has at least this many ids for each component, and needs fewer iterations.
IDS_PER_COMPONENT, REFINED_ITERATIONS = 8, 6
PROGRESS_SECONDS = 2


def order_from_interactions(
    ids: Tensor | ArrayLike,
    contexts: Tensor | ArrayLike,
    num_embeddings: int,
    *,
    tt_p_shapes: Sequence[int] | None = None,
    seed: int = 0,
    refine: bool = True,
    group_size: int | None = None,
) -> Tensor:
    """The order that brings together the ids that occur in the same contexts. Ids that never occur come last.

    Args:
        ids: an id of the table for each interaction, such as its item. Give training data only.
        contexts: any integer for each interaction, such as its user or session.
        num_embeddings: the table's rows.
        tt_p_shapes: the table's row factors, if it has others than `compress` gives a table with an order.
        seed: seeds the randomized SVD.
        refine: False learns a plainer order, in about a third of the time, and shows no progress on standard error.
        group_size: that of `compress`, in place of `tt_p_shapes`.

    Raises:
        ValueError: for an id outside the table, or inputs that are not integers of one length.

    Example::

        rows = order_from_interactions(item_ids, user_ids, num_items)[item_ids]
    """
    p = _row_factors(num_embeddings, tt_p_shapes, group_size)
    ids, contexts = _integers("ids", ids), _integers("contexts", contexts)
    if len(ids) != len(contexts) or not len(ids):
        raise ValueError(f"each interaction needs an id and a context, got {len(ids)} ids and {len(contexts)} contexts")
    for extreme in ids.min(), ids.max():
        if not 0 <= extreme < num_embeddings:
            raise ValueError(f"id {extreme} is out of range; valid ids are 0 to {num_embeddings - 1}")
    ids = ids.astype(np.int32)
    counts = np.bincount(ids, minlength=num_embeddings)
    seen = np.flatnonzero(counts)
    if refine:

        def embed(graph: Any) -> np.ndarray:
            components = min(COMPONENTS, max(graph.shape[0] // IDS_PER_COMPONENT, 2))
            return _spectral_points(graph, components, REFINED_ITERATIONS, seed)

        with _progress() as advance:
            sequence = arrange_graph(_graph(ids, contexts), counts[seen], p, embed, advance)
    else:
        sequence = arrange(_spectral_points(_graph(ids, contexts), COMPONENTS, POWER_ITERATIONS, seed), counts[seen], p)
    return _inverse(np.concatenate([seen[sequence], np.flatnonzero(counts == 0)]))


def order_from_table(
    weight: Tensor, *, tt_p_shapes: Sequence[int] | None = None, group_size: int | None = None
) -> Tensor:
    """The order that brings together the close rows of a trained `[num_embeddings, embedding_dim]` table.

    Args:
        tt_p_shapes: the table's row factors, if it has others than `compress` gives a table with an order.
        group_size: that of `compress`, in place of `tt_p_shapes`.

    Example::

        model = compress(model, ratio=30, orders={"item": order_from_table(weight)})
    """
    if weight.dim() != 2 or weight.is_meta or not weight.is_floating_point():
        raise ValueError(
            f"weight must be a matrix of trained floats, got {weight.dim()}-D {weight.dtype} on {weight.device}"
        )
    p = _row_factors(len(weight), tt_p_shapes, group_size)
    points = weight.detach().to("cpu", torch.float32)
    norms = points.norm(dim=1).numpy()
    if not np.isfinite(norms).all():
        raise ValueError(f"row {np.argmin(np.isfinite(norms))} of the table is not finite")
    return _inverse(arrange(points.numpy(), norms, p))


def _row_factors(rows: int, given: Sequence[int] | None, group_size: int | None) -> tuple[int, ...]:
    if given is not None and group_size is not None:
        raise ValueError("give only one of tt_p_shapes and group_size")
    if given is None and group_size is None:
        group_size = ORDERED_GROUP_SIZE
    shape = TTShape.choose(rows, 1, 1, group_factors(rows, group_size) or given).reduced
    if rows > MAX_ORDERED_ROWS:
        raise ValueError(f"an order holds at most {MAX_ORDERED_ROWS} ids, got {rows}")
    return shape.p


def _integers(name: str, values: Tensor | ArrayLike) -> np.ndarray:
    array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be 1-D integers, got {array.ndim}-D {array.dtype}")
    return array


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[float], object]]:
    layout = "Ordering ids: {percentage:3.0f}% after {elapsed}"
    with tqdm(total=1, bar_format=layout, delay=PROGRESS_SECONDS, mininterval=PROGRESS_SECONDS) as bar:
        yield lambda share: bar.update(min(share, max(0.99 - bar.n, 0)))
        bar.n = 1


def _graph(ids: np.ndarray, contexts: np.ndarray) -> Any:
    """The CSR matrix that has a 1 for each id that occurs and each of its contexts."""
    # Importing SciPy and scikit-learn takes a second, which only those who learn an order should pay.
    from scipy.sparse import csr_matrix

    matrix = csr_matrix((np.ones(len(ids), np.float32), (renumbered(ids), renumbered(contexts))))
    matrix.data[:] = 1
    return matrix


def _spectral_points(graph: Any, components: int, iterations: int, seed: int) -> np.ndarray:
    """A unit vector for each id, from the leading singular vectors of the degree-normalized `graph`."""
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import randomized_svd

    of_id, of_context = np.diff(graph.indptr), np.bincount(graph.indices)
    weights = np.repeat(_degree_weights(of_id), of_id) * _degree_weights(of_context)[graph.indices]
    matrix = type(graph)((weights, graph.indices, graph.indptr), graph.shape)
    del graph
    vectors, values, _ = randomized_svd(
        matrix, min(components, *matrix.shape), n_oversamples=8, n_iter=iterations, random_state=seed % 2**32
    )
    # The weaker a component, the more of it is noise.
    vectors *= (values / values[0]) ** 2
    return normalize(vectors, copy=False)  # type: ignore[no-any-return]


def _degree_weights(degrees: np.ndarray) -> np.ndarray:
    """Without the added mean, each tiny island of the graph would take a leading singular vector for itself."""
    return ((degrees + degrees.mean()) ** -0.5).astype(np.float32)  # type: ignore[no-any-return]


def _inverse(sequence: np.ndarray) -> Tensor:
    order = np.empty(len(sequence), np.int32)
    order[sequence] = np.arange(len(sequence), dtype=np.int32)
    return torch.from_numpy(order)
