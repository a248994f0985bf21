// A batch of bags, the output that it fills, and the reports of what is wrong with it.
// ops/cuda/structs.py mirrors the records.
#pragma once

#include "common/wave.cuh"

// Whether any feature hashes its ids, or has a padding id.
#ifndef HASHED
#define HASHED 0
#endif

struct Batch {
  const void* ids;
  const void* offsets;
  const float* weights;        // may be null
  int wide_ids, wide_offsets;  // whether they have 64 bits
  int size;                    // the bags of each key
  int num_bags, num_lookups;   // of all keys
  Range span;                  // the positions of the ids that are being looked up; usually all
  int unused;
};

// The output, or its gradient. It has a row for each sample, or for each id of a sequence.
struct Output {
  float* values;
  i64 stride;

  DEVICE float* row(int index) const { return values + index * stride; }
};

// Host memory that ops/batch.py reads without waiting for the device.
struct Reports {
  enum Entry { ANY, BAD_OFFSETS };

  i64* entries;  // null if this batch has been checked before
  int checks_offsets;
  int unused;

  DEVICE void add(int entry, i64 value) const {
    if (!entries) return;
    *static_cast<volatile i64*>(entries + entry) = value;
    __threadfence_system();
    *static_cast<volatile i64*>(entries + ANY) = 1;
  }

  // An entry of 0 means that there is no bad id, so those from 0 on are raised by one.
  DEVICE void add_bad_id(const Feature& feature, i64 id) const {
    constexpr i64 LARGEST = 0x7fffffffffffffff;
    add(feature.report, id < 0 || id == LARGEST ? id : id + 1);
  }
};

DEVICE int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

DEVICE i64 load_index(const void* values, bool wide, i64 at) {
  return wide ? __ldg(static_cast<const i64*>(values) + at) : __ldg(static_cast<const int*>(values) + at);
}

// The whole grid checks that the offsets rise from 0 to the number of ids. Returns whether any of this thread's falls.
DEVICE bool check_offsets(const Batch& batch, const Reports& reports) {
  bool falls = false, misses_ends = false;
  NO_UNROLL for (i64 bag = i64(blockIdx.x) * blockDim.x + threadIdx.x; bag < batch.num_bags;
                 bag += i64(gridDim.x) * blockDim.x) {
    const i64 begin = load_index(batch.offsets, batch.wide_offsets, bag);
    const i64 end = load_index(batch.offsets, batch.wide_offsets, bag + 1);
    falls |= end < begin;
    misses_ends |= bag == 0 && begin != 0;
    misses_ends |= bag + 1 == batch.num_bags && end != batch.num_lookups;
  }
  if (reports.checks_offsets && (falls || misses_ends)) reports.add(Reports::BAD_OFFSETS, 1);
  return falls;
}

// The position of a bag's first id. Wrong offsets never lead outside the ids.
DEVICE int bag_start(const Batch& batch, const Feature& feature, int bag) {
  const i64 offset = load_index(batch.offsets, batch.wide_offsets, i64(feature.key) * batch.size + bag);
  return int(clamped<i64>(offset, 0, batch.num_lookups));
}

// The position of a bag's first id, or the nearest within the batch's span.
DEVICE int bag_start_in_span(const Batch& batch, const Feature& feature, int bag) {
  return clamped(bag_start(batch, feature, bag), batch.span.begin, batch.span.end);
}

// The positions of a feature's ids within the batch's span.
DEVICE Range positions_of(const Batch& batch, const Feature& feature) {
  return {bag_start_in_span(batch, feature, 0), bag_start_in_span(batch, feature, batch.size)};
}

// The factor of a bag's sum: one over its length for a mean, and else 1.
DEVICE float bag_scale(const Batch& batch, const Feature& feature, int bag) {
  if (!feature.mean) return 1.f;
  return 1.f / most(bag_start(batch, feature, bag + 1) - bag_start(batch, feature, bag), 1);
}

DEVICE float weight_at(const Batch& batch, int position) {
  return batch.weights ? __ldg(batch.weights + position) : 1.f;
}

// The factor with which the lookup at `position` enters its bag.
DEVICE float lookup_scale(const Batch& batch, const Feature& feature, int bag, int position) {
  return weight_at(batch, position) * bag_scale(batch, feature, bag);
}

DEVICE u64 hash_of(u64 id) {
  id += 0x9e3779b97f4a7c15;
  id = (id ^ id >> 30) * 0xbf58476d1ce4e5b9;
  id = (id ^ id >> 27) * 0x94d049bb133111eb;
  return (id ^ id >> 31) >> 1;
}

// Gives what `hashed_ids` in ops/batch.py gives.
DEVICE i64 hashed_id(u64 id, u64 rows) { return hash_of(id) % rows; }

// What `load_ids` gives for a feature's padding id.
constexpr i64 PADDING = -0x7ffffffffffffff1;

// The ids at `first`, `first + step`, ..., hashed if the feature says so; the one at `last` stands in for those beyond
// it. No branch separates the loads, so all are in flight at once.
template <int N>
DEVICE void load_ids(const Batch& batch, const Feature& feature, int first, int step, int last, i64 (&ids)[N]) {
  const auto load = [&](const auto* values) {
    UNROLL for (int i = 0; i < N; ++i) ids[i] = load_once(values + least<u32>(u32(first) + i * step, last));
  };
  batch.wide_ids ? load(static_cast<const i64*>(batch.ids)) : load(static_cast<const int*>(batch.ids));
  if (!HASHED) return;
  UNROLL for (i64& id : ids) {
    if (feature.padding >= 0 && id == feature.padding) {
      id = PADDING;
    } else if (feature.hashed) {
      id = hashed_id(id, feature.rows);
    }
  }
}

DEVICE bool is_valid(const Feature& feature, i64 id) { return u64(id) < u64(feature.rows); }

// Whether an id is to be reported.
DEVICE bool is_bad(const Feature& feature, i64 id) {
  return !is_valid(feature, id) && !(HASHED && feature.padding >= 0 && id == PADDING);
}

// The row that each id names, or -1 for a bad id and for padding. `Row` is signed, and holds any row of the table.
template <typename Row = i64, int N>
DEVICE Vector<Row, N> rows_of(const Feature& feature, const i64 (&ids)[N]) {
  Vector<Row, N> rows;
  UNROLL for (int i = 0; i < N; ++i) rows.at[i] = is_valid(feature, ids[i]) ? Row(feature.first_row + ids[i]) : -1;
  if (feature.order) {
    const auto rename = [&](const auto* order) {
      UNROLL for (Row& row : rows.at) row = row < 0 ? row : Row(least<u32>(__ldg(order + row), feature.last_row));
    };
    if (feature.short_order) {
      rename(static_cast<const u16*>(feature.order));
    } else {
      rename(static_cast<const int*>(feature.order));
    }
  }
  return rows;
}

// Gives each feature the same number of a grid's blocks.
struct FeatureBlock {
  Feature feature;
  int index, count;  // this block among the feature's

  DEVICE explicit FeatureBlock(const Wave& wave) : count(gridDim.x / wave.num_features) {
    feature = wave.features[blockIdx.x / count];
    index = blockIdx.x % count;
  }

  // Counts only as many blocks as it takes to give each `block_ids` of the feature's `ids`.
  DEVICE void leave_idle(int ids, int block_ids) { count = least(ceil_div(ids, block_ids), count); }

  DEVICE bool is_idle() const { return index >= count; }
};
