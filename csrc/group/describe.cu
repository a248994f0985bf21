// Writes the records of tiles/records.cuh for some rounds. Those of all rounds together might not fit the workspace.
//
// A warp owns a tile, and a lane one of its groups.
#include "tiles/runs.cuh"

constexpr int DESCRIBE_THREADS = 128;
// Independent loads per lane, to cover the latency of device memory.
constexpr int CELLS_IN_FLIGHT = 4;

// The most rows of a tile when grouping by bitmap: a lane's group has at most 32.
constexpr int MAX_BITMAP_ROWS = WARP * 32;

// Lists the d3 of a group's `rows`, from `cells`. Those may also hold rows before `first_slot`, and after the group.
DEVICE void list_digits(u16* digits, int rows, const Cell* cells, Range indexes, int first_slot) {
  int row = 0;
  for (int first = indexes.begin; row < rows; first += CELLS_IN_FLIGHT) {
    Cell loaded[CELLS_IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < CELLS_IN_FLIGHT; ++i) {
      if (first + i < indexes.end) loaded[i] = cells[first + i];
    }
    UNROLL for (int i = 0; i < CELLS_IN_FLIGHT; ++i) {
      if (loaded[i].bits) row = loaded[i].before - first_slot;
      for (u32 left = loaded[i].bits; left; left &= left - 1, ++row) {
        if (u32(row) < u32(rows)) digits[row] = 32 * (first + i) + __ffs(left) - 1;
      }
    }
  }
}

// This lane's group, counted from the tile's start.
struct GroupPlace {
  int first_row, rows, first_word;
  u32 d1;
};

// Writes a tile's `count` row words, neighbouring ones in neighbouring lanes. `digits` has the d3 of its rows, and its
// first group is that of lane `first_lane`. It also calls visit(row, d1, d3) for each row, counted from the tile's
// start.
template <typename Visit>
DEVICE void write_row_words(u32* words, int count, const u16* digits, GroupPlace own, int first_lane, Visit visit) {
  int groups_before = 0;
  for (int first = 0; first < count; first += WARP) {
    const u32 offset = own.first_word - first;
    const u32 starts = __reduce_or_sync(ALL_LANES, own.rows && offset < WARP ? 1u << offset : 0);
    const int group = groups_before + __popc(starts << (WARP - 1 - lane_id())) - 1;
    groups_before += __popc(starts);
    const int rows = __shfl_sync(ALL_LANES, own.rows, first_lane + group);
    const int first_row = __shfl_sync(ALL_LANES, own.first_row, first_lane + group);
    const int row = first + lane_id() - __shfl_sync(ALL_LANES, own.first_word, first_lane + group);
    const u32 d1 = __shfl_sync(ALL_LANES, own.d1, first_lane + group);
    if (first + lane_id() >= count) continue;
    const u32 d3 = digits[first_row + least(row, rows - 1)];
    if (row < rows) visit(first_row + row, d1, d3);
    const int first_of_item = row - row % ITEM_ROWS;
    u32 word = d3 | group << RowWord::GROUP_SHIFT;
    if (ITEM_ROWS == 2 && first_of_item + 1 < rows) word |= RowWord::HAS_TWO_ROWS;
    if (first_of_item == 0) word |= RowWord::OPENS_GROUP;
    if (first_of_item + ITEM_ROWS >= rows) word |= RowWord::CLOSES_GROUP;
    words[first + lane_id()] = word;
  }
}

// Gives each warp of a block about a quarter of the tile's work, in whole groups. The arguments are those of this
// lane's group, and lanes without a group have no words.
DEVICE void share_among_warps(Tile& record, int first_slot, int first_word, int words) {
  // Opening and closing a group take about half as long as an item.
  const int work = words ? 2 * words / ITEM_ROWS + 1 : 0;
  const int through = warp_inclusive_sum(work);
  const int total = __shfl_sync(ALL_LANES, through, WARP - 1);
  const int warp = words ? TILE_WARPS * (2 * through - work) / (2 * total) : TILE_WARPS;
  UNROLL for (int each = 0; each < TILE_WARPS; ++each) {
    const u32 lanes = __ballot_sync(ALL_LANES, warp == each);
    const int sum = __reduce_add_sync(ALL_LANES, warp == each ? words : 0);
    if (lane_id() != most(__ffs(lanes) - 1, 0)) continue;
    record.words[Tile::place_of(Tile::FIRST_SLOT, each)] = first_slot;
    record.words[Tile::place_of(Tile::FIRST_WORD, each)] = first_word;
    record.words[Tile::place_of(Tile::WORDS, each)] = sum;
  }
}

// Describes the part of `tile` that lies in `round`. The row words start at those of `first_described_slot`.
DEVICE void describe_tile(const Wave& wave, const UniqueRows& unique, const Schedule& schedule, const Tiles& tiles,
                          int slice_bytes, int first_described_slot, int round, int tile) {
  const auto [slice, table_place] = schedule.tile_owners[tile];
  const Counts before = unique.counts[slice], after = unique.counts[slice + 1];
  const Table& table = wave.tables[table_place];
  const u32 d2 = slice - table.first_slice;

  const int first_group = before.groups + (tile - before.tiles) * TILE_GROUPS;
  const int index = first_group + lane_id();
  const Range limits = schedule.slots_of(round);
  Group group = {};
  Range slots = {limits.begin, limits.begin};
  if (lane_id() < TILE_GROUPS && index < after.groups) {
    group = unique.groups[index];
    const int end = index + 1 < after.groups ? unique.groups[index + 1].first_slot : after.rows;
    slots = {clamped(group.first_slot, limits.begin, limits.end), clamped(end, limits.begin, limits.end)};
  }
  const u32 in_round = __ballot_sync(ALL_LANES, slots.size() > 0);
  const int skipped_groups = most(__ffs(in_round) - 1, 0);

  const int first_slot = __shfl_sync(ALL_LANES, slots.begin, 0);
  const int words = round_up(slots.size(), ITEM_ROWS);
  const int words_through = warp_inclusive_sum(words);
  const GroupPlace own = {slots.begin - first_slot, slots.size(), words_through - words, group.d1};
  // A tile has room for ITEM_ROWS words for each of its rows.
  const int first_word = (first_slot - first_described_slot) * ITEM_ROWS;
  const auto list_row = [&](int row, i64 d1, u32 d3) {
    if (tiles.rows)
      tiles.set_row(first_slot - first_described_slot + row, (d1 * table.p2.value + d2) * table.p3.value + d3);
  };
  const auto write_from = [&](const u16* digits) {
    const int count = __shfl_sync(ALL_LANES, words_through, WARP - 1);
    write_row_words(tiles.row_words + first_word, count, digits, own, skipped_groups, list_row);
  };
  if (unique.cells) {
    __shared__ u16 digits[DESCRIBE_THREADS / WARP][MAX_BITMAP_ROWS];
    const Cell* cells = unique.cells + first_cell_of(table, group.d1, d2);
    const Range indexes = {group.first_cell, int(table.prefix_cells)};
    __syncwarp();
    list_digits(digits[warp_id()] + own.first_row, own.rows, cells, indexes, slots.begin);
    __syncwarp();
    write_from(digits[warp_id()]);
  } else {
    write_from(unique.digits + first_slot);
  }

  const int end_slot = first_slot + __reduce_add_sync(ALL_LANES, slots.size());
  Runs(schedule, tiles, round).cut_after(tile + round, {first_slot, end_slot}, limits);

  // The record is put together on chip, since each store to global memory takes as long as a whole line.
  __shared__ Tile records[DESCRIBE_THREADS / WARP];
  Tile& record = records[warp_id()];
  __syncwarp();
  share_among_warps(record, slots.begin, first_word + own.first_word, words);
  const u64 b = u64(table.core[1]) + u64(d2) * slice_bytes;
  const bool may_start_run = tile == before.tiles || before.shared_place >= 0;
  if (lane_id() == 0) {
    record.words[Tile::B_LOW] = u32(b);
    record.words[Tile::B_HIGH] = u32(b >> 32);
    record.words[Tile::FIRST_A] = table.first_a;
    record.words[Tile::FIRST_D] = table.first_d;
    record.words[Tile::FIRST_GROUP] = first_group + skipped_groups;
    record.words[Tile::GROUPS] = __popc(in_round);
    record.words[Tile::TABLE] = table_place;
    record.words[Tile::D2] = d2;
    record.words[Tile::SHARED_PLACE] = before.shared_place;
    record.words[Tile::ENDS_SLICE] = tile + 1 == after.tiles;
    record.words[Tile::RUN_START] = (may_start_run ? tile : after.tiles) + round;
  }
  __syncwarp();
  if (lane_id() < int(sizeof(Tile) / sizeof(u32)))
    tiles.records[tile + round].words[lane_id()] = record.words[lane_id()];
}

// An earlier pass has left the records of a batch with at most `kept_rounds` as they are needed.
KERNEL(DESCRIBE_THREADS)
describe_tiles(Wave wave, UniqueRows unique, Schedule schedule, Tiles tiles, int slice_bytes, int kept_rounds,
               Range rounds) {
  if (!await_round(schedule, rounds) || schedule.totals->rounds <= kept_rounds) return;
  const Range numbers = schedule.tiles_of(rounds);
  const int warps = gridDim.x * (DESCRIBE_THREADS / WARP);
  int round = rounds.begin;
  for (int number = numbers.begin + thread_index() / WARP; number < numbers.end; number += warps) {
    while (number - round > schedule.boundaries[round + 1].tile) ++round;
    describe_tile(wave, unique, schedule, tiles, slice_bytes, schedule.slots_of(rounds.begin).begin, round,
                  number - round);
  }
}
