// The phase of the fused kernels that visits the hot ones among a round's unique rows: forward adds their addends to
// the rebuilt rows, and backward takes their gradients. So a hot row costs once in a batch, however often it is used.
//
// A warp owns a chunk. Each lane looks one row up in the index, and then the lanes share the hot rows' vectors.
#pragma once

#include "homes.cuh"
#include "hot.cuh"
#include "phase.cuh"
#include "shape.cuh"

// The last digit of the row in `slot`, which has the prefix (d1, d2).
__device__ __forceinline__ u32 last_digit(const Call& call, const Table& table, u32 d1, u32 d2, int slot) {
  if (!call.cells) return call.digits[slot];
  const Cell* cells = call.cells + first_cell_of(table, d1, d2);
  for (u32 word = 0; word < table.words; ++word) {
    Cell cell = cells[word];
    if (u32(slot - cell.first_slot) >= u32(__popc(cell.bits))) continue;
    for (; cell.first_slot < slot; ++cell.first_slot) cell.bits &= cell.bits - 1;
    return word * 32 + __ffs(cell.bits) - 1;
  }
  return 0;
}

// Calls visit(at, row + column) for the N floats at each `at` of the hot weights that the warp's rows have. A lane's
// `hot_slot` is negative if its row is not hot; `row_of(lane)` is where a lane's row lies.
template <int N, typename RowOf, typename Visit>
__device__ __forceinline__ void share_vectors(const Hot& hot, int hot_slot, RowOf row_of, Visit visit) {
  const u32 vectors = hot.width / N;
#pragma unroll 4
  for (u32 turn = 0; turn < vectors; ++turn) {
    const u32 index = turn * WARP + lane_id(), lane = index / vectors, column = index % vectors * N;
    const int slot = __shfl_sync(ALL_LANES, hot_slot, lane);
    if (slot >= 0) visit(Floats<N>{}, i64(slot) * hot.width + column, row_of(lane) + column);
  }
}

// Calls visit(hot, vector, at, row) for each vector of each hot row of `range`; the vector only gives the size.
// `row_of(slot)` is where a unique row, or its gradient, lies.
template <typename RowOf, typename Visit>
__device__ __forceinline__ void for_each_hot_vector(const Call& call, const ChunkRange& range, Phases& phases,
                                                    RowOf row_of, Visit visit) {
  phases.run_by_warp(range.chunks, false, [&](int ticket) {
    const Chunk chunk = call.chunks[range.first_chunk + ticket];
    const Hot hot = call.hots[chunk.table];
    if (!hot.slots || !chunk.rows) return;
    const Table& table = call.tables[chunk.table];
    const Group group = call.groups[chunk.first_group + least(lane_id(), chunk.groups - 1)];
    const int end = chunk.first_slot + chunk.rows;
    for (int first = chunk.first_slot; first < end; first += WARP) {
      const int slot = least(first + lane_id(), end - 1);
      int own = 0;
#pragma unroll
      for (int step = WARP / 2; step; step /= 2)
        own += __shfl_sync(ALL_LANES, group.first_slot, own + step) <= slot ? step : 0;
      const u32 d1 = __shfl_sync(ALL_LANES, group.d1, own);
      const i64 row = (i64(d1) * table.p2 + chunk.d2) * table.p3 + last_digit(call, table, d1, chunk.d2, slot);
      const int hot_slot = first + lane_id() < end ? HotIndex(hot).find(row) : -1;
      const auto lanes_row = [&](int lane) { return row_of(first + lane); };
      const auto bound = [&](auto vector, i64 at, float* values) { visit(hot, vector, at, values); };
      hot.width % 4 ? share_vectors<1>(hot, hot_slot, lanes_row, bound)
                    : share_vectors<4>(hot, hot_slot, lanes_row, bound);
    }
  });
}

__device__ __forceinline__ void add_hot_rows(const Call& call, const ChunkRange& range, Phases& phases) {
  const auto row_of = [&](int slot) {
    return SEQUENCES ? row_at(call, position_of(call, call.homes[slot]))
                     : call.rows + i64(slot - range.first_slot) * ROW_STRIDE;
  };
  for_each_hot_vector(call, range, phases, row_of, [](const Hot& hot, auto vector, i64 at, float* row) {
    add_atomically(row, load_constant<sizeof(vector) / 4>(hot.weight + at));
  });
}
