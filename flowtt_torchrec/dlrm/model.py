"""TorchRec's DLRM variants, with their loss."""

from typing import Any

import torch
from torch import Tensor, nn
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection

from flowtt_torchrec.conversion.compress import compress
from flowtt_torchrec.data.criteo import DENSE_NAMES, SPARSE_NAMES
from flowtt_torchrec.data.loader import ClickBatch
from flowtt_torchrec.dlrm.options import AUTO, Dataset, Embedding, Interaction, Options
from flowtt_torchrec.dlrm.table import column_tables
from flowtt_torchrec.errors import DoesNotFit, InputError


class ClickModel(nn.Module):
    def __init__(self, dlrm: DLRM) -> None:
        super().__init__()
        self.dlrm = dlrm

    @property
    def collection(self) -> EmbeddingBagCollection:
        return self.dlrm.sparse_arch.embedding_bag_collection

    def forward(self, batch: ClickBatch) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]:
        """The loss, and what TorchRec's pipelines hand back: the loss again, the logits, labels and weights."""
        logits = self.dlrm(batch.dense, batch.sparse).squeeze(-1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, batch.weights, reduction="sum")
        return loss, (loss.detach(), logits.detach(), batch.labels, batch.weights)


def build_model(options: Options, dense_features: int = len(DENSE_NAMES), *, sized: bool = True) -> ClickModel:
    """A model of clicks, with its tables on the meta device. The MLPs are on the CPU, to start alike on any device.

    Without `sized`, all tables are left dense, for a checkpoint to say what they become.
    """
    collection = EmbeddingBagCollection(click_tables(options), device=torch.device("meta"))
    model = build_around(collection, dense_features, options)
    if sized and options.embedding == Embedding.tt and max(options.table_rows) >= options.min_rows:
        arguments = compress_arguments(options)
        try:
            compress(model, **arguments)
        except ValueError as error:
            raise (DoesNotFit if "ratio" in arguments else InputError)(str(error)) from error
    return model


def compress_arguments(options: Options) -> dict[str, Any]:
    if options.tt_ranks == AUTO:
        optional = {name: value for name in ("hot_share", "group_size") if (value := getattr(options, name))}
        return {"ratio": options.tt_ratio, **optional, "min_rows": options.min_rows}
    ranks = options.sizes("tt_ranks", (1, 2))
    return {"tt_ranks": (ranks[0], ranks[-1]), "min_rows": options.min_rows}


def build_around(collection: EmbeddingBagCollection, dense_features: int, options: Options) -> ClickModel:
    try:
        return ClickModel(_build_dlrm(collection, dense_features, options))
    except ValueError as error:
        raise InputError(str(error)) from error


def click_tables(options: Options) -> list[EmbeddingBagConfig]:
    """Before they are compressed."""
    if options.dataset == Dataset.table:
        return column_tables(options)
    pairs = zip(SPARSE_NAMES, options.table_rows, strict=True)
    return [EmbeddingBagConfig(rows, options.embedding_dim, name, feature_names=[name]) for name, rows in pairs]


def _build_dlrm(collection: EmbeddingBagCollection, dense_features: int, options: Options) -> DLRM:
    dim = options.embedding_dim
    bottom = [64, dim] if options.dense_arch_layer_sizes is None else list(options.sizes("dense_arch_layer_sizes"))
    top = list(options.sizes("over_arch_layer_sizes"))
    if dim % 4:
        raise ValueError(f"--embedding-dim must be a multiple of 4 for FBGEMM's dense tables, got {dim}")
    if bottom[-1] != dim:
        raise ValueError(f"--dense-arch-layer-sizes must end in --embedding-dim, {dim}, got {bottom[-1]}")
    if len(top) < 2 or top[-1] != 1:
        raise ValueError(f"--over-arch-layer-sizes needs two or more sizes and must end in 1, got {top}")
    shared = (collection, dense_features, bottom, top)
    if options.interaction_type == Interaction.dcn:
        return DLRM_DCN(*shared, options.dcn_num_layers, options.dcn_low_rank_dim)
    if options.interaction_type == Interaction.projection:
        branches = [list(options.sizes(f"interaction_branch{number}_layer_sizes")) for number in (1, 2)]
        return DLRM_Projection(*shared, *branches)
    return DLRM(*shared)
