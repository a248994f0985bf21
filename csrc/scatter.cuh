// Sums the gradient of each unique row, dE, into the row buffer.
//
// A block copies its task's output gradients to the output buffer. A counting sort by a hash of the row then brings
// each window's lookups of one row together. Every team sums its run on chip, and issues one vectorized atomic when
// the row changes. So a hot id costs about one atomic per run, and is still shared among the teams.
#pragma once

#include "bags.cuh"
#include "homes.cuh"
#include "scan.cuh"

struct ScatterGradients {
  static_assert((WINDOW & (WINDOW - 1)) == 0, "the hash is a mask");
  // Lookups whose reads from shared memory are in flight together.
  static constexpr int BATCH = 8;

  Bags bags;
  int buckets[WINDOW];  // by hash of the row: first how many lookups have it, then where they start

  // Before `run`, if that is to leave out the rows that have only one lookup.
  __device__ __forceinline__ void find_homes(const Call& call, const Task& task) {
    bags.for_each_window(call, task, [&](const Window& window) {
      if (!window.size) return;
      int rows[LOOKUPS_PER_THREAD];
      u32 places[LOOKUPS_PER_THREAD];
#pragma unroll
      for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) {
        rows[i] = bags.row[own_lookup(i)];
        places[i] = (task.pooled(call, bags.bag[own_lookup(i)]) - call.pooled) / 4;
      }
      claim_homes(call, rows, places);
    });
  }

  __device__ __forceinline__ void run(const Call& call, const Task& task, bool has_homes) {
    const bool one_sweep = task.feature.width <= TEAM_COLUMNS;
    if (one_sweep) request_gradients(call, task, team_column());
    bags.for_each_window(call, task, [&](const Window& window) {
      if (!window.size) return await_copies();
      const int size = sort_by_row(call, task, has_homes);
      for (int sweep = 0; sweep < task.feature.width; sweep += TEAM_COLUMNS) {
        const int column = sweep + team_column();
        if (sweep) __syncthreads();
        if (!one_sweep) request_gradients(call, task, column);
        await_copies();
        __syncthreads();
        if (column < task.feature.width) flush(call.rows + task.feature.first_column + column, size);
      }
    });
  }

 private:
  __device__ __forceinline__ void request_gradients(const Call& call, const Task& task, int column) {
    if (column >= task.feature.width) return;
    for (int bag = team_id(); bag < task.bags; bag += TEAMS)
      copy_async<VECTOR>(bags.line(bag), task.pooled(call, bag) + column);
  }

  __device__ __forceinline__ static int hash(int row) { return (u32(row) * 0x9e3779b1u) >> 16 & (WINDOW - 1); }

  // Drops the lookups without a buffered row and returns how many are left. Their weights then include the mean.
  __device__ __forceinline__ int sort_by_row(const Call& call, const Task& task, bool has_homes) {
    auto& own_buckets = reinterpret_cast<Vector<int, LOOKUPS_PER_THREAD>*>(buckets)[thread_id()];
    own_buckets = {};
    __syncthreads();
    int rows[LOOKUPS_PER_THREAD], bag_of[LOOKUPS_PER_THREAD], ranks[LOOKUPS_PER_THREAD];
    float weights[LOOKUPS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) {
      rows[i] = bags.row[own_lookup(i)];
      bag_of[i] = bags.bag[own_lookup(i)];
      weights[i] = call.weights ? bags.weight[own_lookup(i)] : 1.f;
    }
    if (has_homes) {
#pragma unroll
      for (int& row : rows) row = is_buffered(call.homes[most(row, 0)]) ? row : -1;
    }
#pragma unroll
    for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) {
      ranks[i] = rows[i] >= 0 ? atomicAdd(buckets + hash(rows[i]), 1) : 0;
    }
    __syncthreads();
    auto counts = own_buckets;
    int sum = 0, size = 0;
#pragma unroll
    for (int count : counts.at) sum += count;
    sum = block_exclusive_sum(sum, size);
#pragma unroll
    for (int& count : counts.at) {
      sum += count;
      count = sum - count;
    }
    own_buckets = counts;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) {
      if (own_lookup(i) >= size) bags.row[own_lookup(i)] = -1;
      if (rows[i] < 0) continue;
      const int to = buckets[hash(rows[i])] + ranks[i];
      bags.row[to] = rows[i];
      bags.bag[to] = bag_of[i];
      bags.weight[to] = weights[i] * bags.scale(task, bag_of[i]);
    }
    return size;
  }

  __device__ __forceinline__ void flush(float* rows, int size) {
    const int run = run_length<BATCH>(size), begin = team_id() * run, end = least(begin + run, size);
    Floats<VECTOR> sum = {};
    int current = -1;
    const float* lines = bags.line(0);
    for (int base = begin; base < end; base += BATCH) {
      const auto row = load_vector<BATCH>(bags.row + base);
      const auto weight = load_vector<BATCH>(bags.weight + base);
      const auto bag = load_vector<BATCH>(bags.bag + base);
      Floats<VECTOR> sums[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        sums[i] = row.at[i] != (i ? row.at[i - 1] : current) ? Floats<VECTOR>{} : i ? sums[i - 1] : sum;
        add_scaled(sums[i], weight.at[i], floats<VECTOR>(lines + bag.at[i] * TEAM_COLUMNS));
      }
      const int following = base + BATCH < end ? bags.row[base + BATCH] : -1;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const bool ends = row.at[i] != (i + 1 < BATCH ? row.at[i + 1] : following);
        if (ends && row.at[i] >= 0) add_atomically(rows + i64(row.at[i]) * ROW_STRIDE, sums[i]);
      }
      sum = sums[BATCH - 1];
      current = row.at[BATCH - 1];
    }
  }
};
