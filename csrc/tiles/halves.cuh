// Splits floats into two bf16 halves, and multiplies matrices of such halves.
//
// A product is high * high + high * low + low * high, summed in fp32. The halves keep 16 bits or more of each factor,
// and the whole range of a float, so no input needs scaling.
#pragma once

#include "tiles/layout.cuh"

// In small shapes too few errors meet to average out, so their products also include low * low.
constexpr bool ALL_FOUR_PRODUCTS = least(R1, R2) <= 16 || Q1 * Q2 * Q3 <= 16;

struct SplitPair {
  u32 high, low;
};

DEVICE SplitPair split(float x, float y) {
  const u32 high = to_bf16_pair(x, y);
  return {high, to_bf16_pair(x - __uint_as_float(high << 16), y - __uint_as_float(high & 0xffff0000u))};
}

// Four floats become two words of high halves, and then two of low ones.
DEVICE Words split_four(const float* values) {
  const SplitPair first = split(values[0], values[1]), second = split(values[2], values[3]);
  return {first.high, second.high, first.low, second.low};
}

// A lane's share of a 16 x 16 matrix.
struct Halves {
  Words high, low;
};

DEVICE Halves split_eight(const float* values) {
  Halves halves;
  UNROLL for (int i = 0; i < 4; ++i) {
    const SplitPair pair = split(values[2 * i], values[2 * i + 1]);
    halves.high.at[i] = pair.high;
    halves.low.at[i] = pair.low;
  }
  return halves;
}

template <bool TRANSPOSE>
DEVICE Halves load_halves(u32 address, u32 half_offset) {
  return {load_matrices<TRANSPOSE>(address), load_matrices<TRANSPOSE>(address + half_offset)};
}

DEVICE void store_halves_transposed(u32 address, u32 half_offset, const Halves& halves) {
  store_transposed(address, halves.high);
  store_transposed(address + half_offset, halves.low);
}

// sums += left right, for this warp's 16 rows of the left factor, and a right factor of 16 x 32 in shared memory. Its
// depth runs along the lines, or with TRANSPOSE down them. All four warps call this within run_wide_products.
template <bool TRANSPOSE>
DEVICE void multiply_wide(float (&sums)[16], const Halves& left, u32 right, u32 half_offset) {
  if constexpr (WGMMA) {
    if (ALL_FOUR_PRODUCTS) start_wide_product<TRANSPOSE>(sums, left.low, right + half_offset);
    start_wide_product<TRANSPOSE>(sums, left.low, right);
    start_wide_product<TRANSPOSE>(sums, left.high, right + half_offset);
    start_wide_product<TRANSPOSE>(sums, left.high, right);
  } else {
    const int lane = lane_id();
    UNROLL for (int strip = 0; strip < 2; ++strip) {
      const int line = TRANSPOSE ? lane % 16 : STRIP * strip + lane / 16 * 8 + lane % 8;
      const int chunk = TRANSPOSE ? 2 * strip + lane / 16 : lane / 8 % 2;
      const Words high = load_matrices<TRANSPOSE>(swizzled(right, line, chunk));
      const Words low = load_matrices<TRANSPOSE>(swizzled(right + half_offset, line, chunk));
      UNROLL for (int side = 0; side < 2; ++side) {
        float* own = sums + 8 * strip + 4 * side;
        if (ALL_FOUR_PRODUCTS) multiply_16_deep(own, left.low, low.at[2 * side], low.at[2 * side + 1]);
        multiply_16_deep(own, left.low, high.at[2 * side], high.at[2 * side + 1]);
        multiply_16_deep(own, left.high, low.at[2 * side], low.at[2 * side + 1]);
        multiply_16_deep(own, left.high, high.at[2 * side], high.at[2 * side + 1]);
      }
    }
  }
}
