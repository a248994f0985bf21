"""Times a whole training step of MLPerf's DLRM, sharded on one GPU, with TT tables and with dense ones.

    python -m benchmarks.dlrm_step

The dense model has half the rows in each table, to fit 80 GB. Batches are already on the device; the optimizer is SGD.
"""

import dataclasses
import gc
import itertools

import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed import TrainPipelineSparseDist

from flowtt_torchrec.bench.workloads import TableLoad, zipf_ids
from flowtt_torchrec.data.criteo import DENSE_NAMES, MLPERF_BAG_SIZES, MLPERF_ROWS, SPARSE_NAMES
from flowtt_torchrec.data.loader import ClickBatch
from flowtt_torchrec.dlrm.model import build_model
from flowtt_torchrec.dlrm.options import Embedding, Interaction, Options
from flowtt_torchrec.dlrm.parallel import shard
from flowtt_torchrec.dlrm.world import World, joined
from flowtt_torchrec.timing import median_ms

BATCH, WARM_UP, REPEATS = 8192, 6, 20
MLPERF = Options(
    embedding_dim=128,
    dense_arch_layer_sizes="512,256,128",
    over_arch_layer_sizes="1024,1024,512,256,1",
    multi_hot_sizes=",".join(map(str, MLPERF_BAG_SIZES)),
    batch_size=BATCH,
    adagrad=False,
    learning_rate=1e-4,
)


def draw(rows: list[int], seed: int, device: torch.device) -> ClickBatch:
    rng = torch.Generator(device).manual_seed(seed)
    drawn = [
        zipf_ids(TableLoad(full, hot, (4, 4, 8)), BATCH, rng)
        for full, hot in zip(MLPERF_ROWS, MLPERF_BAG_SIZES, strict=True)
    ]
    ids = torch.cat([own % size for (own, _), size in zip(drawn, rows, strict=True)])
    sparse = KeyedJaggedTensor(list(SPARSE_NAMES), ids, lengths=torch.cat([own for _, own in drawn]).int()).sync()
    dense, labels = torch.rand(BATCH, len(DENSE_NAMES), device=device), torch.rand(BATCH, device=device).round()
    return ClickBatch(dense, sparse, labels, torch.full_like(labels, 1 / BATCH))


def step_ms(embedding: Embedding, interaction: Interaction, world: World) -> list[float]:
    """With fp32 matrix products, and with TF32 ones."""
    rows = [size if embedding == Embedding.tt else -(-size // 2) for size in MLPERF_ROWS]
    sizes = ",".join(map(str, rows))
    options = dataclasses.replace(
        MLPERF, embedding=embedding, interaction_type=interaction, num_embeddings_per_feature=sizes
    )
    model, optimizer = shard(build_model(options), options, world)
    pipeline = TrainPipelineSparseDist(model, optimizer, world.device)
    batches = map(dataclasses.replace, itertools.cycle([draw(rows, seed, world.device) for seed in range(3)]))
    medians = []
    for precision in "highest", "high":
        torch.set_float32_matmul_precision(precision)
        medians.append(median_ms([lambda: pipeline.progress(batches)] * WARM_UP, world.device, REPEATS))
    return medians


def main() -> None:
    world = World.from_environment()
    print("| Interaction | Matrix products | TT, ms | Dense, ms | Ratio |")
    with joined(world):
        for interaction in Interaction.dcn, Interaction.original:
            times = []
            for embedding in Embedding.tt, Embedding.dense:
                times.append(step_ms(embedding, interaction, world))
                gc.collect()
                torch.cuda.empty_cache()
            for precision, tt, dense in zip(("fp32", "TF32"), *times, strict=True):
                print(f"| {interaction.value} | {precision} | {tt:.2f} | {dense:.2f} | {tt / dense:.2f} |", flush=True)


if __name__ == "__main__":
    main()
