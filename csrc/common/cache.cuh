// Finds ids in a table's cache of uncompressed rows. Only kernels that are compiled with CACHED look there.
//
// The cache's index is a bitmap of the ids. An id's place in the cache is the number of set bits before its own.
#pragma once

#include "common/batch.cuh"

#ifndef CACHED
#define CACHED 0
#endif

// The place of each id in the cache, or -1.
template <int N>
DEVICE Vector<int, N> find_cached(const Wave& wave, const Feature& feature, const i64 (&ids)[N]) {
  const Cell* index = CACHED ? wave.caches[feature.table].index : nullptr;
  Cell cells[N] = {};
  if (index) {
    UNROLL for (int i = 0; i < N; ++i) {
      if (is_valid(feature, ids[i])) cells[i] = index[ids[i] >> 5];
    }
  }
  Vector<int, N> places;
  UNROLL for (int i = 0; i < N; ++i) {
    const u32 mask = 1u << (ids[i] & 31);
    places.at[i] = cells[i].bits & mask ? cells[i].rank_of(mask) : -1;
  }
  return places;
}

// As find_cached, and also turns the cached ids into -1, so that they name no row to rebuild.
template <int N>
DEVICE Vector<int, N> take_cached(const Wave& wave, const Feature& feature, i64 (&ids)[N]) {
  const auto places = find_cached(wave, feature, ids);
  UNROLL for (int i = 0; i < N; ++i) ids[i] = places.at[i] < 0 ? ids[i] : -1;
  return places;
}
