// Cuts a round's tiles into runs, which blocks draw by ticket.
//
// One tile can have a hundred times the rows of another, so runs are measured in work. They shrink towards the end of
// the round, so that all blocks end together. A run may have no tile.
#pragma once

#include "tiles/records.cuh"

// Longer runs would spread the blocks over more tables, whose outer cores then fall out of L2.
constexpr int MEAN_RUN_TILES = 12;
// Besides its rows, a tile takes as long as this many.
constexpr int TILE_WORK = 64 * ITEM_ROWS;

class Runs {
 public:
  DEVICE Runs(const Schedule& schedule, const Tiles& tiles, int round)
      : numbers_(schedule.tiles_of({round, round + 1})),
        count_(clamped(tiles.wanted_runs, numbers_.size() / MEAN_RUN_TILES, numbers_.size())),
        starts_(tiles.run_starts + numbers_.begin + round) {}

  DEVICE int count() const { return count_; }

  DEVICE Range operator[](int run) const {
    if (has_one_tile_each()) return {numbers_.begin + run, numbers_.begin + run + 1};
    return {__ldg(starts_ + run), __ldg(starts_ + run + 1)};
  }

  // Lists the runs that start after tile `number`, which has `slots` of the round's. For a whole warp.
  DEVICE void cut_after(int number, Range slots, Range of_round) const {
    if (has_one_tile_each()) return;
    const auto work_from = [&](int tile, int slot) { return (numbers_.end - tile) * TILE_WORK + of_round.end - slot; };
    const float whole = work_from(numbers_.begin, of_round.begin);
    const auto runs_before = [&](int tile, int slot) -> int {
      return count_ * (1.f - sqrtf(work_from(tile, slot) / whole));
    };
    if (number == numbers_.begin && lane_id() == 0) starts_[0] = number;
    const int last = runs_before(number + 1, slots.end);
    for (int run = runs_before(number, slots.begin) + 1 + lane_id(); run <= last; run += WARP)
      starts_[run] = number + 1;
  }

 private:
  DEVICE bool has_one_tile_each() const { return count_ == numbers_.size(); }

  const Range numbers_;
  const int count_;
  int* const starts_;
};
