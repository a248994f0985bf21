"""The record, kept in every state dict, of what a table's cores mean.

Cores of equal shapes can still belong to different tables, since their padding hides the row and column counts.
The record is an int64 tensor, so that it is saved without pickling: version, rows, dim, then `p`, `q` and the ranks.
A table with an order adds the version of that format.
"""

import torch
from torch import Tensor

from flowtt_torchrec.tt.shape import TTShape

FORMAT_VERSION = 1
# The state dict's `order` is int32, and holds the row of each id.
ORDER_VERSION = 1


def encode_definition(shape: TTShape, ordered: bool = False) -> Tensor:
    record = [FORMAT_VERSION, shape.rows, shape.dim, *shape.p, *shape.q, *shape.ranks]
    return torch.tensor(record + [ORDER_VERSION] * ordered, device="cpu")


def check_definition(key: str, saved: Tensor, current: Tensor) -> None:
    """Raise if the two records differ. `key` ends in `<table>.definition`."""
    found, expected = saved.tolist(), current.tolist()
    table = key.removesuffix(".definition").rpartition(".")[2]
    if found[0] != FORMAT_VERSION:
        raise ValueError(
            f"table {table!r} was saved in format version {found[0]}, but this release reads version {FORMAT_VERSION}"
        )
    if found != expected:
        raise ValueError(f"table {table!r} was saved with {_describe(found)}, but the model has {_describe(expected)}")


def _describe(record: list[int]) -> str:
    _, rows, dim, *factors = record
    depth = (len(factors) + 1) // 3
    shape, order = factors[: 3 * depth - 1], factors[3 * depth - 1 :]
    p, q, ranks = (tuple(shape[k * depth : (k + 1) * depth]) for k in range(3))
    text = f"num_embeddings={rows}, embedding_dim={dim}, tt_p_shapes={p}, tt_q_shapes={q}, tt_ranks={ranks}"
    return f"{text} and a tt_order (format version {order[0]})" if order else text
