"""The TT config that suits a table whose ids are ordered."""

import math

from torchrec.modules.embedding_configs import DataType, EmbeddingBagConfig

from flowtt_torchrec.modules.config import TTEmbeddingBagConfig
from flowtt_torchrec.modules.swap import stock_fields
from flowtt_torchrec.tt.shape import MAX_COLUMN_FACTOR, MAX_RANK, MAX_ROW_FACTOR, TTShape


def grouped_config(table: EmbeddingBagConfig, ratio: float = 30) -> TTEmbeddingBagConfig:
    """`table` as FP32 cores at least `ratio` times smaller, which spend their bytes on telling prefix groups apart.

    The ids of a group share a direction and differ in length only, so this needs an order learned for its
    `tt_p_shapes`, whether that is applied to the data or attached as `tt_order`. On very large tables the limits
    on ranks and row factors make the cores smaller than asked.
    """
    if not 1 <= ratio < math.inf:
        raise ValueError(f"ratio says how many times smaller the table gets, so it is 1 or more; got {ratio}")
    rows, dim = table.num_embeddings, table.embedding_dim
    q3 = -(-dim // MAX_COLUMN_FACTOR**2)
    pairs = [(q1, q2) for q2 in range(1, MAX_COLUMN_FACTOR + 1) for q1 in range(1, q2 + 1) if q1 * q2 * q3 >= dim]
    q = (*min(pairs, key=lambda pair: (math.prod(pair), sum(pair))), q3)
    # A group then has about half a row's worth of numbers to itself, and on Amazon CDs other sizes do about as well.
    p3 = min(int(ratio / 2) + 1, rows, MAX_ROW_FACTOR)
    groups = -(-rows // p3)
    # The first rank comes to about p1 * q1 / 2, and has to stay under its limit.
    p1 = min(math.isqrt(groups - 1) + 1, 2 * MAX_RANK // q[0])
    p1 = max(p1, -(-groups // MAX_ROW_FACTOR))
    p = (p1, -(-groups // p1), p3)
    for rank in range(MAX_RANK, 0, -1):
        if TTShape(rows, dim, p, q, (rank, q3)).numel * ratio <= rows * dim:
            fields = stock_fields(table) | {"data_type": DataType.FP32}
            return TTEmbeddingBagConfig(**fields, tt_ranks=(rank, q3), tt_p_shapes=p, tt_q_shapes=q, tt_init="smooth")
    raise ValueError(f"table {table.name!r}: {rows} rows of {dim} are too few to be made {ratio:g} times smaller")
