// Prefix sums over a warp, a block and a grid.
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

// The sum of the values of the grid's threads before this one. `block_sums` starts as zeros, and no value is negative.
// A block waits only for those before it, which the GPU has started first.
__device__ __forceinline__ i64 grid_exclusive_sum(i64 value, i64* block_sums) {
  i64 own = 0, earlier = 0, seen = 0;
  const i64 within_block = block_exclusive_sum(value, own);
  if (threadIdx.x == 0) *static_cast<volatile i64*>(block_sums + blockIdx.x) = own + 1;
  if (blockIdx.x == 0) return within_block;
  for (u32 block = threadIdx.x; block < blockIdx.x; block += blockDim.x) seen += await_nonzero(block_sums + block) - 1;
  block_exclusive_sum(seen, earlier);
  return earlier + within_block;
}

// Rows and groups in one integer, so that one sum counts both.
__device__ __forceinline__ i64 pack_counts(int rows, int groups) { return i64(groups) << 32 | rows; }

__device__ __forceinline__ int rows_in(i64 packed) { return int(packed); }

__device__ __forceinline__ int groups_in(i64 packed) { return int(packed >> 32); }
