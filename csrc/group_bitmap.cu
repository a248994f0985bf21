// Groups ids through a bitmap of all rows in the order (table, d2, d1, d3).
//
// Setting a row's bit sorts and deduplicates at once, and the number of bits before it is its slot.
// The launches are mark_rows, count_slices, schedule, rank_slices. In the second and the last, a block owns a slice
// and a thread one prefix at a time.
#include "lookups.cuh"
#include "schedule.cuh"

extern "C" __global__ void mark_rows(const __grid_constant__ Call call) {
  for_each_lookup(call, [&](const Feature&, const Table& table, int, i64 row) {
    const Bit bit = bit_of(table, u32(row));
    set_bit(call.cells[bit.cell].bits, bit.mask);
  });
}

struct SliceCells {
  Cell* cells;
  u32 prefixes, words;

  __device__ SliceCells(const Call& call, int slice) {
    const Table& table = call.tables[call.table_of_slice[slice]];
    cells = call.cells + first_cell_of(table, 0, slice - table.first_slice);
    prefixes = table.p1;
    words = table.words;
  }

  __device__ i64 count(u32 d1) const {
    int rows = 0;
    if (d1 < prefixes) {
#pragma unroll 4
      for (u32 word = 0; word < words; ++word) rows += __popc(cells[d1 * words + word].bits);
    }
    return pack_counts(rows, rows > 0);
  }
};

extern "C" __global__ void count_slices(const __grid_constant__ Call call) {
  const SliceCells slice(call, blockIdx.x);
  i64 own = 0, total = 0;
  for (u32 d1 = threadIdx.x; d1 < slice.prefixes; d1 += blockDim.x) own += slice.count(d1);
  block_exclusive_sum(own, total);
  if (threadIdx.x == 0) call.counts[blockIdx.x] = {rows_in(total), groups_in(total), 0, 0};
}

extern "C" __global__ void rank_slices(const __grid_constant__ Call call) {
  __shared__ int long_slot;
  cut_bags(call);
  const Counts before = call.counts[blockIdx.x];
  if (call.counts[blockIdx.x + 1].rows == before.rows) return;
  if (threadIdx.x == 0) long_slot = claim_long_slot(call, blockIdx.x);
  const SliceCells slice(call, blockIdx.x);
  i64 total = pack_counts(before.rows, before.groups);
  for (u32 base = 0; base < slice.prefixes; base += blockDim.x) {
    const u32 d1 = base + threadIdx.x;
    const i64 own = slice.count(d1), earlier = block_exclusive_sum(own, total);
    if (!own) continue;
    int slot = rows_in(earlier);
    call.groups[groups_in(earlier)] = {d1, slot};
    Cell* cell = slice.cells + d1 * slice.words;
    for (const int end = slot + rows_in(own); slot < end; ++cell) {
      const u32 bits = cell->bits;
      if (bits) cell->first_slot = slot;
      slot += __popc(bits);
    }
  }
  __syncthreads();
  write_chunks(call, blockIdx.x, long_slot, threadIdx.x, blockDim.x);
}
