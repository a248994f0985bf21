// Rebuilds a chunk's unique rows, E = C D, into the row buffer. C never leaves the chip.
//
// Warps take the items in turn. An item's slices D, transposed and stacked, are the left factor, read straight from
// global memory with a twin in rows g and g + 8; its group's C, transposed, is the right factor.
#pragma once

#include "items.cuh"

class RowProducts {
 public:
  __device__ __forceinline__ RowProducts(const Call& call, const Header& header)
      : header_(header), items_(header), core_(header.table.core[2]), rows_(call.rows + i64(header.first_row) * ROW_STRIDE) {
    ring_.begin = warp_id();
    ring_.end = items_.count;
    ring_.fill([&](int index, Item& item) { load(index, item); });
  }

  template <typename C>
  __device__ __forceinline__ void run(C& prefixes) {
    ring_.drain([&](int index, Item& item) { load(index, item); }, [&](const Item& item) { multiply(prefixes, item); });
  }

 private:
  static constexpr int STEPS = R2_PADDED / DEPTH;

  struct Item {
    int group;
    int target;  // where this lane's twin goes, counted from the chunk's first row; -1 if it has none
    Floats<2> d[STEPS][2];
  };

  __device__ __forceinline__ void load(int index, Item& item) const {
    const auto place = items_[index];
    const Twin twin(place, lane_g());
    item.group = place.group;
    item.target = twin.valid ? int(twin.row * ROW_STRIDE + twin.column) : -1;
    const float* d = core_ + (header_.d3[twin.row] * D_FLOATS + lane_t() * Q3 + twin.column);
#pragma unroll
    for (int s = 0; s < R2_PADDED; s += 4) {
      const bool padding = R2 != R2_PADDED && s + lane_t() >= R2;
      item.d[s / DEPTH][s / 4 % 2] = padding ? Floats<2>{} : load_twin(d + s * Q3, twin.column, FromCore{});
    }
  }

  template <typename C>
  __device__ __forceinline__ void multiply(C& prefixes, const Item& item) const {
    Product e[PAIR_TILES];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const auto& d = item.d[step];
      const Fragment<4> left = left_factor(d[0].at[0], d[0].at[1], d[1].at[0], d[1].at[1]);
#pragma unroll
      for (int tile = 0; tile < PAIR_TILES; ++tile) {
        const float* c = prefixes.pair(item.group, least(pair_of_column(tile), PAIRS - 1)) + step * DEPTH + lane_t();
        e[tile].add(left, right_factor(c[0], c[4]));
      }
    }
    if (item.target < 0) return;
#pragma unroll
    for (int tile = 0; tile < PAIR_TILES; ++tile) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int pair = tile * 8 + half * 4 + lane_t();
        if (pair >= PAIRS) continue;
        float* to = rows_ + item.target + column_of(pair, header_.pass());
        if constexpr (Q3 % 2 == 0) {
          floats<2>(to) = {e[tile][half], e[tile][half + 2]};
        } else {
          to[0] = e[tile][half];
          if (item.target % ROW_STRIDE + 1 < Q3) to[1] = e[tile][half + 2];
        }
      }
    }
  }

  const Header& header_;
  const Items<8> items_;
  const float* core_;
  float* rows_;
  Ring<Item, clamped(FORWARD_RING_FLOATS / (4 * STEPS), 1, 4), WARPS> ring_;
};

struct RebuildRows {
  static constexpr bool SLICES_OUTLIVE_ROWS = false;
  // Four floats of padding put the eight pairs that a warp reads at once in different banks.
  static constexpr int SEGMENT = R2_PADDED + 4;
  using Rows = RowProducts;

  Header headers[3];
  Slices slices[1];
  Prefixes<SEGMENT, SEGMENTS * SEGMENT> prefixes;

  __device__ __forceinline__ void multiply(const Call&, const Header& header, const Slices& staged) {
    multiply_prefixes(header.chunk.groups, staged, prefixes);
  }
};
