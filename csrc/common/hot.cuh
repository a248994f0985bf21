// Finds rows among a table's hot rows. ops/hot.py describes the index.
#pragma once

#include "common/batch.cuh"

// The flags of a slot.
constexpr int STALE = 1, NEW = 2;

struct Ways {
  int first, end;
};

struct HotIndex {
  i64 *clock, *keys;
  int *counts, *shifts;
  unsigned char* flags;
  int slots, buckets, ways, spare;
  u64 reciprocal;

  DEVICE explicit HotIndex(const Hot& hot)
      : clock(hot.index),
        keys(clock + 1),
        counts(reinterpret_cast<int*>(keys + hot.slots)),
        shifts(counts + hot.slots),
        flags(reinterpret_cast<unsigned char*>(shifts + hot.buckets + 1)),
        slots(hot.slots),
        buckets(hot.buckets),
        ways(hot.ways),
        spare(hot.spare),
        reciprocal(hot.reciprocal) {}

  // hashed_id(row, buckets), without a division of 64 bits: the quotient here is at most one too small.
  DEVICE int bucket_of(i64 row) const {
    const u64 hash = hash_of(row);
    const u32 rest = u32(hash) - u32(__umul64hi(hash, reciprocal)) * buckets;
    return least(rest, rest - buckets);
  }

  // Bucket b starts at b * slots / buckets, plus its shift. A damaged index never leads outside the slots.
  DEVICE Ways ways_of(int bucket) const {
    const auto start = [&](u32 at) { return int(least<u32>(at * ways + at * spare / buckets + shifts[at], slots)); };
    return {start(bucket), start(bucket + 1)};
  }

  // The slot of `row`, or -1.
  DEVICE int find(i64 row) const {
    // Independent loads, to cover the latency of L2. An aligned pair may take in the clock or the first counts.
    constexpr int PAIRS_IN_FLIGHT = 12;
    const auto [first, end] = ways_of(bucket_of(row));
    for (int base = first - int(u64(keys + first) / sizeof(i64) % 2); base < end; base += 2 * PAIRS_IN_FLIGHT) {
      Vector<i64, 2> pairs[PAIRS_IN_FLIGHT] = {};
      UNROLL for (int i = 0; i < PAIRS_IN_FLIGHT; ++i) {
        if (2 * i < end - base) pairs[i] = load_vector<2>(keys + base + 2 * i);
      }
      u32 matches = 0;
      UNROLL for (int i = 0; i < 2 * PAIRS_IN_FLIGHT; ++i) matches |= pairs[i / 2].at[i % 2] == row + 1 ? 1u << i : 0;
      const int slot = base + __ffs(matches &= ~u32(base < first)) - 1;
      if (matches && slot < end) return slot;
    }
    return -1;
  }
};
