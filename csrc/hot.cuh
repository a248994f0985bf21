// Finds rows among a table's hot rows. ops/hot.py describes the index. Only kernels that are compiled with HOT look.
#pragma once

#include "call.cuh"

#ifndef HOT
#define HOT 0
#endif

// The flags of a slot.
constexpr int STALE = 1, NEW = 2;

struct Ways {
  int first, end;
};

struct HotIndex {
  i64 *clock, *keys;
  int *counts, *shifts;
  unsigned char* flags;
  int slots, buckets;

  __device__ __forceinline__ explicit HotIndex(const Hot& hot)
      : clock(hot.index),
        keys(clock + 1),
        counts(reinterpret_cast<int*>(keys + hot.slots)),
        shifts(counts + hot.slots),
        flags(reinterpret_cast<unsigned char*>(shifts + hot.buckets + 1)),
        slots(hot.slots),
        buckets(hot.buckets) {}

  __device__ __forceinline__ int bucket_of(i64 row) const { return hashed_id(row, buckets); }

  // A damaged index never leads outside the slots.
  __device__ __forceinline__ Ways ways_of(int bucket) const {
    const auto start = [&](int at) { return int(clamped<i64>(i64(at) * slots / buckets + shifts[at], 0, slots)); };
    return {start(bucket), start(bucket + 1)};
  }

  // The slot of `row`, or -1.
  __device__ __forceinline__ int find(i64 row) const {
    // Independent loads, to cover the latency of L2. An aligned pair may take in the clock or the first counts.
    constexpr int PAIRS_IN_FLIGHT = 12;
    const auto [first, end] = ways_of(bucket_of(row));
    int slot = -1;
    for (int base = first - int(u64(keys + first) / sizeof(i64) % 2); base < end; base += 2 * PAIRS_IN_FLIGHT) {
      Vector<i64, 2> pairs[PAIRS_IN_FLIGHT] = {};
#pragma unroll
      for (int i = 0; i < PAIRS_IN_FLIGHT; ++i) {
        if (base + 2 * i < end) pairs[i] = load_vector<2>(keys + base + 2 * i);
      }
#pragma unroll
      for (int i = 0; i < 2 * PAIRS_IN_FLIGHT; ++i) {
        const int at = base + i;
        slot = pairs[i / 2].at[i % 2] == row + 1 && at >= first && at < end ? at : slot;
      }
    }
    return slot;
  }
};
