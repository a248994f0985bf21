// Visits the hot ones among a round's unique rows. Forward adds their addends to the rows that have just been rebuilt,
// and backward takes their gradients. So a hot row costs once in a batch, however often it is used.
//
// A warp takes the row words that one warp of a tile has, 32 at a time. Each lane looks one row up in the index, and
// then the lanes share the vectors of the rows that were found. VECTOR divides the width of every table.
#include "backward/step.cuh"
#include "common/hot.cuh"
#include "tiles/records.cuh"

constexpr int HOT_THREADS = 128;
// Independent loads per lane, to cover the latency of device memory.
constexpr int VECTORS_IN_FLIGHT = 4;

struct Found {
  int hot_slot;
  int row;  // of the row buffer, or of a sequence's output
};

// Calls visit(table, hot, found, count) on whole warps, with a list of the rows that are hot.
template <typename Visit>
DEVICE void for_each_list(const Wave& wave, const UniqueRows& unique, const Schedule& schedule, const Tiles& tiles,
                          Range rounds, bool has_homes, Visit visit) {
  static_assert(HOT_THREADS == TILE_WARPS * WARP, "a block takes a tile");
  __shared__ Found lists[TILE_WARPS][WARP];
  Found* list = lists[warp_id()];
  const u32 earlier_lanes = (1u << lane_id()) - 1;
  const Range numbers = schedule.tiles_of(rounds);
  for (int number = numbers.begin + blockIdx.x; number < numbers.end; number += gridDim.x) {
    const auto field = [&](int name) { return __ldg(tiles.records[number].words + Tile::place_of(name, warp_id())); };
    const int table_place = field(Tile::TABLE), words = field(Tile::WORDS);
    const Table& table = wave.tables[table_place];
    const Hot hot = wave.hots[table_place];
    int first_slot = field(Tile::FIRST_SLOT);
    for (int first = 0; hot.slots && first < words; first += WARP) {
      const RowWord word = {tiles.row_words[field(Tile::FIRST_WORD) + first + lane_id()]};
      const bool is_row = first + lane_id() < words && u32(lane_id() % ITEM_ROWS) < word.item_rows();
      const u32 row_lanes = __ballot_sync(ALL_LANES, is_row);
      const int slot = first_slot + __popc(row_lanes & earlier_lanes);
      first_slot += __popc(row_lanes);
      int hot_slot = -1;
      if (is_row) {
        const i64 d1 = unique.groups[field(Tile::FIRST_GROUP) + word.group()].d1;
        hot_slot = HotIndex(hot).find((d1 * table.p2.value + field(Tile::D2)) * table.p3.value + word.d3());
      }
      const u32 hot_lanes = __ballot_sync(ALL_LANES, hot_slot >= 0);
      __syncwarp();
      if (hot_slot >= 0) {
        const int row = has_homes ? unique.homes[slot] : slot - rounds.begin * schedule.round_rows;
        list[__popc(hot_lanes & earlier_lanes)] = {hot_slot, row};
      }
      __syncwarp();
      visit(table_place, hot, list, __popc(hot_lanes));
    }
  }
}

// For each vector of the listed rows, calls apply(at, row, column, load(at, row, column)), where `at` counts within the
// hot weights.
template <typename Load, typename Apply>
DEVICE void share_vectors(const Hot& hot, const Found* list, int count, Load load, Apply apply) {
  for (int base = lane_id(); base < count * ROW_VECTORS; base += VECTORS_IN_FLIGHT * WARP) {
    const auto for_each_own = [&](auto visit) {
      UNROLL for (int i = 0; i < VECTORS_IN_FLIGHT; ++i) {
        const u32 index = base + i * WARP;
        const int column = index % ROW_VECTORS * VECTOR;
        if (index >= u32(count * ROW_VECTORS) || column >= hot.width) continue;
        const Found found = list[index / ROW_VECTORS];
        visit(i, i64(found.hot_slot) * hot.width + column, found.row, column);
      }
    };
    decltype(load(0, 0, 0)) loaded[VECTORS_IN_FLIGHT] = {};
    for_each_own([&](int i, i64 at, int row, int column) { loaded[i] = load(at, row, column); });
    for_each_own([&](int i, i64 at, int row, int column) { apply(at, row, column, loaded[i]); });
  }
}

// `rows` is as for rebuild_rows.
KERNEL(HOT_THREADS)
add_hot_rows(Wave wave, UniqueRows unique, Schedule schedule, Tiles tiles, Output rows, Range rounds) {
  await_previous_kernel();
  for_each_list(wave, unique, schedule, tiles, rounds, SEQUENCES,
                [&](int, const Hot& hot, const Found* list, int count) {
                  const auto load = [&](i64 at, int, int) { return load_once<VECTOR>(hot.weight + at); };
                  const auto add = [&](i64, int row, int column, const Floats<VECTOR>& addend) {
                    add_atomically(rows.row(row) + column, addend);
                  };
                  share_vectors(hot, list, count, load, add);
                });
}

// Steps the hot rows by the gradients in the row buffer, or adds those to the flat gradient.
KERNEL(HOT_THREADS)
update_hot_rows(Wave wave, UniqueRows unique, Schedule schedule, Tiles tiles, Output rows, const Target* targets,
                Range rounds) {
  await_previous_kernel();
  struct Operands {
    Floats<VECTOR> gradient, weights, sums;
  };
  for_each_list(wave, unique, schedule, tiles, rounds, false,
                [&](int table, const Hot& hot, const Found* list, int count) {
                  const Rate rate = targets[table].hot_rate;
                  float* const flat_gradient = targets[table].hot_gradient;
                  if (!flat_gradient && !rate.steps()) return;
                  const auto load = [&](i64 at, int row, int column) {
                    return Operands{load_through_l2<VECTOR>(rows.row(row) + column),
                                    load_once<VECTOR>(hot.weight + at, !flat_gradient),
                                    load_once<VECTOR>(rate.sum + at, rate.sum)};
                  };
                  const auto update = [&](i64 at, int, int, Operands own) {
                    if (flat_gradient) return add_atomically(flat_gradient + at, own.gradient);
                    rate.sum ? rate.apply<true>(own.weights, own.sums, own.gradient)
                             : rate.apply<false>(own.weights, own.sums, own.gradient);
                    store_streaming(hot.weight + at, own.weights);
                    if (rate.sum) store_streaming(rate.sum + at, own.sums);
                  };
                  share_vectors(hot, list, count, load, update);
                });
}
