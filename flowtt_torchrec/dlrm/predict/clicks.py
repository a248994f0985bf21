"""Streams the rows to score: Criteo's, or those of a table with named columns."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from flowtt_torchrec.data.criteo import Block
from flowtt_torchrec.data.feed import feed
from flowtt_torchrec.data.loader import Loader
from flowtt_torchrec.data.prepare import is_prepared, open_prepared, open_table
from flowtt_torchrec.data.sources import list_files, read_blocks
from flowtt_torchrec.data.synthetic import synthetic_clicks
from flowtt_torchrec.data.table import TableBlock, read_table
from flowtt_torchrec.dlrm.fingerprint import Fingerprint
from flowtt_torchrec.dlrm.options import Dataset, Options
from flowtt_torchrec.dlrm.predict.trained import Trained
from flowtt_torchrec.dlrm.predict.work import ScoringBatch
from flowtt_torchrec.dlrm.splits import click_features, first_test_row
from flowtt_torchrec.dlrm.table import HashedIds
from flowtt_torchrec.errors import InputError


def click_work(
    trained: Trained, data: Path | None, test_rows: bool, batch_size: int, device: torch.device
) -> Iterator[ScoringBatch]:
    """Without `data`, the rows are the trainer's synthetic ones."""
    options = trained.options
    for block in _test_blocks(trained, data) if test_rows else _blocks(options, data):
        if isinstance(block, TableBlock) and trained.scaling:
            ids, id_name = HashedIds.of(block.hashes, options), "id"
            loader = Loader(block.rows, ids, batch_size, dense_features=trained.scaling)
        else:
            loader, id_name = Loader(block.rows, click_features(options), batch_size), "Id"
        for step, batch in enumerate(feed(loader, range(len(loader)), device)):
            rows = slice(step * batch_size, (step + 1) * batch_size)
            columns = {} if block.ids is None else {id_name: block.ids[rows]}
            if block.has_labels:
                columns["label"] = pa.array(block.rows["label"][rows].copy(), from_pandas=True).cast(pa.int8())
            yield ScoringBatch(columns, batch, np.ones(loader.rows_in(step), bool))


def _blocks(options: Options, data: Path | None) -> Iterator[Block | TableBlock]:
    is_table = options.dataset == Dataset.table
    if is_table and data is not None and is_prepared(data):
        table = open_table(data, options.schema)
        yield TableBlock(table.rows, 0, True, None, table.hashes)
        return
    if data is None or is_prepared(data):
        yield Block(synthetic_clicks() if data is None else open_prepared(data), 0)
        return
    first = None
    for path in list_files(data):
        blocks = read_table(path, options.schema, scoring=True) if is_table else read_blocks(path, scoring=True)
        for block in (block for block in blocks if len(block.rows)):
            kind = block.has_labels, None if block.ids is None else block.ids.type
            first = first or (path, kind)
            if kind != first[1]:
                raise InputError(f"{first[0]} and {path} differ in their label or Id columns; score them apart")
            yield block
    if first is None:
        raise InputError(f"{data}: there are no rows")


def _test_blocks(trained: Trained, data: Path | None) -> Iterator[Block | TableBlock]:
    """The rows that the run tested on. Data that is not the run's is an error, at its end at the latest."""
    total = Fingerprint.rows_in(trained.fingerprint)
    start, seen = first_test_row(total, trained.options), Fingerprint(total)
    stop = start + trained.test_rows if trained.test_rows else total
    if data is None and Fingerprint.of(synthetic_clicks()) != trained.fingerprint:
        raise InputError("--test-rows needs the run's training data as --data")
    for block in _blocks(trained.options, data):
        rows = slice(max(start - seen.rows, 0), max(stop - seen.rows, 0))
        seen.add(block.rows)
        if len(block.rows[rows]):
            yield block._replace(rows=block.rows[rows], ids=None if block.ids is None else block.ids[rows])
    if str(seen) != trained.fingerprint:
        raise InputError(f"--test-rows needs the run's training data, {trained.fingerprint}, but {data} has {seen}")
