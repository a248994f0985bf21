"""Prints the GPU time of each stage of a training step, in microseconds.

python -m benchmarks.stages

The phases of the two fused kernels are timed as kernels of their own (stages.cu).
"""

import collections

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import variants
from flowtt_torchrec.bench.measure import ROTATED_BATCHES
from flowtt_torchrec.bench.subjects import TTSubject
from flowtt_torchrec.bench.workloads import WORKLOADS, Workload
from flowtt_torchrec.internals import apply_optimizer_in_backward

DEVICE = torch.device("cuda", 0)
STAGES = {
    "forward": "Forward kernel",
    "only_rows": "- rebuild rows",
    "only_pool": "- pool, or copy repeats",
    "backward": "Backward kernel, with SGD on the middle cores",
    "only_homes": "- find homes",
    "only_clear": "- clear the row buffer",
    "only_scatter": "- sum row gradients",
    "only_gradients": "- core gradients",
    "update_cores": "SGD update of the outer cores",
}
AFTER_HOMES = "only_clear", "only_scatter", "only_gradients"
PHASES = [("only_pool", "only_homes"), *(("only_rows", name) for name in AFTER_HOMES)]


def kernel_times(workload: Workload) -> dict[str, float]:
    subject = TTSubject(workload.tables, DEVICE, "sgd", False, sequences=workload.sequences)
    batches = [subject.adapt(workload.batch(seed)) for seed in range(ROTATED_BATCHES)]
    grad = torch.randn_like(subject(batches[0]))
    apply_optimizer_in_backward(torch.optim.SGD, subject.module.parameters(), {"lr": 0.0})

    def profiled(variant: variants.Variant, backward: bool = True) -> dict[str, float]:
        variants.apply(variant, subject.module, DEVICE)
        subject(batches[0]).backward(grad)
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            for inputs in batches:
                out = subject(inputs)
                if backward:
                    out.backward(grad)
            torch.cuda.synchronize()
        times: dict[str, float] = collections.defaultdict(float)
        for event in profiler.key_averages():
            times[event.key] += event.device_time_total / len(batches)
        return times

    forward = profiled(variants.default, backward=False)
    times = profiled(variants.default)
    for first, second in PHASES:
        alone = profiled(variants.replacing("stages.cu", forward=first, backward=second))
        times.update({name: alone[name] for name in (first, second)})
    times.update({name: times[name] - times["only_homes"] for name in AFTER_HOMES})
    return {"Grouping": sum(forward.values()) - forward["forward"], **{STAGES[name]: times[name] for name in STAGES}}


def main() -> None:
    columns = {
        name: kernel_times(WORKLOADS[name])
        for name in ("meta-40", "mlperf", "kaggle", "many-small", "serve-788", "seq-128", "seq-256", "seq-512")
    }
    print("| Stage", *columns, sep=" | ", end=" |\n")
    for stage in columns["meta-40"]:
        print(f"| {stage}", *(f"{times[stage]:,.0f}" for times in columns.values()), sep=" | ", end=" |\n")


if __name__ == "__main__":
    main()
