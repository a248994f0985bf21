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
    // Independent loads, to cover the latency of L2.
    constexpr int KEYS_IN_FLIGHT = 16;
    const auto [first, end] = ways_of(bucket_of(row));
    int slot = -1;
    for (int base = first; base < end; base += KEYS_IN_FLIGHT) {
#pragma unroll
      for (int i = 0; i < KEYS_IN_FLIGHT; ++i) {
        const int at = least(base + i, end - 1);
        slot = keys[at] == row + 1 ? at : slot;
      }
    }
    return slot;
  }
};
