// Tensor-core products with fp32 accuracy: each factor is split into two TF32 numbers, and three products are summed.
#pragma once

#include "hardware.cuh"

// A lane's part of one factor, laid out as mma_tf32 says.
template <int N>
struct Fragment {
  u32 high[N], low[N];

  __device__ __forceinline__ void set(int i, float value) {
    // Rounds to 10 mantissa bits. The remainder is exact, and the tensor core keeps its leading 10.
    high[i] = (__float_as_uint(value) + 0x1000u) & 0xffffe000u;
    low[i] = __float_as_uint(value - __uint_as_float(high[i]));
  }
};

__device__ __forceinline__ Fragment<4> left_factor(float a0, float a1, float a2, float a3) {
  Fragment<4> fragment;
  fragment.set(0, a0);
  fragment.set(1, a1);
  fragment.set(2, a2);
  fragment.set(3, a3);
  return fragment;
}

__device__ __forceinline__ Fragment<2> right_factor(float b0, float b1) {
  Fragment<2> fragment;
  fragment.set(0, b0);
  fragment.set(1, b1);
  return fragment;
}

// A 16 x 8 sum of products. The corrections are summed apart, where the large terms neither round them away nor
// make them wait.
struct Product {
  float large[4] = {}, small[4] = {};

  __device__ __forceinline__ void add(const Fragment<4>& a, const Fragment<2>& b) {
    mma_tf32(small, a.low, b.high);
    mma_tf32(large, a.high, b.high);
    mma_tf32(small, a.high, b.low);
  }

  __device__ __forceinline__ float operator[](int i) const { return large[i] + small[i]; }
};

// The names that mma_tf32 gives to a lane's coordinates.
__device__ __forceinline__ int lane_g() { return lane_id() / 4; }

__device__ __forceinline__ int lane_t() { return lane_id() % 4; }
