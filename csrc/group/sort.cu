// Groups ids by sorting, for tables that are too large for either kind of bitmap.
//
// The sequence is write_keys, a radix sort, flag_heads, a running sum, number_rows, schedule and cut_work. Places
// without a valid id keep the key of the slice beyond the last, which sorts last. After write_keys, a thread owns one
// sorted key.
#include "group/schedule.cuh"

struct Sorted {
  const i64* keys;
  const i64* lookups;  // the index that each key had before the sort
  i64* counts;         // packed: those that start at each key, and after the running sum those up to it
  int size;
  int unused;
};

KERNEL(LOOKUP_THREADS) write_keys(Wave wave, Batch batch, Reports reports, Counters counters, i64* keys) {
  await_previous_kernel();
  inspect_offsets(batch, reports, counters);
  const BlockLookups lookups(wave, batch);
  if (lookups.is_idle()) return;
  lookups.for_each_few<i64>(reports, [&](int first, const FewRows<i64>& rows) {
    UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) {
      if (rows.at[i] < 0) continue;
      const auto [d1, d2, d3] = digits_of(lookups.table, rows.at[i]);
      const int index = lookup_index(batch, lookups.feature, first + i * LOOKUP_THREADS);
      keys[index] = key_of(lookups.table.first_slice + d2, d1, d3);
    }
  });
}

DEVICE bool names_row(const Wave& wave, const Counters& counters, i64 key) {
  return key < key_of(wave.num_slices) && !*counters.offsets_fall;
}

// A row starts where a key differs from the one before, and a group where its prefix does. After GROUP_ROWS keys of
// one prefix, a group also starts with each new run of as many values of d3.
KERNEL(256) flag_heads(Wave wave, Counters counters, Sorted sorted) {
  await_previous_kernel();
  const int i = thread_index();
  if (i >= sorted.size) return;
  const i64 key = sorted.keys[i];
  const i64 previous = i ? sorted.keys[i - 1] : -1;
  const bool is_long = i >= GROUP_ROWS && have_one_prefix(key, sorted.keys[i - GROUP_ROWS]);
  const bool starts_group = is_long ? key / GROUP_ROWS != previous / GROUP_ROWS : !have_one_prefix(key, previous);
  sorted.counts[i] = names_row(wave, counters, key) ? pack_counts(key != previous, starts_group) : 0;
}

KERNEL(256) number_rows(Wave wave, Batch batch, UniqueRows unique, Counters counters, Sorted sorted) {
  await_previous_kernel();
  const int i = thread_index();
  if (i >= sorted.size) return;
  const i64 key = sorted.keys[i];
  const i64 through = sorted.counts[i];
  const i64 own = through - (i ? sorted.counts[i - 1] : 0);
  const int slot = names_row(wave, counters, key) ? rows_in(through) - 1 : -1;
  unique.slots[sorted.lookups[i]] = slot;
  if (SEQUENCES && rows_in(own)) unique.homes[slot] = batch.span.begin + sorted.lookups[i];
  if (rows_in(own)) unique.digits[slot] = u16(key);
  if (groups_in(own)) unique.groups[groups_in(through) - 1] = group_at(key, slot);
}

KERNEL(SCHEDULE_THREADS)
schedule(Wave wave, Batch batch, UniqueRows unique, Schedule schedule, WorkSizes sizes, Counters counters,
         Sorted sorted) {
  await_previous_kernel();
  const auto before = [&](int slice) -> i64 {
    const int keys = last_where(sorted.size + 1, [&](int count) { return sorted.keys[count - 1] < key_of(slice); });
    return keys ? sorted.counts[keys - 1] : 0;
  };
  const auto counts_of = [&](int slice) { return before(slice + 1) - before(slice); };
  add_up_slices(wave, batch, unique, schedule, sizes, counters, counts_of);
}
