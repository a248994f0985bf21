"""`flowtt train` with the tables taking the sharding types in turn: `python mixed_job.py train FLAGS`."""

import itertools

from flowtt_torchrec import TTEmbeddingBagConfig
from flowtt_torchrec.cli import main
from flowtt_torchrec.dlrm import parallel

if __name__ == "__main__":
    compressed, dense = itertools.cycle(["data_parallel", "table_wise"]), itertools.cycle(["row_wise", "table_wise"])
    parallel._sharding_types = lambda table, _: [next(compressed if isinstance(table, TTEmbeddingBagConfig) else dense)]
    parallel.MOST_REPLICATED_BYTES = 0
    main()
