// Steps the hot rows of 8 bits among a round's unique rows, by the gradients in the row buffer.
#pragma once

#include "backward/step.cuh"
#include "hot/step.cuh"
#include "tiles/hot_lists.cuh"

// Rows for each team at once: they cover the latency of device memory.
constexpr int STEPS_IN_FLIGHT = clamped(4 / PARTS, 1, TEAM);

// A block's shared memory while it steps.
struct RowStepMemory {
  Found lists[HOT_WARPS][WARP];
  RowStep steps[HOT_WARPS];
};

struct FindPacked {
  DEVICE static bool takes(const Hot& hot) { return hot.codes; }

  DEVICE static Found find(const Hot& hot, i64 row) {
    const Hit hit = PackedRows(hot).find_in_warp(row);
    return {hit.slot, hit.scale, 0};
  }
};

// The row of a list that this lane's team takes in its turn `turn` from `first` on. Its slot is -1 if there is none.
DEVICE Found own_row(const Found* list, int count, int first, int turn) {
  const int place = first + turn * TEAMS + lane_id() / TEAM;
  return place < count ? list[place] : Found{-1, 0, 0};
}

// `buffer` is the row buffer.
DEVICE void step_packed_rows(const SharedSlots& slots, const Output& buffer, const Update& update,
                             RowStepMemory& memory) {
  // A warp's list is often of the same table as the one before.
  RowStep& step = memory.steps[warp_id()];
  int table_of_step = -1;
  const auto visit = [&](int table, const Hot& hot, const Found* list, int count) {
    if (!count) return;
    if (table != table_of_step) {
      if (lane_id() == 0) step = RowStep::of(update.row_rules[hot.rate], update.skipped);
      table_of_step = table;
      __syncwarp();
    }
    const PackedRows rows(hot);
    for (int first = 0; first < count; first += STEPS_IN_FLIGHT * TEAMS) {
      RowShare shares[STEPS_IN_FLIGHT];
      UNROLL for (int turn = 0; turn < STEPS_IN_FLIGHT; ++turn) {
        const Found found = own_row(list, count, first, turn);
        shares[turn].load(rows, step, {found.hot_slot, found.scale});
        UNROLL for (int part = 0; part < PARTS; ++part) {
          if (shares[turn].has(rows, part))
            shares[turn].gradient[part] = load_through_l2<4>(buffer.row(found.row) + 4 * vector_at(part));
        }
      }
      UNROLL for (int turn = 0; turn < STEPS_IN_FLIGHT; ++turn) {
        if (first + turn * TEAMS < count) shares[turn].step_and_store(rows, step);
      }
    }
  };
  slots.for_each_list<FindPacked>(nullptr, memory.lists[warp_id()], visit);
}
