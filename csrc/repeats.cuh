// The lookups of a sequence that are not the only one of their row (homes.cuh). These phases take the place of pooling.
//
// A block owns a task, THREADS consecutive lookups of one feature, and a thread first looks at one of them.
#pragma once

#include "bags.cuh"
#include "homes.cuh"
#include "scan.cuh"

constexpr int ROW_VECTORS = ROW_STRIDE / 4;
// Independent loads per lane, to cover the latency of device memory.
constexpr int VECTORS_IN_FLIGHT = 8;

struct OwnLookup {
  int position;
  bool exists;
  int slot = -1;
  u32 home = 0;

  __device__ __forceinline__ OwnLookup(const Call& call, const Task& task) {
    const auto [begin, end] = positions_of(call, task.feature);
    position = begin + task.first_bag + thread_id();
    exists = position < end;
    if (exists) slot = call.slots[position - call.first_lookup];
    if (slot >= 0) home = call.homes[slot];
  }
};

// Fills the output rows that are no home: from their home, from the cache, or for a bad id with zeros. Each warp lists
// those among its lookups, and copies them as one run of vectors.
struct RepeatCopier {
  const float* sources[THREADS];
  int positions[THREADS];

  __device__ __forceinline__ void run(const Call& call, const Task& task) {
    const OwnLookup own(call, task);
    const float* source = own.slot < 0 ? nullptr : row_at(call, position_of(call, own.home));
    if (CACHED && own.exists && own.slot < 0) {
      i64 id[1];
      load_ids(call, task.feature, own.position, 0, own.position, id);
      const int cached = cached_slots(call, task.feature, id).at[0];
      if (cached >= 0) source = call.caches[task.feature.table].rows + i64(cached) * ROW_STRIDE;
    }
    const bool copies = own.exists && source != row_at(call, own.position);
    const u32 listed = __ballot_sync(ALL_LANES, copies), first = warp_id() * WARP, size = __popc(listed) * ROW_VECTORS;
    if (copies) {
      const int place = first + __popc(listed & ((1u << lane_id()) - 1));
      sources[place] = source;
      positions[place] = own.position;
    }
    __syncwarp();
    for (u32 base = lane_id(); base < size; base += VECTORS_IN_FLIGHT * WARP) {
      Floats<4> values[VECTORS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < VECTORS_IN_FLIGHT; ++i) {
        const u32 at = least(base + i * WARP, size - 1);
        const float* from = sources[first + at / ROW_VECTORS];
        values[i] = from ? floats<4>(from + at % ROW_VECTORS * 4) : Floats<4>{};
      }
#pragma unroll
      for (int i = 0; i < VECTORS_IN_FLIGHT; ++i) {
        const u32 at = base + i * WARP;
        if (at < size) floats<4>(row_at(call, positions[first + at / ROW_VECTORS]) + at % ROW_VECTORS * 4) = values[i];
      }
    }
  }
};

// Clears the row buffer for the repeated rows among THREADS slots of a round.
__device__ __forceinline__ void clear_repeated_rows(const Call& call, int first_slot, int rows, int ticket) {
  const int row = ticket * THREADS + thread_id();
  for (u32 left = __ballot_sync(ALL_LANES, row < rows && is_buffered(homes_of_round(call, first_slot)[row])); left;
       left &= left - 1) {
    float* to = call.rows + i64(row - lane_id() + __ffs(left) - 1) * ROW_STRIDE;
    for (int i = lane_id(); i < ROW_VECTORS; i += WARP) floats<4>(to + 4 * i) = {};
  }
}

// Sums the gradient of each repeated row into the row buffer. As in scatter.cuh, a counting sort by a hash brings the
// lookups of one row together, and a team issues an atomic when the row changes.
struct RepeatGradients {
  // A team is as wide as a row, so that its run is as long as it can be.
  static constexpr int LANES = least(round_up(ROW_VECTORS, least(TEAM_LANES, WARP)), THREADS);
  static constexpr int ROW_TEAMS = THREADS / LANES;

  int buckets[THREADS], rows[THREADS], positions[THREADS];

  __device__ __forceinline__ void run(const Call& call, const Task& task) {
    const int size = sort_by_row(call, task), run = ceil_div(size, ROW_TEAMS);
    const int begin = thread_id() / LANES * run, end = least(begin + run, size);
    for (int column = thread_id() % LANES * 4; column < ROW_STRIDE; column += LANES * 4) {
      Floats<4> sum = {};
      for (int base = begin; base < end; base += VECTORS_IN_FLIGHT) {
        Floats<4> values[VECTORS_IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < VECTORS_IN_FLIGHT; ++i)
          values[i] = load_constant<4>(row_at(call, positions[least(base + i, end - 1)]) + column);
        // A read from shared memory would wait behind the atomics before it.
        int own[VECTORS_IN_FLIGHT + 1];
#pragma unroll
        for (int i = 0; i <= VECTORS_IN_FLIGHT; ++i) own[i] = base + i < end ? rows[base + i] : -1;
#pragma unroll
        for (int i = 0; i < VECTORS_IN_FLIGHT; ++i) {
          add_scaled(sum, 1.f, values[i]);
          if (own[i + 1] == own[i]) continue;
          add_atomically(call.rows + i64(own[i]) * ROW_STRIDE + column, sum);
          sum = {};
        }
      }
    }
  }

 private:
  // Lists the lookups of this round's repeated rows, and returns how many they are.
  __device__ __forceinline__ int sort_by_row(const Call& call, const Task& task) {
    const OwnLookup own(call, task);
    const int row = own.slot - task.first_slot, bucket = (u32(row) * 0x9e3779b1u >> 16) % THREADS;
    const bool listed = own.home & REPEATED && u32(row) < u32(call.round_rows);
    buckets[thread_id()] = 0;
    __syncthreads();
    const int rank = listed ? atomicAdd(buckets + bucket, 1) : 0;
    __syncthreads();
    int size = 0;
    const int start = block_exclusive_sum(buckets[thread_id()], size);
    buckets[thread_id()] = start;
    __syncthreads();
    if (listed) {
      rows[buckets[bucket] + rank] = row;
      positions[buckets[bucket] + rank] = own.position;
    }
    __syncthreads();
    return size;
  }
};
