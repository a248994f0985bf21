// The fused forward kernel. Persistent blocks alternate between two phases, once per round: rebuilding as many unique
// rows as the row buffer holds (rows.cuh), and pooling from them (pool.cuh). The phases share their shared memory.
#include "pool.cuh"
#include "rows.cuh"

union ForwardMemory {
  RowBuilder rows[WARPS];
  Bags bags;
};
static_assert(sizeof(ForwardMemory) <= FORWARD_SHARED_BYTES, "ops/cuda/tiling.py must count every buffer");

template <typename Consume>
__device__ __forceinline__ void rebuild_and_consume(const Call& call, Consume consume) {
  ForwardMemory& memory = shared_memory<ForwardMemory>();
  Phases phases(call);
  for (int round = 0; round <= last_round(call); ++round) {
    rebuild_rows(call, round, phases, memory.rows[warp_id()]);
    run_task_phase(call, round, phases, round == last_round(call),
                   [&](const Task& task) { consume(call, task, memory.bags); });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS) forward(const __grid_constant__ Call call) {
  rebuild_and_consume(call, [](const Call& call, const Task& task, Bags& bags) { pool(call, task, bags); });
}

extern "C" __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS)
    weight_gradient(const __grid_constant__ Call call) {
  rebuild_and_consume(call,
                      [](const Call& call, const Task& task, Bags& bags) { differentiate_weights(call, task, bags); });
}
