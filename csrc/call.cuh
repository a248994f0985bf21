// The argument of every lookup kernel, and the records that it points to. ops/cuda/structs.py mirrors them.
//
// A wave is a set of tables of one shape that is grouped together. Its unique rows are numbered in the order
// (table, d2, d1, d3); a row's number is its slot. A slice is a pair (table, d2), and so names one matrix B.
#pragma once

#include "cores.cuh"

// Whether the output has a row for each id, and whether any feature hashes its ids.
#ifndef SEQUENCES
#define SEQUENCES 0
#endif
#ifndef HASHED
#define HASHED 0
#endif

struct alignas(16) Table {
  const Core* core[3];
  i64 gradient[3];  // where each core's gradient starts in Call::gradient
  u32 p1, p2, p3;
  u32 words;  // cells per prefix
  u32 first_cell;
  int first_slice;
  int first_feature;
  u32 first_word;  // in the coarse level of a sparse grouping
  int index;       // in the layout, and so in Call::rates
  int unused[3];
};

// How the backward kernel steps a middle core or hot rows: by SGD, or with a `sum` by Adagrad. All 0 for a frozen one.
struct alignas(16) Rate {
  float* sum;
  float lr, eps;
};

struct alignas(16) Feature {
  i64 first_row, rows;  // id i is valid below `rows`, and names row first_row + i
  const int* order;     // if not null, it names row order[first_row + i] instead,
  i64 last_row;         // but none beyond this one
  int table;
  int key;    // the place of its bags in the batch
  int layer;  // how many earlier features of the wave read the same key
  short mean, hashed;
  int first_column, width;
  int output;  // its first column in Call::pooled
  int report;  // its entry in Call::reports
};

// 32 consecutive values of d3 in one prefix: which occur, and the slot of the first that does.
struct alignas(8) Cell {
  u32 bits;
  int first_slot;
};

// Uncompressed rows of one table, for inference; cache.cuh reads the index.
struct alignas(16) Cache {
  const Cell* index;  // null if the table has no cache
  const float* rows;
};

// The hot rows of one table; hot.cuh reads the index.
struct alignas(16) Hot {
  float* weight;
  i64* index;
  i64 gradient;  // where the weight's gradient starts in Call::gradient
  int slots;     // 0 if the table has no hot rows
  int buckets, width;
  int rate;          // its entry in Call::hot_rates
  i64 first_ballot;  // in Call::ballots
  u64 reciprocal;    // (2^64 - 1) / buckets
  int ways, spare;   // slots / buckets, and the remainder, which is below 16
};

// The counts of one slice; after the scan, those of all slices before it.
struct alignas(16) Counts {
  int rows, groups, tiles, unused;
};

// The unique rows with one prefix. It ends where the next group starts.
struct alignas(8) Group {
  u32 d1;
  int first_slot;
};

// Consecutive rows of one slice: the unit of work of a block. Its first and last group may reach beyond it.
//
// Where the backward kernel steps the middle core, the chunks of a short slice are a run that one block takes. Those of
// a long one go to many blocks, which sum its gradient in a slot of Call::slice_gradients.
struct alignas(16) Chunk {
  enum Flags { FOLLOWS = 1, CONTINUES = 2 };  // within a run: has a chunk before it, or after it

  int table, d2, first_group, groups, first_slot, rows;
  int flags;
  int long_slot;  // -1 for a short slice
};

// How a feature's bags are cut into tasks. In a sequence, each id counts as a bag.
struct alignas(16) Tasks {
  int first, bags_each;
  int first_slot;  // of the feature's table
  int unused;
};

// The slots from round * Call::round_rows on, as many as the row buffer holds, and the features that read them.
struct Round {
  int first_chunk, first_feature, end_feature;
};

struct Call {
  const Table* tables;  // one more than there are, to mark the ends
  const Feature* features;
  const int* table_of_slice;
  i64* reports;  // in host memory; null when this batch has been checked before

  const void* ids;
  const void* offsets;
  const float* weights;
  float* pooled;  // the output, or in backward its gradient
  float* gradient;

  const Rate* rates;       // if not null, backward steps the middle cores, and `gradient` holds only the outer ones
  float* slice_gradients;  // a matrix B for each block that may take a run of several chunks, then for each long slice

  Cell* cells;  // null unless grouping by one bitmap; the other groupings give
  int* slots;   // the slot of each lookup,
  u16* digits;  // and the d3 of each slot
  u32* homes;   // of each slot of a sequence, or of a round of bags
  Cell* coarse;
  u32* fine;
  i64* keys;
  const i64* order;
  i64* heads;
  i64* block_sums;  // for grid_exclusive_sum
  int* counters;    // all that a launch sequence needs cleared; the first counts the long slices
  int* long_slices;
  Counts* counts;
  Group* groups;
  Chunk* chunks;
  Tasks* tasks;
  Round* rounds;

  float* rows;  // the row buffer
  int* tickets;

  i64 pooled_stride;
  int num_tables, num_features, num_slices;
  int wide_ids, wide_offsets;
  int batch_size, num_lookups;
  int first_lookup, end_lookup;  // the positions that this launch sequence covers
  int num_keys;
  int round_rows;
  int num_counters;   // if this launch is the one that clears them; else 0
  int run_chunks;     // the most that a short slice has
  int chunk_tickets;  // the warps that share a chunk in the forward kernel
  int pieces;         // the blocks that share a slice of a bitmap
  int checked_bags;   // all bags of the batch, if this launch is the one that checks its offsets; else 0
  int home_rows;      // the unique rows of bags from which finding their homes pays

  const Cache* caches;    // one for each table
  const Hot* hots;        // likewise
  const Rate* hot_rates;  // as `rates`, for the hot rows; null if all are frozen
  void* ballots;          // for upkeep.cu
  const int* skipped;     // for upkeep.cu: null, or for each table of the layout nonzero if it is left as it is
};

__device__ __forceinline__ i64 load_index(const void* values, bool wide, i64 at) {
  return wide ? __ldg(static_cast<const i64*>(values) + at) : __ldg(static_cast<const int*>(values) + at);
}

__device__ __forceinline__ u64 hash_of(u64 id) {
  id += 0x9e3779b97f4a7c15;
  id = (id ^ id >> 30) * 0xbf58476d1ce4e5b9;
  id = (id ^ id >> 27) * 0x94d049bb133111eb;
  return (id ^ id >> 31) >> 1;
}

// The twin of `hashed_ids` in ops/batch.py.
__device__ __forceinline__ i64 hashed_id(u64 id, u64 rows) { return hash_of(id) % rows; }

// The ids at `first`, `first + step`, ..., hashed if the feature says so; the one at `last` stands in for those beyond
// it. No branch separates the loads, so all are in flight at once.
template <int N>
__device__ __forceinline__ void load_ids(const Call& call, const Feature& feature, int first, int step, int last,
                                         i64 (&ids)[N]) {
  const auto load = [&](const auto* values) {
#pragma unroll
    for (int i = 0; i < N; ++i) ids[i] = __ldg(values + least(first + i * step, last));
  };
  call.wide_ids ? load(static_cast<const i64*>(call.ids)) : load(static_cast<const int*>(call.ids));
  if (!HASHED || !feature.hashed) return;
#pragma unroll
  for (i64& id : ids) id = hashed_id(id, feature.rows);
}

// The position of a bag's first id. Wrong offsets never lead outside the ids.
__device__ __forceinline__ int bag_start(const Call& call, const Feature& feature, int bag) {
  const i64 offset = load_index(call.offsets, call.wide_offsets, i64(feature.key) * call.batch_size + bag);
  return int(clamped<i64>(offset, 0, call.num_lookups));
}

struct Positions {
  int begin, end;
};

// Those of a feature's ids that this launch sequence covers.
__device__ __forceinline__ Positions positions_of(const Call& call, const Feature& feature) {
  return {most(bag_start(call, feature, 0), call.first_lookup),
          least(bag_start(call, feature, call.batch_size), call.end_lookup)};
}

// The row that each id names, or -1 for a bad id.
template <int N>
__device__ __forceinline__ Vector<i64, N> rows_of(const Feature& feature, const i64 (&ids)[N]) {
  Vector<i64, N> rows;
#pragma unroll
  for (int i = 0; i < N; ++i) rows.at[i] = ids[i] >= 0 && ids[i] < feature.rows ? feature.first_row + ids[i] : -1;
  if (feature.order) {
#pragma unroll
    for (i64& row : rows.at) row = row < 0 ? row : least<u32>(__ldg(feature.order + row), feature.last_row);
  }
  return rows;
}

struct RowDigits {
  u32 d1, d2, d3;
};

// The mixed-radix conversion. Row is u32 where the table allows, which makes the division much cheaper.
template <typename Row>
__device__ __forceinline__ RowDigits digits_of(const Table& table, Row row) {
  const u32 prefix = u32(row / table.p3), d1 = prefix / table.p2;
  return {d1, prefix - d1 * table.p2, u32(row) - prefix * table.p3};
}

// A row's place in the bitmap. Tables that have one have fewer than 2^32 rows.
struct Bit {
  u32 cell, mask;
};

__device__ __forceinline__ u32 first_cell_of(const Table& table, u32 d1, u32 d2) {
  return table.first_cell + (d2 * table.p1 + d1) * table.words;
}

__device__ __forceinline__ Bit bit_of(const Table& table, u32 row) {
  const auto [d1, d2, d3] = digits_of(table, row);
  return {first_cell_of(table, d1, d2) + d3 / 32, 1u << d3 % 32};
}

__device__ __forceinline__ u32 first_word_of(const Table& table, u32 d2) {
  return table.first_word + d2 * ((table.p1 * table.words + 31) / 32);
}

// Returns whether the bit was clear. Most lookups repeat an id, and a load is cheaper than an atomic.
__device__ __forceinline__ bool set_bit(u32& bits, u32 mask) {
  const bool clear = !(bits & mask);
  if (clear) atomicOr(&bits, mask);
  return clear;
}

constexpr int DIGIT_BITS = 16;

// Orders rows as their slots are ordered.
__device__ __forceinline__ i64 key_of(int slice, u32 d1 = 0, u32 d3 = 0) {
  return i64(slice) << 2 * DIGIT_BITS | d1 << DIGIT_BITS | d3;
}

__device__ __forceinline__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// A lookup's place among the sort keys: one layer of positions per feature that reads the same key.
__device__ __forceinline__ int key_index(const Call& call, const Feature& feature, int position) {
  return feature.layer * (call.end_lookup - call.first_lookup) + position - call.first_lookup;
}
