// Cuts grouped work into the pieces that the fused kernels take: chunks of rows, tasks of bags, and rounds.
//
// Specialized on CHUNK_GROUPS and CHUNK_ROWS, the most that a chunk holds, and on TASK_LOOKUPS and TASK_BAGS: a task
// has about that many lookups, and at most that many bags.
#pragma once

#include "call.cuh"
#include "scan.cuh"

// The rows and groups in the first `pieces` pieces of a slice of a bitmap.
__device__ __forceinline__ i64 counts_of_pieces(const Call& call, int slice, int pieces) {
  i64 sum = 0;
  for (int piece = 0; piece < pieces; ++piece) sum += call.heads[slice * call.pieces + piece];
  return sum;
}

// The rows and groups of a slice: as a kernel has counted them, or from the running totals of a sparse grouping.
__device__ __forceinline__ i64 counts_of(const Call& call, int slice) {
  if (call.cells) return counts_of_pieces(call, slice, call.pieces);
  if (!call.coarse) return pack_counts(call.counts[slice].rows, call.counts[slice].groups);
  const Table& table = call.tables[call.table_of_slice[slice]];
  const auto before = [&](u32 d2) { return call.heads[call.coarse[first_word_of(table, d2)].first_slot]; };
  return before(slice - table.first_slice + 1) - before(slice - table.first_slice);
}

// Turns the slices' counts into running totals. A thread owns a slice, and one more the end.
extern "C" __global__ void __launch_bounds__(1024) schedule(const __grid_constant__ Call call) {
  const int slice = thread_index();
  const i64 own = slice < call.num_slices ? counts_of(call, slice) : 0;
  const i64 before = grid_exclusive_sum(own, call.block_sums);
  const int tiles = grid_exclusive_sum(ceil_div(groups_in(own), CHUNK_GROUPS), call.block_sums + gridDim.x);
  if (slice <= call.num_slices) call.counts[slice] = {rows_in(before), groups_in(before), tiles, 0};
  if (slice == call.num_slices) {
    call.rounds[0].first_chunk = 0;
    call.rounds[rows_in(before) / call.round_rows + 1].first_chunk = tiles + rows_in(before) / CHUNK_ROWS;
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
      if (SEQUENCES) {
        const Positions own = positions_of(call, feature);
        bags_each = SCAN_THREADS;
        tasks = ceil_div(most(own.end - own.begin, 0), bags_each);
      }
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

// The grid's first block also fills in the tasks and the rounds.
__device__ __forceinline__ void cut_bags(const Call& call) {
  if (blockIdx.x) return;
  cut_tasks(call);
  assign_rounds(call);
}

// Called by one thread for a slice with rows. A slice that two rounds share is long too.
__device__ __forceinline__ int claim_long_slot(const Call& call, int slice) {
  const Counts before = call.counts[slice], after = call.counts[slice + 1];
  const int chunks = after.tiles - before.tiles + (after.rows - 1) / CHUNK_ROWS - before.rows / CHUNK_ROWS;
  if (chunks <= call.run_chunks && before.rows / call.round_rows == (after.rows - 1) / call.round_rows) return -1;
  const int slot = atomicAdd(call.counters, 1);
  call.long_slices[slot] = slice;
  return slot;
}

// Writes the chunks of tiles `first_tile`, `first_tile + step`, ... of a slice.
//
// A tile is CHUNK_GROUPS groups. It is cut again at every multiple of CHUNK_ROWS slots, which splits long groups and
// keeps each chunk inside one round. Piece k of the slots, in tile i of the wave, is then chunk i + k.
__device__ __forceinline__ void write_chunks(const Call& call, int slice, int long_slot, int first_tile, int step) {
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
      const int flags = (low > before.rows ? Chunk::FOLLOWS : 0) | (high < after.rows ? Chunk::CONTINUES : 0);
      call.chunks[index] = {table, d2, group, beyond - group, low, high - low, long_slot < 0 ? flags : 0, long_slot};
      if (low > begin && low % call.round_rows == 0) call.rounds[low / call.round_rows].first_chunk = index;
      group = beyond - (slot_of(beyond) > high);
    }
  }
}

// A thread owns a slice, or a warp does if the grid has enough of them.
__device__ __forceinline__ void cut_bags_and_slices(const Call& call) {
  cut_bags(call);
  const int lanes = gridDim.x * blockDim.x / WARP >= call.num_slices ? WARP : 1;
  const int slice = thread_index() / lanes, lane = thread_index() % lanes;
  if (slice >= call.num_slices || call.counts[slice + 1].rows == call.counts[slice].rows) return;
  const int long_slot = lane ? 0 : claim_long_slot(call, slice);
  write_chunks(call, slice, lanes > 1 ? __shfl_sync(ALL_LANES, long_slot, 0) : long_slot, lane, lanes);
}

extern "C" __global__ void cut_slices(const __grid_constant__ Call call) { cut_bags_and_slices(call); }
