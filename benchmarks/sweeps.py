"""Varies meta-40 in one way at a time, as `flowtt bench` would time it.

python -m benchmarks.sweeps
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import torch

from flowtt_torchrec.bench import report
from flowtt_torchrec.bench.custom import table_of
from flowtt_torchrec.bench.measure import Settings, compare
from flowtt_torchrec.bench.workloads import WORKLOADS, Workload, uniform_ids
from flowtt_torchrec.tt.shape import ORDERED_GROUP_SIZE

BASE = WORKLOADS["meta-40"]
SETTINGS = Settings(torch.device("cuda", 0), repeats=45)


def reshaped(shapes: Iterable[tuple[int, int]]) -> Workload:
    """The tables take the (dimension, rank) pairs in turn."""
    pairs = zip(BASE.tables, itertools.cycle(shapes))
    return dataclasses.replace(BASE, tables=tuple(table_of(t.rows, dim, t.pooling, rank) for t, (dim, rank) in pairs))


def cases() -> Iterator[tuple[str, Workload, Settings]]:
    for size in 512, 2048, 8192, 32_768, 131_072:
        yield f"batch {size:,}", dataclasses.replace(BASE, batch_size=size), SETTINGS
    for dim, rank in [*itertools.product((16, 32, 64), (8, 16, 32)), (32, 64)]:
        if (dim, rank) != (32, 32):
            yield f"dimension {dim}, rank {rank}", reshaped([(dim, rank)]), SETTINGS
    yield "three shapes mixed", reshaped([(16, 16), (32, 32), (64, 32)]), SETTINGS
    grouped = tuple(dataclasses.replace(table, group_size=ORDERED_GROUP_SIZE) for table in BASE.tables)
    yield f"`group_size={ORDERED_GROUP_SIZE}`", dataclasses.replace(BASE, tables=grouped), SETTINGS
    yield "weighted bags", BASE, dataclasses.replace(SETTINGS, weighted=True)
    yield "Adagrad", BASE, dataclasses.replace(SETTINGS, optimizer="adagrad")
    yield "uniform ids", dataclasses.replace(BASE, sampler=uniform_ids), SETTINGS


def main() -> None:
    print(report.HEADER)
    for case in cases():
        print(report.table_row(compare(*case)), flush=True)


if __name__ == "__main__":
    main()
