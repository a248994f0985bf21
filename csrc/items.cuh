// Cuts the rows of prefix groups into items, the pieces that fill one tensor-core tile, and streams them through
// registers.
//
// A row's Q3 last-digit columns are taken two at a time, as twins. An item is a run of twins of one group.
#pragma once

#include "product.cuh"
#include "scan.cuh"
#include "shape.cuh"

constexpr int ROW_TWINS = ceil_div(Q3, 2);

// Each lane of a warp holds the place of one group among the items.
template <int ITEM_TWINS>
struct Items {
  int first, through;  // this lane's group has the items from `first` to `through`
  int origin, end_twin, count;

  // For a lane whose group has the rows from `first_row` to `end_row`.
  __device__ __forceinline__ Items(int first_row, int end_row) {
    const int first_twin = first_row * ROW_TWINS;
    end_twin = end_row * ROW_TWINS;
    const int own = ceil_div(end_twin - first_twin, ITEM_TWINS);
    through = warp_inclusive_sum(own);
    first = through - own;
    origin = first_twin - first * ITEM_TWINS;
    count = __shfl_sync(ALL_LANES, through, WARP - 1);
  }

  struct Place {
    int group, first_twin, end_twin;  // the end is the group's
  };

  __device__ __forceinline__ Place operator[](int index) const {
    const int group = __popc(__ballot_sync(ALL_LANES, through <= index));
    return {group, __shfl_sync(ALL_LANES, origin, group) + index * ITEM_TWINS, __shfl_sync(ALL_LANES, end_twin, group)};
  }
};

// One twin of an item. Beyond the group's end it stands for the last one, and is not valid.
struct Twin {
  u32 row, column;
  bool valid;

  template <typename Place>
  __device__ __forceinline__ Twin(const Place& place, int within) : valid(place.first_twin + within < place.end_twin) {
    const u32 twin = least(place.first_twin + within, place.end_twin - 1);
    row = twin / ROW_TWINS;
    column = twin % ROW_TWINS * 2;
  }
};

// The two floats of a twin that starts at `column`; with an odd Q3, a row's last twin has only one.
template <typename Element, typename Load>
__device__ __forceinline__ Floats<2> load_twin(const Element* from, u32 column, Load load) {
  if constexpr (Q3 % 2 == 0) {
    return load(from, Floats<2>{});
  } else {
    return {load(from, Floats<1>{}).at[0], column + 1 < Q3 ? load(from + 1, Floats<1>{}).at[0] : 0.f};
  }
}

struct FromCore {
  template <int N>
  __device__ __forceinline__ Floats<N> operator()(const Core* from, Floats<N>) const {
    return load_constant<N>(from);
  }
};

struct FromRows {
  template <int N>
  __device__ __forceinline__ Floats<N> operator()(const float* from, Floats<N>) const {
    return floats<N>(from);
  }
};

// Keeps the loads of SIZE items in flight, for the indices from `begin` to `end`.
template <typename Item, int SIZE>
struct Ring {
  // Without a first value, a register that is written only on some paths would stay reserved for the whole kernel.
  Item items[SIZE] = {};
  int begin, end;

  template <typename Load>
  __device__ __forceinline__ void fill(Load load) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) {
      if (begin + i < end) load(begin + i, items[i]);
    }
  }

  template <typename Load, typename Use>
  __device__ __forceinline__ void drain(Load load, Use use) {
    for (int index = begin; index < end;) {
#pragma unroll
      for (int i = 0; i < SIZE; ++i) {
        use(items[i]);
        if (index + SIZE < end) load(index + SIZE, items[i]);
        if (++index >= end) break;
      }
    }
  }
};

// Result columns 2t and 2t + 1 stand for pairs t and t + 4, so that one access covers neighbouring pairs.
// This is the pair of column g.
__device__ __forceinline__ int pair_of_column(int tile, int g) { return tile * 8 + g / 2 + g % 2 * 4; }

constexpr int PAIR_TILES = ceil_div(PAIRS, 8);
