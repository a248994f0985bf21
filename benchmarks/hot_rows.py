"""Times a training step with 1% of each table's rows hot, upkeep included, beside the step without hot rows.

    python -m benchmarks.hot_rows

The hot rows start out holding the most frequent ids of the timed batches, as they would after long training.
"""

import functools

import torch

from flowtt_torchrec.bench.measure import ROTATED_BATCHES, median_ms
from flowtt_torchrec.bench.subjects import OPTIMIZERS, Inputs, TTSubject
from flowtt_torchrec.bench.workloads import WORKLOADS, Workload

DEVICE, FRACTION, REPEATS = torch.device("cuda", 0), 0.01, 50


def step(subject: TTSubject, grad: torch.Tensor, inputs: Inputs) -> None:
    subject(inputs).backward(grad)


def step_ms(workload: Workload, optimizer: str, fraction: float) -> float:
    drawn = [workload.batch(seed, str(DEVICE)) for seed in range(ROTATED_BATCHES)]
    subject = TTSubject(workload.tables, DEVICE, optimizer, False, hot_fraction=fraction)
    batches = list(map(subject.adapt, drawn))
    grad = torch.randn(workload.batch_size, sum(table.dim for table in workload.tables), device=DEVICE)
    subject.check(batches[0], grad)
    for place, table in enumerate(subject.module.embedding_bags.values() if fraction else ()):
        ids, counts = torch.cat([batch[place][0] for batch in drawn]).unique(return_counts=True)
        ids = ids[counts.argsort(descending=True)[: table.hot_rows]]
        table.keep_rows(ids, grad.new_zeros(len(ids), table.shape.dim))
    return median_ms(functools.partial(step, subject, grad), batches, REPEATS)


def main() -> None:
    print("| Workload | Optimizer | With hot rows, ms | Without | Ratio |\n|---|---|--:|--:|--:|")
    for name in "meta-40", "mlperf":
        for optimizer in OPTIMIZERS:
            hot, plain = (step_ms(WORKLOADS[name], optimizer, fraction) for fraction in (FRACTION, 0))
            print(f"| {name} | {optimizer} | {hot:.2f} | {plain:.2f} | {hot / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
