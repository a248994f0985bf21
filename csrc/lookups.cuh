// The first step of every grouping: visits every valid id that is not cached, and reports bad ids and offsets to the
// host.
//
// The grid has the same number of blocks for each feature; they stride over its ids.
#pragma once

#include "cache.cuh"

// Independent loads per thread, to cover the latency of device memory.
constexpr int IDS_IN_FLIGHT = 4;

// Called by one thread. ops/batch.py reads the report.
__device__ __forceinline__ void report_bad_id(const Call& call, const Feature& feature, i64 id) {
  if (!call.reports) return;
  constexpr i64 LARGEST = 0x7fffffffffffffff;
  *static_cast<volatile i64*>(call.reports + feature.report) = id < 0 || id == LARGEST ? id : id + 1;
  __threadfence_system();
  *static_cast<volatile i64*>(call.reports) = 1;
}

// The whole grid checks that the offsets rise from 0 to the number of ids.
__device__ __forceinline__ void check_offsets(const Call& call) {
  bool bad = false;
  for (i64 bag = i64(blockIdx.x) * blockDim.x + threadIdx.x; bag < call.checked_bags;
       bag += i64(gridDim.x) * blockDim.x) {
    const i64 begin = load_index(call.offsets, call.wide_offsets, bag);
    const i64 end = load_index(call.offsets, call.wide_offsets, bag + 1);
    bad |= end < begin || (bag == 0 && begin != 0) || (bag + 1 == call.checked_bags && end != call.num_lookups);
  }
  if (!bad) return;
  *static_cast<volatile i64*>(call.reports + 1) = 1;
  __threadfence_system();
  *static_cast<volatile i64*>(call.reports) = 1;
}

// Calls visit(feature, table, position, row).
template <typename Visit>
__device__ __forceinline__ void for_each_lookup(const Call& call, Visit visit) {
  check_offsets(call);
  for (int i = thread_index(); i < call.num_counters; i += gridDim.x * blockDim.x) call.counters[i] = 0;
  const int blocks = gridDim.x / call.num_features, span = blockDim.x * IDS_IN_FLIGHT;
  const Feature feature = call.features[blockIdx.x / blocks];
  const Table table = call.tables[feature.table];
  const auto [begin, end] = positions_of(call, feature);
  bool found_bad = false;
  i64 bad_id = 0;
  for (i64 first = begin + i64(blockIdx.x % blocks) * span + threadIdx.x; first < end; first += i64(blocks) * span) {
    i64 ids[IDS_IN_FLIGHT];
    load_ids(call, feature, first, blockDim.x, end - 1, ids);
    const auto cached = take_cached(call, feature, ids);
    const auto rows = rows_of(feature, ids);
#pragma unroll
    for (int i = 0; i < IDS_IN_FLIGHT; ++i) {
      const int position = first + i * blockDim.x;
      if (position >= end) break;
      if (rows.at[i] >= 0) {
        visit(feature, table, position, rows.at[i]);
      } else if (cached.at[i] < 0) {
        found_bad = true;
        bad_id = ids[i];
      }
    }
  }
  // A write to the host is slow, so a warp sends one.
  if (lane_id() + 1 == __ffs(__ballot_sync(ALL_LANES, found_bad))) report_bad_id(call, feature, bad_id);
}
