"""Streams the Criteo rows to score."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from flowtt_torchrec.data.criteo import Block
from flowtt_torchrec.data.feed import feed
from flowtt_torchrec.data.loader import Loader
from flowtt_torchrec.data.prepare import is_prepared, open_prepared
from flowtt_torchrec.data.sources import list_files, read_blocks
from flowtt_torchrec.data.synthetic import synthetic_clicks
from flowtt_torchrec.dlrm.fingerprint import Fingerprint
from flowtt_torchrec.dlrm.predict.trained import Trained
from flowtt_torchrec.dlrm.predict.work import ScoringBatch
from flowtt_torchrec.dlrm.splits import click_features, first_test_row
from flowtt_torchrec.errors import InputError


def click_work(
    trained: Trained, data: Path | None, test_rows: bool, batch_size: int, device: torch.device
) -> Iterator[ScoringBatch]:
    """Without `data`, the rows are the trainer's synthetic ones."""
    blocks = _test_blocks(trained, data) if test_rows else _blocks(data)
    for block in blocks:
        loader = Loader(block.rows, click_features(trained.options), batch_size)
        for step, batch in enumerate(feed(loader, range(len(loader)), device)):
            rows = slice(step * batch_size, (step + 1) * batch_size)
            columns = {} if block.ids is None else {"Id": block.ids[rows]}
            if block.has_labels:
                columns["label"] = pa.array(block.rows["label"][rows], from_pandas=True).cast(pa.int8())
            yield ScoringBatch(columns, batch, np.ones(loader.rows_in(step), bool))


def _blocks(data: Path | None) -> Iterator[Block]:
    if data is None or is_prepared(data):
        yield Block(synthetic_clicks() if data is None else open_prepared(data), 0)
        return
    first = None
    for path in list_files(data):
        for block in filter(lambda block: len(block.rows), read_blocks(path, scoring=True)):
            kind = block.has_labels, None if block.ids is None else block.ids.type
            first = first or (path, kind)
            if kind != first[1]:
                raise InputError(f"{first[0]} and {path} differ in their label or Id columns; score them apart")
            yield block
    if first is None:
        raise InputError(f"{data}: there are no rows")


def _test_blocks(trained: Trained, data: Path | None) -> Iterator[Block]:
    """The rows that the run tested on. Data that is not the run's is an error, at its end at the latest."""
    total = Fingerprint.rows_in(trained.fingerprint)
    start, seen = first_test_row(total, trained.options), Fingerprint(total)
    stop = start + trained.test_rows if trained.test_rows else total
    if data is None and Fingerprint.of(synthetic_clicks()) != trained.fingerprint:
        raise InputError("--test-rows needs the run's training data as --data")
    for block in _blocks(data):
        rows = slice(max(start - seen.rows, 0), max(stop - seen.rows, 0))
        seen.add(block.rows)
        if len(block.rows[rows]):
            yield block._replace(rows=block.rows[rows], ids=None if block.ids is None else block.ids[rows])
    if str(seen) != trained.fingerprint:
        raise InputError(f"--test-rows needs the run's training data, {trained.fingerprint}, but {data} has {seen}")
