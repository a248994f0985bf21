"""Times `compress` on a table with random weights, and measures the memory that it adds.

python -m benchmarks.conversion [ROWS] [DIM]
"""

import resource
import sys
import time

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

from flowtt_torchrec import compress


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main(rows: int = 10_000_000, dim: int = 16) -> None:
    model = EmbeddingBagCollection([EmbeddingBagConfig(rows, dim, "table")])
    before, wall, cpu = peak_mb(), time.perf_counter(), time.process_time()
    compress(model, min_rows=1, tt_ranks=32)
    print(
        f"{rows:,} x {dim}, {4 * rows * dim / 1e6:,.0f} MB, {torch.get_num_threads()} threads: "
        f"{time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} s of CPU, +{peak_mb() - before:.0f} MB"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
