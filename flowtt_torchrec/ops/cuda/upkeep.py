"""Launches the kernels of csrc/backward/upkeep.cu, which count a batch and admit rows to the hot rows."""

from collections.abc import Sequence
from ctypes import c_uint64

from torch import Tensor

from flowtt_torchrec.ops import hot
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.addresses import Addresses
from flowtt_torchrec.ops.cuda.runtime import Gpu
from flowtt_torchrec.ops.cuda.tiling import THREADS, ceil_div
from flowtt_torchrec.ops.cuda.wave import Wave
from flowtt_torchrec.ops.layout import Layout

# Each table gets an equal share of a grid that fills a GPU several times, unless its buckets need fewer blocks.
BUCKET_BLOCKS = 4096


class Upkeep:
    """For `tables`, which all have hot rows and features."""

    def __init__(self, gpu: Gpu, layout: Layout, tables: Sequence[int]) -> None:
        self._gpu = gpu
        self._wave = Wave(gpu, layout, tables)
        hashed = any(feature.maps_ids for feature in layout.features)
        constants = hot.CONSTANTS | {"THREADS": THREADS, "HASHED": int(hashed)}
        self._count_hits, self._count_votes, self._admit_rows = (
            gpu.kernel("backward/upkeep.cu", name, constants, THREADS)
            for name in ("count_hits", "count_votes", "admit_rows")
        )
        buckets = [hot.buckets_of(layout.hot_rows[table]) for table in tables]
        self._ballot_bytes = structs.BALLOT * (sum(buckets) + len(tables))
        self._bucket_blocks = len(tables) * min(ceil_div(max(buckets), THREADS), ceil_div(BUCKET_BLOCKS, len(tables)))

    def __call__(self, batch: Batch, addresses: Addresses, skipped: Tensor | None = None) -> None:
        gpu = self._gpu
        wave = self._wave.describe(batch, addresses)
        memory = gpu.allocate(self._ballot_bytes)
        ballots = c_uint64(memory.data_ptr())
        skips = c_uint64(0 if skipped is None else skipped.data_ptr())
        record = structs.describe_batch(batch)
        id_blocks = self._wave.num_features * max(ceil_div(min(len(batch.ids), hot.SAMPLE), THREADS), 1)
        with gpu.current_stream() as stream:
            gpu.clear(ballots.value, self._ballot_bytes, stream)
            gpu.launch(self._count_hits, id_blocks, stream, wave.record, record, skips, ballots)
            gpu.launch(self._count_votes, id_blocks, stream, wave.record, record, skips, ballots)
            gpu.launch(self._admit_rows, self._bucket_blocks, stream, wave.record, skips, ballots)
