"""Times a whole training step of TorchRec's DLRM, sharded on one device, with TT tables and with dense ones.

Steps run back to back through `TrainPipelineSparseDist`, with SGD and TF32 products in the MLPs, on batches that are
already on the device. The two models take turns, so that they meet the same noise from the host.
"""

import dataclasses
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed import TrainPipelineSparseDist

from flowtt_torchrec.bench.measure import ROTATED_BATCHES
from flowtt_torchrec.bench.subjects import row_divisor
from flowtt_torchrec.bench.workloads import TableLoad, zipf_ids
from flowtt_torchrec.data.criteo import DENSE_NAMES, MLPERF_BAG_SIZES, MLPERF_ROWS, SPARSE_NAMES
from flowtt_torchrec.data.loader import ClickBatch
from flowtt_torchrec.dlrm.model import build_model
from flowtt_torchrec.dlrm.options import Embedding, Interaction, Options
from flowtt_torchrec.dlrm.parallel import shard
from flowtt_torchrec.dlrm.world import World, joined
from flowtt_torchrec.timing import latencies_ms, release_memory

# A turn is this many steps with no wait between them.
STEPS_PER_TURN = 10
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
    """Median times of a step. The dense model's rows are divided by `row_divisor`, to fit the device."""

    model: str
    tt_ms: float
    dense_ms: float | None
    row_divisor: int


def compare_steps(name: str, options: Options, device: torch.device, repeats: int, dense: bool) -> StepResult:
    release_memory()
    divisor = row_divisor(4 * sum(options.table_rows) * options.embedding_dim, device)
    world, precision = World(0, 1, 1, device), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        with joined(world):
            turns = [_turn(options, Embedding.tt, 1, world)]
            turns += [_turn(options, Embedding.dense, divisor, world)] if dense else []
            times = latencies_ms(turns, device, len(turns) * -(-repeats // STEPS_PER_TURN))
    finally:
        torch.set_float32_matmul_precision(precision)
    medians = [statistics.median(times[side :: len(turns)]) / STEPS_PER_TURN for side in range(len(turns))]
    return StepResult(name, medians[0], medians[1] if dense else None, divisor)


def _turn(options: Options, embedding: Embedding, divisor: int, world: World) -> Callable[[], object]:
    rows = [-(-count // divisor) for count in options.table_rows]
    own = dataclasses.replace(options, embedding=embedding, num_embeddings_per_feature=",".join(map(str, rows)))
    pipeline = TrainPipelineSparseDist(*shard(build_model(own), own, world), world.device)
    drawn = [_draw(options, rows, seed, world.device) for seed in range(ROTATED_BATCHES)]
    batches = map(dataclasses.replace, itertools.cycle(drawn))
    return lambda: [pipeline.progress(batches) for _ in range(STEPS_PER_TURN)]


def _draw(options: Options, rows: list[int], seed: int, device: torch.device) -> ClickBatch:
    rng, size = torch.Generator(device).manual_seed(seed), options.rows_per_step(1)
    loads = [TableLoad(*load, (1, 1, 1)) for load in zip(options.table_rows, options.bag_sizes, strict=True)]
    ids, lengths = zip(*(zipf_ids(load, size, rng) for load in loads), strict=True)
    wrapped = torch.cat([own % count for own, count in zip(ids, rows, strict=True)])
    sparse = KeyedJaggedTensor(list(SPARSE_NAMES), wrapped, lengths=torch.cat(lengths).int()).sync()
    dense, labels = torch.rand(size, len(DENSE_NAMES), device=device), torch.rand(size, device=device).round()
    return ClickBatch(dense, sparse, labels, torch.full_like(labels, 1 / size))
