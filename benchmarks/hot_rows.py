"""Times a training step under Adagrad of the tables that `compress(model, ratio=...)` makes, and weighs its memory.

    python -m benchmarks.hot_rows [--kernels]

Every id of the timed batches is hot, which is the most work that hot rows can make. `--kernels` also lists the time of
each kernel.
"""

import argparse
import collections
import functools
from typing import NamedTuple

import torch
from torch.distributed.optim import _apply_optimizer_in_backward as apply_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from flowtt_torchrec import compress, timing
from flowtt_torchrec.bench.measure import ROTATED_BATCHES, median_ms
from flowtt_torchrec.bench.subjects import DenseSubject, Inputs
from flowtt_torchrec.bench.workloads import WORKLOADS, Workload

DEVICE, REPEATS = torch.device("cuda", 0), 50
# The workload, the ratio, and whether the tables have an order.
CASES = [("mlperf", 30, False), ("mlperf", 100, False), ("mlperf", 30, True), ("meta-40", 30, False)]


class Measured(NamedTuple):
    step_ms: float
    hot_rows: int
    peak_bytes: int
    kernel_microseconds: dict[str, float]


def compressed(workload: Workload, ratio: int, ordered: bool) -> torch.nn.Module:
    tables = [EmbeddingBagConfig(table.rows, table.dim, f"t{place}") for place, table in enumerate(workload.tables)]
    orders = {}
    if ordered:
        orders = {each.name: torch.randperm(each.num_embeddings, dtype=torch.int32, device=DEVICE) for each in tables}
    model = compress(EmbeddingBagCollection(tables, device=torch.device("meta")), ratio=ratio, orders=orders)
    del orders
    model.to_empty(device=DEVICE).reset_parameters()
    apply_in_backward(torch.optim.Adagrad, model.parameters(), {"lr": 1e-3})
    return model


@functools.cache
def measure(workload: Workload, ratio: int, ordered: bool, lists_kernels: bool) -> Measured:
    """The peak has all that is allocated from building the model on, with the batches, the output and its gradient."""
    batches = [Inputs.join(workload.batch(seed, str(DEVICE)), False) for seed in range(ROTATED_BATCHES)]
    grad = torch.randn(workload.batch_size, sum(table.dim for table in workload.tables), device=DEVICE)
    torch.cuda.reset_peak_memory_stats(DEVICE)
    model = compressed(workload, ratio, ordered)
    keys = list(model.embedding_bags)

    def features(inputs: Inputs) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(keys, inputs.ids, None, inputs.lengths, inputs.offsets)

    def step(inputs: Inputs) -> None:
        model(features(inputs)).values().backward(grad)

    tables = {name: table for name, table in model.embedding_bags.items() if getattr(table, "hot_rows", 0)}
    for name, table in tables.items():
        ids = torch.cat([features(batch)[name].values() for batch in batches]).unique()
        table.hot.keep(table.rows_of(ids), grad.new_full((len(ids), 1), 1e-3))
    step_ms = median_ms(step, batches, REPEATS)
    peak = torch.cuda.max_memory_allocated(DEVICE)

    kernels: dict[str, float] = collections.Counter()
    if lists_kernels:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for batch in batches:
                step(batch)
            torch.cuda.synchronize(DEVICE)
        for event in profile.key_averages():
            kernels[event.key[:30]] += event.self_device_time_total / len(batches)
    return Measured(step_ms, sum(table.hot_rows for table in tables.values()), peak, kernels)


@functools.cache
def dense_ms(name: str) -> float:
    """FBGEMM under row-wise Adagrad."""
    workload = WORKLOADS[name]
    subject = DenseSubject(workload.tables, DEVICE, "adagrad", False)
    batches = [subject.adapt(workload.batch(seed, str(DEVICE))) for seed in range(ROTATED_BATCHES)]
    grad = torch.randn(workload.batch_size, sum(table.dim for table in workload.tables), device=DEVICE)
    return median_ms(lambda inputs: subject(inputs).backward(grad), batches, REPEATS)


def main(lists_kernels: bool = False) -> None:
    print("| Tables | `ratio` | Order | Hot rows | Step, ms | Dense, ms | Dense weights over the peak |")
    print("|---|--:|---|--:|--:|--:|--:|")
    listings = []
    for name, ratio, ordered in CASES:
        workload = WORKLOADS[name]
        timing.release_memory()
        found = measure(workload, ratio, ordered, lists_kernels)
        timing.release_memory()
        dense_bytes = sum(4 * table.rows * table.dim for table in workload.tables)
        cells = [name, ratio, "Yes" if ordered else "No", f"{found.hot_rows:,}", f"{found.step_ms:.2f}"]
        cells += [f"{dense_ms(name):.2f}", f"{dense_bytes / found.peak_bytes:.1f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        times = [f"{kernel} {time:.0f}" for kernel, time in found.kernel_microseconds.items() if time >= 1]
        listings.append(f"{name} at {ratio}, order {ordered}, microseconds: {', '.join(times)}")
    if lists_kernels:
        print("", *listings, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", action="store_true")
    main(parser.parse_args().kernels)
