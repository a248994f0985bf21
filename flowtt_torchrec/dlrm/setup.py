"""Reads each kind of data, and builds the model and the loaders for it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from rich.console import Console

from flowtt_torchrec.data.criteo import stored_bag_sizes
from flowtt_torchrec.data.interactions.prepare import Prepared
from flowtt_torchrec.data.manifest import Manifest
from flowtt_torchrec.data.prepare import Progress, check_reader_version, is_prepared, prepare
from flowtt_torchrec.data.sources import is_array, list_files
from flowtt_torchrec.data.synthetic import synthetic_clicks
from flowtt_torchrec.dlrm.fingerprint import Fingerprint
from flowtt_torchrec.dlrm.interactions import (
    interaction_tables,
    load_log,
    split_sequences,
    start_as_factorization,
)
from flowtt_torchrec.dlrm.model import ClickModel, build_around, build_model, compress_tables
from flowtt_torchrec.dlrm.options import Dataset, Options, stored_reader_version
from flowtt_torchrec.dlrm.run_folder import resumed_record
from flowtt_torchrec.dlrm.splits import Splits, click_features, split, training_rows, with_stored_bags
from flowtt_torchrec.dlrm.table import HashedIds, Scaling, load_table
from flowtt_torchrec.dlrm.world import World
from flowtt_torchrec.modules.collection import TTEmbeddingBagCollection


class Setup(NamedTuple):
    # With what the data decides filled in.
    options: Options
    # The tables of a resumed run are still dense: it takes them from its checkpoint, whatever the flags now choose.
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
    options = dataclasses.replace(options, reader_version=_reader_version(options))
    if options.data is not None and is_prepared(options.data):
        check_reader_version(options.data, options.reading.version)
    with console.status("Reading") as status:
        if options.has_interactions:
            return _interactions(options, world, console)
        kind = _table if options.dataset == Dataset.table else _criteo
        return kind(options, world, console, lambda rows: status.update(f"Reading: {rows:,} rows"))


def _reader_version(options: Options) -> int:
    """A resumed run keeps its own, and a new run on prepared rows takes theirs."""
    resumed = resumed_record(options)
    if resumed is not None:
        return stored_reader_version(resumed["settings"])
    if options.reader_version is None and options.data is not None and is_prepared(options.data):
        return Manifest.read(options.data).reader_version
    return options.reading.version


def _criteo(options: Options, world: World, console: Console, on_progress: Progress) -> Setup:
    # Flags that allow no model are reported before a long conversion. The tables of arrays may yet change.
    if options.data is not None and not is_prepared(options.data) and not is_array(list_files(options.data)[0]):
        with torch.random.fork_rng(devices=[]):
            build_model(options, sized=resumed_record(options) is None)
    if options.data is None:
        console.print("No --data given: training on built-in synthetic clicks.")
        rows = synthetic_clicks()
    else:
        cache = options.cache or options.output / "prepared"
        rows = prepare(options.data, cache, on_progress, reading=options.reading)
    options = with_stored_bags(options, stored_bag_sizes(rows))
    model = build_model(options, sized=resumed_record(options) is None)
    splits = split(rows, options, world, click_features(options))
    return Setup(options, model, splits, Fingerprint.of(rows), options.bag_sizes, {})


def _table(options: Options, world: World, console: Console, on_progress: Progress) -> Setup:
    table, options = load_table(options, on_progress)
    console.print(table.describe())
    scaling = Scaling.of(training_rows(table.rows, options))
    model = build_model(options, scaling.width, sized=resumed_record(options) is None)
    splits = split(table.rows, options, world, HashedIds.of(table.hashes, options), scaling)
    return Setup(options, model, splits, Fingerprint.of(table.rows), table.bag_sizes, {"scaling": vars(scaling)})


def _interactions(options: Options, world: World, console: Console) -> Setup:
    log, folder = load_log(options)
    sequences = log.sequences
    users, items = len(sequences.user_rows), len(sequences.item_rows)
    console.print(f"{len(sequences.items):,} interactions of {users:,} users with {items:,} items, in {folder}")
    tables = interaction_tables(sequences, options)
    model = build_around(TTEmbeddingBagCollection(tables, device=torch.device("meta")), 1, options)
    if resumed_record(options) is None:
        compress_tables(model, options)
    splits = split_sequences(sequences, options, world)
    start_as_factorization(model.dlrm)
    return Setup(options, model, splits, Fingerprint.of(sequences.rows()), (1, 1, options.history), {}, log)
