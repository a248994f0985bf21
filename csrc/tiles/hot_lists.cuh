// Lists the hot ones among a round's unique rows. So a hot row costs once in a batch, however often it is used.
//
// A warp takes the row words that one warp of a tile has, 32 at a time. Each lane looks one row up in the index.
#pragma once

#include "tiles/records.cuh"

constexpr int HOT_THREADS = 128;

struct alignas(16) Found {
  int hot_slot;
  u32 scale;  // of an 8-bit row
  int row;    // of the row buffer, or of a sequence's output
};

// Calls visit(table, hot, found, count) on whole warps, with a list of the rows that are hot. `Find` says which tables
// it takes, and finds their rows.
template <typename Find, typename Visit>
DEVICE void for_each_list(const Wave& wave, const UniqueRows& unique, const Schedule& schedule, const Tiles& tiles,
                          Range rounds, bool has_homes, Visit visit) {
  static_assert(HOT_THREADS == TILE_WARPS * WARP, "a block takes a tile");
  __shared__ Found lists[TILE_WARPS][WARP];
  Found* list = lists[warp_id()];
  const u32 earlier_lanes = (1u << lane_id()) - 1;
  const Range numbers = schedule.tiles_of(rounds);
  // Backwards: the kernel before has left the last rows in L2, and the next one starts with the first.
  for (int number = numbers.end - 1 - blockIdx.x; number >= numbers.begin; number -= gridDim.x) {
    const auto field = [&](int name) { return __ldg(tiles.records[number].words + Tile::place_of(name, warp_id())); };
    const int table_place = field(Tile::TABLE), words = field(Tile::WORDS);
    const Table& table = wave.tables[table_place];
    const Hot hot = wave.hots[table_place];
    int first_slot = field(Tile::FIRST_SLOT);
    for (int first = 0; Find::takes(hot) && first < words; first += WARP) {
      const RowWord word = {tiles.row_words[field(Tile::FIRST_WORD) + first + lane_id()]};
      const bool is_row = first + lane_id() < words && u32(lane_id() % ITEM_ROWS) < word.item_rows();
      const u32 row_lanes = __ballot_sync(ALL_LANES, is_row);
      const int slot = first_slot + __popc(row_lanes & earlier_lanes);
      first_slot += __popc(row_lanes);
      Found own = {-1, 0, 0};
      if (is_row) {
        const i64 d1 = unique.groups[field(Tile::FIRST_GROUP) + word.group()].d1;
        own = Find::find(hot, (d1 * table.p2.value + field(Tile::D2)) * table.p3.value + word.d3());
      }
      const u32 hot_lanes = __ballot_sync(ALL_LANES, own.hot_slot >= 0);
      __syncwarp();
      if (own.hot_slot >= 0) {
        own.row = has_homes ? unique.homes[slot] : slot - schedule.slots_of(rounds.begin).begin;
        list[__popc(hot_lanes & earlier_lanes)] = own;
      }
      __syncwarp();
      visit(table_place, hot, list, __popc(hot_lanes));
    }
  }
}
