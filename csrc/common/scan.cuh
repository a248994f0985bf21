// Prefix sums over a warp, a block and a grid, and searches in rising sequences.
#pragma once

#include "common/hardware.cuh"

// Combines this lane's value with those of all lanes before it.
template <typename T, typename Combine>
DEVICE T warp_inclusive_scan(T value, Combine combine) {
  UNROLL for (int distance = 1; distance < WARP; distance *= 2) {
    const T before = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_id() >= distance) value = combine(value, before);
  }
  return value;
}

template <typename T>
DEVICE T warp_inclusive_sum(T value) {
  return warp_inclusive_scan(value, [](T a, T b) { return a + b; });
}

// Returns `total` plus the values of the threads before this one, and adds all values to `total`.
template <typename T>
DEVICE T block_exclusive_sum(T value, T& total) {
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
DEVICE i64 grid_exclusive_sum(i64 value, i64* block_sums) {
  i64 own = 0, earlier = 0, seen = 0;
  const i64 within_block = block_exclusive_sum(value, own);
  if (threadIdx.x == 0) *static_cast<volatile i64*>(block_sums + blockIdx.x) = own + 1;
  if (blockIdx.x == 0) return within_block;
  for (u32 block = threadIdx.x; block < blockIdx.x; block += blockDim.x) seen += await_nonzero(block_sums + block) - 1;
  block_exclusive_sum(seen, earlier);
  return earlier + within_block;
}

// Replaces each of the block's N values to a thread by the largest one up to it. All are unsigned, and in shared
// memory. A barrier must come before and after.
template <int N, typename T>
DEVICE void spread_maximum(T* values) {
  __shared__ u32 warp_maxima[WARP];
  const auto larger = [](u32 a, u32 b) { return most(a, b); };
  auto& shared = reinterpret_cast<Vector<T, N>*>(values)[threadIdx.x];
  Vector<T, N> own = shared;
  UNROLL for (int i = 1; i < N; ++i) own.at[i] = most(own.at[i], own.at[i - 1]);
  const u32 through_lane = warp_inclusive_scan<u32>(own.at[N - 1], larger);
  if (lane_id() == WARP - 1) warp_maxima[warp_id()] = through_lane;
  __syncthreads();
  const u32 of_warps = __reduce_max_sync(ALL_LANES, lane_id() < warp_id() ? warp_maxima[lane_id()] : 0);
  const u32 of_lanes = __shfl_up_sync(ALL_LANES, through_lane, 1);
  const T before = lane_id() ? most(of_warps, of_lanes) : of_warps;
  UNROLL for (T& value : own.at) value = most(value, before);
  shared = own;
}

// The last number below `count` for which `holds` is true. It is true from 0 up to some number, and false after.
template <typename Holds>
DEVICE int last_where(int count, Holds holds) {
  int low = 0;
  while (count > 1) {
    const int half = count / 2;
    if (holds(low + half)) low += half;
    count -= half;
  }
  return low;
}

// last_where for a whole warp, which tries 32 numbers at a time.
template <typename Holds>
DEVICE int warp_last_where(int count, Holds holds) {
  u32 low = 0;
  for (u32 step = count; step > 1;) {
    step = (step + WARP - 1) / WARP;
    const u32 tried = low + lane_id() * step;
    low += step * __popc(__ballot_sync(ALL_LANES, lane_id() && tried < u32(count) && holds(int(tried))));
  }
  return low;
}
