// Visits the hot rows of 8 bits among a round's unique rows. Forward adds their values to the rows that have just been
// rebuilt, and backward steps them by the gradients in the row buffer.
#include "backward/step.cuh"
#include "hot/step.cuh"
#include "tiles/hot_lists.cuh"

// Rows for each team at once, to cover the latency of device memory.
constexpr int ADDS_IN_FLIGHT = PARTS <= 2 ? 4 : 1, STEPS_IN_FLIGHT = PARTS <= 2 ? 2 : 1;
// The blocks of the step that are to fit on a multiprocessor. The widest rows need more registers than that leaves.
constexpr int STEP_BLOCKS = PARTS <= 2 ? 6 : 1;

struct FindPacked {
  DEVICE static bool takes(const Hot& hot) { return hot.codes; }

  DEVICE static Found find(const Hot& hot, i64 row) {
    const Hit hit = PackedRows(hot).find(row);
    return {hit.slot, hit.scale, 0};
  }
};

// The row of a list that this lane's team takes in its turn `turn` from `first` on. Its slot is -1 if there is none.
DEVICE Found own_row(const Found* list, int count, int first, int turn) {
  const int place = first + turn * TEAMS + lane_id() / TEAM;
  return place < count ? list[place] : Found{-1, 0, 0};
}

// `buffer` is as the rows of rebuild_rows.
KERNEL(HOT_THREADS)
add_packed_rows(Wave wave, UniqueRows unique, Schedule schedule, Tiles tiles, Output buffer, Range rounds) {
  if (!await_round(schedule, rounds)) return;
  const auto add = [&](int, const Hot& hot, const Found* list, int count) {
    const PackedRows rows(hot);
    for (int first = 0; first < count; first += ADDS_IN_FLIGHT * TEAMS) {
      u32 codes[ADDS_IN_FLIGHT][PARTS];
      UNROLL for (int turn = 0; turn < ADDS_IN_FLIGHT; ++turn) {
        // A row without a scale is 0, as is one that does not exist.
        const Found found = own_row(list, count, first, turn);
        UNROLL for (int part = 0; part < PARTS; ++part) {
          const bool exists = found.scale && vector_at(part) < rows.vectors;
          codes[turn][part] = exists ? rows.word(found.hot_slot, vector_at(part)) : 0;
        }
      }
      UNROLL for (int turn = 0; turn < ADDS_IN_FLIGHT; ++turn) {
        const Found found = own_row(list, count, first, turn);
        UNROLL for (int part = 0; part < PARTS; ++part) {
          if (!codes[turn][part]) continue;
          add_atomically(buffer.row(found.row) + 4 * vector_at(part),
                         unpacked(codes[turn][part], unit_of(found.scale)));
        }
      }
    }
  };
  for_each_list<FindPacked>(wave, unique, schedule, tiles, rounds, SEQUENCES, add);
}

KERNEL(HOT_THREADS, STEP_BLOCKS)
step_packed_rows(Wave wave, UniqueRows unique, Schedule schedule, Tiles tiles, Output buffer, Update update,
                 Range rounds) {
  if (!await_round(schedule, rounds)) return;
  if (!update.row_rules) return;
  // A warp's tiles are nearly all of the same table as the one before.
  __shared__ RowStep steps[TILE_WARPS];
  RowStep& step = steps[warp_id()];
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
  for_each_list<FindPacked>(wave, unique, schedule, tiles, rounds, false, visit);
}
