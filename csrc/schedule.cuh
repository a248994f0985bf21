// Cuts grouped work into the pieces that the fused kernels take: chunks of rows, tasks of bags, and rounds.
//
// Specialized on CHUNK_GROUPS and CHUNK_ROWS, the most that a chunk holds, and on TASK_LOOKUPS, TASK_BAGS and
// TEAMS: a task has about that many lookups, at most that many bags, and if it can the same number for each team.
#pragma once

#include "call.cuh"
#include "scan.cuh"

// Slices that one thread scans at a time; it divides the number of barriers.
constexpr int SLICES_PER_THREAD = 8;

__device__ __forceinline__ void scan_slices(const Call& call) {
  i64 total = 0;
  int total_tiles = 0;
  for (int base = 0; base <= call.num_slices; base += blockDim.x * SLICES_PER_THREAD) {
    const int first = base + threadIdx.x * SLICES_PER_THREAD;
    i64 own[SLICES_PER_THREAD], sum = 0;
    int tiles = 0;
#pragma unroll
    for (int i = 0; i < SLICES_PER_THREAD; ++i) {
      const Counts counts = first + i < call.num_slices ? call.counts[first + i] : Counts{};
      sum += own[i] = pack_counts(counts.rows, counts.groups);
      tiles += ceil_div(counts.groups, CHUNK_GROUPS);
    }
    sum = block_exclusive_sum(sum, total);
    tiles = block_exclusive_sum(tiles, total_tiles);
#pragma unroll
    for (int i = 0; i < SLICES_PER_THREAD; ++i) {
      if (first + i <= call.num_slices) call.counts[first + i] = {rows_in(sum), groups_in(sum), tiles, 0};
      sum += own[i];
      tiles += ceil_div(groups_in(own[i]), CHUNK_GROUPS);
    }
  }
  if (threadIdx.x == 0) {
    call.rounds[0].first_chunk = 0;
    call.rounds[rows_in(total) / call.round_rows + 1].first_chunk = total_tiles + rows_in(total) / CHUNK_ROWS;
  }
}

__device__ __forceinline__ void cut_tasks(const Call& call) {
  int total = 0;
  for (int base = 0; base <= call.num_features; base += blockDim.x) {
    const int index = base + threadIdx.x;
    int bags_each = 1, tasks = 0;
    if (index < call.num_features) {
      const Feature& feature = call.features[index];
      const int begin = bag_start(call, feature, 0), end = bag_start(call, feature, call.batch_size);
      const i64 bags = i64(TASK_LOOKUPS) * call.batch_size / most(end - begin, 1);
      bags_each = least(round_up(clamped<i64>(bags, 1, TASK_BAGS), TEAMS), TASK_BAGS);
      // The first launch sequence writes every bag; later ones only add to them.
      const bool takes_part = call.first_lookup == 0 || (begin < call.end_lookup && end > call.first_lookup);
      tasks = takes_part ? ceil_div(call.batch_size, bags_each) : 0;
    }
    const int first = block_exclusive_sum(tasks, total);
    if (index <= call.num_features) call.tasks[index] = {first, bags_each};
  }
}

// A table belongs to the rounds that hold its slots; one without slots, to the round in which they would start.
__device__ __forceinline__ void assign_rounds(const Call& call) {
  const auto first_slot = [&](int table) { return call.counts[call.tables[table].first_slice].rows; };
  const auto first_round = [&](int table) { return first_slot(table) / call.round_rows; };
  const auto last_round = [&](int table) { return most(first_slot(table), first_slot(table + 1) - 1) / call.round_rows; };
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
  cut_tasks(call);
  __syncthreads();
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
