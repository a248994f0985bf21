"""The users and items to score: a file's, or those that the run held out."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from flowtt_torchrec.data.interactions.examples import Examples
from flowtt_torchrec.data.interactions.pairs import Pairs
from flowtt_torchrec.data.interactions.prepare import Prepared
from flowtt_torchrec.data.interactions.reader import read_interactions
from flowtt_torchrec.data.loader import ClickBatch
from flowtt_torchrec.data.tabular import Reading
from flowtt_torchrec.dlrm.predict.trained import Trained
from flowtt_torchrec.dlrm.predict.work import ScoringBatch
from flowtt_torchrec.dlrm.trained_log import check_training_log

_UNKNOWN = pa.array([None, "user", "item", "both"])


def file_work(
    trained: Trained, log: Prepared, data: Path, columns: str | None, batch_size: int
) -> Iterator[ScoringBatch]:
    """A row with a name that `log` lacks has no table row, and is not scored."""
    file = read_interactions(data, columns, scoring=True, version=trained.options.reading.version)
    users = _numbers(file.user_names, log.user_names)[file.users]
    items = _numbers(file.item_names, log.item_names)[file.items]
    unknown = (users < 0) + 2 * (items < 0)
    pairs = Pairs.of(users, items, log.sequences, trained.options.history)
    for start in range(0, len(users), batch_size):
        rows = slice(start, start + batch_size)
        known = unknown[rows] == 0
        names = {"user": file.user_names.take(file.users[rows]), "item": file.item_names.take(file.items[rows])}
        batch = _batch(Pairs(*(part[rows][known] for part in pairs)), log) if known.any() else None
        yield ScoringBatch(names | {"unknown": _UNKNOWN.take(unknown[rows])}, batch, known)


def held_out_work(
    trained: Trained, log: Prepared, data: Path | None, columns: str | None, batch_size: int
) -> Iterator[ScoringBatch]:
    """Each user's held-out item, then its negative. `data` is only checked, since `log` has all that it takes."""
    if data is not None:
        reading = Reading(columns or trained.options.columns, trained.options.reading.version)
        check_training_log(data, reading, trained.options.validate, log)
    examples = Examples(log.sequences, trained.options.history, held_out=True)
    count = trained.test_rows or len(examples)
    for start in range(0, count, batch_size):
        pairs, positive = examples.pairs(np.arange(start, min(start + batch_size, count)), draw=0)
        names = {"user": log.user_names.take(pairs.users), "item": log.item_names.take(pairs.items)}
        yield ScoringBatch(
            names | {"label": pa.array(positive.astype(np.int8))}, _batch(pairs, log), np.ones_like(positive)
        )


def _numbers(names: pa.Array, known: pa.Array) -> np.ndarray:
    """The place of each name in `known`, or -1."""
    return pc.index_in(names, known).fill_null(-1).to_numpy().astype(np.int64)


def _batch(pairs: Pairs, log: Prepared) -> ClickBatch:
    unused = torch.zeros(len(pairs.users))
    return ClickBatch(*pairs.inputs(log.sequences), labels=unused, weights=unused)
