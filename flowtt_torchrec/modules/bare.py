"""An embedding outside any collection, in the form in which `compress` and `like` see a collection."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.modules.embedding_configs import DataType, EmbeddingBagConfig, EmbeddingConfig, PoolingType

from flowtt_torchrec.modules.config import TTConfig
from flowtt_torchrec.modules.embedding import TTEmbedding, TTEmbeddingBag
from flowtt_torchrec.modules.plain_table import POOLINGS, PlainTable, refusal

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
# The name of a table that is the whole model.
ROOT_NAME = "embedding"
_OPTIONS = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse", "mode", "include_last_offset")
_DATA_TYPES = {torch.float16: DataType.FP16, torch.bfloat16: DataType.BF16}
# Enough rows to measure the mean and deviation to about one percent.
_SAMPLE_ROWS = 4096


class BareTable:
    """Stands for a collection whose one table is `module`, and has the module's `path` in its model for a name."""

    def __init__(self, path: str, module: Any) -> None:
        self.path = path
        self.module = module
        self.name = path or ROOT_NAME
        self.is_pooled = isinstance(module, nn.EmbeddingBag)

    @functools.cached_property
    def config(self) -> Any:
        module = self.module
        if isinstance(module, PlainTable):
            config = copy.copy(module.config)
            config.name = self.name
            return config
        fields = {"data_type": _DATA_TYPES.get(module.weight.dtype, DataType.FP32), "init_fn": _like(module.weight)}
        if not self.is_pooled:
            return EmbeddingConfig(*module.weight.shape, self.name, **fields)
        pooling = POOLINGS.get(module.mode, PoolingType.NONE)
        return EmbeddingBagConfig(*module.weight.shape, self.name, pooling=pooling, **fields)

    def obstacle(self) -> str | None:
        """Why no other kind of table can take its place."""
        module = self.module
        if type(module) not in (*EMBEDDINGS, TTEmbedding, TTEmbeddingBag):
            return f"it is a {type(module).__name__}, whose own methods would be lost"
        if "forward" in vars(module):
            return "its forward was replaced"
        if not isinstance(module, PlainTable) and type(module.weight) is not nn.Parameter:
            return f"its weight is a {type(module.weight).__name__}, not an ordinary parameter"
        reasons = (refusal(name, value) for name, value in self._options().items())
        return next(filter(None, reasons), None)

    def empty(self, config: Any, device: Any) -> Any:
        """An uninitialized table of the stock or TT `config`, with the options and the mode of `module`."""
        module, options = self.module, self._options()
        if isinstance(config, TTConfig):
            if isinstance(module, PlainTable):
                options |= {"on_bad_id": module.on_bad_id, "workspace_bytes": module.workspace_bytes}
            kind = TTEmbeddingBag if self.is_pooled else TTEmbedding
            return kind.of(config, device, dtype=self.dtype, **options).train(module.training)
        stock = nn.EmbeddingBag if self.is_pooled else nn.Embedding
        table = stock(config.num_embeddings, config.embedding_dim, device="meta", dtype=self.dtype, **options)
        return table.to_empty(device=device).train(module.training)

    @property
    def dtype(self) -> torch.dtype:
        module = self.module
        return module.output_dtype if isinstance(module, PlainTable) else module.weight.dtype

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self.module, name) for name in _OPTIONS if name in vars(self.module)}


def padding_row(table: Any) -> Tensor:
    """The memory of the row at `padding_idx`, in a stock or TT table."""
    if isinstance(table, PlainTable):
        return table.padding_row
    row: Tensor = table.weight.detach()[table.padding_idx]
    return row


def _like(weight: Tensor) -> Any:
    """What draws rows of the mean and deviation that `weight` has. The stock module keeps no record of its own."""
    if weight.is_meta or not weight.numel():
        return nn.init.normal_
    sample = weight.detach()[:: max(len(weight) // _SAMPLE_ROWS, 1)].float()
    std, mean = map(float, torch.std_mean(sample.nan_to_num(0, 0, 0), correction=0))
    is_centred = abs(mean) < 5 * std / sample.numel() ** 0.5
    return functools.partial(nn.init.normal_, mean=0.0 if is_centred else mean, std=std)
