// Groups ids through a bitmap of all rows in the order (table, d2, d1, d3).
//
// Setting a row's bit sorts and deduplicates at once, and the number of bits before it is its slot. The launches are
// mark_rows, count_slices, schedule, rank_slices and cut_work. In the second and the fourth, a warp owns a piece of a
// slice; most slices are one piece. Until then the bits are alone, without ranks, so that more of them stay in L2.
#include "group/schedule.cuh"

constexpr int PIECE_THREADS = 128;
// Independent loads per lane, to cover the latency of device memory.
constexpr int CELLS_IN_FLIGHT = 4;

struct Pieces {
  i64* counts;  // packed, for each piece
  int per_slice;
  int unused;

  // The packed counts of the first `pieces` pieces of a slice.
  DEVICE i64 sum(int slice, int pieces) const {
    i64 total = 0;
    for (int piece = 0; piece < pieces; ++piece) total += counts[slice * per_slice + piece];
    return total;
  }
};

KERNEL(LOOKUP_THREADS) mark_rows(Wave wave, Batch batch, Reports reports, Counters counters, u32* bits) {
  await_previous_kernel();
  inspect_offsets(batch, reports, counters);
  const auto bit_of_row = [](const Table& table, int row) { return bit_of(table, row); };
  mark_bits<int>(wave, batch, reports, bit_of_row, [&](u32 cell) { return bits + cell; });
}

// The piece that this warp owns.
struct Piece {
  int index, slice, index_in_slice;
  Range prefixes;
  u32 first_cell;  // of the slice
  u32 prefix_cells;
  const u32* bits;  // of the slice

  DEVICE Piece(const Wave& wave, const u32* bitmap, const Pieces& pieces) {
    index = blockIdx.x * (PIECE_THREADS / WARP) + warp_id();
    slice = index / pieces.per_slice;
    index_in_slice = index % pieces.per_slice;
    const auto starts_by_slice = [&](int table) { return wave.tables[table].first_slice <= slice; };
    const Table& table = wave.tables[warp_last_where(wave.num_tables, starts_by_slice)];
    prefixes = {int(table.p1 * index_in_slice / pieces.per_slice),
                int(table.p1 * (index_in_slice + 1) / pieces.per_slice)};
    first_cell = first_cell_of(table, 0, slice - table.first_slice);
    bits = bitmap + first_cell;
    prefix_cells = table.prefix_cells;
  }

  // Calls visit(index, bits) for the cells of prefix `d1`.
  template <typename Visit>
  DEVICE void for_each_cell(int d1, Visit visit) const {
    const u32* own = bits + d1 * prefix_cells;
    for (u32 first = 0; first < prefix_cells; first += CELLS_IN_FLIGHT) {
      u32 loaded[CELLS_IN_FLIGHT];
      UNROLL for (int i = 0; i < CELLS_IN_FLIGHT; ++i) loaded[i] =
          first + i < prefix_cells ? __ldg(own + first + i) : 0;
      UNROLL for (int i = 0; i < CELLS_IN_FLIGHT; ++i) visit(first + i, loaded[i]);
    }
  }

  // Packed. A prefix is cut into groups of GROUP_ROWS.
  DEVICE i64 counts_of(int d1) const {
    int rows = 0;
    if (d1 < prefixes.end) for_each_cell(d1, [&](u32, u32 own) { rows += __popc(own); });
    return pack_counts(rows, ceil_div(rows, GROUP_ROWS));
  }
};

KERNEL(PIECE_THREADS) count_slices(Wave wave, const u32* bits, Pieces pieces) {
  await_previous_kernel();
  const Piece piece(wave, bits, pieces);
  if (piece.slice >= wave.num_slices) return;
  i64 own = 0;
  for (int d1 = piece.prefixes.begin + lane_id(); d1 < piece.prefixes.end; d1 += WARP) own += piece.counts_of(d1);
  const i64 total = warp_inclusive_sum(own);
  if (lane_id() == WARP - 1) pieces.counts[piece.index] = total;
}

KERNEL(SCHEDULE_THREADS)
schedule(Wave wave, Batch batch, UniqueRows unique, Schedule schedule, WorkSizes sizes, Counters counters,
         Pieces pieces) {
  await_previous_kernel();
  const auto counts_of = [&](int slice) { return pieces.sum(slice, pieces.per_slice); };
  add_up_slices(wave, batch, unique, schedule, sizes, counters, counts_of);
}

// Copies a piece's bits into `cells`, each with the number of bits before it. A lane owns one cell at a time.
DEVICE void rank_cells(const Piece& piece, Cell* cells, int before) {
  const u32 end = piece.prefixes.end * piece.prefix_cells;
  for (u32 base = piece.prefixes.begin * piece.prefix_cells; base < end; base += CELLS_IN_FLIGHT * WARP) {
    u32 bits[CELLS_IN_FLIGHT];
    const auto index = [&](int i) { return base + i * WARP + lane_id(); };
    UNROLL for (int i = 0; i < CELLS_IN_FLIGHT; ++i) bits[i] = index(i) < end ? __ldg(piece.bits + index(i)) : 0;
    // A warp has at most 1,024 bits, so one sum serves two of these cells.
    UNROLL for (int i = 0; i < CELLS_IN_FLIGHT; i += 2) {
      const u32 through = warp_inclusive_sum<u32>(__popc(bits[i]) | __popc(bits[i + 1]) << 16);
      const u32 totals = __shfl_sync(ALL_LANES, through, WARP - 1);
      UNROLL for (int half = 0; half < 2; ++half) {
        const u32 own = bits[i + half];
        const int rank = before + u16(through >> 16 * half) - __popc(own);
        if (index(i + half) < end) cells[piece.first_cell + index(i + half)] = {own, rank};
        before += u16(totals >> 16 * half);
      }
    }
  }
}

// Lists the groups of a prefix that has `rows`. `before` has the packed counts before the prefix.
DEVICE void list_groups(const Piece& piece, Group* groups, int d1, int rows, i64 before) {
  Group* group = groups + groups_in(before);
  int slot = rows_in(before);
  *group = {u16(d1), 0, slot};
  if (rows <= GROUP_ROWS) return;
  int next_group_slot = slot + GROUP_ROWS;
  piece.for_each_cell(d1, [&](u32 index, u32 bits) {
    slot += __popc(bits);
    for (; next_group_slot < slot; next_group_slot += GROUP_ROWS) *++group = {u16(d1), u16(index), next_group_slot};
  });
}

KERNEL(PIECE_THREADS) rank_slices(Wave wave, UniqueRows unique, const u32* bits, Pieces pieces) {
  await_previous_kernel();
  const Piece piece(wave, bits, pieces);
  if (piece.slice >= wave.num_slices) return;
  const Counts start = unique.counts[piece.slice];
  // Nothing reads the cells of a slice without rows.
  if (unique.counts[piece.slice + 1].rows == start.rows) return;
  i64 before = pack_counts(start.rows, start.groups) + pieces.sum(piece.slice, piece.index_in_slice);
  rank_cells(piece, unique.cells, rows_in(before));
  for (int first = piece.prefixes.begin; first < piece.prefixes.end; first += WARP) {
    const int d1 = first + lane_id();
    const i64 own = piece.counts_of(d1);
    const i64 through = before + warp_inclusive_sum(own);
    if (own) list_groups(piece, unique.groups, d1, rows_in(own), through - own);
    before = __shfl_sync(ALL_LANES, through, WARP - 1);
  }
}
