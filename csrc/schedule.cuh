// Cuts grouped work into the pieces that the fused kernels take: chunks of rows, tasks of bags, and rounds.
//
// Specialized on CHUNK_GROUPS and CHUNK_ROWS, the most that a chunk holds, and on TASK_LOOKUPS and TASK_BAGS: a task
// has about that many lookups, and at most that many bags.
#pragma once

#include "call.cuh"
#include "scan.cuh"

// Independent loads per thread: one block has few threads to cover the latency of L2.
constexpr int COUNTS_IN_FLIGHT = 4;

// A warp owns a run of slices. It sums them, learns the sum of the warps before it, and goes over them again.
__device__ __forceinline__ void scan_slices(const Call& call) {
  constexpr int STEP = WARP * COUNTS_IN_FLIGHT;
  const int each = round_up(ceil_div(call.num_slices + 1, blockDim.x / WARP), STEP);
  const int begin = warp_id() * each, end = least(begin + each, call.num_slices + 1);
  const auto for_each_slice = [&](auto visit) {
    for (int base = begin; base < end; base += STEP) {
      Counts counts[COUNTS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < COUNTS_IN_FLIGHT; ++i) {
        const int slice = base + i * WARP + lane_id();
        counts[i] = slice < call.num_slices ? call.counts[slice] : Counts{};
      }
#pragma unroll
      for (int i = 0; i < COUNTS_IN_FLIGHT; ++i) {
        visit(base + i * WARP + lane_id(), pack_counts(counts[i].rows, counts[i].groups),
              ceil_div(counts[i].groups, CHUNK_GROUPS));
      }
    }
  };
  i64 sum = 0, total = 0;
  int tiles = 0, total_tiles = 0;
  for_each_slice([&](int, i64 own, int own_tiles) {
    sum += own;
    tiles += own_tiles;
  });
  sum = __shfl_sync(ALL_LANES, block_exclusive_sum(sum, total), 0);
  tiles = __shfl_sync(ALL_LANES, block_exclusive_sum(tiles, total_tiles), 0);
  for_each_slice([&](int slice, i64 own, int own_tiles) {
    sum += warp_inclusive_sum(own);
    tiles += warp_inclusive_sum(own_tiles);
    if (slice < end) call.counts[slice] = {rows_in(sum - own), groups_in(sum - own), tiles - own_tiles, 0};
    sum = __shfl_sync(ALL_LANES, sum, WARP - 1);
    tiles = __shfl_sync(ALL_LANES, tiles, WARP - 1);
  });
  if (threadIdx.x == 0) {
    call.rounds[0].first_chunk = 0;
    call.rounds[rows_in(total) / call.round_rows + 1].first_chunk = total_tiles + rows_in(total) / CHUNK_ROWS;
  }
}

__device__ __forceinline__ int first_slot_of(const Call& call, int table) {
  return call.counts[call.tables[table].first_slice].rows;
}

__device__ __forceinline__ void cut_tasks(const Call& call) {
  int total = 0;
  for (int base = 0; base <= call.num_features; base += blockDim.x) {
    const int index = base + threadIdx.x;
    int bags_each = 1, tasks = 0, table_start = 0;
    if (index < call.num_features) {
      const Feature& feature = call.features[index];
      const int begin = bag_start(call, feature, 0), end = bag_start(call, feature, call.batch_size);
      const i64 bags = i64(TASK_LOOKUPS) * call.batch_size / most(end - begin, 1);
      bags_each = clamped<i64>(bags, 1, TASK_BAGS);
      table_start = first_slot_of(call, feature.table);
      // The first launch sequence writes every bag; later ones only add to them.
      const bool takes_part = call.first_lookup == 0 || (begin < call.end_lookup && end > call.first_lookup);
      tasks = takes_part ? ceil_div(call.batch_size, bags_each) : 0;
    }
    const int first = block_exclusive_sum(tasks, total);
    if (index <= call.num_features) call.tasks[index] = {first, bags_each, table_start, 0};
  }
}

// A table belongs to the rounds that hold its slots; one without slots, to the round in which they would start.
__device__ __forceinline__ void assign_rounds(const Call& call) {
  const auto first_slot = [&](int table) { return first_slot_of(call, table); };
  const auto first_round = [&](int table) { return first_slot(table) / call.round_rows; };
  const auto last_round = [&](int table) {
    return most(first_slot(table), first_slot(table + 1) - 1) / call.round_rows;
  };
  // The end marker takes part as an empty table, so that a last round without rows is filled in too.
  for (int table = threadIdx.x; table <= call.num_tables; table += blockDim.x) {
    const bool marker = table == call.num_tables;
    for (int round = first_round(table); round <= (marker ? first_round(table) : last_round(table)); ++round) {
      Round& entry = call.rounds[round];
      if (table == 0 || last_round(table - 1) < round) entry.first_feature = call.tables[table].first_feature;
      if (marker || first_round(table + 1) > round) entry.end_feature = call.tables[table + !marker].first_feature;
    }
  }
}

// One block. Turns the slices' counts into running totals, and fills in the tasks and the rounds.
extern "C" __global__ void __launch_bounds__(1024) schedule(const __grid_constant__ Call call) {
  scan_slices(call);
  __syncthreads();
  cut_tasks(call);
  assign_rounds(call);
}

// Writes the chunks of tiles `first_tile`, `first_tile + step`, ... of a slice.
//
// A tile is CHUNK_GROUPS groups. It is cut again at every multiple of CHUNK_ROWS slots, which splits long groups and
// keeps each chunk inside one round. Piece k of the slots, in tile i of the wave, is then chunk i + k.
__device__ __forceinline__ void write_chunks(const Call& call, int slice, int first_tile, int step) {
  const Counts before = call.counts[slice], after = call.counts[slice + 1];
  const int table = call.table_of_slice[slice], d2 = slice - call.tables[table].first_slice;
  for (int tile = first_tile; tile < after.tiles - before.tiles; tile += step) {
    int group = before.groups + tile * CHUNK_GROUPS;
    const int end_group = least(group + CHUNK_GROUPS, after.groups);
    const auto slot_of = [&](int g) { return g < after.groups ? call.groups[g].first_slot : after.rows; };
    const int begin = slot_of(group), end = slot_of(end_group);
    for (int piece = begin / CHUNK_ROWS; piece <= end / CHUNK_ROWS; ++piece) {
      const int low = most(begin, piece * CHUNK_ROWS), high = least(end, (piece + 1) * CHUNK_ROWS);
      int beyond = high == end ? end_group : group;
      while (beyond < end_group && slot_of(beyond) < high) ++beyond;
      const int index = before.tiles + tile + piece;
      call.chunks[index] = {table, d2, group, beyond - group, low, high - low, {}};
      if (low > begin && low % call.round_rows == 0) call.rounds[low / call.round_rows].first_chunk = index;
      group = beyond - (slot_of(beyond) > high);
    }
  }
}
