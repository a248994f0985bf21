// Visits the hot rows of 8 bits among a round's unique rows. Forward gathers them for the rows that are about to be
// rebuilt, and backward steps them by the gradients in the row buffer.
#include "backward/step.cuh"
#include "hot/step.cuh"
#include "tiles/hot_lists.cuh"

// Words for each lane, and rows for each team, at once: they cover the latency of device memory.
constexpr int WORDS_IN_FLIGHT = least(ROW_WORDS, 8), STEPS_IN_FLIGHT = clamped(4 / PARTS, 1, TEAM);
// The blocks of the step that are to fit on a multiprocessor. The widest rows need more registers than that leaves.
constexpr int STEP_BLOCKS = PARTS <= 2 ? 6 : 1;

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

KERNEL(HOT_THREADS)
gather_packed_rows(Wave wave, UniqueRows, Schedule schedule, Tiles tiles, Addends addends, Range rounds) {
  if (!await_round(schedule, rounds)) return;
  const Range slots = schedule.slots_of(rounds.begin);
  const int first_described_slot = tiles.first_described_slot(schedule, rounds.begin);
  for_each_run_of_slots(wave, schedule, slots, [&](int table, Range run) {
    const PackedRows rows(wave.hots[table]);
    Hit own = {-1, 0};
    if (rows.codes)
      own = rows.find_in_warp(tiles.row_at(least(run.begin + lane_id(), run.end - 1) - first_described_slot));
    const int first_row = run.begin - slots.begin;
    if (lane_id() < run.size()) addends.units[first_row + lane_id()] = unit_of(own.scale);
    // A row without a scale is 0.
    const int own_source = own.scale ? own.slot : -1;
    u32* to = reinterpret_cast<u32*>(addends.codes) + i64(first_row) * ROW_WORDS;
    const u32 count = run.size() * ROW_WORDS;
    for (u32 first = 0; first < count; first += WORDS_IN_FLIGHT * WARP) {
      const auto own_word = [&](int i) { return first + i * WARP + lane_id(); };
      u32 words[WORDS_IN_FLIGHT];
      UNROLL for (int i = 0; i < WORDS_IN_FLIGHT; ++i) {
        const int source = __shfl_sync(ALL_LANES, own_source, least(own_word(i), count - 1) / ROW_WORDS);
        const int vector = own_word(i) % ROW_WORDS;
        words[i] = source >= 0 && vector < rows.vectors ? rows.word(source, vector) : 0;
      }
      UNROLL for (int i = 0; i < WORDS_IN_FLIGHT; ++i) {
        if (own_word(i) < count) to[own_word(i)] = words[i];
      }
    }
  });
}

KERNEL(HOT_THREADS, STEP_BLOCKS)
step_packed_rows(Wave wave, UniqueRows unique, Schedule schedule, Tiles tiles, Output buffer, Update update,
                 Range rounds) {
  if (!await_round(schedule, rounds)) return;
  if (!update.row_rules) return;
  // A warp's list is often of the same table as the one before.
  __shared__ RowStep steps[HOT_WARPS];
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
