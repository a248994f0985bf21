// For each row of a chunk, adds dD = C^T dE to the last core, and sums dC = dE D^T over its group.
//
// A warp owns a run of whole groups, and goes over them once per band of 32 indices s of the second rank. Both
// products have s as their rows; an item's eight columns are the depth of dC and the width of dD. D and dE come
// straight from global memory. dC grows in registers and, at the group's end, replaces C in shared memory.
#pragma once

#include "chunk.cuh"
#include "edges.cuh"
#include "items.cuh"

class RowGradients {
 public:
  __device__ __forceinline__ RowGradients(const Call& call, const Header& header)
      : call_(call),
        header_(header),
        items_(header.group_start(lane_id()), header.group_start(lane_id() + 1)),
        core_(header.table.core[2]),
        rows_(call.rows + i64(header.first_row) * ROW_STRIDE),
        gradient_(call.gradient + header.table.gradient[2]) {
    ring_.begin = first_item_of(warp_id());
    ring_.end = first_item_of(warp_id() + 1);
    ring_.fill([&](int index, Item& item) { load(0, index, item); });
  }

  __device__ __forceinline__ void run(Prefixes& prefixes) {
#pragma unroll 1
    for (int band = 0; band < R2; band += BAND) {
      const auto load_item = [&](int index, Item& item) { load(band, index, item); };
      if (band) ring_.fill(load_item);
      Fragment<4> c[TILES][PAIR_TILES] = {};
      float d_c[TILES][PAIR_TILES][4] = {};
      bool starts_group = true;
      ring_.drain(load_item, [&](const Item& item) {
        if (starts_group) {
          float values[TILES][PAIR_TILES][4] = {};
          for_each_entry(prefixes, item.group, band, [&](int m, int n, int down, int right, float& entry) {
            values[m][n][2 * right + down] = entry;
          });
#pragma unroll
          for (int i = 0; i < TILES * PAIR_TILES; ++i) {
            const auto& own = values[i / PAIR_TILES][i % PAIR_TILES];
            c[i / PAIR_TILES][i % PAIR_TILES] = left_factor(own[0], own[1], own[2], own[3]);
#pragma unroll
            for (float& sum : d_c[i / PAIR_TILES][i % PAIR_TILES]) sum = 0;
          }
        }
        multiply(band, item, c, d_c);
        starts_group = item.ends_group;
        if (item.ends_group) {
          // Each lane writes the entries that it alone has read.
          for_each_entry(prefixes, item.group, band,
                         [&](int m, int n, int down, int right, float& entry) { entry = d_c[m][n][2 * down + right]; });
        }
      });
    }
  }

 private:
  static constexpr int TILES = least(ceil_div(R2, TILE), 2), BAND = TILES * TILE;
  // The registers for items in flight: two items at rank 32 and dimension 32. More would spill.
  static constexpr int RING_FLOATS = 24;

  struct Item {
    int group;
    bool ends_group;
    int target;                     // of this lane's twin in the last core, for s = g; -1 if it has none
    Floats<2> d[TILES][2];          // twin t, for s = g and g + 8
    Floats<2> e_twin[PAIR_TILES];   // twin t, for the pair of column g
    float e_column[PAIR_TILES][2];  // column g, for pairs t and t + 4
  };

  // Groups go to the warp in whose equal share of the items their middle lies.
  __device__ __forceinline__ int first_item_of(int warp) const {
    const int group =
        __popc(__ballot_sync(ALL_LANES, (items_.first + items_.through) * WARPS < 2 * warp * items_.count));
    const int through = __shfl_sync(ALL_LANES, items_.through, most(group - 1, 0));
    return group ? through : 0;
  }

  __device__ __forceinline__ bool in_rank(int s) const { return R2 % BAND == 0 || s + g_ < R2; }

  __device__ __forceinline__ static bool is_pair(int pair) { return PAIRS % 8 == 0 || pair < PAIRS; }

  // Visits this lane's entries of a group's C: for s = g + 8 * down, and pair t + 4 * right, of tile (m, n).
  template <typename Visit>
  __device__ __forceinline__ void for_each_entry(Prefixes& prefixes, int group, int band, Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * PAIR_TILES; ++i) {
      const int pair = 4 * i + t_;
      if (!is_pair(pair)) continue;
      float* entries = prefixes.pair(group, pair) + band + g_;
#pragma unroll
      for (int s = 0; s < BAND; s += 8) {
        if (in_rank(band + s)) visit(s / TILE, i / 2, s / 8 % 2, i % 2, entries[s]);
      }
    }
  }

  __device__ __forceinline__ void load(int band, int index, Item& item) const {
    const auto place = items_[index];
    const Twin twin(place, t_), other(place, g_ / 2);
    const int at = header_.d3[twin.row] * D_FLOATS + (band + g_) * Q3 + twin.column, pass = header_.pass();
    item.group = place.group;
    item.ends_group = place.first_twin + 4 >= place.end_twin;
    item.target = twin.valid ? at : -1;
    const float* twin_row = header_.gradient_of(call_, rows_, twin.row, twin.column);
    const u32 column = least(other.column + g_ % 2, u32(Q3 - 1));
    const float* column_row = header_.gradient_of(call_, rows_, other.row, column);
#pragma unroll
    for (int n = 0; n < PAIR_TILES; ++n) {
      const int pair = pair_of_column(n, g_);
      item.e_twin[n] = twin.valid && is_pair(pair)
                           ? load_twin(twin_row + column_of(pair, pass), twin.column, FromRows{})
                           : Floats<2>{};
#pragma unroll
      for (int right = 0; right < 2; ++right) {
        const int own = 8 * n + 4 * right + t_;
        item.e_column[n][right] = is_pair(own) ? column_row[column_of(own, pass)] : 0.f;
      }
    }
#pragma unroll
    for (int s = 0; s < BAND; s += 8) {
      item.d[s / TILE][s / 8 % 2] =
          in_rank(band + s) ? load_twin(core_ + at + s * Q3, twin.column, FromCore{}) : Floats<2>{};
    }
  }

  __device__ __forceinline__ void multiply(int band, const Item& item, const Fragment<4> (&c)[TILES][PAIR_TILES],
                                           float (&d_c)[TILES][PAIR_TILES][4]) const {
    Fragment<2> e_twin[PAIR_TILES], e_column[PAIR_TILES];
#pragma unroll
    for (int n = 0; n < PAIR_TILES; ++n) {
      e_twin[n] = right_factor(item.e_twin[n].at[0], item.e_twin[n].at[1]);
      e_column[n] = right_factor(item.e_column[n][0], item.e_column[n][1]);
    }
    float d_d[TILES][4] = {};
#pragma unroll
    for (int m = 0; m < TILES; ++m) {
      const auto& own = item.d[m];
      const Fragment<4> d = left_factor(own[0].at[0], own[1].at[0], own[0].at[1], own[1].at[1]);
#pragma unroll
      for (int n = 0; n < PAIR_TILES; ++n) {
        float part[4] = {};
        add_product(part, d, e_twin[n]);
        add_product(d_d[m], c[m][n], e_column[n]);
#pragma unroll
        for (int i = 0; i < 4; ++i) d_c[m][n][i] += part[i];
      }
    }
    if (item.target < 0) return;
#pragma unroll
    for (int s = 0; s < BAND; s += 8) {
      const float* values = d_d[s / TILE] + s / 8 % 2 * 2;
      const int column = Q3 % 2 == 0 ? 0 : item.target % Q3;
      if (in_rank(band + s))
        add_within<Q3, 2>(gradient_ + item.target + s * Q3 - column, column, {values[0], values[1]});
    }
  }

  const int g_ = lane_g(), t_ = lane_t();
  const Call& call_;
  const Header& header_;
  const Items<4> items_;
  const float *core_, *rows_;
  float* gradient_;
  Ring<Item, clamped(RING_FLOATS / (4 * (TILES + PAIR_TILES)), 1, 4)> ring_;
};
