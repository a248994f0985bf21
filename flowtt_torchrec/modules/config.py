"""The config of a TT table, the checks of its fields, and the bytes that a table takes."""

import dataclasses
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

from flowtt_torchrec.modules.added_fields import keep_added_fields
from flowtt_torchrec.modules.init_fn import starting_moments
from flowtt_torchrec.ops import packed
from flowtt_torchrec.ops.hot import MAX_HOT_ROWS, hot_bytes
from flowtt_torchrec.tt.init import INITS, init_cores
from flowtt_torchrec.tt.ordering import MAX_ORDERED_ROWS
from flowtt_torchrec.tt.shape import TTShape
from flowtt_torchrec.tt.stored_order import MAX_SHORT_ROWS, is_short, least_order_bits, pack_order, unpack_order


@dataclass
class TTConfig(BaseEmbeddingConfig):
    """The fields that make a table Tensor-Train cores. The cores are FP32 whatever its `data_type`.

    Args:
        tt_ranks: the inner ranks, one fewer than the cores, or one number for all. The length of any of these three
            lists sets the number of cores: 2, 3 or 4, and by default 3.
        tt_p_shapes: row factors whose product is at least `num_embeddings`; near-equal by default.
        tt_q_shapes: column factors whose product is at least `embedding_dim`; near-equal by default, but the
            last is 16 in a sequence table of 256 columns or more.
        tt_init: how the cores are drawn: "gaussian", under which a table learns at a dense one's rates, or
            TT-Rec's "sampled_gaussian", which has no values near 0.
        tt_order: a permutation of the ids, kept with the table: id `i` names row `tt_order[i]`.
        tt_hash_ids: takes any int64 as an id, and hashes it to one below `num_embeddings`.
        hot_rows: this many trainable dense rows are added to those of the ids that were most frequent of late.
        hot_bits: 32, or 8 for hot rows that are trained, stored and served in 8 bits. Those come in sixteens, and
            there must be 16 for every 32,767 rows.
        hot_width: the first columns to which 8-bit hot rows add, a multiple of 4; half of them by default.
        tt_order_bits: what the table keeps of `tt_order` for each row: 32, or 16 in a table of at most 65,536 rows.
    """

    tt_ranks: int | Sequence[int] = 32
    tt_p_shapes: Sequence[int] | None = None
    tt_q_shapes: Sequence[int] | None = None
    tt_init: str = "gaussian"
    tt_order: Tensor | None = field(default=None, repr=False, compare=False)
    tt_hash_ids: bool = False
    hot_rows: int = 0
    hot_bits: int = 32
    hot_width: int | None = None
    tt_order_bits: int = 32

    def __post_init__(self) -> None:
        _ = self.tt_shape
        super().__post_init__()
        if self.tt_order is not None:
            self.tt_order = checked_order(f"table {self.name!r}: tt_order", self.tt_order, self.num_embeddings)
        if self.tt_order_bits not in (least_order_bits(self.num_embeddings), 32):
            raise ValueError(
                f"table {self.name!r}: tt_order_bits must be 32, or 16 with at most {MAX_SHORT_ROWS} rows, "
                f"got {self.tt_order_bits} with {self.num_embeddings} rows"
            )
        self._check_hot_fields()
        if self.tt_init not in INITS:
            raise ValueError(f"table {self.name!r}: tt_init must be one of {INITS}, got {self.tt_init!r}")
        low = super().get_weight_init_min()
        high = self.get_weight_init_max()
        if low > high:
            raise ValueError(f"table {self.name!r}: weight_init_min {low} is above weight_init_max {high}")

    def _check_hot_fields(self) -> None:
        table = f"table {self.name!r}"
        if self.hot_bits not in (8, 32):
            raise ValueError(f"{table}: hot_bits must be 8 or 32, got {self.hot_bits}")
        is_integer = isinstance(self.hot_rows, numbers.Integral)
        if self.hot_bits == 32:
            most = min(self.num_embeddings, MAX_HOT_ROWS)
            if not is_integer or not 0 <= self.hot_rows <= most:
                raise ValueError(f"{table}: hot_rows must be an integer from 0 to {most}, got {self.hot_rows}")
        else:
            allowed = packed.slot_range(self.num_embeddings)
            if not is_integer or (self.hot_rows and int(self.hot_rows) not in allowed):
                raise ValueError(
                    f"{table}: with hot_bits=8 and {self.num_embeddings} rows, hot_rows must be 0 or a multiple of "
                    f"{allowed.step} from {allowed.start} to {allowed[-1]}, got {self.hot_rows}"
                )
        self.hot_rows = int(self.hot_rows)
        if self.hot_width is None:
            return
        widths = range(packed.VECTOR, self.embedding_dim + packed.VECTOR, packed.VECTOR)
        if self.hot_bits != 8 or not isinstance(self.hot_width, numbers.Integral) or self.hot_width not in widths:
            raise ValueError(
                f"{table}: hot_width needs hot_bits=8, and must be a multiple of {widths.step} from {widths.start} to "
                f"{widths[-1]}, got {self.hot_width}"
            )

    @property
    def packed_width(self) -> int:
        """The width of its 8-bit hot rows; 0 if it has none."""
        if not self.hot_rows or self.hot_bits != 8:
            return 0
        return int(self.hot_width or packed.half_width(self.embedding_dim))

    @property
    def stored_order(self) -> Tensor | None:
        """`tt_order` in the form that the table keeps."""
        return None if self.tt_order is None else pack_order(self.tt_order, self.tt_order_bits)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # A pickled model may name a way of drawing that is gone. Its cores are drawn already, and keep their values.
        if self.tt_init not in INITS:
            self.tt_init = TTConfig.tt_init

    def __setattr__(self, name: str, value: Any) -> None:
        # TorchRec's quantized collections set the type of each config that they take over.
        if name == "data_type" and value not in (DataType.FP32, DataType.FP16, DataType.BF16):
            raise ValueError(
                f"table {self.name!r}: data_type must be FP32, FP16 or BF16, got {value}. To quantize the tables "
                "beside it, call torchrec.inference.modules.quantize_embeddings(model, torch.qint8, inplace=True), "
                "which keeps the cores and any wrapper. To quantize its own rows, call decompress first."
            )
        super().__setattr__(name, value)

    def get_weight_init_min(self) -> float:
        """Raises once the config is made: TorchRec then asks only in order to fill a dense table in its place."""
        if self.init_fn is not None:
            raise ValueError(
                f"table {self.name!r} has no dense weight to fill; its bounds are weight_init_min and weight_init_max. "
                "fuse_embedding_optimizer would turn TT tables back into dense ones: "
                "use apply_optimizer_in_backward, which fuses their update too."
            )
        return float(super().get_weight_init_min())

    @property
    def tt_shape(self) -> TTShape:
        try:
            return TTShape.choose(
                self.num_embeddings,
                self.embedding_dim,
                self.tt_ranks,
                self.tt_p_shapes,
                self.tt_q_shapes,
                wide_last=isinstance(self, EmbeddingConfig),
            )
        except ValueError as error:
            raise ValueError(f"table {self.name!r}: {error}") from None

    def init_cores(self, cores: Sequence[Tensor]) -> None:
        """Give the rebuilt table the mean and standard deviation that a dense table of this config starts with."""
        std, mean = starting_moments(self, cores[0].device)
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
    """`order` as int32 on the CPU, if it is a permutation of `rows` ids, stored or not. `what` names it in errors."""
    if rows > MAX_ORDERED_ROWS:
        raise ValueError(f"{what} can order at most {MAX_ORDERED_ROWS} ids, but the table has {rows}")
    values = torch.as_tensor(order, device="cpu")
    if is_short(values) and values.shape == (rows, 2):
        values = unpack_order(values)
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
    kind = EmbeddingBagConfig if isinstance(table, EmbeddingBagConfig) else EmbeddingConfig
    return keep_added_fields(table, kind(**stock_fields(table)))


def tt_config(table: BaseEmbeddingConfig, **fields: Any) -> Any:
    """The TT config of the same kind as `table`, with FP32 as its data type."""
    kind = TTEmbeddingBagConfig if isinstance(table, EmbeddingBagConfig) else TTEmbeddingConfig
    return keep_added_fields(table, kind(**stock_fields(table) | {"data_type": DataType.FP32}, **fields))


def table_bytes(table: BaseEmbeddingConfig) -> int:
    if not isinstance(table, TTConfig):
        return dense_bytes(table)
    order_bytes = 0 if table.tt_order is None else table.num_embeddings * table.tt_order_bits // 8
    return 4 * table.tt_shape.numel + order_bytes + hot_bytes(table.hot_rows, table.embedding_dim, table.packed_width)


def dense_bytes(table: BaseEmbeddingConfig) -> int:
    return table.num_embeddings * table.embedding_dim * DATA_TYPE_NUM_BITS[table.data_type] // 8
