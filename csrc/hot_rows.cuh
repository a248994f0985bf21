// Visits the hot ones among a batch's unique rows: forward adds their addends to the rows that it has just rebuilt, and
// backward takes the gradients that it has just read. So a hot row costs once in a batch, however often it is used, and
// its line of the row buffer is still in L2.
//
// A warp takes up to 32 rows of a chunk. Each lane looks one up in the index, and then the lanes share their vectors.
#pragma once

#include "hot.cuh"
#include "shape.cuh"

// For the N floats at each `at` of the hot weights that the first `rows` lanes have, calls
// apply(at, lane, column, load(Floats<N>{}, at, lane, column)). A lane's `hot_slot` is negative if its row is not hot.
template <int N, int IN_FLIGHT, typename Load, typename Apply>
__device__ __forceinline__ void share_vectors(const Hot& hot, int hot_slot, int rows, Load load, Apply apply) {
  constexpr u32 VECTORS = ROW_STRIDE / N;
#pragma unroll 1
  for (u32 base = 0; base < rows * VECTORS; base += IN_FLIGHT * WARP) {
    int slots[IN_FLIGHT];
    decltype(load(Floats<N>{}, 0, 0, 0)) loaded[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 index = base + i * WARP + lane_id(), lane = index / VECTORS, column = index % VECTORS * N;
      slots[i] = __shfl_sync(ALL_LANES, hot_slot, lane % WARP);
      if (lane >= rows || column >= hot.width) slots[i] = -1;
      if (slots[i] >= 0) loaded[i] = load(Floats<N>{}, i64(slots[i]) * hot.width + column, lane, column);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      const u32 index = base + i * WARP + lane_id(), lane = index / VECTORS, column = index % VECTORS * N;
      if (slots[i] >= 0) apply(i64(slots[i]) * hot.width + column, lane, column, loaded[i]);
    }
  }
}

// The same for the `rows` slots from `first_slot`, which have the last digits `d3` and lie in the slice `d2` of
// `table`. `group` is the lane's own of the groups that hold them; lanes beyond the last one have a later first slot
// than any. `ahead` is the array that `load` reads by `at`, if there is one: all its rows are fetched at once.
template <int IN_FLIGHT, typename Load, typename Apply>
__device__ __forceinline__ void for_each_hot_vector(const Hot& hot, const Table& table, u32 d2, Group group,
                                                    int first_slot, int rows, const u16* d3, const float* ahead,
                                                    Load load, Apply apply) {
  const int place = least(lane_id(), rows - 1);
  int own = 0;
#pragma unroll
  for (int step = WARP / 2; step; step /= 2)
    own += __shfl_sync(ALL_LANES, group.first_slot, own + step) <= first_slot + place ? step : 0;
  const i64 row = (i64(__shfl_sync(ALL_LANES, group.d1, own)) * table.p2 + d2) * table.p3 + d3[place];
  const int hot_slot = lane_id() < rows ? HotIndex(hot).find(row) : -1;
  if (!__ballot_sync(ALL_LANES, hot_slot >= 0)) return;
  for (int i = 0; ahead && hot_slot >= 0 && i < hot.width; i += LINE_FLOATS)
    prefetch_line(ahead + i64(hot_slot) * hot.width + i);
  hot.width % 4 ? share_vectors<1, IN_FLIGHT>(hot, hot_slot, rows, load, apply)
                : share_vectors<4, IN_FLIGHT>(hot, hot_slot, rows, load, apply);
}
