// Rebuilds a chunk's unique rows, E = C D, into the row buffer. C never leaves the chip.
//
// A warp owns one item at a time: up to ITEM_ROWS rows of one group. Their slices D, transposed and stacked, are the
// left factor, read straight from global memory; the group's C, transposed, is the right factor.
#pragma once

#include "chunk.cuh"
#include "scan.cuh"

// A lane's two rows of the left factor are neighbouring columns of one D.
constexpr int COLUMN_PAIRS = ceil_div(Q3, 2);
constexpr int ITEM_ROWS = 8 / COLUMN_PAIRS;

struct RebuildRows {
  static constexpr bool SLICES_OUTLIVE_ROWS = false;
  // Four floats of padding put the eight pairs that a warp reads at once in different banks.
  static constexpr int SEGMENT = R2_PADDED + 4;
  static constexpr int STEPS = R2_PADDED / DEPTH;

  Header header[2];
  Slices slices[1];
  Prefixes<SEGMENT, ceil_div(WIDTH, R2_PADDED) * SEGMENT> prefixes;

  struct Item {
    int group;
    int row;  // this lane's, or -1
    Floats<2> d[STEPS][2];
  };

  __device__ __forceinline__ void rows(const Call& call, const Header& chunk) {
    const int start = chunk.group_start[lane_id()], end = chunk.group_start[lane_id() + 1];
    const int own_items = ceil_div(end - start, ITEM_ROWS), items_through = warp_inclusive_sum(own_items);
    const int items = __shfl_sync(ALL_LANES, items_through, WARP - 1);
    const int origin = start - (items_through - own_items) * ITEM_ROWS;
    const float* core = chunk.core[2];

    const auto load = [&](int index, Item& item) {
      item.group = __popc(__ballot_sync(ALL_LANES, items_through <= index));
      const int within = lane_g() / COLUMN_PAIRS;
      const int row = __shfl_sync(ALL_LANES, origin, item.group) + index * ITEM_ROWS + within;
      const int group_end = __shfl_sync(ALL_LANES, end, item.group);
      item.row = within < ITEM_ROWS && row < group_end ? row : -1;
      // A lane without a row reads the group's last one again; its results are dropped.
      load_d(core + chunk.d3[least(row, group_end - 1)] * D_FLOATS, item);
    };
    // Two items take turns, so that one's loads overlap the other's products.
    Item first, second;
    int index = warp_id();
    if (index < items) load(index, first);
    for (; index < items; index += 2 * ROW_WARPS) {
      if (index + ROW_WARPS < items) load(index + ROW_WARPS, second);
      multiply(call, chunk, first);
      if (index + ROW_WARPS >= items) break;
      if (index + 2 * ROW_WARPS < items) load(index + 2 * ROW_WARPS, first);
      multiply(call, chunk, second);
    }
  }

  __device__ __forceinline__ static int own_column() { return lane_g() % COLUMN_PAIRS * 2; }

  __device__ __forceinline__ static void load_d(const float* d, Item& item) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int s = step * DEPTH + half * 4 + lane_t();
        const float* from = d + s * Q3 + own_column();
        Floats<2>& to = item.d[step][half];
        if (R2 != R2_PADDED && s >= R2) {
          to = {};
        } else if constexpr (Q3 % 2 == 0) {
          to = load_constant<2>(from);
        } else {
          to = {__ldg(from), own_column() + 1 < Q3 ? __ldg(from + 1) : 0.f};
        }
      }
    }
  }

  __device__ __forceinline__ void multiply(const Call& call, const Header& chunk, const Item& item) {
    constexpr int TILES = ceil_div(PAIRS, 8);
    const int g = lane_g(), t = lane_t();
    Product e[TILES];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const auto& d = item.d[step];
      const Fragment<4> left = left_factor(d[0].at[0], d[0].at[1], d[1].at[0], d[1].at[1]);
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
        // Result columns 2t and 2t + 1 stand for pairs t and t + 4, so that one store covers neighbouring floats.
        const int pair = least(tile * 8 + g / 2 + g % 2 * 4, PAIRS - 1);
        const float* c = prefixes.pair(item.group, pair) + step * DEPTH + t;
        e[tile].add(left, right_factor(c[0], c[4]));
      }
    }
    if (item.row < 0) return;
    float* row = call.rows + i64(chunk.first_row + item.row) * ROW_STRIDE + own_column();
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int pair = tile * 8 + half * 4 + t;
        if (pair >= PAIRS) continue;
        float* to = row + column_of(pair, PASSES == 1 ? 0 : chunk.pass);
        if constexpr (Q3 % 2 == 0) {
          floats<2>(to) = {e[tile][half], e[tile][half + 2]};
        } else {
          to[0] = e[tile][half];
          if (own_column() + 1 < Q3) to[1] = e[tile][half + 2];
        }
      }
    }
  }
};
