// The fused backward kernel. Persistent blocks go through three phases, once per round: clearing the row buffer,
// summing each unique row's gradient into it (scatter.cuh), and adding the cores' gradients to Call::gradient
// (gradients.cuh). The phases share their shared memory. Given Call::rates, the kernel also steps the middle cores
// (step.cuh); else the cores are only read. Where rows have homes (homes.cuh), the first two phases take only the
// repeated ones. For bags, two more phases then come first, which clear the homes and find them.
#include "gradients.cuh"
#include "repeats.cuh"
#include "scatter.cuh"

union BackwardMemory {
  ScatterGradients scatter;
  RepeatGradients repeats;
  CoreGradients gradients;
};
static_assert(sizeof(BackwardMemory) <= BACKWARD_SHARED_BYTES, "ops/cuda/tiling.py must count every buffer");

// Floats that one ticket clears: enough to hide the ticket's latency.
constexpr int CLEAR_FLOATS = 32 * 1024;

__device__ __forceinline__ int clear_tickets(i64 size) { return (size + CLEAR_FLOATS - 1) / CLEAR_FLOATS; }

// Up to three floats beyond `size` are cleared too.
__device__ __forceinline__ void clear_piece(float* values, i64 size, int ticket) {
  const i64 first = i64(ticket) * CLEAR_FLOATS, end = least(first + CLEAR_FLOATS, size);
  for (i64 i = first + 4 * thread_id(); i < end; i += 4 * THREADS) floats<4>(values + i) = {};
}

__device__ __forceinline__ int rows_of_round(const Call& call, int round) {
  return least(total_rows(call) - round * call.round_rows, call.round_rows);
}

__device__ __forceinline__ void find_homes(const Call& call, int round, Phases& phases) {
  if (SEQUENCES || !uses_homes(call)) return;
  const int rows = rows_of_round(call, round);
  phases.run_by_block(clear_tickets(rows), false,
                      [&](int ticket) { clear_piece(reinterpret_cast<float*>(call.homes), rows, ticket); });
  run_task_phase(call, round, phases, false,
                 [&](const Task& task) { shared_memory<BackwardMemory>().scatter.find_homes(call, task); });
}

// The first round also clears the gradients of the long slices.
__device__ __forceinline__ void clear_rows(const Call& call, int round, Phases& phases) {
  const int first_slot = round * call.round_rows, rows = rows_of_round(call, round);
  const bool has_homes = uses_homes(call);
  const i64 slices = round ? 0 : i64(long_slices(call)) * B_FLOATS, size = i64(rows) * ROW_STRIDE;
  const int first = clear_tickets(slices);
  phases.run_by_block(first + (has_homes ? ceil_div(rows, THREADS) : clear_tickets(size)), false, [&](int ticket) {
    if (ticket < first) return clear_piece(long_slice_gradients(call), slices, ticket);
    has_homes ? clear_repeated_rows(call, first_slot, rows, ticket - first)
              : clear_piece(call.rows, size, ticket - first);
  });
}

__device__ __forceinline__ void sum_row_gradients(const Call& call, int round, Phases& phases) {
  BackwardMemory& memory = shared_memory<BackwardMemory>();
  const bool has_homes = uses_homes(call);
  run_task_phase(call, round, phases, false, [&](const Task& task) {
    SEQUENCES ? memory.repeats.run(call, task) : memory.scatter.run(call, task, has_homes);
  });
}

template <typename Gradients>
__device__ __forceinline__ void backward_with(const Call& call, Gradients& gradients) {
  Phases phases(call);
  const int last = last_round(call);
  for (int round = 0; round <= last; ++round) {
    find_homes(call, round, phases);
    clear_rows(call, round, phases);
    sum_row_gradients(call, round, phases);
    gradients.run_phase(call, round, phases, round == last && !long_slices(call));
  }
  if (long_slices(call)) step_long_slices(call, phases);
}

extern "C" __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS) backward(const __grid_constant__ Call call) {
  backward_with(call, shared_memory<BackwardMemory>().gradients);
}
