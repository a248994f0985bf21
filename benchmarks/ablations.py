"""Checks and times the kernels with one mechanism changed at a time, and the one-hot path beside grouping.

python -m benchmarks.ablations
"""

import dataclasses
import functools

import torch
from torch import Tensor

from benchmarks import variants
from benchmarks.markdown import print_header, print_row
from flowtt_torchrec.bench.measure import ROTATED_BATCHES, median_ms
from flowtt_torchrec.bench.subjects import Inputs, TTSubject
from flowtt_torchrec.bench.workloads import WORKLOADS, TableLoad, Workload

DEVICE, REPEATS = torch.device("cuda", 0), 20
# Without deduplication, a hot id adds to its slices' fp32 gradients tens of thousands of times.
TOLERANCE = 1e-4


def ordered_ids(table: TableLoad, batch_size: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Small ids are the popular ones, so a few prefix groups are full and the rest nearly empty."""
    lengths = torch.randint(2 * table.pooling + 1, (batch_size,), generator=rng, device=rng.device)
    exponents = torch.rand(int(lengths.sum()), generator=rng, device=rng.device, dtype=torch.float64)
    return (table.rows**exponents).long() - 1, lengths


def train(subject: TTSubject, grad: Tensor, inputs: Inputs) -> None:
    subject(inputs).backward(grad)


def measure(workload: Workload, variant: variants.Variant) -> str:
    subject = TTSubject(workload.tables, DEVICE, "sgd", False)
    variants.apply(variant, subject.module, DEVICE)
    batches = [subject.adapt(workload.batch(seed)) for seed in range(ROTATED_BATCHES)]
    grad = torch.randn(workload.batch_size, sum(table.dim for table in workload.tables), device=DEVICE)
    subject.check(batches[0], grad, TOLERANCE)
    with torch.no_grad():
        forward = median_ms(subject, batches, REPEATS)
    return f"{forward:.2f} / {median_ms(functools.partial(train, subject, grad), batches, REPEATS):.2f}"


@torch.no_grad()
def one_hot() -> None:
    sizes = (256, 1024, 4096, 8192)
    print_header("kaggle forward, ms", *(f"Batch {size:,}" for size in sizes))
    subject = TTSubject(WORKLOADS["kaggle"].tables, DEVICE, "sgd", False)
    for name, chosen in ("One-hot path", True), ("Grouped", False):
        variants.apply(
            lambda family, own=chosen: setattr(family, "direct_kernel", lambda _: "one_hot" if own else None),
            subject.module,
            DEVICE,
        )
        workloads = [dataclasses.replace(WORKLOADS["kaggle"], batch_size=size) for size in sizes]
        batches = [[subject.adapt(each.batch(seed)) for seed in range(ROTATED_BATCHES)] for each in workloads]
        print_row(name, *(median_ms(subject, each, REPEATS) for each in batches))


def mechanisms() -> None:
    meta = WORKLOADS["meta-40"]
    workloads = {
        "meta-40": meta,
        "mlperf": WORKLOADS["mlperf"],
        "many-small": WORKLOADS["many-small"],
        "Ordered": dataclasses.replace(meta, sampler=ordered_ids),
    }
    print_header("Forward / train, ms", *workloads)
    for name, variant in variants.ABLATIONS.items():
        print_row(name, *(measure(each, variant) for each in workloads.values()))


if __name__ == "__main__":
    mechanisms()
    print()
    one_hot()
