"""The config of a TT table, the checks of its fields, and configs that meet a size."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torchrec.modules.embedding_configs import (
    DATA_TYPE_NUM_BITS,
    BaseEmbeddingConfig,
    DataType,
    EmbeddingBagConfig,
    EmbeddingConfig,
    PoolingType,
)

from flowtt_torchrec.ops.hot import MAX_HOT_ROWS, hot_bytes
from flowtt_torchrec.tt.init import INITS, init_cores
from flowtt_torchrec.tt.ordering import MAX_ORDERED_ROWS
from flowtt_torchrec.tt.shape import MAX_COLUMN_FACTOR, MAX_RANK, MAX_ROW_FACTOR, TTShape, highest_rank

# Enough rows to measure the mean and deviation of a custom `init_fn` to about one percent.
_INIT_SAMPLE_ROWS = 4096


@dataclass
class TTConfig(BaseEmbeddingConfig):
    """The fields that make a table Tensor-Train cores. The cores are FP32 whatever its `data_type`.

    Args:
        tt_ranks: the inner ranks, one fewer than the cores, or one number for all. The length of any of these three
            lists sets the number of cores: 2, 3 or 4, and by default 3.
        tt_p_shapes: row factors whose product is at least `num_embeddings`; near-equal by default.
        tt_q_shapes: column factors whose product is at least `embedding_dim`; near-equal by default, but the
            last is 16 in a sequence table of 256 columns or more.
        tt_init: how the cores are drawn: "gaussian", under which a table learns at a dense one's rates;
            TT-Rec's "sampled_gaussian", which has no values near 0;
            "grouped", under which the rows of a prefix group start nearly equal; or "smooth", under which
            neighbouring groups also start alike and learn together.
        tt_order: a permutation of the ids, kept with the table at 4 bytes a row: id `i` names row `tt_order[i]`.
        tt_hash_ids: takes any int64 as an id, and hashes it to one below `num_embeddings`.
        hot_rows: this many trainable dense rows are added to those of the ids that were most frequent of late.
    """

    tt_ranks: int | Sequence[int] = 32
    tt_p_shapes: Sequence[int] | None = None
    tt_q_shapes: Sequence[int] | None = None
    tt_init: str = "gaussian"
    tt_order: Tensor | None = field(default=None, repr=False, compare=False)
    tt_hash_ids: bool = False
    hot_rows: int = 0

    def __post_init__(self) -> None:
        _ = self.tt_shape
        super().__post_init__()
        if self.tt_order is not None:
            self.tt_order = checked_order(f"table {self.name!r}: tt_order", self.tt_order, self.num_embeddings)
        most = min(self.num_embeddings, MAX_HOT_ROWS)
        if not isinstance(self.hot_rows, numbers.Integral) or not 0 <= self.hot_rows <= most:
            raise ValueError(f"table {self.name!r}: hot_rows must be an integer from 0 to {most}, got {self.hot_rows}")
        self.hot_rows = int(self.hot_rows)
        if self.tt_init not in INITS:
            raise ValueError(f"table {self.name!r}: tt_init must be one of {INITS}, got {self.tt_init!r}")
        if self.data_type not in (DataType.FP32, DataType.FP16, DataType.BF16):
            raise ValueError(f"table {self.name!r}: data_type must be FP32, FP16 or BF16, got {self.data_type}")
        if (low := self.get_weight_init_min()) > (high := self.get_weight_init_max()):
            raise ValueError(f"table {self.name!r}: weight_init_min {low} is above weight_init_max {high}")

    @property
    def tt_shape(self) -> TTShape:
        try:
            # Pooled tables keep near-equal column factors, which their stored checkpoints have.
            factors, wide_last = (self.tt_p_shapes, self.tt_q_shapes), isinstance(self, EmbeddingConfig)
            return TTShape.choose(self.num_embeddings, self.embedding_dim, self.tt_ranks, *factors, wide_last)
        except ValueError as error:
            raise ValueError(f"table {self.name!r}: {error}") from None

    def init_cores(self, cores: Sequence[Tensor]) -> None:
        """Give the rebuilt table the mean and standard deviation that a dense table of this config starts with."""
        init_fn = self.init_fn
        if isinstance(init_fn, functools.partial) and init_fn.func is torch.nn.init.uniform_ and not init_fn.args:
            low, high = init_fn.keywords.get("a", 0.0), init_fn.keywords.get("b", 1.0)
            std, mean = (high - low) / math.sqrt(12), (high + low) / 2
        else:
            sample = cores[0].new_empty(_INIT_SAMPLE_ROWS, self.embedding_dim)
            init_fn(sample)
            std, mean = sample.std().item(), sample.mean().item()
            if abs(mean) < 4 * std / math.sqrt(sample.numel()):  # sampling noise
                mean = 0.0
        try:
            init_cores(cores, self.tt_shape, std, mean, self.tt_init)
        except ValueError as error:
            raise ValueError(f"table {self.name!r}: {error}") from None


@dataclass
class TTEmbeddingBagConfig(TTConfig, EmbeddingBagConfig):
    """An `EmbeddingBagConfig` whose table is stored as Tensor-Train cores. `TTConfig` lists the added fields.

    Raises:
        ValueError: for a field outside its limits, with the table's name.

    Example::

        TTEmbeddingBagConfig(40_000_000, 128, "item", feature_names=["item"], tt_ranks=32)
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pooling not in (PoolingType.SUM, PoolingType.MEAN):
            raise ValueError(f"table {self.name!r}: pooling must be SUM or MEAN, got {self.pooling}")


@dataclass
class TTEmbeddingConfig(TTConfig, EmbeddingConfig):
    """An `EmbeddingConfig` whose table is stored as Tensor-Train cores. `TTConfig` lists the added fields.

    Raises:
        ValueError: for a field outside its limits, with the table's name.

    Example::

        TTEmbeddingConfig(10**9, 512, "item", feature_names=["history"], tt_ranks=32)
    """


def checked_order(what: str, order: object, rows: int) -> Tensor:
    """`order` as int32 on the CPU, if it is a permutation of `rows` ids. `what` names it in errors."""
    if rows > MAX_ORDERED_ROWS:
        raise ValueError(f"{what} can order at most {MAX_ORDERED_ROWS} ids, but the table has {rows}")
    values = torch.as_tensor(order, device="cpu")
    if values.shape != (rows,) or values.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{what} must be {rows} int32 or int64 values, got {values.dtype} {tuple(values.shape)}")
    if values.min() < 0 or values.max() >= rows:
        raise ValueError(f"{what} must hold rows 0 to {rows - 1}, got {int(values.min())} to {int(values.max())}")
    named = torch.zeros(rows, dtype=torch.bool, device="cpu")
    named[values] = True
    if not named.all():
        raise ValueError(f"{what} is not a permutation: no id has row {int(named.byte().argmin())}")
    return values.to(torch.int32).contiguous()


def stock_fields(table: BaseEmbeddingConfig) -> dict[str, Any]:
    stock = EmbeddingBagConfig if isinstance(table, EmbeddingBagConfig) else EmbeddingConfig
    return {field.name: getattr(table, field.name) for field in dataclasses.fields(stock)}


def stock_config(table: BaseEmbeddingConfig) -> Any:
    return (EmbeddingBagConfig if isinstance(table, EmbeddingBagConfig) else EmbeddingConfig)(**stock_fields(table))


def tt_config(table: BaseEmbeddingConfig, **fields: Any) -> Any:
    """The TT config of the same kind as `table`, with FP32 as its data type."""
    kind = TTEmbeddingBagConfig if isinstance(table, EmbeddingBagConfig) else TTEmbeddingConfig
    return kind(**stock_fields(table) | {"data_type": DataType.FP32}, **fields)


def table_bytes(table: BaseEmbeddingConfig) -> int:
    if not isinstance(table, TTConfig):
        return dense_bytes(table)
    order_bytes = 0 if table.tt_order is None else table.tt_order.nbytes
    return 4 * table.tt_shape.numel + order_bytes + hot_bytes(table.hot_rows, table.embedding_dim)


def dense_bytes(table: BaseEmbeddingConfig) -> int:
    return table.num_embeddings * table.embedding_dim * DATA_TYPE_NUM_BITS[table.data_type] // 8


def grouped_config(table: BaseEmbeddingConfig, ratio: float = 30) -> Any:
    """`table` as FP32 cores at least `ratio` times smaller, which spend their bytes on telling prefix groups apart.

    The ids of a group share a direction and differ in length only, so this needs an order learned for its
    `tt_p_shapes`, whether that is applied to the data or attached as `tt_order`. On very large tables the limits
    on ranks and row factors make the cores smaller than asked. `compress` with `group_size` is faster and, on
    retrieval, more accurate.

    Raises:
        ValueError: if the table has too few rows for `ratio`.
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
    rank = highest_rank(lambda rank: TTShape(rows, dim, p, q, (rank, q3)).numel * ratio <= rows * dim)
    if rank is None:
        raise ValueError(f"table {table.name!r}: {rows} rows of {dim} are too few to be made {ratio:g} times smaller")
    return tt_config(table, tt_ranks=(rank, q3), tt_p_shapes=p, tt_q_shapes=q, tt_init="smooth")
