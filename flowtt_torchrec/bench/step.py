"""Times a whole training step of TorchRec's DLRM, sharded on one device, with TT tables and with dense ones.

Steps run back to back, with SGD and TF32 products in the MLPs, on batches that start in pinned host memory. Each model
goes through `TrainPipelineGraphed`, and then through `TrainPipelineSparseDist`.
"""

import dataclasses
import itertools
import statistics
from dataclasses import dataclass

import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed import TrainPipelineSparseDist

from flowtt_torchrec.bench.subjects import row_divisor
from flowtt_torchrec.bench.workloads import TableLoad, zipf_ids
from flowtt_torchrec.data.criteo import DENSE_NAMES, MLPERF_BAG_SIZES, MLPERF_ROWS, SPARSE_NAMES
from flowtt_torchrec.data.loader import ClickBatch
from flowtt_torchrec.distributed.graphed import TrainPipelineGraphed
from flowtt_torchrec.dlrm.model import build_model
from flowtt_torchrec.dlrm.options import Embedding, Interaction, Options
from flowtt_torchrec.dlrm.parallel import shard
from flowtt_torchrec.dlrm.world import World, joined
from flowtt_torchrec.timing import latencies_ms, release_memory

# A turn is this many steps with no wait between them.
STEPS_PER_TURN = 20
# Enough that a batch is not in the GPU's cache when its turn comes again, and that hot rows keep changing.
DISTINCT_BATCHES = 16
_SGD = Options(adagrad=False, learning_rate=1e-4)
MODELS = {
    "kaggle": dataclasses.replace(
        _SGD, batch_size=2048, dense_arch_layer_sizes="512,256,64,16", over_arch_layer_sizes="512,256,1"
    ),
    "mlperf": dataclasses.replace(
        _SGD,
        batch_size=8192,
        embedding_dim=128,
        num_embeddings_per_feature=",".join(map(str, MLPERF_ROWS)),
        multi_hot_sizes=",".join(map(str, MLPERF_BAG_SIZES)),
        dense_arch_layer_sizes="512,256,128",
        over_arch_layer_sizes="1024,1024,512,256,1",
        interaction_type=Interaction.dcn,
    ),
}


@dataclass(frozen=True)
class StepResult:
    """Median times of a step, in the stock pipeline and as a CUDA graph.

    The dense model's rows are divided by `row_divisor`, to fit the device.
    """

    model: str
    tt_ms: float
    dense_ms: float | None
    row_divisor: int
    tt_graph_ms: float | None = None
    dense_graph_ms: float | None = None


def compare_steps(name: str, options: Options, device: torch.device, repeats: int, dense: bool) -> StepResult:
    divisor = row_divisor(4 * sum(options.table_rows) * options.embedding_dim, device)
    world = World(0, 1, 1, device)
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    dense_ms = dense_graph_ms = None
    try:
        with joined(world):
            tt_ms, tt_graph_ms = _measure(options, Embedding.tt, 1, world, repeats)
            if dense:
                dense_ms, dense_graph_ms = _measure(options, Embedding.dense, divisor, world, repeats)
    finally:
        torch.set_float32_matmul_precision(precision)
    return StepResult(name, tt_ms, dense_ms, divisor, tt_graph_ms, dense_graph_ms)


def _measure(
    options: Options, embedding: Embedding, divisor: int, world: World, repeats: int
) -> tuple[float, float | None]:
    """A step's time in the stock pipeline, and on a GPU as a graph."""
    release_memory()
    rows = [-(-count // divisor) for count in options.table_rows]
    own = dataclasses.replace(options, embedding=embedding, num_embeddings_per_feature=",".join(map(str, rows)))
    job = *shard(build_model(own), own, world), world.device
    batches = [_draw(options, rows, seed, world.device).to(torch.device("cpu")) for seed in range(DISTINCT_BATCHES)]
    graph_ms = None
    if world.device.type == "cuda":
        batches = [batch.pin_memory() for batch in batches]
        graphed = TrainPipelineGraphed(*job)
        graph_ms = _step_ms(graphed, batches, world.device, repeats)
        if graphed.reason:
            raise RuntimeError(f"the step was not captured, because {graphed.reason}")
    return _step_ms(TrainPipelineSparseDist(*job), batches, world.device, repeats), graph_ms


def _step_ms(pipeline: TrainPipelineSparseDist, batches: list[ClickBatch], device: torch.device, repeats: int) -> float:
    remaining = map(dataclasses.replace, itertools.cycle(batches))

    def turn() -> None:
        for _ in range(STEPS_PER_TURN):
            pipeline.progress(remaining)

    return statistics.median(latencies_ms([turn], device, -(-repeats // STEPS_PER_TURN))) / STEPS_PER_TURN


def _draw(options: Options, rows: list[int], seed: int, device: torch.device) -> ClickBatch:
    rng, size = torch.Generator(device).manual_seed(seed), options.rows_per_step(1)
    loads = [TableLoad(*load, (1, 1, 1)) for load in zip(options.table_rows, options.bag_sizes, strict=True)]
    ids, lengths = zip(*(zipf_ids(load, size, rng) for load in loads), strict=True)
    wrapped = torch.cat([own % count for own, count in zip(ids, rows, strict=True)])
    sparse = KeyedJaggedTensor(list(SPARSE_NAMES), wrapped, lengths=torch.cat(lengths).int())
    dense, labels = torch.rand(size, len(DENSE_NAMES), device=device), torch.rand(size, device=device).round()
    return ClickBatch(dense, sparse, labels, torch.full_like(labels, 1 / size))
