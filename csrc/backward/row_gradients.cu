// Sums the gradient dE of each unique row of a round into the row buffer.
//
// A row's gradient is the sum of its bags' gradients, so the lookups are first sorted by slot, in two counting sorts
// through shared memory. A bucket is a run of slots.
//   1. A block takes a task, sorts its lookups by bucket, and writes them out as entries.
//   2. A block takes a bucket, collects its entries from all tasks, sorts them by slot, and sums what they name.
// A bucket's rows are thus written once, with no clearing and no atomics. Only a bucket with more entries than a window
// is cleared, and shared among blocks that add to it. If the entries of all tasks do not fit their buffer, both steps
// are repeated for each stretch of tasks that does, and the later stretches add.
#include "backward/entry_sort.cuh"
#include "common/tickets.cuh"

// An entry in global memory has its slot within the bucket above its bag within the task.
constexpr int BAG_BITS = 16;
// Independent loads per thread, to cover the latency of device memory.
constexpr int ENTRIES_IN_FLIGHT = least(THREAD_ENTRIES, 8);

// The mean bucket is to fill this part of a window, so that few outgrow it.
constexpr float WINDOW_FILL = 0.7f;
// A small round has smaller buckets, to give each block this many.
constexpr int BUCKETS_PER_BLOCK = 3;

// A stretch's work counters. They start as zeros, and the kernel leaves them so.
struct alignas(16) Stretch {
  u32 task_tickets, window_tickets;
  int tasks_done, windows_done;
  int later_windows;
  u32 finished_blocks;  // only the first stretch counts them
  int unused[2];
};

// A window other than the first of a bucket.
struct alignas(8) LaterWindow {
  int bucket, index;
};

// What the entries of one task share.
struct alignas(8) TaskSource {
  u32 first_source;  // of its first bag, in vectors
  Columns columns;
};

// ops/cuda/structs.py mirrors it. The arrays by task have room for one stretch.
struct Buckets {
  Stretch* stretches;
  int* totals;  // the entries so far of each bucket. They start as zeros, and the kernel leaves them so.
  LaterWindow* later_windows;
  TaskSource* sources;  // by task
  u16* starts;          // by task: where each key's entries start, and where the last one's end
  u32* entries;         // by task: MAX_ENTRIES
  float* scales;        // for each entry, if SCALED
  int keys;             // the most that step 1 uses
  int min_slots;        // of a bucket
  int window;           // the most entries that a block sums at once; at most MAX_ENTRIES
  int stretch_tasks;
};

struct SumMemory {
  EntrySort entries;
  int mailbox;
};
static_assert(sizeof(SumMemory) <= SUM_SHARED_BYTES, "ops/cuda/tiling.py must give enough");

// A bucket's key in step 1. A task is of one table, and no table has more buckets in a round than there are keys.
DEVICE u32 key_of(u32 bucket) { return bucket % MAX_KEYS; }

// The slots of each bucket in a round of `rows`. The more often the batch uses a row, the fewer they are.
DEVICE Divisor choose_bucket_size(const Totals& totals, const Buckets& buckets, int rows) {
  const int to_fill_window = WINDOW_FILL * buckets.window * totals.rows / totals.lookups;
  const int to_keep_busy = rows / (BUCKETS_PER_BLOCK * gridDim.x);
  // A table may start and end within a bucket.
  const int for_keys = ceil_div(least(totals.most_table_rows, rows), MAX_KEYS - 2);
  const u32 slots = clamped(least(to_fill_window, to_keep_busy), most(buckets.min_slots, for_keys), MAX_KEYS);
  return {slots, ~0u / slots};
}

// One stretch of one round.
struct Summation {
  const Wave& wave;
  const Batch& batch;
  const UniqueRows& unique;
  const Schedule& schedule;
  const Buckets& buckets;
  const Output& gradient;
  float* rows;
  Range slots, tasks;
  Divisor bucket_size;
  Stretch& counters;
  bool is_first_stretch;

  // Counted from the round's first slot.
  DEVICE Range slots_of(int bucket) const {
    const int first = bucket * bucket_size.value;
    return {first, least<int>(first + bucket_size.value, slots.size())};
  }

  DEVICE int bucket_at(int slot) const {
    return divide(clamped(slot - slots.begin, 0, slots.size() - 1), bucket_size).quotient;
  }

  DEVICE u16* starts_of(int task) const { return buckets.starts + i64(task - tasks.begin) * (buckets.keys + 1); }

  // Clears the rows from `first` on that the bits of `mask` name. For a whole warp.
  DEVICE void clear_rows(int first, u32 mask) const {
    for (; mask; mask &= mask - 1) clear_floats(i64(first + __ffs(mask) - 1) * ROW_FLOATS, ROW_FLOATS);
  }

  // For a whole warp.
  DEVICE void clear_floats(i64 first, int count) const {
    for (int i = 4 * lane_id(); i < count; i += 4 * WARP) floats<4>(rows + first + i) = {};
  }
};

// Adds a task's `count` entries to those of `bucket`. Whoever takes the total past the end of a window lists the next
// one. Returns whether that was the second.
DEVICE bool add_to_bucket(const Summation& summation, int bucket, int count) {
  const Buckets& buckets = summation.buckets;
  const int before = atomicAdd(buckets.totals + bucket, count);
  const int first = most(ceil_div(before, buckets.window), 1), end = ceil_div(before + count, buckets.window);
  for (int index = first; index < end; ++index)
    buckets.later_windows[atomicAdd(&summation.counters.later_windows, 1)] = {bucket, index};
  return first == 1 && end > 1;
}

// Writes where each bucket's entries start within a task, for the buckets in which its table has or could have slots.
DEVICE void publish_starts(const Summation& summation, const u32* starts, int task, int table) {
  const TableStart* tables = summation.schedule.table_starts;
  const int first = summation.bucket_at(tables[table].slot), end = summation.bucket_at(tables[table + 1].slot) + 1;
  for (int base = first + warp_id() * WARP; base < end; base += THREADS) {
    const int bucket = base + lane_id();
    const u32 key = key_of(bucket);
    int count = 0;
    if (bucket < end) {
      summation.starts_of(task)[key] = starts[key];
      if (bucket + 1 == end || key + 1 == MAX_KEYS) summation.starts_of(task)[key + 1] = starts[key + 1];
      count = starts[key + 1] - starts[key];
    }
    const bool outgrew_window = count && add_to_bucket(summation, bucket, count);
    for (u32 left = __ballot_sync(ALL_LANES, outgrew_window && summation.is_first_stretch); left; left &= left - 1) {
      const Range own = summation.slots_of(base + __ffs(left) - 1);
      summation.clear_floats(i64(own.begin) * ROW_FLOATS, own.size() * ROW_FLOATS);
    }
  }
}

// Gives the sort an entry for each lookup of a task, with its bucket's key.
DEVICE void add_lookups(const Summation& summation, const Task& task, const Feature& feature, EntrySort& entries) {
  const Table& table = summation.wave.tables[task.table];
  // Each entry's bag is read before its rank takes the place.
  u16* bags = entries.ranks;
  entries.clear();
  if (!SEQUENCES) label_with_bags(bags, summation.batch, feature, task.bags, task.positions, [](int, u32) {});
  __syncthreads();
  NO_UNROLL for (int first = 0; first < task.positions.size(); first += ENTRIES_IN_FLIGHT * THREADS) {
    const auto slots =
        find_slots<ENTRIES_IN_FLIGHT>(summation.wave, summation.batch, summation.unique, feature, table,
                                      task.positions.begin + first + threadIdx.x, THREADS, task.positions.end - 1);
    UNROLL for (int i = 0; i < ENTRIES_IN_FLIGHT; ++i) {
      const int entry = first + own_entry(i);
      const u32 row = slots.at[i] - summation.slots.begin;
      const bool counts = entry < task.positions.size() && row < u32(summation.slots.size());
      const u32 bag = SEQUENCES ? entry : bags[entry];
      const auto [bucket, row_in_bucket] = divide(row, summation.bucket_size);
      entries.add(entry, counts ? key_of(bucket) : NO_KEY, row_in_bucket << BAG_BITS | bag);
      if (SCALED && counts)
        entries.scales[entry] =
            lookup_scale(summation.batch, feature, task.bags.begin + bag, task.positions.begin + entry);
    }
  }
}

// Step 1.
DEVICE void sort_task(const Summation& summation, int index) {
  EntrySort& entries = shared_memory<SumMemory>().entries;
  const Buckets& buckets = summation.buckets;
  const Task task = summation.schedule.backward_tasks[index];
  const Feature feature = summation.wave.features[task.feature];
  const int own = index - summation.tasks.begin;
  if (threadIdx.x == 0) {
    // A sequence's gradient has whole rows.
    const int output = SEQUENCES ? 0 : feature.output;
    const u32 first_source = (task.bags.begin * summation.gradient.stride + output) / VECTOR;
    buckets.sources[own] = {first_source, {u16(feature.first_column), u16(feature.first_column + feature.width)}};
  }
  add_lookups(summation, task, feature, entries);
  entries.sort(task.positions.size());
  __syncthreads();

  const i64 first_entry = i64(own) * MAX_ENTRIES;
  for (u32 i = 4 * threadIdx.x; i < entries.size(); i += 4 * THREADS) {
    *reinterpret_cast<Words*>(buckets.entries + first_entry + i) = load_vector<4>(entries.segments.sources + i);
    if (SCALED) floats<4>(buckets.scales + first_entry + i) = floats<4>(entries.scales + i);
  }
  publish_starts(summation, entries.starts, index, task.table);
}

// The tasks of the stretch that may have entries in `bucket`: those of the tables that have its slots.
DEVICE Range tasks_of_bucket(const Summation& summation, int bucket) {
  const TableStart* tables = summation.schedule.table_starts;
  const auto table_at = [&](int row) {
    return warp_last_where(summation.wave.num_tables,
                           [&](int i) { return tables[i].slot <= summation.slots.begin + row; });
  };
  const Range rows = summation.slots_of(bucket);
  return {most(tables[table_at(rows.begin)].backward_task, summation.tasks.begin),
          least(tables[table_at(rows.end - 1) + 1].backward_task, summation.tasks.end)};
}

// Finds the entries of one window of a bucket, and returns how many the whole bucket has. After a barrier, the window's
// entry n is at Buckets::entries[shifts[n] + n - MAX_ENTRIES].
DEVICE int locate_entries(const Summation& summation, u32* shifts, int bucket, Range window) {
  const Range tasks = tasks_of_bucket(summation, bucket);
  reinterpret_cast<Vector<u32, THREAD_ENTRIES>*>(shifts)[threadIdx.x] = {};
  int total = 0;
  for (int first = tasks.begin; first < tasks.end; first += THREADS) {
    const int task = first + threadIdx.x;
    const u16* starts = summation.starts_of(task) + key_of(bucket);
    const Range in_task = task < tasks.end ? Range{starts[0], starts[1]} : Range{};
    const int before = block_exclusive_sum(in_task.size(), total);
    const Range own = within({before, before + in_task.size()}, window);
    // The shifts rise from task to task, so the largest one so far is an entry's own.
    const u32 first_entry = (task - summation.tasks.begin) * MAX_ENTRIES + in_task.begin;
    if (own.size() > 0) shifts[own.begin] = first_entry + MAX_ENTRIES - (before - window.begin);
  }
  __syncthreads();
  spread_maximum<THREAD_ENTRIES>(shifts);
  return total;
}

// Gives the sort the `count` entries that locate_entries has found, with their slots as keys.
DEVICE void add_entries(const Summation& summation, int count, EntrySort& entries) {
  const Buckets& buckets = summation.buckets;
  const u32 stride = summation.gradient.stride / VECTOR;
  NO_UNROLL for (int first = 0; first < count; first += ENTRIES_IN_FLIGHT * THREADS) {
    u32 loaded[ENTRIES_IN_FLIGHT] = {};
    TaskSource tasks[ENTRIES_IN_FLIGHT] = {};
    float scales[ENTRIES_IN_FLIGHT] = {};
    UNROLL for (int i = 0; i < ENTRIES_IN_FLIGHT; ++i) {
      const int entry = first + own_entry(i);
      if (entry >= count) continue;
      const u32 index = entries.segments.sources[entry] + entry - MAX_ENTRIES;
      loaded[i] = buckets.entries[index];
      tasks[i] = buckets.sources[index / MAX_ENTRIES];
      if (SCALED) scales[i] = buckets.scales[index];
    }
    UNROLL for (int i = 0; i < ENTRIES_IN_FLIGHT; ++i) {
      const int entry = first + own_entry(i);
      if (entry >= count) continue;
      entries.add(entry, loaded[i] >> BAG_BITS, tasks[i].first_source + u16(loaded[i]) * stride);
      if (SCALED) entries.scales[entry] = scales[i];
      if (PARTIAL) entries.columns[entry] = tasks[i].columns;
    }
  }
}

// Step 2.
DEVICE void sum_window(const Summation& summation, int bucket, int index) {
  EntrySort& entries = shared_memory<SumMemory>().entries;
  const int capacity = summation.buckets.window;
  const Range window = {index * capacity, (index + 1) * capacity};
  const int total = locate_entries(summation, entries.segments.sources, bucket, window);
  const int count = least(total - window.begin, capacity);
  if (index == 0 && threadIdx.x == 0) summation.buckets.totals[bucket] = 0;
  entries.clear();
  __syncthreads();
  add_entries(summation, count, entries);
  entries.sort(count);
  entries.segments.close(count);

  const Range rows = summation.slots_of(bucket);
  const bool overwrites = summation.is_first_stretch && total <= capacity;
  // A row without entries has them in a later stretch.
  for (int first = warp_id() * WARP; overwrites && first < rows.size(); first += THREADS) {
    const int key = first + lane_id();
    const bool is_absent = key < rows.size() && entries.starts[key] == entries.starts[key + 1];
    summation.clear_rows(rows.begin + first, __ballot_sync(ALL_LANES, is_absent));
  }
  for (int sweep = 0; sweep < ROW_FLOATS; sweep += TEAM_COLUMNS) {
    __syncthreads();
    const int column = sweep + team_column();
    const float* const from = summation.gradient.values + column;
    float* const first_row = summation.rows + i64(rows.begin) * ROW_FLOATS + column;
    const auto load = [&](int entry, u32 source) {
      if (!PARTIAL) return load_constant<VECTOR>(advanced<VECTOR>(from, source));
      const Columns own = entry < count ? entries.columns[entry] : Columns{};
      if (column < own.first || column >= own.end) return Floats<VECTOR>{};
      return load_constant<VECTOR>(advanced<VECTOR>(from - own.first, source));
    };
    const auto scale = [&](int entry) { return SCALED ? entries.scales[entry] : 1.f; };
    const auto destination = [&](u32 key) { return advanced<ROW_FLOATS>(first_row, key); };
    if (overwrites) {
      entries.segments.sum<false>(count, column < ROW_FLOATS, load, scale, destination);
    } else {
      entries.segments.sum<true>(count, column < ROW_FLOATS, load, scale, destination);
    }
  }
}

DEVICE void sum_stretch(const Summation& summation, bool is_last) {
  int& mailbox = shared_memory<SumMemory>().mailbox;
  Stretch& counters = summation.counters;
  const Range tasks = summation.tasks;
  const auto sort = [&](int ticket) { sort_task(summation, tasks.begin + ticket); };
  await_tickets(&counters.tasks_done, for_each_ticket(&counters.task_tickets, tasks.size(), mailbox, sort),
                tasks.size());

  // The later windows are mostly full, so they go first.
  const int later = *static_cast<volatile int*>(&counters.later_windows);
  const int windows = later + summation.bucket_at(summation.slots.end) + 1;
  const int taken = for_each_ticket(&counters.window_tickets, windows, mailbox, [&](int ticket) {
    const LaterWindow own =
        ticket < later ? summation.buckets.later_windows[ticket] : LaterWindow{windows - 1 - ticket, 0};
    sum_window(summation, own.bucket, own.index);
  });
  if (!is_last) await_tickets(&counters.windows_done, taken, windows);
}

KERNEL(THREADS, BLOCKS)
sum_row_gradients(Wave wave, Batch batch, UniqueRows unique, Schedule schedule, Buckets buckets, Output gradient,
                  float* rows, Range rounds) {
  if (!await_round(schedule, rounds) || !schedule.totals->rows) return;
  const int round = rounds.begin;
  const Range tasks = schedule.backward_tasks_of(round);
  const int stretches = ceil_div(tasks.size(), buckets.stretch_tasks);
  const Range slots = schedule.slots_of(round);
  const Divisor bucket_size = choose_bucket_size(*schedule.totals, buckets, slots.size());
  for (int i = 0; i < stretches; ++i) {
    const int first = tasks.begin + i * buckets.stretch_tasks;
    const Range own = {first, least(first + buckets.stretch_tasks, tasks.end)};
    sum_stretch(
        {wave, batch, unique, schedule, buckets, gradient, rows, slots, own, bucket_size, buckets.stretches[i], i == 0},
        i + 1 == stretches);
  }
  const bool is_last_block =
      threadIdx.x == 0 && atomicInc(&buckets.stretches->finished_blocks, gridDim.x - 1) == gridDim.x - 1;
  for (int i = 0; is_last_block && i < stretches; ++i) buckets.stretches[i] = {};
}
