"""The tables and the data of a run on Amazon reviews or MovieLens."""

import dataclasses
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchrec.models.dlrm import DLRM, InteractionArch
from torchrec.modules.embedding_configs import EmbeddingBagConfig, PoolingType

from flowtt_torchrec.data.interactions.examples import ExampleLoader, Examples
from flowtt_torchrec.data.interactions.prepare import Prepared, prepare
from flowtt_torchrec.data.interactions.reader import Interactions
from flowtt_torchrec.data.interactions.sequences import Sequences
from flowtt_torchrec.dlrm.options import Dataset, Embedding, Options
from flowtt_torchrec.dlrm.run_folder import CHECKPOINTS, resumed_record
from flowtt_torchrec.dlrm.splits import Splits
from flowtt_torchrec.dlrm.trained_log import find_trained_log, has_names, resumed_log
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.tt.shape import group_factors

# Half-widths of the tables' starting ranges. A user's row starts small and learns slowly, or it memorizes their items.
ITEM_RANGE, USER_RANGE = 0.05, 0.005
# The top MLP's last inputs are the products user-item, user-history and item-history.
_CANDIDATE_PRODUCTS = [-3, -1]
# Keeps the path's ReLUs open for products down to minus this.
_PATH_BIAS = 1.0
# The options that the rows of a prepared log depend on.
_PREPARED_BY = ("validate", "order", "embedding", "hashed_rows", "group_size", "min_rows")


def load_log(options: Options) -> tuple[Prepared, Path]:
    """The prepared log, and the folder that holds it."""
    if options.data is None:
        raise InputError(f"--dataset {Dataset(options.dataset).value} needs --data")
    cache = options.cache or options.output / "prepared"
    resumed = resumed_record(options)
    if resumed is not None:
        step = options.output / CHECKPOINTS / resumed["folder"]
        fingerprint = resumed["settings"].get("data", "")
        trained = find_trained_log(step, cache, fingerprint)
        if trained is not None or has_names(step):
            return resumed_log(options, options.data, cache, trained, step, fingerprint)
    settings = {name: getattr(options, name) for name in _PREPARED_BY}
    is_new = resumed is None
    return prepare(options.data, options.reading, cache, settings, lambda log: to_sequences(log, options), is_new)


def to_sequences(log: Interactions, options: Options) -> Sequences:
    def row_factors(rows: int) -> tuple[int, ...] | None:
        # Hashing gets the order that cores get, so that related ids share a row.
        shares_rows = options.embedding == Embedding.tt or options.hashed_rows
        return group_factors(rows, options.group_size) if shares_rows and rows >= options.min_rows else None

    def stored(rows: np.ndarray) -> np.ndarray:
        return rows.astype(np.int64) * options.stored_rows(len(rows)) // len(rows)

    sequences = Sequences.of(log, options.validate)
    if not len(Examples(sequences, options.history, held_out=False)):
        raise InputError(
            f"{options.data}: no user has the {3 + options.validate} different items that it takes to both train and "
            f"test; there are {len(log.users):,} rows, {len(log.user_names):,} users and {len(log.item_names):,} items"
        )
    if options.order:
        sequences = sequences.ordered(row_factors)
    return dataclasses.replace(sequences, user_rows=stored(sequences.user_rows), item_rows=stored(sequences.item_rows))


def interaction_tables(sequences: Sequences, options: Options) -> list[EmbeddingBagConfig]:
    """Before they are compressed. The history is the mean of its items' rows, in the same table as the candidate's."""
    return [
        EmbeddingBagConfig(
            options.stored_rows(len(rows)),
            options.stored_dim(len(rows)),
            name,
            feature_names=features,
            weight_init_min=-spread,
            weight_init_max=spread,
            pooling=PoolingType.MEAN,
        )
        for name, rows, features, spread in (
            ("user", sequences.user_rows, ["user"], USER_RANGE),
            ("item", sequences.item_rows, ["item", "history"], ITEM_RANGE),
        )
    ]


@torch.no_grad()
def start_as_factorization(dlrm: DLRM) -> None:
    """Give the top MLP one path on which the logit is the candidate's dot product with the user and the history.

    From a random start the logit falls with that product as often as it rises, or hardly depends on it. The history
    shares the candidate's table, which cannot learn to make related items unlike, so such a run stalls near AUC 0.5.
    """
    if not isinstance(dlrm.inter_arch, InteractionArch):
        return
    first, *others = (module for module in dlrm.over_arch.modules() if isinstance(module, nn.Linear))
    first.weight[0], first.bias[0] = 0, _PATH_BIAS
    first.weight[0, _CANDIDATE_PRODUCTS] = 1
    for layer in others[:-1]:
        layer.weight[0], layer.weight[:, 0], layer.bias[0] = 0, 0, 0
    for layer in others:
        layer.weight[0, 0] = 1
    others[-1].bias.sub_(_PATH_BIAS)


def split_sequences(sequences: Sequences, options: Options, world: World) -> Splits:
    batch, ranks = options.rows_per_step(world.size), (world.rank, world.size)
    test_batch = options.test_batch_size * world.size if options.test_batch_size else batch
    training, held_out = (Examples(sequences, options.history, held_out) for held_out in (False, True))
    train = ExampleLoader(
        training, batch, *ranks, options.limit_train_batches, options.drop_last_training_batch, options.seed
    )
    if not len(train):
        raise InputError(f"--drop-last-training-batch leaves nothing: {len(training)} rows are under one batch")
    limits = (options.limit_val_batches, 0) if options.validate else (0, options.limit_test_batches)
    return Splits(train, *(ExampleLoader(held_out, test_batch, *ranks, limit) for limit in limits))
