// Tensor-core products with fp32 accuracy: each factor is split into two TF32 numbers, and three products are summed.
#pragma once

#include "hardware.cuh"

// With TF32_PRODUCTS there is only the product of the two high parts, both rounded.
#ifndef TF32_PRODUCTS
#define TF32_PRODUCTS 0
#endif

// A lane's part of one factor, laid out as mma_tf32 says. The tensor core drops all but 10 mantissa bits.
template <int N>
struct Fragment {
  u32 high[N], low[N];
};

constexpr u32 TF32_BITS = 0xffffe000u, HALF_UNIT = (~TF32_BITS + 1) / 2;
// The same, hidden from the assembler. It would drop the masking as needless, and then copy the unmasked values into
// fragment order once for every product.
__constant__ u32 hidden_tf32_bits = TF32_BITS;

// The left factor is split by truncation, which is cheapest.
__device__ __forceinline__ Fragment<4> left_factor(float a0, float a1, float a2, float a3) {
  const float values[4] = {a0, a1, a2, a3};
  Fragment<4> fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    fragment.high[i] =
        TF32_PRODUCTS ? __float_as_uint(values[i]) + HALF_UNIT : __float_as_uint(values[i]) & hidden_tf32_bits;
    fragment.low[i] = __float_as_uint(values[i] - __uint_as_float(fragment.high[i]));
  }
  return fragment;
}

// The right factor is split by rounding, so that the omitted product of the two low parts has no preferred sign.
__device__ __forceinline__ Fragment<2> right_factor(float b0, float b1) {
  const float values[2] = {b0, b1};
  Fragment<2> fragment;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    fragment.high[i] = (__float_as_uint(values[i]) + HALF_UNIT) & TF32_BITS;
    fragment.low[i] = __float_as_uint(values[i] - __uint_as_float(fragment.high[i]));
  }
  return fragment;
}

// sum += a b, for sums no longer than a rank. The tensor core rounds towards zero, which longer ones would show.
__device__ __forceinline__ void add_product(float (&sum)[4], const Fragment<4>& a, const Fragment<2>& b) {
  if (!TF32_PRODUCTS) mma_tf32(sum, a.low, b.high);
  if (!TF32_PRODUCTS) mma_tf32(sum, a.high, b.low);
  mma_tf32(sum, a.high, b.high);
}

// A 16 x 8 sum of many products. The corrections are summed apart, where the large terms neither round them away nor
// make them wait.
struct Product {
  float large[4] = {}, small[4] = {};

  __device__ __forceinline__ void add(const Fragment<4>& a, const Fragment<2>& b) {
    if (!TF32_PRODUCTS) mma_tf32(small, a.low, b.high);
    mma_tf32(large, a.high, b.high);
    if (!TF32_PRODUCTS) mma_tf32(small, a.high, b.low);
  }

  __device__ __forceinline__ float operator[](int i) const { return TF32_PRODUCTS ? large[i] : large[i] + small[i]; }
};

// The names that mma_tf32 gives to a lane's coordinates.
__device__ __forceinline__ int lane_g() { return lane_id() / 4; }

__device__ __forceinline__ int lane_t() { return lane_id() % 4; }
