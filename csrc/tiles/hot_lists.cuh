// Lists the hot ones among a round's unique rows. So a hot row costs once in a batch, however often it is used.
//
// A warp takes a piece of up to 32 slots at a time, and each lane looks one row up in the index.
#pragma once

#include "tiles/records.cuh"

constexpr int HOT_THREADS = 128, HOT_WARPS = HOT_THREADS / WARP;

struct alignas(16) Found {
  int hot_slot;
  u32 scale;  // of an 8-bit row
  int row;    // of the row buffer, or of a sequence's output
};

// The slots of `rounds`, which the warps of the grid's first `blocks` share among themselves.
class SharedSlots {
 public:
  DEVICE SharedSlots(const Wave& wave, const Schedule& schedule, const Tiles& tiles, Range rounds, int blocks)
      : wave_(wave),
        tiles_(tiles),
        table_starts_(schedule.table_starts),
        slots_(schedule.slots_of(rounds)),
        first_described_slot_(tiles.first_described_slot(schedule, rounds.begin)),
        threads_(blocks * HOT_THREADS) {}

  DEVICE int buffer_row(int slot) const { return slot - slots_.begin; }

  // Calls visit(table, piece) on whole warps. A piece lies in one table.
  template <typename Visit>
  DEVICE void for_each_piece(Visit visit) const {
    int table = wave_.num_tables, table_start = slots_.end;
    // Backwards: the kernel before has left the last rows in L2, and the next one starts with the first.
    for (int top = slots_.end - thread_index() / WARP * WARP; top > slots_.begin; top -= threads_) {
      const int bottom = most(top - WARP, slots_.begin);
      for (int end = top; end > bottom; end = table_start) {
        if (end <= table_start) {
          table = warp_last_where(table, [&](int each) { return table_starts_[each].slot < end; });
          table_start = table_starts_[table].slot;
        }
        visit(table, Range{most(bottom, table_start), end});
      }
    }
  }

  // The number of this lane's row within its table. The lanes beyond the piece get its last row.
  DEVICE i64 row_of_lane(Range piece) const {
    return tiles_.row_at(least(piece.begin + lane_id(), piece.end - 1) - first_described_slot_);
  }

  // Calls visit(table, hot, list, count) on whole warps, with the rows of a piece that are hot. `Find` says which
  // tables it takes, and finds a row for each lane. `list` is the warp's own shared memory.
  // `homes` has each slot's row in a sequence's output, or is null if the rows are in the row buffer.
  template <typename Find, typename Visit>
  DEVICE void for_each_list(const int* homes, Found (&list)[WARP], Visit visit) const {
    for_each_piece([&](int table, Range piece) {
      const Hot hot = wave_.hots[table];
      if (!Find::takes(hot)) return;
      const int slot = piece.begin + lane_id();
      Found own = Find::find(hot, row_of_lane(piece));
      if (slot >= piece.end) own.hot_slot = -1;
      const u32 hot_lanes = __ballot_sync(ALL_LANES, own.hot_slot >= 0);
      __syncwarp();
      if (own.hot_slot >= 0) {
        own.row = homes ? homes[slot] : buffer_row(slot);
        list[__popc(hot_lanes & ((1u << lane_id()) - 1))] = own;
      }
      __syncwarp();
      visit(table, hot, list, __popc(hot_lanes));
    });
  }

 private:
  const Wave& wave_;
  const Tiles& tiles_;
  const TableStart* const table_starts_;
  const Range slots_;
  const int first_described_slot_;
  const int threads_;
};
