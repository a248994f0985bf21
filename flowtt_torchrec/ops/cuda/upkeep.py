"""Launches the kernels of csrc/upkeep.cu, which count a batch and admit rows to the hot rows."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from flowtt_torchrec.ops import hot
from flowtt_torchrec.ops.batch import Batch
from flowtt_torchrec.ops.cuda import structs
from flowtt_torchrec.ops.cuda.runtime import Gpu
from flowtt_torchrec.ops.cuda.tiling import THREADS
from flowtt_torchrec.ops.cuda.wave import Wave
from flowtt_torchrec.ops.layout import Layout

# Each table gets an equal share of a grid that fills a GPU several times, unless its buckets need fewer blocks.
BUCKET_BLOCKS = 4096


class Upkeep:
    """For `tables`, which all have hot rows and features."""

    def __init__(self, gpu: Gpu, layout: Layout, tables: Sequence[int]) -> None:
        self._gpu, self._wave = gpu, Wave(gpu, layout, tables)
        constants = hot.CONSTANTS | {"HASHED": int(any(feature.hashed for feature in layout.features))}
        self._kernels = [
            gpu.kernel("upkeep.cu", name, constants) for name in ("count_hits", "count_votes", "admit_rows")
        ]
        buckets = [hot.buckets_of(layout.hot_rows[table]) for table in tables]
        self._ballot_bytes = structs.BALLOT * (sum(buckets) + len(tables))
        self._bucket_blocks = len(tables) * min(-(-max(buckets) // THREADS), -(-BUCKET_BLOCKS // len(tables)))

    def __call__(self, batch: Batch, addresses: np.ndarray, skipped: Tensor | None) -> None:
        gpu, call = self._gpu, structs.describe(batch, batch.ids)
        ballots = gpu.allocate(self._ballot_bytes)
        call.ballots = ballots.data_ptr()
        call.skipped = 0 if skipped is None else skipped.data_ptr()
        id_blocks = self._wave.num_features * max(-(-min(len(batch.ids), hot.SAMPLE) // THREADS), 1)
        with gpu.current_stream() as stream:
            self._wave.describe(call, batch, addresses)
            gpu.clear(call.ballots, self._ballot_bytes, stream)
            for kernel, blocks in zip(self._kernels, (id_blocks, id_blocks, self._bucket_blocks), strict=True):
                gpu.launch(kernel, blocks, THREADS, call, stream)
