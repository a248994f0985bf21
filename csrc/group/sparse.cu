// Groups ids through a bitmap of two levels, whose time follows the ids and hardly the tables' sizes.
//
// The coarse level has a bit for each cell that bitmap.cu would have. Only the cells whose bit is set exist at the fine
// level, numbered in order. The launches are mark_cells, number_cells, mark_digits, number_digits, schedule,
// finish_slots and cut_work. The two that number are prefix sums, in which a thread owns SCAN_ITEMS cells.
#include "group/schedule.cuh"

// A long prefix starts a new group after each run of this many fine cells, and after each well-filled cell.
constexpr int GROUP_CELLS = 8, WELL_FILLED = GROUP_ROWS / 2;

// Marks the one lookup of each row that set its fine bit. In a sequence, that one becomes the row's home.
constexpr int SET_ITS_BIT = 1 << 30;

struct Levels {
  Cell* coarse;
  Cell* fine;   // with one for the end
  i64* keys;    // of each fine cell's first possible row
  int* groups;  // before each fine cell
};

// Every slice starts a coarse cell.
DEVICE u32 first_coarse_cell_of(const Table& table, u32 d2) {
  return table.first_coarse_cell + d2 * ((table.p1 * table.prefix_cells + 31) / 32);
}

DEVICE Bit coarse_bit_of(const Table& table, const RowDigits& digits) {
  const u32 cell = digits.d1 * table.prefix_cells + digits.d3 / 32;
  return {first_coarse_cell_of(table, digits.d2) + cell / 32, 1u << cell % 32};
}

KERNEL(LOOKUP_THREADS)
mark_cells(Wave wave, Batch batch, Reports reports, Counters counters, Cell* coarse, int* slots, int count) {
  await_previous_kernel();
  inspect_offsets(batch, reports, counters);
  for (int i = thread_index(); i < count; i += gridDim.x * blockDim.x) slots[i] = -1;
  const auto bit_of_row = [](const Table& table, i64 row) { return coarse_bit_of(table, digits_of(table, row)); };
  mark_bits<i64>(wave, batch, reports, bit_of_row, [&](u32 cell) { return &coarse[cell].bits; });
}

KERNEL(SCAN_THREADS) number_cells(Cell* coarse, i64* block_sums) {
  await_previous_kernel();
  auto& own = reinterpret_cast<Vector<Cell, SCAN_ITEMS>*>(coarse)[thread_index()];
  auto cells = own;
  i64 sum = 0;
  UNROLL for (const Cell& cell : cells.at) sum += __popc(cell.bits);
  int number = grid_exclusive_sum(sum, block_sums);
  UNROLL for (Cell& cell : cells.at) {
    cell.before = number;
    number += __popc(cell.bits);
  }
  own = cells;
}

// Leaves each lookup's bit of the fine level where its slot will be.
KERNEL(LOOKUP_THREADS) mark_digits(Wave wave, Batch batch, Counters counters, Levels levels, int* slots) {
  await_previous_kernel();
  const BlockLookups lookups(wave, batch);
  if (lookups.is_idle() || *counters.offsets_fall) return;
  const SeenRows<i64> seen;
  lookups.for_each_few<i64>(Reports{}, [&](int first, const FewRows<i64>& rows) {
    // Each loop takes all lookups, so that their loads are in flight together.
    RowDigits digits[IDS_IN_FLIGHT];
    int cells[IDS_IN_FLIGHT];
    u32 earlier_bits[IDS_IN_FLIGHT];
    UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) {
      digits[i] = digits_of(lookups.table, most<i64>(rows.at[i], 0));
      const Bit bit = coarse_bit_of(lookups.table, digits[i]);
      cells[i] = levels.coarse[bit.cell].rank_of(bit.mask);
    }
    UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) earlier_bits[i] =
        seen.may_be_new(rows.at[i]) ? atomicOr(&levels.fine[cells[i]].bits, 1u << digits[i].d3 % 32) : ~0u;
    UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) {
      if (rows.at[i] < 0) continue;
      const auto [d1, d2, d3] = digits[i];
      if (!earlier_bits[i]) levels.keys[cells[i]] = key_of(lookups.table.first_slice + d2, d1, d3 / 32 * 32);
      const int flag = earlier_bits[i] >> d3 % 32 & 1 ? 0 : SET_ITS_BIT;
      slots[lookup_index(batch, lookups.feature, first + i * LOOKUP_THREADS)] = flag | (cells[i] * 32 + d3 % 32);
    }
  });
}

DEVICE bool starts_group(const Levels& levels, int cell, i64 key) {
  if (cell == 0 || !have_one_prefix(key, levels.keys[cell - 1])) return true;
  if (__popc(levels.fine[cell - 1].bits) >= WELL_FILLED) return true;
  return cell % GROUP_CELLS == 0 && have_one_prefix(key, levels.keys[cell - GROUP_CELLS]);
}

// Neighbouring lanes own neighbouring cells, so that they also write neighbouring digits and groups.
KERNEL(SCAN_THREADS) number_digits(Wave wave, UniqueRows unique, Counters counters, Levels levels, i64* block_sums) {
  await_previous_kernel();
  const int cells = levels.coarse[wave.tables[wave.num_tables].first_coarse_cell].before;
  if (int(blockIdx.x) * SCAN_THREADS * SCAN_ITEMS > cells || *counters.offsets_fall) return;
  const auto own_cell = [](int i) { return (thread_index() - lane_id()) * SCAN_ITEMS + i * WARP + lane_id(); };
  u32 bits[SCAN_ITEMS];
  i64 keys[SCAN_ITEMS];
  UNROLL for (int i = 0; i < SCAN_ITEMS; ++i) {
    bits[i] = levels.fine[own_cell(i)].bits;
    keys[i] = levels.keys[own_cell(i)];
  }
  // Within a warp, 16 bits hold the rows, and the 16 above them the groups.
  bool starts[SCAN_ITEMS];
  u32 before_in_warp[SCAN_ITEMS], of_warp = 0;
  UNROLL for (int i = 0; i < SCAN_ITEMS; ++i) starts[i] = bits[i] && starts_group(levels, own_cell(i), keys[i]);
  UNROLL for (int i = 0; i < SCAN_ITEMS; ++i) {
    const u32 own = starts[i] << 16 | __popc(bits[i]);
    const u32 through = of_warp + warp_inclusive_sum(own);
    before_in_warp[i] = through - own;
    of_warp = __shfl_sync(ALL_LANES, through, WARP - 1);
  }
  const i64 of_last_lane = lane_id() == WARP - 1 ? pack_counts(u16(of_warp), of_warp >> 16) : 0;
  const i64 before_warp = grid_exclusive_sum(of_last_lane, block_sums);
  UNROLL for (int i = 0; i < SCAN_ITEMS; ++i) {
    int slot = rows_in(before_warp) + u16(before_in_warp[i]);
    const int group = groups_in(before_warp) + (before_in_warp[i] >> 16);
    levels.fine[own_cell(i)].before = slot;
    levels.groups[own_cell(i)] = group;
    if (starts[i]) unique.groups[group] = group_at(keys[i], slot);
    for (u32 left = bits[i]; left; left &= left - 1) unique.digits[slot++] = u16(keys[i]) + __ffs(left) - 1;
  }
}

KERNEL(SCHEDULE_THREADS)
schedule(Wave wave, Batch batch, UniqueRows unique, Schedule schedule, WorkSizes sizes, Counters counters,
         Levels levels) {
  await_previous_kernel();
  const auto counts_of = [&](int slice) {
    const Table& table = wave.tables[wave.table_of_slice(slice)];
    const auto before = [&](u32 d2) {
      const int cell = levels.coarse[first_coarse_cell_of(table, d2)].before;
      return pack_counts(levels.fine[cell].before, levels.groups[cell]);
    };
    return before(slice - table.first_slice + 1) - before(slice - table.first_slice);
  };
  add_up_slices(wave, batch, unique, schedule, sizes, counters, counts_of);
}

// A thread owns IDS_IN_FLIGHT lookups.
KERNEL(LOOKUP_THREADS) finish_slots(Batch batch, UniqueRows unique, Levels levels, int count) {
  await_previous_kernel();
  const auto own_lookup = [](int i) -> int { return (blockIdx.x * IDS_IN_FLIGHT + i) * LOOKUP_THREADS + threadIdx.x; };
  int marked[IDS_IN_FLIGHT];
  Cell cells[IDS_IN_FLIGHT];
  UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) marked[i] = own_lookup(i) < count ? unique.slots[own_lookup(i)] : -1;
  UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) cells[i] = levels.fine[(most(marked[i], 0) & ~SET_ITS_BIT) / 32];
  UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) {
    if (marked[i] < 0) continue;
    const int slot = cells[i].rank_of(1u << marked[i] % 32);
    unique.slots[own_lookup(i)] = slot;
    if (SEQUENCES && marked[i] & SET_ITS_BIT) unique.homes[slot] = batch.span.begin + own_lookup(i);
  }
}
