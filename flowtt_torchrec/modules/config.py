"""The config of a TT table."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torchrec.modules.embedding_configs import DataType, EmbeddingBagConfig, PoolingType

from flowtt_torchrec.modules.order import checked_order
from flowtt_torchrec.tt.init import INITS, init_cores
from flowtt_torchrec.tt.shape import TTShape

# Enough rows to measure the mean and deviation of a custom `init_fn` to about one percent.
_INIT_SAMPLE_ROWS = 4096


@dataclass
class TTEmbeddingBagConfig(EmbeddingBagConfig):
    """An `EmbeddingBagConfig` whose table is stored as Tensor-Train cores.

    Args:
        tt_ranks: the two inner ranks, or one number for both.
        tt_p_shapes: three row factors whose product is at least `num_embeddings`; near-equal by default.
        tt_q_shapes: three column factors whose product is at least `embedding_dim`; near-equal by default.
        tt_init: how the cores are drawn: "gaussian"; TT-Rec's "sampled_gaussian", which has no values near 0;
            "grouped", under which the rows of a prefix group start nearly equal; or "smooth", under which
            neighbouring groups also start alike and learn together.
        tt_order: a permutation of the ids, kept with the table at 4 bytes a row: id `i` names row `tt_order[i]`.
    """

    tt_ranks: int | Sequence[int] = 32
    tt_p_shapes: Sequence[int] | None = None
    tt_q_shapes: Sequence[int] | None = None
    tt_init: str = "gaussian"
    tt_order: Tensor | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        _ = self.tt_shape
        super().__post_init__()
        if self.tt_order is not None:
            self.tt_order = checked_order(f"table {self.name!r}: tt_order", self.tt_order, self.num_embeddings)
        if self.tt_init not in INITS:
            raise ValueError(f"table {self.name!r}: tt_init must be one of {INITS}, got {self.tt_init!r}")
        if self.data_type != DataType.FP32:
            raise ValueError(f"table {self.name!r}: TT cores are FP32, got data_type={self.data_type}")
        if self.pooling not in (PoolingType.SUM, PoolingType.MEAN):
            raise ValueError(f"table {self.name!r}: pooling must be SUM or MEAN, got {self.pooling}")
        if (low := self.get_weight_init_min()) > (high := self.get_weight_init_max()):
            raise ValueError(f"table {self.name!r}: weight_init_min {low} is above weight_init_max {high}")

    @property
    def tt_shape(self) -> TTShape:
        try:
            return TTShape.choose(
                self.num_embeddings, self.embedding_dim, self.tt_ranks, self.tt_p_shapes, self.tt_q_shapes
            )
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
