"""Workloads from a user's own table shapes, and from the traces of facebookresearch/dlrm_datasets."""

import gzip
import io
import pickle
import re
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from flowtt_torchrec.bench.workloads import Sampler, TableLoad, Workload, meta_ids
from flowtt_torchrec.errors import InputError
from flowtt_torchrec.tt.shape import TTShape

# The traces hold no table shapes; this is the FlowTT paper's setting for them.
TRACE_DIM = 32


def table_of(rows: int, dim: int, pooling: int, rank: int) -> TableLoad:
    """The table with the column factors that a `TTEmbeddingBagConfig` would choose."""
    q1, q2, q3 = TTShape.choose(rows, dim, rank).q
    return TableLoad(rows, pooling, (q1, q2, q3), (rank, rank), q1 * q2 * q3 - dim)


def from_shapes(shapes: list[str], rank: int, batch_size: int, sampler: Sampler) -> Workload:
    tables = []
    for shape in shapes:
        if not (found := re.fullmatch(r"([0-9][0-9_]*)x([0-9]+)(?:x([1-9][0-9]*))?", shape.lower())):
            raise InputError(f"--table {shape!r} is not ROWSxDIM or ROWSxDIMxIDS_PER_BAG, such as 40000000x128x20")
        try:
            tables.append(table_of(int(found[1]), int(found[2]), int(found[3] or 1), rank))
        except ValueError as error:
            raise InputError(f"--table {shape}: {error}") from error
    return Workload(tuple(tables), batch_size, sampler)


@dataclass(frozen=True)
class Trace(Workload):
    """Its batches are successive runs of the recorded samples."""

    ids: Tensor = field(repr=False)
    offsets: Tensor = field(repr=False)

    def batch(self, seed: int, device: str = "cuda") -> list[tuple[Tensor, Tensor]]:
        samples = (len(self.offsets) - 1) // len(self.tables)
        first = seed % (samples // self.batch_size) * self.batch_size
        bounds = [self.offsets[table * samples + first :][: self.batch_size + 1] for table in range(len(self.tables))]
        return [(self.ids[own[0] : own[-1]].to(device).long(), own.diff().to(device)) for own in bounds]


def from_trace(path: Path, rank: int, batch_size: int) -> Trace:
    """Each table gets as many rows as its largest id needs."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        ids, offsets, lengths = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        _, samples = lengths.shape
        consistent = torch.equal(offsets.long().diff(), lengths.long().flatten()) and offsets[-1] == len(ids)
    except pickle.UnpicklingError as error:
        raise InputError(f"{path} is not a file of plain tensors saved by torch.save") from error
    except (OSError, EOFError, zlib.error, RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
        raise InputError(f"{path} is not a trace of (indices, offsets, lengths[tables, batch]): {error}") from error
    if not consistent or ids.is_floating_point() or not len(ids) or ids.min() < 0:
        raise InputError(f"{path}: the indices must be integers from 0, and the offsets must match the lengths")
    parts = ids.split(lengths.sum(1).tolist())
    try:
        tables = [
            table_of(int(own.max()) + 1 if len(own) else 1, TRACE_DIM, len(own) // samples, rank) for own in parts
        ]
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    return Trace(tuple(tables), min(batch_size, samples), meta_ids, ids, offsets.long())
