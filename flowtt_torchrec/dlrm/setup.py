"""Reads each kind of data, and builds the model and the loaders for it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from rich.console import Console

from flowtt_torchrec.data.interactions.prepare import Prepared
from flowtt_torchrec.data.prepare import Progress, prepare
from flowtt_torchrec.data.synthetic import synthetic_clicks
from flowtt_torchrec.dlrm.fingerprint import Fingerprint
from flowtt_torchrec.dlrm.interactions import interaction_tables, load_log, split_sequences, start_as_factorization
from flowtt_torchrec.dlrm.model import ClickModel, build_around, build_model
from flowtt_torchrec.dlrm.options import Dataset, Options
from flowtt_torchrec.dlrm.splits import Splits, click_features, split, training_rows
from flowtt_torchrec.dlrm.table import HashedIds, Scaling, load_table
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection


class Setup(NamedTuple):
    # With what the data decides filled in.
    options: Options
    model: ClickModel
    splits: Splits
    # By which a checkpoint recognizes its data.
    fingerprint: str
    # The mean number of ids of each feature.
    bag_sizes: Sequence[float]
    # What a checkpoint carries, so that `flowtt predict` can make the same features.
    extra: dict[str, Any]
    log: Prepared | None = None


def set_up(options: Options, world: World, console: Console) -> Setup:
    with console.status("Reading") as status:
        if options.has_interactions:
            return _interactions(options, world, console)
        kind = _table if options.dataset == Dataset.table else _criteo
        return kind(options, world, console, lambda rows: status.update(f"Reading: {rows:,} rows"))


def _criteo(options: Options, world: World, console: Console, on_progress: Progress) -> Setup:
    model = build_model(options)
    if options.data is None:
        console.print("No --data given: training on built-in synthetic clicks.")
        rows = synthetic_clicks()
    else:
        rows = prepare(options.data, options.cache or options.output / "prepared", on_progress)
    splits = split(rows, options, world, click_features(options))
    return Setup(options, model, splits, Fingerprint.of(rows), options.bag_sizes, {})


def _table(options: Options, world: World, console: Console, on_progress: Progress) -> Setup:
    table, options = load_table(options, on_progress)
    console.print(table.describe())
    scaling = Scaling.of(training_rows(table.rows, options))
    model, splits = (
        build_model(options, scaling.width),
        split(table.rows, options, world, HashedIds.of(table.hashes, options), scaling),
    )
    return Setup(options, model, splits, Fingerprint.of(table.rows), table.bag_sizes, {"scaling": vars(scaling)})


def _interactions(options: Options, world: World, console: Console) -> Setup:
    log, folder = load_log(options)
    sequences = log.sequences
    users, items = len(sequences.user_rows), len(sequences.item_rows)
    console.print(f"{len(sequences.items):,} interactions of {users:,} users with {items:,} items, in {folder}")
    tables = TTEmbeddingBagCollection(interaction_tables(sequences, options), device=torch.device("meta"))
    model, splits = build_around(tables, 1, options), split_sequences(sequences, options, world)
    start_as_factorization(model.dlrm)
    return Setup(options, model, splits, Fingerprint.of(sequences.rows()), (1, 1, options.history), {}, log)
