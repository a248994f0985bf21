// Each phase of the fused kernels as a kernel of its own, for timing. Their results mean nothing.
#include "backward.cu"
#include "forward.cu"

template <typename Phase>
__device__ __forceinline__ void in_each_round(const Call& call, Phase phase) {
  Phases phases(call);
  for (int round = 0; round <= last_round(call); ++round) phase(round, phases);
}

extern "C" __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS) only_rows(const __grid_constant__ Call call) {
  in_each_round(call, [&](int round, Phases& phases) {
    rebuild_rows(call, {call, round}, phases, shared_memory<ForwardMemory>().rows[warp_id()]);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS) only_pool(const __grid_constant__ Call call) {
  in_each_round(call, [&](int round, Phases& phases) {
    if (SEQUENCES && round) return;
    ForwardMemory& memory = shared_memory<ForwardMemory>();
    const auto work = [&](const Task& task) {
      SEQUENCES ? memory.repeats.run(call, task) : pool(call, task, memory.bags);
    };
    run_task_phase(call, round, phases, false, work, SEQUENCES);
  });
}

// The backward kernel's phases need the homes, whose time stages.py subtracts.
template <typename Phase>
__device__ __forceinline__ void after_homes(const Call& call, Phase phase) {
  in_each_round(call, [&](int round, Phases& phases) {
    find_homes(call, round, phases);
    phase(round, phases);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS) only_homes(const __grid_constant__ Call call) {
  after_homes(call, [](int, Phases&) {});
}

extern "C" __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS) only_clear(const __grid_constant__ Call call) {
  after_homes(call, [&](int round, Phases& phases) { clear_rows(call, round, phases); });
}

extern "C" __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS) only_scatter(const __grid_constant__ Call call) {
  after_homes(call, [&](int round, Phases& phases) { sum_row_gradients(call, round, phases); });
}

extern "C" __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS)
    only_gradients(const __grid_constant__ Call call) {
  after_homes(call,
              [&](int round, Phases& phases) { shared_memory<CoreGradients>().run_phase(call, round, phases, false); });
}
