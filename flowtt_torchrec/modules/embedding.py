"""The drop-in `nn.Embedding` and `nn.EmbeddingBag` with TT cores. A collection's TT tables are of these classes too."""

from typing import Any

import torch
from torch import Tensor, nn
from torchrec.modules.embedding_configs import DataType, EmbeddingBagConfig, PoolingType

from flowtt_torchrec.modules.bags import (
    bag_input,
    counted_ids,
    first_columns,
    flat_ids,
    shaped_like,
    single_bag,
)
from flowtt_torchrec.modules.config import TTEmbeddingBagConfig, TTEmbeddingConfig
from flowtt_torchrec.modules.plain_table import PlainTable
from flowtt_torchrec.ops.lookup import DEFAULT_WORKSPACE_BYTES

torch.fx.wrap("bag_input")
torch.fx.wrap("counted_ids")
torch.fx.wrap("first_columns")
torch.fx.wrap("flat_ids")
torch.fx.wrap("shaped_like")
torch.fx.wrap("single_bag")


class TTEmbedding(PlainTable, nn.Embedding):
    """An `nn.Embedding` that is stored as Tensor-Train cores.

    It takes the stock arguments. The cores are fp32 and get a dense gradient, whatever `dtype` and `sparse` say.
    `weight` computes all rows, with a gradient; a write to it reaches the cores or raises.

    Args:
        on_bad_id, workspace_bytes: as in `TTEmbeddingBagCollection`.
        tt_fields: those of `TTConfig`, such as `tt_ranks`, `tt_order` and `hot_rows`.

    Raises:
        ValueError: for `max_norm`, `scale_grad_by_freq`, or a field outside its limits.

    Example::

        items = TTEmbedding(10_000_000, 64, padding_idx=0, tt_ranks=32)
        rows = items(history)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        on_bad_id: str = "warn",
        workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
        **tt_fields: Any,
    ) -> None:
        config = TTEmbeddingConfig(num_embeddings, embedding_dim, **_OWN_FIELDS | tt_fields)
        if _weight is not None:
            device, dtype = _weight.device, _weight.dtype
        stock = {"max_norm": max_norm, "norm_type": norm_type, "scale_grad_by_freq": scale_grad_by_freq}
        self.build(config, device, dtype, padding_idx, on_bad_id, workspace_bytes, sparse=sparse, **stock)
        self.start(_weight)
        self.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *args: Any, **options: Any) -> "TTEmbedding":  # type: ignore[override]
        """A table whose cores approximate `embeddings`, by TT-SVD. A warning states the error."""
        options.update(_weight=embeddings, _freeze=freeze)
        return cls(*_size_of(embeddings), *args, **options)

    def forward(self, input: Tensor) -> Tensor:
        ids = flat_ids(input)
        rows = first_columns(self.look_up_bags(ids, single_bag(ids), None), self.embedding_dim)
        if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript would compile a joined condition whole.
            if self.lookup_gives_padding_row(rows):
                return shaped_like(input, rows)
        return shaped_like(input, self.with_padding_row(ids, rows))


class TTEmbeddingBag(PlainTable, nn.EmbeddingBag):
    """An `nn.EmbeddingBag` that is stored as Tensor-Train cores. `TTEmbedding` says what it adds to the stock class.

    Raises:
        ValueError: for `mode="max"`, `max_norm`, `scale_grad_by_freq`, or a field outside its limits.

    Example::

        items = TTEmbeddingBag(10_000_000, 64, mode="sum", tt_ranks=32)
        pooled = items(ids, offsets)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        on_bad_id: str = "warn",
        workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
        **tt_fields: Any,
    ) -> None:
        config = TTEmbeddingBagConfig(num_embeddings, embedding_dim, **_OWN_FIELDS | tt_fields)
        if _weight is not None:
            device, dtype = _weight.device, _weight.dtype
        stock = {"max_norm": max_norm, "norm_type": norm_type, "scale_grad_by_freq": scale_grad_by_freq}
        stock |= {"mode": mode, "sparse": sparse, "include_last_offset": include_last_offset}  # type: ignore[dict-item]
        self.build(config, device, dtype, padding_idx, on_bad_id, workspace_bytes, **stock)
        self.start(_weight)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        *args: Any,
        **options: Any,
    ) -> "TTEmbeddingBag":
        """A table whose cores approximate `embeddings`, by TT-SVD. A warning states the error."""
        stock: list[Any] = [max_norm, norm_type, scale_grad_by_freq, mode, sparse, embeddings, *args]
        return cls(*_size_of(embeddings), *stock, **options).requires_grad_(not freeze)

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        is_mean, padding = self.mode == "mean", self.padding_idx
        bags = bag_input(input, offsets, per_sample_weights, self.include_last_offset, is_mean, padding)
        pooled = self.look_up_bags(bags[0], bags[1], bags[2])
        if is_mean and padding is not None:
            return pooled / counted_ids(bags[0], bags[1], padding)[:, None]
        return pooled


def table_for(config: Any, device: torch.device) -> PlainTable:
    """An uninitialized table for a collection, with the options that the stock collection gives its own."""
    dtype = torch.float32 if config.data_type == DataType.FP32 else torch.float16
    if isinstance(config, EmbeddingBagConfig):
        mode = "mean" if config.pooling == PoolingType.MEAN else "sum"
        return TTEmbeddingBag.of(config, device, dtype=dtype, mode=mode, include_last_offset=True)
    return TTEmbedding.of(config, device, dtype=dtype)


# What a table that is made by its constructor has in its config.
_OWN_FIELDS: dict[str, Any] = {"name": "embedding", "init_fn": nn.init.normal_}


def _size_of(embeddings: Tensor) -> tuple[int, int]:
    if embeddings.dim() != 2:
        raise ValueError(f"embeddings must have two dimensions, got the shape {tuple(embeddings.shape)}")
    return embeddings.shape[0], embeddings.shape[1]
