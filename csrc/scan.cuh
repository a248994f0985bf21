// Prefix sums over a warp and over a block.
#pragma once

#include "hardware.cuh"

template <typename T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const T before = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_id() >= distance) value += before;
  }
  return value;
}

// Returns `total` plus the values of the threads before this one, and adds all values to `total`.
template <typename T>
__device__ __forceinline__ T block_exclusive_sum(T value, T& total) {
  __shared__ T warp_sums[WARP];
  const T within_warp = warp_inclusive_sum(value);
  __syncthreads();
  if (lane_id() == WARP - 1) warp_sums[warp_id()] = within_warp;
  __syncthreads();
  const T own = lane_id() < int(blockDim.x / WARP) ? warp_sums[lane_id()] : 0;
  const T through = warp_inclusive_sum(own);
  const T result = total + __shfl_sync(ALL_LANES, through - own, warp_id()) + within_warp - value;
  total += __shfl_sync(ALL_LANES, through, WARP - 1);
  return result;
}

// Rows and groups in one integer, so that one sum counts both.
__device__ __forceinline__ i64 pack_counts(int rows, int groups) { return i64(groups) << 32 | rows; }

__device__ __forceinline__ int rows_in(i64 packed) { return int(packed); }

__device__ __forceinline__ int groups_in(i64 packed) { return int(packed >> 32); }
