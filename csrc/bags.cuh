// Brings a task's bags on chip: the part that pooling and its gradients share.
//
// A block owns a task, a run of bags of one feature, and takes its lookups a window at a time. A team of lanes owns
// an equal run of the window, whatever the bags' lengths, and each lane VECTOR neighbouring columns. Shared memory
// holds the bags' offsets; each lookup's row, weight and bag; and the output buffer, with a line per bag.
#pragma once

#include "cache.cuh"
#include "phase.cuh"
#include "shape.cuh"

constexpr int TEAM_LANES = THREADS / TEAMS;
// The columns that a team covers at once; wider features take several sweeps.
constexpr int TEAM_COLUMNS = TEAM_LANES * VECTOR;
constexpr int LOOKUPS_PER_THREAD = WINDOW / THREADS;
// Marks a row as a slot of the cache. Neither that nor the row buffer has as many.
constexpr int IN_CACHE = 1 << 30;

__device__ __forceinline__ int team_id() { return thread_id() / TEAM_LANES; }

__device__ __forceinline__ int team_column() { return thread_id() % TEAM_LANES * VECTOR; }

// The place in the window of this thread's i-th lookup.
__device__ __forceinline__ int own_lookup(int i) { return i * THREADS + thread_id(); }

// The length of each team's run: a whole number of batches.
template <int BATCH>
__device__ __forceinline__ int run_length(int size) {
  static_assert(WINDOW % (TEAMS * BATCH) == 0, "a run stays inside the window");
  return round_up(ceil_div(most(size, 1), TEAMS), BATCH);
}

struct Task {
  Feature feature;
  int first_bag, bags;
  int first_slot;    // of the round
  bool first_round;  // of the feature's table, which also pools the cached rows
  bool first_visit;  // whether no earlier round or launch has written these bags

  __device__ __forceinline__ float* pooled(const Call& call, int bag) const {
    return call.pooled + (first_bag + bag) * call.pooled_stride + feature.output;
  }
};

struct Window {
  int first, size;
};

struct alignas(16) Bags {
  // The bag of the places beyond a window's end.
  static constexpr int NO_BAG = TASK_BAGS;

  int row[WINDOW];  // in the row buffer or the cache; -1 for a bad id, and for a row of another round
  float weight[WINDOW];
  u16 bag[WINDOW];
  float output_buffer[(TASK_BAGS + 1 + TEAMS) * TEAM_COLUMNS];  // a line per bag, for NO_BAG, and per team
  u64 overlaps;                                                 // a byte for each warp
  int start[TASK_BAGS + 1];

  __device__ __forceinline__ float* line(int index) { return output_buffer + index * TEAM_COLUMNS + team_column(); }

  // The factor of the mean.
  __device__ __forceinline__ float scale(const Task& task, int index) const {
    return task.feature.mean ? 1.f / most(start[index + 1] - start[index], 1) : 1.f;
  }

  // Where a bag starts in the window.
  __device__ __forceinline__ int offset(int index, const Window& window) const {
    return clamped(start[index] - window.first, 0, window.size);
  }

  // Calls visit(window) for each window, and once for a task without lookups.
  template <typename Visit>
  __device__ __forceinline__ void for_each_window(const Call& call, const Task& task, Visit visit) {
    const Table table = call.tables[task.feature.table];
    static_assert(TASK_BAGS <= THREADS && WARPS == sizeof(overlaps), "a thread has one bag, and a warp one flag");
    const int own = least<int>(thread_id(), task.bags - 1);
    const int from = bag_start(call, task.feature, task.first_bag + own);
    const int to = bag_start(call, task.feature, task.first_bag + own + 1);
    if (thread_id() == 0) start[0] = from;
    if (int(thread_id()) == own) start[own + 1] = to;
    // Bags that overlap would read lines that nothing wrote, so such a task is taken to be empty.
    // With __syncthreads_or in place of the flags, the forward kernel spills registers.
    const bool falls = __ballot_sync(ALL_LANES, from > to);
    if (lane_id() == 0) reinterpret_cast<char*>(&overlaps)[warp_id()] = falls;
    __syncthreads();
    const int end = overlaps ? 0 : least(start[task.bags], call.end_lookup);
    for (int first = most(start[0], call.first_lookup);; first += WINDOW) {
      const Window window = {first, clamped(end - first, 0, WINDOW)};
      if (window.size) stage(call, task, table, window);
      __syncthreads();
      visit(window);
      if (first + WINDOW >= end) return;
      __syncthreads();
    }
  }

 private:
  __device__ __forceinline__ void stage(const Call& call, const Task& task, const Table& table, const Window& window) {
    const Feature& feature = task.feature;
    const int last = window.first + window.size - 1;
    const auto position = [&](int i) { return least(window.first + own_lookup(i), last); };
    int slots[LOOKUPS_PER_THREAD];
    Vector<int, LOOKUPS_PER_THREAD> cached;
    i64 ids[LOOKUPS_PER_THREAD];
    if (call.cells) {
      load_ids(call, feature, window.first + thread_id(), THREADS, last, ids);
      label_bags(task, window);
      if (CACHED) cached = take_cached(call, feature, ids);
      const auto rows = rows_of(feature, ids);
      Cell cells[LOOKUPS_PER_THREAD];
      u32 masks[LOOKUPS_PER_THREAD];
#pragma unroll
      for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) {
        const bool valid = rows.at[i] >= 0;
        const Bit bit = bit_of(table, valid ? u32(rows.at[i]) : 0);
        cells[i] = call.cells[bit.cell];
        masks[i] = valid ? bit.mask : 0;
      }
#pragma unroll
      for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) {
        slots[i] = cells[i].bits & masks[i] ? cells[i].first_slot + __popc(cells[i].bits & (masks[i] - 1)) : -1;
      }
    } else {
#pragma unroll
      for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) slots[i] = call.slots[key_index(call, feature, position(i))];
      label_bags(task, window);
      if (CACHED) {
        load_ids(call, feature, window.first + thread_id(), THREADS, last, ids);
        cached = cached_slots(call, feature, ids);
      }
    }
    if (call.weights) {
#pragma unroll
      for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) copy_async<1>(weight + own_lookup(i), call.weights + position(i));
      await_copies();
    }
#pragma unroll
    for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) {
      const bool inside = own_lookup(i) < window.size;
      const int own = slots[i] - task.first_slot;
      row[own_lookup(i)] = inside && u32(own) < u32(call.round_rows) ? own : -1;
      if (CACHED && inside && task.first_round && cached.at[i] >= 0) row[own_lookup(i)] = IN_CACHE | cached.at[i];
      if (!inside) bag[own_lookup(i)] = NO_BAG;
    }
  }

  __device__ __forceinline__ void label_bags(const Task& task, const Window& window) {
    const int lane = thread_id() % TEAM_LANES;
    for (int index = team_id(); index < task.bags; index += TEAMS) {
      const int end = offset(index + 1, window);
      for (int i = offset(index, window) + lane; i < end; i += TEAM_LANES) bag[i] = index;
    }
  }
};

// The last feature of `round` whose first task is not after `task`. A warp tries 32 features at a time.
__device__ __forceinline__ int feature_of_task(const Call& call, const Round& round, int task) {
  int low = round.first_feature;
  for (int span = round.end_feature - low; span > 1;) {
    span = ceil_div(span, WARP);
    const int tried = low + lane_id() * span;
    low += span * (__popc(__ballot_sync(ALL_LANES, tried < round.end_feature && call.tasks[tried].first <= task)) - 1);
  }
  return low;
}

// The phase in which each task of `round` goes to work(task). With `all`, every task of the wave does.
template <typename Work>
__device__ __forceinline__ void run_task_phase(const Call& call, int round, Phases& phases, bool last, Work work,
                                               bool all = false) {
  const Round range = all ? Round{0, 0, call.num_features} : call.rounds[round];
  const int first_task = call.tasks[range.first_feature].first;
  phases.run_by_block(call.tasks[range.end_feature].first - first_task, last, [&](int ticket) {
    const int feature = feature_of_task(call, range, first_task + ticket);
    const Tasks tasks = call.tasks[feature];
    Task task;
    task.feature = call.features[feature];
    task.first_bag = (first_task + ticket - tasks.first) * tasks.bags_each;
    task.bags = least(tasks.bags_each, call.batch_size - task.first_bag);
    task.first_slot = round * call.round_rows;
    task.first_round = tasks.first_slot >= task.first_slot;
    task.first_visit = call.first_lookup == 0 && task.first_round;
    work(task);
  });
}
