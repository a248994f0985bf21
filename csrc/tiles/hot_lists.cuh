// Lists the hot ones among a round's unique rows. So a hot row costs once in a batch, however often it is used.
//
// A warp takes 32 slots at a time, and each lane looks one row up in the index.
#pragma once

#include "tiles/records.cuh"

constexpr int HOT_THREADS = 128, HOT_WARPS = HOT_THREADS / WARP;

struct alignas(16) Found {
  int hot_slot;
  u32 scale;  // of an 8-bit row
  int row;    // of the row buffer, or of a sequence's output
};

// Calls visit(table, slots) on whole warps, for runs of up to 32 of `slots` that lie in one table.
template <typename Visit>
DEVICE void for_each_run_of_slots(const Wave& wave, const Schedule& schedule, Range slots, Visit visit) {
  const TableStart* starts = schedule.table_starts;
  int table = wave.num_tables, table_start = slots.end;
  // Backwards: the kernel before has left the last rows in L2, and the next one starts with the first.
  for (int top = slots.end - thread_index() / WARP * WARP; top > slots.begin; top -= gridDim.x * HOT_THREADS) {
    const int bottom = most(top - WARP, slots.begin);
    for (int end = top; end > bottom; end = table_start) {
      if (end <= table_start) {
        table = warp_last_where(table, [&](int each) { return starts[each].slot < end; });
        table_start = starts[table].slot;
      }
      visit(table, Range{most(bottom, table_start), end});
    }
  }
}

// Calls visit(table, hot, found, count) on whole warps, with a list of the rows that are hot. `Find` says which tables
// it takes, and finds a row for each lane of a warp.
template <typename Find, typename Visit>
DEVICE void for_each_list(const Wave& wave, const UniqueRows& unique, const Schedule& schedule, const Tiles& tiles,
                          Range rounds, bool has_homes, Visit visit) {
  __shared__ Found lists[HOT_WARPS][WARP];
  Found* list = lists[warp_id()];
  const Range slots = schedule.slots_of(rounds);
  const int first_described_slot = tiles.first_described_slot(schedule, rounds.begin);
  for_each_run_of_slots(wave, schedule, slots, [&](int table, Range run) {
    const Hot hot = wave.hots[table];
    if (!Find::takes(hot)) return;
    const int slot = run.begin + lane_id();
    Found own = Find::find(hot, tiles.row_at(least(slot, run.end - 1) - first_described_slot));
    if (slot >= run.end) own.hot_slot = -1;
    const u32 hot_lanes = __ballot_sync(ALL_LANES, own.hot_slot >= 0);
    __syncwarp();
    if (own.hot_slot >= 0) {
      own.row = has_homes ? unique.homes[slot] : slot - slots.begin;
      list[__popc(hot_lanes & ((1u << lane_id()) - 1))] = own;
    }
    __syncwarp();
    visit(table, hot, list, __popc(hot_lanes));
  });
}
