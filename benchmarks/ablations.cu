// Alternatives to the default kernels, built from the same pieces. ablations.py times them.
#include "backward.cu"
#include "forward.cu"
#include "group_sort.cu"

// In place of flag_heads: every lookup is a row of its own, or every unique row a group of its own.
template <bool DEDUPLICATES>
__device__ __forceinline__ void flag_without_prefixes(const Call& call) {
  const int i = thread_index();
  if (i >= call.num_keys) return;
  const i64 key = call.keys[i];
  const bool head = key < key_of(call.num_slices) && (!DEDUPLICATES || i == 0 || key != call.keys[i - 1]);
  call.heads[i] = pack_counts(head, head);
}

extern "C" __global__ void flag_lookups(const __grid_constant__ Call call) { flag_without_prefixes<false>(call); }

extern "C" __global__ void flag_rows(const __grid_constant__ Call call) { flag_without_prefixes<true>(call); }

// The forward kernel with another way to rebuild a round's rows.
template <typename Rebuild>
__device__ __forceinline__ void forward_with(const Call& call, Rebuild rebuild) {
  ForwardMemory& memory = shared_memory<ForwardMemory>();
  Phases phases(call);
  for (int round = 0; round <= last_round(call); ++round) {
    rebuild(ChunkRange(call, round), phases, memory.rows[warp_id()]);
    run_task_phase(call, round, phases, false, [&](const Task& task) { pool(call, task, memory.bags); });
  }
}

// No stealing: each warp has an equal run of the parts. The whole grid must be resident.
extern "C" __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS)
    forward_static(const __grid_constant__ Call call) {
  forward_with(call, [&](const ChunkRange& range, Phases& phases, RowBuilder& builder) {
    const i64 size = range.chunks * call.chunk_tickets, warp = blockIdx.x * WARPS + warp_id(),
              warps = gridDim.x * WARPS;
    const int begin = size * warp / warps, end = size * (warp + 1) / warps;
    for (int ticket = begin; ticket < end; ++ticket) {
      for_each_part(call, range, ticket, builder.part, [&] { builder.build(call); });
    }
    phases.finish(lane_id() ? 0 : end - begin, size, false);
  });
}

// One checkpoint for each place in a round at which a group can be cut; with 1 KB each they stay in L2.
constexpr int CHECKPOINTS = 2048, CHECKPOINT_FLOATS = PAIRS * R2_PADDED;
__device__ volatile float checkpoints[CHECKPOINTS][CHECKPOINT_FLOATS];
__device__ volatile int checkpoint_slots[CHECKPOINTS];  // the slot at which the saved group goes on; 0 for none

// Stealing with checkpoints: a warp that ends at a cut saves its last group's C. One that has only the rest of that
// group loads it if it is ready, instead of multiplying.
__device__ __forceinline__ void build_with_checkpoints(const Call& call, RowBuilder& builder) {
  const Part& part = builder.part;
  const int round_slot = part.round_slot;
  static_assert(PASSES == 1, "a checkpoint holds all of C");
  const auto entry = [&](int group, int i) -> float& { return builder.pair(group, i / R2_PADDED)[i % R2_PADDED]; };
  const int from = (part.first_slot - round_slot) / CHUNK_ROWS, to = (part.end_slot - round_slot) / CHUNK_ROWS;
  const bool continues = part.groups == 1 && part.slot_of(0) < part.first_slot && from < CHECKPOINTS;
  RowBuilder::Digits digits = builder.request_digits(call, part.first_slot);
  if (__shfl_sync(ALL_LANES, int(continues && checkpoint_slots[from] == part.first_slot), 0)) {
    __threadfence();
    for (int i = lane_id(); i < CHECKPOINT_FLOATS; i += WARP) entry(0, i) = checkpoints[from][i];
    builder.list_digits(digits);
  } else {
    builder.multiply_prefixes(0, [&] { builder.list_digits(digits); });
  }
  if (part.end_slot % CHUNK_ROWS == 0 && to < CHECKPOINTS && part.end_slot < round_slot + call.round_rows) {
    __syncwarp();
    for (int i = lane_id(); i < CHECKPOINT_FLOATS; i += WARP) checkpoints[to][i] = entry(part.groups - 1, i);
    __threadfence();
    __syncwarp();
    if (lane_id() == 0) checkpoint_slots[to] = part.end_slot;
  }
  builder.write_rows(call, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS, FORWARD_BLOCKS)
    forward_checkpoints(const __grid_constant__ Call call) {
  forward_with(call, [&](const ChunkRange& range, Phases& phases, RowBuilder& builder) {
    phases.run_by_warp(range.chunks * call.chunk_tickets, false, [&](int ticket) {
      for_each_part(call, range, ticket, builder.part, [&] { build_with_checkpoints(call, builder); });
    });
  });
  for (int i = thread_index(); i < CHECKPOINTS; i += gridDim.x * THREADS) checkpoint_slots[i] = 0;
}

// CoreGradients with a second buffer, into which the next chunk's slices arrive while this one's rows are summed.
struct PingPong : CoreGradients {
  Slices other;

  __device__ __forceinline__ void run_phase(const Call& call, int round, Phases& phases, bool last) {
    const ChunkRange range(call, round);
    const int size = range.chunks * PASSES;
    const bool has_homes = uses_homes(call);
    clear_shared(*this);
    for (int step = 0, finished = 0;; ++step) {
      Header &current = headers[step % 2], &next = headers[(step + 1) % 2];
      Slices &own = step % 2 ? other : staged, &following = step % 2 ? staged : other;
      await_copies();
      __syncthreads();
      if (step && thread_id() == 0) accept_chunk(call, upcoming, next);
      __syncthreads();
      if (step >= 2 && current.ticket >= size) return phases.finish(thread_id() ? 0 : finished - 2, size, last);
      finished += !current.in_run;
      const int ticket = thread_id() == 0 ? next_ticket(call, next, phases) : 0;
      request_groups(call, range, has_homes, next);
      RowGradients rows(call, current);
      multiply_prefixes(current.chunk.groups, own, prefixes);
      await_copies();
      __syncthreads();
      if (thread_id() == 0) request_chunk(call, range, ticket, next, upcoming);
      request_rate(call, next);
      request_slices(next, following, true);
      rows.run(prefixes);
      auto digits = request_digits(call, next);
      prefetch_rows(call, next);
      __syncthreads();
      add_outer_products(call, current, own);
      digits.write(next.d3);
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BACKWARD_BLOCKS)
    backward_ping_pong(const __grid_constant__ Call call) {
  backward_with(call, shared_memory<PingPong>());
}
