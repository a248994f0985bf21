// Pools bags from a round's rows, and forms the gradient of the per-sample weights from the same.
//
// A block takes a task, which is whole bags of one feature, a window of lookups at a time. A table whose rows lie in
// several rounds is pooled in each, and all but the first add to the output.
#include "common/segments.cuh"
#include "common/tickets.cuh"

// For each thread, while it stages a window. More would not fit the registers.
constexpr int LOADS_AT_ONCE = least(THREAD_ENTRIES, 8);

struct alignas(16) PoolMemory {
  Segments segments;
  int mailbox;
  int unused[3];
  float scales[MAX_ENTRIES + ROWS_IN_FLIGHT];  // only launches that need them have room for them
};

// What the tasks of a round share.
struct Round {
  const Wave& wave;
  const Batch& batch;
  const UniqueRows& unique;
  const float* rows;  // the row buffer
  u32 zero_row;       // of the row buffer, for the lookups that have no row in this round
  Range slots;
  int continued_table;  // one that an earlier round has begun, or -1
};

class Bags {
 public:
  const Task task;
  const Feature feature;

  DEVICE Bags(const Round& round, const Task& task)
      : task(task), feature(round.wave.features[task.feature]), round_(round) {}

  // Whether no earlier round or span has written these bags.
  DEVICE bool is_first_visit() const { return round_.batch.span.begin == 0 && is_first_round(); }

  // Fills the segments with the lookups of `window`: the keys with their bags, and the sources with their rows.
  template <typename VisitEmpty>
  DEVICE void stage(Segments& segments, Range window, VisitEmpty visit_empty) const {
    const int count = window.size();
    const Table& table = round_.wave.tables[task.table];
    NO_UNROLL for (int first = 0; first < count; first += LOADS_AT_ONCE * THREADS) {
      const auto slots = find_slots<LOADS_AT_ONCE>(round_.wave, round_.batch, round_.unique, feature, table,
                                                   window.begin + first + threadIdx.x, THREADS, window.end - 1);
      UNROLL for (int i = 0; i < LOADS_AT_ONCE; ++i) segments.sources[first + own_entry(i)] = source_of(slots.at[i]);
      if (lists_slots()) list_slots(slots, window.begin + first + threadIdx.x, window.end);
    }
    label_with_bags(segments.keys, round_.batch, feature, task.bags, window, visit_empty);
    __syncthreads();
  }

  // Finds the floats from `column` on of a source's row.
  class Rows {
   public:
    DEVICE Rows(const Round& round, const Feature& feature, int column)
        : buffer_(round.rows + feature.first_column + column),
          cache_(CACHED ? round.wave.caches[feature.table].rows + feature.first_column + column : nullptr) {}

    DEVICE Floats<VECTOR> load(u32 source) const {
      const bool is_cached = CACHED && source & IN_CACHE;
      const u32 row = CACHED ? source & ~IN_CACHE : source;
      return load_constant<VECTOR>(advanced<ROW_FLOATS>(is_cached ? cache_ : buffer_, row));
    }

   private:
    const float *const buffer_, *const cache_;
  };

 private:
  DEVICE bool is_first_round() const { return task.table != round_.continued_table; }

  DEVICE bool lists_slots() const { return !CACHED && round_.unique.cells && round_.unique.slots && is_first_round(); }

  // Those of the lookups at `first`, `first + THREADS`, ..., before `end`.
  template <int N>
  DEVICE void list_slots(const Vector<int, N>& slots, int first, int end) const {
    int* listed = round_.unique.slots + lookup_index(round_.batch, feature, first);
    UNROLL for (int i = 0; i < N; ++i) {
      if (i * THREADS < end - first) store_streaming(listed + i * THREADS, slots.at[i]);
    }
  }

  // The cached rows are pooled in a table's first round.
  DEVICE u32 source_of(int slot) const {
    if (CACHED && slot >= IN_CACHE) return is_first_round() ? slot : round_.zero_row;
    const u32 row = slot - round_.slots.begin;
    return row < u32(round_.slots.size()) ? row : round_.zero_row;
  }

  const Round& round_;
};

// Calls visit(window) for each window of `positions`, and once if there are none.
template <typename Visit>
DEVICE void for_each_window(Range positions, Visit visit) {
  for (int first = positions.begin;; first += MAX_ENTRIES) {
    const Range window = {first, first + least(positions.end - first, MAX_ENTRIES)};
    visit(window);
    if (window.end == positions.end) return;
    __syncthreads();
  }
}

// Calls work(round, bags) for each task of round `index`.
template <typename Work>
DEVICE void for_each_task(const Wave& wave, const Batch& batch, const UniqueRows& unique, const Schedule& schedule,
                          const float* rows, int index, Work work) {
  const Range tasks = schedule.forward_tasks_of(index);
  const int continued_table = schedule.boundaries[index].continued_table;
  const Round round = {wave, batch, unique, rows, u32(schedule.buffer_rows), schedule.slots_of(index), continued_table};
  for_each_ticket(&schedule.totals->tickets, tasks.size(), shared_memory<PoolMemory>().mailbox, [&](int ticket) {
    // The rows that were rebuilt last are the likeliest to be still in L2.
    work(round, Bags(round, schedule.forward_tasks[tasks.end - 1 - ticket]));
  });
}

// Gives each entry the factor with which it enters its bag.
DEVICE void stage_scales(PoolMemory& memory, const Batch& batch, const Bags& bags, Range window) {
  NO_UNROLL for (int first = 0; first < window.size(); first += LOADS_AT_ONCE * THREADS) {
    float weights[LOADS_AT_ONCE];
    UNROLL for (int i = 0; i < LOADS_AT_ONCE; ++i) weights[i] =
        weight_at(batch, least(window.begin + first + own_entry(i), window.end - 1));
    UNROLL for (int i = 0; i < LOADS_AT_ONCE; ++i) {
      const int entry = first + own_entry(i);
      if (entry >= window.size()) continue;
      memory.scales[entry] =
          weights[i] * bag_scale(batch, bags.feature, bags.task.bags.begin + memory.segments.keys[entry]);
    }
  }
}

template <bool SCALED>
DEVICE void pool_window(const Round& round, const Bags& bags, const Output& output, Range window) {
  PoolMemory& memory = shared_memory<PoolMemory>();
  const Feature& feature = bags.feature;
  const int count = window.size();
  const bool overwrites = bags.is_first_visit() && window.begin == bags.task.positions.begin;
  bags.stage(memory.segments, window, [&](int first_bag, u32 empty_bags) {
    for (u32 left = overwrites ? empty_bags : 0; left; left &= left - 1) {
      float* to = output.row(first_bag + __ffs(left) - 1) + feature.output;
      for (int column = lane_id() * VECTOR; column < feature.width; column += WARP * VECTOR)
        store_streaming<VECTOR>(to + column, {});
    }
  });
  memory.segments.close(count);
  if (SCALED) stage_scales(memory, round.batch, bags, window);
  const u32 stride = remembered(output.stride);
  for (int sweep = 0; sweep < feature.width; sweep += TEAM_COLUMNS) {
    __syncthreads();
    const int column = sweep + team_column();
    const Bags::Rows rows(round, feature, column);
    float* const first_bag = output.row(bags.task.bags.begin) + feature.output + column;
    const auto load = [&](int, u32 source) { return rows.load(source); };
    const auto scale = [&](int entry) { return SCALED ? memory.scales[entry] : 1.f; };
    const auto destination = [&](u32 bag) { return advanced(first_bag, bag, stride); };
    if (overwrites) {
      memory.segments.sum<false>(count, column < feature.width, load, scale, destination);
    } else {
      memory.segments.sum<true>(count, column < feature.width, load, scale, destination);
    }
  }
}

template <bool SCALED>
DEVICE void pool_round(const Wave& wave, const Batch& batch, const UniqueRows& unique, const Schedule& schedule,
                       const float* rows, const Output& output, int index) {
  for_each_task(wave, batch, unique, schedule, rows, index, [&](const Round& round, const Bags& bags) {
    for_each_window(bags.task.positions, [&](Range window) { pool_window<SCALED>(round, bags, output, window); });
  });
}

KERNEL(THREADS, BLOCKS)
pool(Wave wave, Batch batch, UniqueRows unique, Schedule schedule, const float* rows, Output output, Range rounds) {
  if (!await_round(schedule, rounds)) return;
  pool_round<false>(wave, batch, unique, schedule, rows, output, rounds.begin);
}

// For weights and means.
KERNEL(THREADS, BLOCKS)
pool_scaled(Wave wave, Batch batch, UniqueRows unique, Schedule schedule, const float* rows, Output output,
            Range rounds) {
  if (!await_round(schedule, rounds)) return;
  pool_round<true>(wave, batch, unique, schedule, rows, output, rounds.begin);
}

// Adds, for each lookup, the dot product of its row and its bag's gradient to `result`. Here a team is within a warp.
KERNEL(THREADS)
weight_gradient(Wave wave, Batch batch, UniqueRows unique, Schedule schedule, const float* rows, Output gradient,
                float* result, Range rounds) {
  if (!await_round(schedule, rounds)) return;
  constexpr int LANES = least(TEAM_LANES, WARP);
  // Lookups that a team works on at once, to cover the latency of L2.
  constexpr int AT_ONCE = 4;
  Segments& segments = shared_memory<PoolMemory>().segments;
  for_each_task(wave, batch, unique, schedule, rows, rounds.begin, [&](const Round& round, const Bags& bags) {
    const Feature& feature = bags.feature;
    for_each_window(bags.task.positions, [&](Range window) {
      bags.stage(segments, window, [](int, u32) {});
      for (int base = 0; base < window.size(); base += AT_ONCE * THREADS / LANES) {
        const int first = base + threadIdx.x / LANES * AT_ONCE;
        const auto has_row = [&](int i) {
          return first + i < window.size() && segments.sources[first + i] != round.zero_row;
        };
        const auto bag_of = [&](int i) { return bags.task.bags.begin + segments.keys[first + i]; };
        float dots[AT_ONCE] = {};
        for (int column = threadIdx.x % LANES * VECTOR; column < feature.width; column += LANES * VECTOR) {
          const Bags::Rows own_rows(round, feature, column);
          Floats<VECTOR> row[AT_ONCE] = {}, bag[AT_ONCE] = {};
          UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            if (!has_row(i)) continue;
            row[i] = own_rows.load(segments.sources[first + i]);
            bag[i] = load_constant<VECTOR>(gradient.row(bag_of(i)) + feature.output + column);
          }
          UNROLL for (int i = 0; i < AT_ONCE; ++i) {
            UNROLL for (int v = 0; v < VECTOR; ++v) dots[i] += row[i].at[v] * bag[i].at[v];
          }
        }
        UNROLL for (int i = 0; i < AT_ONCE; ++i) {
          UNROLL for (int distance = LANES / 2; distance; distance /= 2) dots[i] +=
              __shfl_xor_sync(ALL_LANES, dots[i], distance);
          if (threadIdx.x % LANES || !has_row(i)) continue;
          add_atomically<1>(result + window.begin + first + i, {bag_scale(batch, feature, bag_of(i)) * dots[i]});
        }
      }
    });
  });
}
