"""The host's time for a step of 1 and of 788 tables, with the kernel launches left out. It needs no GPU.

    python -m benchmarks.host_time

The CUDA backend runs on CPU tensors, and drops each launch. The tables and the batch are tiny, so that what PyTorch
computes in place of a device hardly counts. A sharded step is the lookup between TorchRec's two distributions, its
backward pass, the fused optimizer's `zero_grad` and `step`, and a scheduler's.
"""

import contextlib
import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

from flowtt_torchrec import TTEmbeddingBagCollection, TTEmbeddingBagCollectionSharder, TTEmbeddingBagConfig
from flowtt_torchrec.internals import apply_optimizer_in_backward
from flowtt_torchrec.ops.cuda import runtime

TABLE_COUNTS = 1, 788
OPTIMIZERS = torch.optim.SGD, torch.optim.Adagrad
CPU = torch.device("cpu")
DIM = 4
# The two sizes take turns in rounds, so that a busy moment of the machine hits both.
ROUNDS, STEPS = 30, 20

Step = Callable[[], Any]


class IdleGpu(runtime.Gpu):
    """An H100 that takes CPU tensors, and drops its work."""

    def __init__(self) -> None:
        self.device = CPU
        self.processors = 132

    def current_stream(self) -> Any:
        return contextlib.nullcontext()

    def stream_handle(self) -> int:
        return 0

    def kernel(self, *_: Any, **__: Any) -> Any:
        return runtime.Kernel(None, 0, 0, self.processors)

    def bind(self, *_: Any) -> runtime.BoundLaunch:
        return lambda stream: None

    def is_capturing(self) -> bool:
        return False

    def new_notice(self) -> None:
        pass

    def clear(self, *_: Any) -> None:
        pass

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor


def build(tables: int, kind: type, hot_rows: int) -> tuple[TTEmbeddingBagCollection, KeyedJaggedTensor]:
    names = [f"t{table}" for table in range(tables)]
    configs = [
        TTEmbeddingBagConfig(8, DIM, name, feature_names=[name], tt_ranks=2, hot_rows=hot_rows) for name in names
    ]
    collection = TTEmbeddingBagCollection(configs)
    apply_optimizer_in_backward(kind, collection.parameters(), {"lr": 0.01})
    ids = torch.ones(tables, dtype=torch.int64)
    return collection, KeyedJaggedTensor(names, ids, lengths=torch.ones_like(ids))


def forward_call(tables: int, kind: type, hot_rows: int) -> Step:
    collection, features = build(tables, kind, hot_rows)
    return torch.no_grad()(lambda: collection(features))


def unsharded_step(tables: int, kind: type, hot_rows: int) -> Step:
    collection, features = build(tables, kind, hot_rows)
    grad = torch.ones(1, tables * DIM)
    return lambda: collection(features).values().backward(grad)


def sharded_step(tables: int, kind: type, hot_rows: int) -> Step:
    collection, features = build(tables, kind, hot_rows)
    sharder = TTEmbeddingBagCollectionSharder()
    placements = {name: table_wise(rank=0) for name in features.keys()}  # noqa: SIM118, as it is no dict
    plan = construct_module_sharding_plan(collection, placements, sharder, 1, 1, "cpu")
    model = DistributedModelParallel(collection, device=CPU, plan=ShardingPlan({"": plan}), sharders=[sharder])
    (lookup,) = model.module._lookups
    optimizer = model.fused_optimizer
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    grad = torch.ones(1, tables * DIM)

    def step() -> None:
        optimizer.zero_grad()
        lookup(features).backward(grad)
        optimizer.step()
        scheduler.step()

    return step


def median_microseconds(steps: list[Step]) -> list[float]:
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(ROUNDS):
        for step, own in zip(steps, times, strict=True):
            for _ in range(STEPS):
                start = time.perf_counter()
                step()
                own.append(time.perf_counter() - start)
    return [1e6 * statistics.median(own) for own in times]


def main() -> None:
    logging.disable(logging.WARNING)
    gpu = IdleGpu()
    runtime.gpu_of = lambda _: gpu
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    cases = [("Forward, no gradients", forward_call, OPTIMIZERS[0], 0)]
    for name, make in ("Unsharded step", unsharded_step), ("Sharded step", sharded_step):
        cases += [(f"{name}, {kind.__name__}", make, kind, 0) for kind in OPTIMIZERS]
        cases.append((f"{name}, Adagrad, hot rows", make, torch.optim.Adagrad, 2))
    print("| Host time, microseconds | 1 table | 788 tables | Ratio |\n|---|--:|--:|--:|")
    for name, make, kind, hot_rows in cases:
        one, many = median_microseconds([make(tables, kind, hot_rows) for tables in TABLE_COUNTS])
        print(f"| {name} | {one:.0f} | {many:.0f} | {many / one:.2f} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
