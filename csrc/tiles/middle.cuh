// The product C = A B of a tile. B stays in registers for as long as the tiles are of one slice.
#pragma once

#include "tiles/halves.cuh"

// Where a lane's share of one pass of a matrix B, or of anything of its shape, lies in memory. Warp j has the columns
// of j. In memory lane 8 t + g stands in for lane 4 g + t, so that eight neighbouring lanes cover a cache line.
class MiddlePlaces {
 public:
  static constexpr int VECTORS = 8, WIDTH = 2 * BANDS;
  using Part = Edge<WIDTH, R2>;

  DEVICE MiddlePlaces(const Pass& pass, int warp)
      : r_(pass.r * PASS_R + lane_id() / 8 * 4),
        j_(pass.j * PASS_J + warp),
        s_(pass.s * PASS_S + lane_id() % 8 * WIDTH) {}

  template <typename T>
  DEVICE T* address(T* matrix, int vector) const {
    return advanced(matrix, (r_ * Q2 + j_) * R2 + s_) + r_offset(vector) * Q2 * R2;
  }

  DEVICE Part part(int vector) const {
    const bool exists = is_below<R1, PASS_R>(r_ + r_offset(vector)) && is_below<Q2, PASS_J>(j_);
    const int count = R2 % PASS_S ? R2 - s_ : WIDTH;
    return {exists ? count : 0};
  }

  // These two move a value between the lane that accesses it and the lane that multiplies it.
  DEVICE static float from_memory(float value) {
    return __shfl_sync(ALL_LANES, value, lane_id() % 4 * 8 + lane_id() / 4);
  }

  DEVICE static float to_memory(float value) {
    return __shfl_sync(ALL_LANES, value, lane_id() % 8 * 4 + lane_id() / 8);
  }

 private:
  DEVICE static int r_offset(int vector) { return vector / 4 * STRIP + vector % 4; }

  const int r_, j_, s_;
};

// A lane's share of B. The same registers hold floats after `load`, and left factors of C^T = B^T A^T after `split`.
class MiddleShare {
 public:
  // The backward pass reads a matrix again to step it, and should then still find it in L2.
  template <bool LAST_USE>
  DEVICE void load(const Core* matrix, const MiddlePlaces& places) {
    UNROLL for (int vector = 0; vector < MiddlePlaces::VECTORS; ++vector) {
      const auto values = places.part(vector).template load<LAST_USE>(places.address(matrix, vector));
      UNROLL for (int i = 0; i < WIDTH; ++i) words_[vector * WIDTH + i] = __float_as_uint(values.at[i]);
    }
  }

  DEVICE void split() {
    UNROLL for (int strip = 0; strip < 2; ++strip) {
      float values[BANDS][8];
      UNROLL for (int r = 0; r < 4; ++r) {
        UNROLL for (int s = 0; s < WIDTH; ++s) {
          const float loaded = __uint_as_float(words_[(4 * strip + r) * WIDTH + s]);
          values[s / 2][r / 2 * 4 + s % 2 * 2 + r % 2] = MiddlePlaces::from_memory(loaded);
        }
      }
      UNROLL for (int band = 0; band < BANDS; ++band) set_factor(strip, band, split_eight(values[band]));
    }
  }

  // For one strip of the first rank and one band of the second.
  DEVICE Halves factor(int strip, int band) const {
    const u32* own = words_ + 8 * (strip * BANDS + band);
    return {{own[0], own[1], own[2], own[3]}, {own[4], own[5], own[6], own[7]}};
  }

  DEVICE void set_factor(int strip, int band, const Halves& halves) {
    u32* own = words_ + 8 * (strip * BANDS + band);
    UNROLL for (int i = 0; i < 4; ++i) {
      own[i] = halves.high.at[i];
      own[4 + i] = halves.low.at[i];
    }
  }

 private:
  static constexpr int WIDTH = MiddlePlaces::WIDTH;

  u32 words_[MiddlePlaces::VECTORS * WIDTH];
};

// Starts bringing a matrix of B's shape into L2, if a block is about to read all of it.
template <typename T>
DEVICE void prefetch_middle(const T* matrix) {
#ifndef WITHOUT_PREFETCH
  constexpr u32 BYTES = B_FLOATS * sizeof(T);
  if (Pass::COUNT == 1 && BYTES % 16 == 0 && threadIdx.x == 0) prefetch(matrix, BYTES);
#endif
}

// The strips of the first rank that hold any of it.
constexpr int R_STRIPS = R1 > STRIP ? 2 : 1;

// Forms the first `lines` of C, rounded up to a strip, 32 at a time.
DEVICE void form_c(u32 c_start, u32 a_start, const MiddleShare& b, int lines, int warp) {
  int first = 0;
  NO_UNROLL do {
    float c[BANDS][16] = {};
    run_wide_products(c, [&] {
      UNROLL for (int strip = 0; strip < R_STRIPS; ++strip) {
        const u32 a = a_start + first * LINE + strip * 2 * CHUNK;
        UNROLL for (int band = 0; band < BANDS; ++band) multiply_wide<false>(c[band], b.factor(strip, band), a, A_HALF);
      }
    });
    UNROLL for (int strip = 0; strip < 2; ++strip) {
      const int line = first + STRIP * strip;
      if (strip && line >= lines) break;
      UNROLL for (int band = 0; band < BANDS; ++band) {
        const u32 to = c_start + band * C_BAND + line * LINE + address_of_columns(warp);
        store_halves_transposed(to, C_HALF, split_eight(c[band] + 8 * strip));
      }
    }
    first += 2 * STRIP;
  }
  while (first < lines);
}
