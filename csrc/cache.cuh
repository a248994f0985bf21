// Finds ids in a table's cache of uncompressed rows. Only kernels that are compiled with CACHED look there.
//
// The cache's index has a Cell for every 32 ids: which of them are cached, and the slot of the first that is.
#pragma once

#include "call.cuh"

#ifndef CACHED
#define CACHED 0
#endif

// The slot of each id in the cache, or -1.
template <int N>
__device__ __forceinline__ Vector<int, N> cached_slots(const Call& call, const Feature& feature, const i64 (&ids)[N]) {
  Vector<int, N> slots;
  const Cell* index = CACHED ? call.caches[feature.table].index : nullptr;
  i64 cells[N] = {};
  if (index) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (ids[i] >= 0 && ids[i] < feature.rows) cells[i] = __ldg(reinterpret_cast<const i64*>(index + (ids[i] >> 5)));
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const u32 bits = u32(cells[i]), mask = 1u << (ids[i] & 31);
    slots.at[i] = bits & mask ? int(cells[i] >> 32) + __popc(bits & (mask - 1)) : -1;
  }
  return slots;
}

// Also turns the cached ids into -1, so that they name no row to rebuild.
template <int N>
__device__ __forceinline__ Vector<int, N> take_cached(const Call& call, const Feature& feature, i64 (&ids)[N]) {
  const auto slots = cached_slots(call, feature, ids);
#pragma unroll
  for (int i = 0; i < N; ++i) ids[i] = slots.at[i] < 0 ? ids[i] : -1;
  return slots;
}
