// The fused forward kernel. Persistent blocks alternate between two phases, once per round: rebuilding as many unique
// rows as the row buffer holds (rows.cuh), and pooling from them (pool.cuh). The phases share their shared memory.
// A sequence needs no row buffer: all its rows are rebuilt into the output, and then its repeats are copied.
#include "pool.cuh"
#include "repeats.cuh"
#include "rows.cuh"

union ForwardMemory {
  RowBuilder rows[WARPS];
  Bags bags;
  RepeatCopier repeats;
};
static_assert(sizeof(ForwardMemory) <= FORWARD_SHARED_BYTES, "ops/cuda/tiling.py must count every buffer");

template <typename Consume>
__device__ __forceinline__ void rebuild_and_consume(const Call& call, Consume consume) {
  ForwardMemory& memory = shared_memory<ForwardMemory>();
  Phases phases(call);
  for (int round = 0; round <= last_round(call); ++round) {
    rebuild_rows(call, {call, round}, phases, memory.rows[warp_id()]);
    run_task_phase(call, round, phases, round == last_round(call),
                   [&](const Task& task) { consume(call, task, memory.bags); });
  }
}

__device__ __forceinline__ void rebuild_and_copy(const Call& call) {
  ForwardMemory& memory = shared_memory<ForwardMemory>();
  Phases phases(call);
  rebuild_rows(call, {call, 0, last_round(call) + 1}, phases, memory.rows[warp_id()]);
  run_task_phase(call, 0, phases, true, [&](const Task& task) { memory.repeats.run(call, task); }, true);
}

extern "C" __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS) forward(const __grid_constant__ Call call) {
  if (SEQUENCES) return rebuild_and_copy(call);
  rebuild_and_consume(call, [](const Call& call, const Task& task, Bags& bags) { pool(call, task, bags); });
}

extern "C" __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS)
    weight_gradient(const __grid_constant__ Call call) {
  if (SEQUENCES) return;
  rebuild_and_consume(call,
                      [](const Call& call, const Task& task, Bags& bags) { differentiate_weights(call, task, bags); });
}
