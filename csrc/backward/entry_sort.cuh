// A counting sort of a block's entries within shared memory.
//
// SCALED is set if entries have a scale, for weights and means. PARTIAL is set if they have a range of columns, for
// features with only some of a row's floats.
#pragma once

#include "common/segments.cuh"

// Every key is below this.
constexpr int MAX_KEYS = 2048;

struct alignas(4) Columns {
  u16 first, end;
};

struct alignas(16) EntrySort {
  Segments segments;
  alignas(16) u32 starts[MAX_KEYS + 4];  // first how many entries have each key, and then where they start
  alignas(16) u16 ranks[MAX_ENTRIES];    // of each entry among those with its key
  alignas(16) float scales[SCALED ? MAX_ENTRIES + ROWS_IN_FLIGHT : 1];
  Columns columns[PARTIAL ? MAX_ENTRIES : 1];

  // A barrier must follow.
  DEVICE void clear() { own_starts() = {}; }

  // An entry with NO_KEY is dropped.
  DEVICE void add(int entry, u32 key, u32 source) {
    segments.sources[entry] = source;
    segments.keys[entry] = key;
    if (key != NO_KEY) ranks[entry] = atomicAdd(starts + key, 1u);
  }

  // Sorts the first `count` entries, each of which its own thread has added. A barrier must follow.
  DEVICE void sort(int count) {
    u32 keys_and_ranks[THREAD_ENTRIES] = {}, sources[THREAD_ENTRIES] = {};
    float own_scales[THREAD_ENTRIES] = {};
    Columns own_columns[THREAD_ENTRIES] = {};
    for_each_own_entry(count, [&](int i) {
      const int entry = own_entry(i);
      keys_and_ranks[i] = ranks[entry] << 16 | (entry < count ? segments.keys[entry] : NO_KEY);
      sources[i] = segments.sources[entry];
      if (SCALED) own_scales[i] = scales[entry];
      if (PARTIAL) own_columns[i] = columns[entry];
    });
    __syncthreads();
    add_up();
    __syncthreads();
    for_each_own_entry(count, [&](int i) {
      const u16 key = keys_and_ranks[i];
      if (key == NO_KEY) return;
      const u32 place = starts[key] + (keys_and_ranks[i] >> 16);
      segments.sources[place] = sources[i];
      segments.keys[place] = key;
      if (SCALED) scales[place] = own_scales[i];
      if (PARTIAL) columns[place] = own_columns[i];
    });
  }

  // The entries that were not dropped, after the sort.
  DEVICE u32 size() const { return starts[MAX_KEYS]; }

 private:
  using OwnStarts = Vector<u32, MAX_KEYS / THREADS>;

  DEVICE OwnStarts& own_starts() { return reinterpret_cast<OwnStarts*>(starts)[threadIdx.x]; }

  // Calls visit(i) for this thread's entries four at a time, until no thread has any left.
  template <typename Visit>
  DEVICE static void for_each_own_entry(int count, Visit visit) {
    UNROLL for (int first = 0; first < THREAD_ENTRIES; first += 4) {
      if (first * THREADS >= count) continue;
      UNROLL for (int i = first; i < first + 4; ++i) visit(i);
    }
  }

  DEVICE void add_up() {
    OwnStarts own = own_starts();
    u32 sum = 0, total = 0;
    UNROLL for (const u32 each : own.at) sum += each;
    u32 before = block_exclusive_sum(sum, total);
    UNROLL for (u32& each : own.at) {
      before += each;
      each = before - each;
    }
    own_starts() = own;
    if (threadIdx.x == 0) starts[MAX_KEYS] = total;
  }
};
