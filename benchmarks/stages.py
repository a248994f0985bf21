"""Prints the GPU time of each stage of a training step, in microseconds.

python -m benchmarks.stages
"""

import collections

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.markdown import print_header, print_row
from flowtt_torchrec.bench.measure import ROTATED_BATCHES
from flowtt_torchrec.bench.subjects import TTSubject
from flowtt_torchrec.bench.workloads import WORKLOADS, Workload

DEVICE = torch.device("cuda", 0)
NAMES = "meta-40", "mlperf", "kaggle", "many-small", "serve-788", "seq-128", "seq-256", "seq-512"
# The kernels of each stage.
STAGES = {
    "Group": "mark_rows count_slices rank_slices mark_cells number_cells mark_digits number_digits finish_slots "
    "schedule cut_work describe_tiles",
    "Pack the outer cores, both ways": "pack_for_forward pack_for_backward",
    "Rebuild rows": "rebuild_rows",
    "Pool, or copy repeats": "pool copy_repeats",
    "Check the gradient": "check_gradient find_not_finite",
    "Sum row gradients": "sum_row_gradients",
    "Core gradients": "core_gradients finish_cores",
    "Update": "prepare_step update_weights",
}
REST = "Clear memory"


def stage_times(workload: Workload) -> dict[str, float]:
    subject = TTSubject(workload.tables, DEVICE, "sgd", False, sequences=workload.sequences)
    subject.update_in_backward()
    batch = subject.adapt(workload.batch(0))
    grad = torch.randn_like(subject(batch))
    subject(batch).backward(grad)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(ROTATED_BATCHES):
            subject(batch).backward(grad)
            torch.cuda.synchronize()

    stage_of = {kernel: stage for stage, kernels in STAGES.items() for kernel in kernels.split()}
    times: dict[str, float] = collections.defaultdict(float)
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    previous_end = 0.0
    for event in sorted(events, key=lambda event: event.time_range.start):
        # A kernel starts early, and waits for the one before it. That time is not its own.
        start = max(event.time_range.start, previous_end)
        previous_end = max(event.time_range.end, previous_end)
        times[stage_of.get(event.name, REST)] += (previous_end - start) / ROTATED_BATCHES
    return times


def main() -> None:
    columns = [stage_times(WORKLOADS[name]) for name in NAMES]
    print_header("Stage", *NAMES)
    for stage in *STAGES, REST:
        print_row(stage, *(f"{times[stage]:,.0f}" for times in columns))


if __name__ == "__main__":
    main()
