// Brings a task's bags on chip: the part that pooling and its gradients share.
//
// A block owns a task, a run of bags of one feature, and takes its lookups a window at a time. A team of lanes owns
// a bag or a lookup, and each lane VECTOR neighbouring columns. Shared memory holds the bags' offsets and, for each
// lookup of the window, its row in the row buffer and its weight.
#pragma once

#include "phase.cuh"
#include "shape.cuh"

constexpr int TEAM_LANES = THREADS / TEAMS;
constexpr int LOOKUPS_PER_THREAD = WINDOW / THREADS;

__device__ __forceinline__ int team_id() { return threadIdx.x / TEAM_LANES; }

__device__ __forceinline__ int first_team_column() { return threadIdx.x % TEAM_LANES * VECTOR; }

constexpr int TEAM_COLUMNS = TEAM_LANES * VECTOR;

struct Task {
  Feature feature;
  int first_bag, bags;
  int first_slot;  // of the round
  bool first_visit;  // whether no earlier round or launch has written these bags

  __device__ __forceinline__ float* pooled(const Call& call, int bag) const {
    return call.pooled + (first_bag + bag) * call.pooled_stride + feature.output;
  }
};

struct alignas(16) Bags {
  int row[WINDOW];  // -1 for a bad id, and for a row of another round
  float weight[WINDOW];
  int start[TASK_BAGS + 1];

  // The factor of the mean.
  __device__ __forceinline__ float scale(const Task& task, int bag) const {
    return task.feature.mean ? 1.f / most(start[bag + 1] - start[bag], 1) : 1.f;
  }

  // Calls visit(window's first position, its size) for each window, and once for a task without lookups.
  template <typename Visit>
  __device__ __forceinline__ void for_each_window(const Call& call, const Task& task, Visit visit) {
    int first = most(bag_start(call, task.feature, task.first_bag), call.first_lookup);
    const int end = least(bag_start(call, task.feature, task.first_bag + task.bags), call.end_lookup);
    for (int bag = threadIdx.x; bag <= task.bags; bag += THREADS) {
      start[bag] = bag_start(call, task.feature, task.first_bag + bag);
    }
    for (;; first += WINDOW) {
      const int size = clamped(end - first, 0, WINDOW);
      find_rows(call, task, first, size);
      __syncthreads();
      visit(first, size);
      if (first + WINDOW >= end) return;
      __syncthreads();
    }
  }

  // The part of a bag that lies in the window, counted from the window's start.
  __device__ __forceinline__ int offset(int bag, int first, int size) const { return clamped(start[bag] - first, 0, size); }

 private:
  __device__ __forceinline__ void find_rows(const Call& call, const Task& task, int first, int size) {
    int slots[LOOKUPS_PER_THREAD];
    const auto index = [](int i) { return i * THREADS + int(threadIdx.x); };
    if (call.cells) {
      const Table table = call.tables[task.feature.table];
      i64 ids[LOOKUPS_PER_THREAD];
#pragma unroll
      for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) ids[i] = index(i) < size ? id_at(call, first + index(i)) : -1;
      Cell cells[LOOKUPS_PER_THREAD];
      u32 masks[LOOKUPS_PER_THREAD];
#pragma unroll
      for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) {
        const Bit bit = bit_of(table, u32(task.feature.first_row + ids[i]));
        cells[i] = is_valid(task.feature, ids[i]) ? call.cells[bit.cell] : Cell{0, -1};
        masks[i] = bit.mask;
      }
#pragma unroll
      for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) slots[i] = cells[i].first_slot + __popc(cells[i].bits & (masks[i] - 1));
    } else {
#pragma unroll
      for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) {
        slots[i] = index(i) < size ? call.slots[key_index(call, task.feature, first + index(i))] : -1;
      }
    }
#pragma unroll
    for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) {
      const int own = slots[i] - task.first_slot;
      row[index(i)] = own >= 0 && own < call.round_rows ? own : -1;
      if (call.weights && index(i) < size) weight[index(i)] = __ldg(call.weights + first + index(i));
    }
  }
};

// The phase in which each task of `round` goes to work(task).
template <typename Work>
__device__ __forceinline__ void run_tasks(const Call& call, int round, Phases& phases, bool last, Work work) {
  const Round range = call.rounds[round];
  const int first_task = call.tasks[range.first_feature].first;
  phases.run(call.tasks[range.end_feature].first - first_task, last, [&](int ticket) {
    int low = range.first_feature, high = range.end_feature;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (call.tasks[middle].first <= first_task + ticket ? low : high) = middle;
    }
    const Tasks tasks = call.tasks[low];
    Task task;
    task.feature = call.features[low];
    task.first_bag = (first_task + ticket - tasks.first) * tasks.bags_each;
    task.bags = least(tasks.bags_each, call.batch_size - task.first_bag);
    task.first_slot = round * call.round_rows;
    const int table_start = call.counts[call.tables[task.feature.table].first_slice].rows;
    task.first_visit = call.first_lookup == 0 && table_start >= task.first_slot;
    work(task);
  });
}
