// Groups ids by sorting, for tables that are too large for either kind of bitmap.
//
// The sequence is write_keys, a radix sort, flag_heads, a running sum, number_rows, schedule, cut_slices.
// A key is slice << 32 | d1 << 16 | d3; places without a valid id keep the key num_slices << 32, which sorts last.
// After write_keys, a thread owns one sorted key or one slice.
#include "homes.cuh"
#include "lookups.cuh"
#include "schedule.cuh"

extern "C" __global__ void write_keys(const __grid_constant__ Call call) {
  for_each_lookup(call, [&](const Feature& feature, const Table& table, int position, i64 row) {
    const auto [d1, d2, d3] = digits_of(table, row);
    call.keys[key_index(call, feature, position)] = key_of(table.first_slice + d2, d1, d3);
  });
}

// Counts one row where a key differs from the one before, and one group where its prefix does.
extern "C" __global__ void flag_heads(const __grid_constant__ Call call) {
  const int i = thread_index();
  if (i >= call.num_keys) return;
  const i64 key = call.keys[i], before = i ? call.keys[i - 1] : -1;
  const bool valid = key < key_of(call.num_slices);
  call.heads[i] = valid ? pack_counts(key != before, key >> DIGIT_BITS != before >> DIGIT_BITS) : 0;
}

// The rows and groups of the slices before `slice`.
__device__ __forceinline__ i64 counts_before(const Call& call, int slice) {
  int low = 0, high = call.num_keys;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (call.keys[middle] < key_of(slice)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low ? call.heads[low - 1] : 0;
}

extern "C" __global__ void number_rows(const __grid_constant__ Call call) {
  const int i = thread_index();
  if (i < call.num_slices) {
    const i64 own = counts_before(call, i + 1) - counts_before(call, i);
    call.counts[i] = {rows_in(own), groups_in(own), 0, 0};
  }
  if (i >= call.num_keys) return;
  const i64 key = call.keys[i], through = call.heads[i], own = through - (i ? call.heads[i - 1] : 0);
  const int slot = rows_in(through) - 1;
  call.slots[call.order[i]] = key < key_of(call.num_slices) ? slot : -1;
  if (key < key_of(call.num_slices)) claim_home(call, slot, call.order[i]);
  if (rows_in(own)) call.digits[slot] = u16(key);
  if (groups_in(own)) call.groups[groups_in(through) - 1] = {u16(key >> DIGIT_BITS), slot};
}
