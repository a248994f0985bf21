// Groups ids through a bitmap of all rows in the order (table, d2, d1, d3).
//
// Setting a row's bit sorts and deduplicates at once, and the number of bits before it is its slot.
// The launches are mark_rows, count_slices, schedule, rank_slices. In the second and the last, a block owns a piece of
// a slice and a thread one prefix at a time. A slice is one piece unless it is very long; then cut_slices follows.
#include "lookups.cuh"
#include "schedule.cuh"

extern "C" __global__ void mark_rows(const __grid_constant__ Call call) {
  for_each_lookup(call, [&](const Feature&, const Table& table, int, i64 row) {
    const Bit bit = bit_of(table, u32(row));
    set_bit(call.cells[bit.cell].bits, bit.mask);
  });
}

struct PieceCells {
  Cell* cells;            // of the slice
  u32 first, end, words;  // its prefixes, and the cells of each

  __device__ PieceCells(const Call& call, int slice, u32 piece) {
    const Table& table = call.tables[call.table_of_slice[slice]];
    cells = call.cells + first_cell_of(table, 0, slice - table.first_slice);
    first = table.p1 * piece / call.pieces;
    end = table.p1 * (piece + 1) / call.pieces;
    words = table.words;
  }

  __device__ i64 count(u32 d1) const {
    int rows = 0;
    if (d1 < end) {
#pragma unroll 4
      for (u32 word = 0; word < words; ++word) rows += __popc(cells[d1 * words + word].bits);
    }
    return pack_counts(rows, rows > 0);
  }
};

extern "C" __global__ void count_slices(const __grid_constant__ Call call) {
  const PieceCells piece(call, blockIdx.x / call.pieces, blockIdx.x % call.pieces);
  i64 own = 0, total = 0;
  for (u32 d1 = piece.first + threadIdx.x; d1 < piece.end; d1 += blockDim.x) own += piece.count(d1);
  block_exclusive_sum(own, total);
  if (threadIdx.x == 0) call.heads[blockIdx.x] = total;
}

extern "C" __global__ void rank_slices(const __grid_constant__ Call call) {
  __shared__ int long_slot;
  const bool cuts = call.pieces == 1;
  const int slice = blockIdx.x / call.pieces, index = blockIdx.x % call.pieces;
  if (cuts) cut_bags(call);
  if (!call.heads[blockIdx.x]) return;
  if (cuts && threadIdx.x == 0) long_slot = claim_long_slot(call, slice);
  const PieceCells piece(call, slice, index);
  const Counts before = call.counts[slice];
  i64 total = pack_counts(before.rows, before.groups) + counts_of_pieces(call, slice, index);
  for (u32 base = piece.first; base < piece.end; base += blockDim.x) {
    const u32 d1 = base + threadIdx.x;
    const i64 own = piece.count(d1), earlier = block_exclusive_sum(own, total);
    if (!own) continue;
    int slot = rows_in(earlier);
    call.groups[groups_in(earlier)] = {d1, slot};
    Cell* cell = piece.cells + d1 * piece.words;
    for (const int end = slot + rows_in(own); slot < end; ++cell) {
      const u32 bits = cell->bits;
      if (bits) cell->first_slot = slot;
      slot += __popc(bits);
    }
  }
  __syncthreads();
  if (cuts) write_chunks(call, slice, long_slot, threadIdx.x, blockDim.x);
}
