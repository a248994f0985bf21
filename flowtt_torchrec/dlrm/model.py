"""TorchRec's DLRM variants, with their loss."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRM_Projection
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.modules.embedding_modules import EmbeddingBagCollection

from flowtt_torchrec.conversion.compress import compress
from flowtt_torchrec.data.criteo import DENSE_NAMES, SPARSE_NAMES
from flowtt_torchrec.data.loader import ClickBatch
from flowtt_torchrec.dlrm.narrow import NarrowSparseArch
from flowtt_torchrec.dlrm.options import AUTO, Dataset, Embedding, Interaction, Options
from flowtt_torchrec.dlrm.table import column_tables
from flowtt_torchrec.errors import DoesNotFit, InputError
from flowtt_torchrec.modules.config import dense_bytes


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
    if sized:
        compress_tables(model, options)
    return model


def compress_tables(model: ClickModel, options: Options) -> None:
    """Give the dense tables of a new run's model the form that its flags ask for."""
    tables = model.collection.embedding_bag_configs()
    if options.embedding != Embedding.tt or all(table.num_embeddings < options.min_rows for table in tables):
        return
    try:
        compress(model, **compress_arguments(options, tables))
    except ValueError as error:
        raise (InputError if options.tt_ratio is None else DoesNotFit)(str(error)) from error


def compress_arguments(options: Options, tables: Sequence[EmbeddingBagConfig]) -> dict[str, Any]:
    """Those with which a new run calls `compress` on a model of the dense `tables`."""
    arguments: dict[str, Any] = {}
    small = sum(dense_bytes(table) for table in tables if table.num_embeddings < options.min_rows)
    if options.tt_ranks != AUTO:
        ranks = options.sizes("tt_ranks", (1, 2))
        arguments["tt_ranks"] = ranks[0], ranks[-1]
    elif options.tt_ratio and options.has_interactions and small:
        # A log has only two tables, so one that stays dense would leave no room. Its ratio is that of the other.
        large = sum(map(dense_bytes, tables)) - small
        arguments["max_bytes"] = small + int(large / options.tt_ratio)
    else:
        arguments["ratio"] = options.tt_ratio
    if options.tt_ranks == AUTO:
        arguments["hot_share"] = options.hot_share
    arguments |= {"group_size": options.group_size, "min_rows": options.min_rows}
    return {name: value for name, value in arguments.items() if value is not None}


def build_around(collection: EmbeddingBagCollection, dense_features: int, options: Options) -> ClickModel:
    tables = collection.embedding_bag_configs()
    narrow = [table.name for table in tables if table.num_embeddings >= options.min_rows]
    try:
        if options.narrow_dim is None:
            return ClickModel(_build_dlrm(collection, dense_features, options))
        # TorchRec's models take only tables of one width.
        wide = [dataclasses.replace(table, embedding_dim=options.embedding_dim) for table in tables]
        dlrm = _build_dlrm(EmbeddingBagCollection(wide, device=torch.device("meta")), dense_features, options)
    except ValueError as error:
        raise InputError(str(error)) from error
    dlrm.sparse_arch = NarrowSparseArch(collection, narrow, options.narrow_dim, options.embedding_dim)
    return ClickModel(dlrm)


def click_tables(options: Options) -> list[EmbeddingBagConfig]:
    """Before they are compressed."""
    if options.dataset == Dataset.table:
        return column_tables(options)
    pairs = zip(SPARSE_NAMES, options.table_rows, strict=True)
    return [EmbeddingBagConfig(rows, options.stored_dim(rows), name, feature_names=[name]) for name, rows in pairs]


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
