"""Streams the rows to score: Criteo's, or those of a table with named columns."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from flowtt_torchrec.data.criteo import Block, stored_bag_sizes
from flowtt_torchrec.data.criteo_reader import read_criteo
from flowtt_torchrec.data.feed import feed
from flowtt_torchrec.data.loader import Loader
from flowtt_torchrec.data.prepare import check_reader_version, is_prepared, open_prepared, open_table
from flowtt_torchrec.data.sources import list_files
from flowtt_torchrec.data.synthetic import synthetic_clicks
from flowtt_torchrec.data.table import TableBlock, read_table
from flowtt_torchrec.data.tabular import Reading
from flowtt_torchrec.dlrm.fingerprint import Fingerprint
from flowtt_torchrec.dlrm.options import Dataset, Distribution, Options
from flowtt_torchrec.dlrm.predict.options import PredictOptions
from flowtt_torchrec.dlrm.predict.trained import Trained
from flowtt_torchrec.dlrm.predict.work import ScoringBatch
from flowtt_torchrec.dlrm.splits import click_features, first_test_row
from flowtt_torchrec.dlrm.table import HashedIds
from flowtt_torchrec.errors import InputError


def click_work(trained: Trained, request: PredictOptions, device: torch.device) -> Iterator[ScoringBatch]:
    """Without `request.data`, the rows are the trainer's synthetic ones."""
    options = trained.options
    batch_size = request.batch_size
    reading = Reading(request.columns, options.reading.version, root=request.data)
    if request.test_rows:
        as_trained = dataclasses.replace(reading, columns=request.columns or options.columns, scores_empty_rows=False)
        blocks = _test_blocks(trained, request.data, as_trained)
    else:
        blocks = _blocks(options, request.data, reading)
    for block in blocks:
        if isinstance(block, TableBlock) and trained.scaling:
            ids, id_name = HashedIds.of(block.hashes, options), "id"
            loader = Loader(block.rows, ids, batch_size, dense_features=trained.scaling)
        else:
            _check_bags(block.rows, options, request.data)
            loader, id_name = Loader(block.rows, click_features(options), batch_size), "Id"
        for step, batch in enumerate(feed(loader, range(len(loader)), device)):
            rows = slice(step * batch_size, (step + 1) * batch_size)
            columns = {} if block.ids is None else {id_name: block.ids[rows]}
            if block.has_labels:
                columns["label"] = pa.array(block.rows["label"][rows].copy(), from_pandas=True).cast(pa.int8())
            yield ScoringBatch(columns, batch, np.ones(loader.rows_in(step), bool))


def _check_bags(rows: np.ndarray, options: Options, data: Path | None) -> None:
    """A model that was trained on stored bags scores only those, and no other model does."""
    is_stored = options.multi_hot_distribution_type == Distribution.stored
    sizes = stored_bag_sizes(rows)
    if is_stored and sizes != options.bag_sizes:
        raise InputError(f"the run was trained on arrays with bags of {options.multi_hot_sizes} ids, unlike {data}")
    if sizes is not None and not is_stored:
        raise InputError(f"{data} has its own bags, but the run was trained on rows with one id for each feature")


def _blocks(options: Options, data: Path | None, reading: Reading) -> Iterator[Block | TableBlock]:
    if data is None:
        yield Block(synthetic_clicks())
    elif not is_prepared(data):
        yield from _file_blocks(options, data, reading)
    elif options.dataset == Dataset.table:
        table = open_table(data, options.schema)
        check_reader_version(data, reading.version)
        yield TableBlock(table.rows, True, None, table.hashes)
    else:
        rows = open_prepared(data)
        check_reader_version(data, reading.version)
        yield Block(rows)


def _file_blocks(options: Options, data: Path, reading: Reading) -> Iterator[Block | TableBlock]:
    first_path = None
    first_kind = None
    for path in list_files(data):
        blocks: Iterator[Block | TableBlock]
        if options.dataset == Dataset.table:
            blocks = read_table(path, options.schema, scoring=True, reading=reading)
        else:
            blocks = read_criteo(path, scoring=True, reading=reading)
        for block in blocks:
            kind = block.has_labels, None if block.ids is None else block.ids.type
            first_path = first_path or path
            first_kind = first_kind or kind
            if kind != first_kind:
                raise InputError(f"{first_path} and {path} differ in their label or Id columns; score them apart")
            yield block
    if first_path is None:
        raise InputError(f"{data}: there are no rows")


def _test_blocks(trained: Trained, data: Path | None, reading: Reading) -> Iterator[Block | TableBlock]:
    """The rows that the run tested on. Data that is not the run's is an error, at its end at the latest."""
    total = Fingerprint.rows_in(trained.fingerprint)
    start, seen = first_test_row(total, trained.options), Fingerprint(total)
    stop = start + trained.test_rows if trained.test_rows else total
    if data is None and Fingerprint.of(synthetic_clicks()) != trained.fingerprint:
        raise InputError("--test-rows needs the run's training data as --data")
    for block in _blocks(trained.options, data, reading):
        rows = slice(max(start - seen.rows, 0), max(stop - seen.rows, 0))
        seen.add(block.rows)
        if len(block.rows[rows]):
            yield block._replace(rows=block.rows[rows], ids=None if block.ids is None else block.ids[rows])
    if str(seen) != trained.fingerprint:
        raise InputError(f"--test-rows needs the run's training data, {trained.fingerprint}, but {data} has {seen}")
