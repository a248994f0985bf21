// The backward kernel's matrices in shared memory, and the product C = A B that a block forms from them.
#pragma once

#include "product.cuh"
#include "shape.cuh"

// Odd multiples of 8 floats put the 8-byte fragment loads of half a warp in different banks.
constexpr int A_STRIDE = R1_PADDED + 8;
constexpr int B_STRIDE = WIDTH + 8;
// A row of C has a segment of R2_PADDED columns for each j. Eight floats between segments put the four pairs that a
// warp reads at once in different banks.
constexpr int C_SEGMENT = R2_PADDED + 8;
constexpr int C_STRIDE = ceil_div(WIDTH, R2_PADDED) * C_SEGMENT | 8;

struct alignas(16) Slices {
  float a[HEIGHT * A_STRIDE];
  float b[R1_PADDED * B_STRIDE];
};

// C for all groups. Row group * Q1 + i holds the pairs (i, j).
struct alignas(16) Prefixes {
  float values[HEIGHT * C_STRIDE];

  __device__ __forceinline__ float* at(int row, u32 column) {
    return values + row * C_STRIDE + column / R2_PADDED * C_SEGMENT + column % R2_PADDED;
  }

  __device__ __forceinline__ float* pair(int group, u32 pair) {
    return values + (group * Q1 + pair / PASS_Q2) * C_STRIDE + pair % PASS_Q2 * C_SEGMENT;
  }
};

// C = A B. A warp keeps 16 columns of B in registers and walks down the stacked slices A.
__device__ __forceinline__ void multiply_prefixes(int groups, const Slices& slices, Prefixes& prefixes) {
  constexpr int COLUMN_TILES = WIDTH / TILE, STEPS = ceil_div(R1, DEPTH);
  constexpr int SPLITS = most(WARPS / COLUMN_TILES, 1);  // warps that share a narrow B
  const int g = lane_g(), t = lane_t(), height = groups * Q1;
  for (int task = warp_id(); task < COLUMN_TILES * SPLITS; task += WARPS) {
    const int column = task % COLUMN_TILES * TILE;
    // A step's depth is taken in the order 2t, 2t + 1, and its two products take even and odd columns, so that
    // each lane loads and stores neighbouring floats.
    Fragment<2> b[STEPS][2];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const float* from = slices.b + (step * DEPTH + 2 * t) * B_STRIDE + column + 2 * g;
      const Floats<2> upper = floats<2>(from), lower = floats<2>(from + B_STRIDE);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) b[step][odd] = right_factor(upper.at[odd], lower.at[odd]);
    }
    for (int row = task / COLUMN_TILES * TILE; row < height; row += SPLITS * TILE) {
      Product even, odd;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const float* from = slices.a + (row + g) * A_STRIDE + step * DEPTH + 2 * t;
        const Floats<2> upper = floats<2>(from), lower = floats<2>(from + 8 * A_STRIDE);
        const Fragment<4> a = left_factor(upper.at[0], lower.at[0], upper.at[1], lower.at[1]);
        even.add(a, b[step][0]);
        odd.add(a, b[step][1]);
      }
      floats<4>(prefixes.at(row + g, column + 4 * t)) = {even[0], odd[0], even[1], odd[1]};
      floats<4>(prefixes.at(row + g + 8, column + 4 * t)) = {even[2], odd[2], even[3], odd[3]};
    }
  }
}
