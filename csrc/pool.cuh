// Pools bags by gathering from the row buffer and the cache, and forms the gradient of the per-sample weights in the
// same way.
//
// Each team sums its run of lookups into the output buffer: the part up to the first change of bag into the team's
// own line, and each later part into its bag's line. A bag's parts are then added in order, so the output does not
// depend on timing.
#pragma once

#include "bags.cuh"

// Independent row loads per lane, to cover the latency of L2.
constexpr int ROWS_IN_FLIGHT = 16;

template <bool WEIGHTED>
__device__ __forceinline__ void sum_run(Bags& bags, const float* rows, const float* cache, int begin, int end) {
  if (begin >= end) return;
  Floats<VECTOR> sum = {};
  float* const lines = bags.line(0);
  float* line = bags.line(Bags::NO_BAG + 1 + team_id());
  int bag = bags.bag[begin];
  for (int base = begin; base < end; base += ROWS_IN_FLIGHT) {
    const auto row = load_vector<ROWS_IN_FLIGHT>(bags.row + base);
    Floats<VECTOR> loaded[ROWS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
      const float* from = CACHED && row.at[i] >= IN_CACHE ? cache : rows;
      const int slot = CACHED ? row.at[i] & ~IN_CACHE : row.at[i];
      loaded[i] = row.at[i] >= 0 ? floats<VECTOR>(from + i64(slot) * ROW_STRIDE) : Floats<VECTOR>{};
    }
    issue_loads();
    const auto bag_of = load_vector<ROWS_IN_FLIGHT>(bags.bag + base);
#pragma unroll
    for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
      if (bag_of.at[i] != bag) {
        floats<VECTOR>(line) = sum;
        sum = {};
        bag = bag_of.at[i];
        line = lines + bag * TEAM_COLUMNS;
      }
      add_scaled(sum, WEIGHTED ? bags.weight[base + i] : 1.f, loaded[i]);
    }
  }
  floats<VECTOR>(line) = sum;
}

__device__ __forceinline__ void write_bags(const Call& call, const Task& task, Bags& bags, const Window& window,
                                           u32 run, int column, bool overwrite) {
  const float* lines = bags.line(0);
  for (int bag = team_id(); bag < task.bags; bag += TEAMS) {
    const u32 begin = bags.offset(bag, window), end = bags.offset(bag + 1, window);
    if (begin >= end && !overwrite) continue;
    float* to = task.pooled(call, bag) + column;
    Floats<VECTOR> result = overwrite ? Floats<VECTOR>{} : floats<VECTOR>(to);
    const float scale = bags.scale(task, bag);
    u32 team = (begin + run - 1) / run;
    if (begin < end && team * run != begin) add_scaled(result, scale, floats<VECTOR>(lines + bag * TEAM_COLUMNS));
    for (; team * run < end; ++team)
      add_scaled(result, scale, floats<VECTOR>(lines + (Bags::NO_BAG + 1 + team) * TEAM_COLUMNS));
    floats<VECTOR>(to) = result;
  }
}

__device__ __forceinline__ void pool(const Call& call, const Task& task, Bags& bags) {
  bool overwrite = task.first_visit;
  bags.for_each_window(call, task, [&](const Window& window) {
    const int run = run_length<ROWS_IN_FLIGHT>(window.size), begin = team_id() * run,
              end = least(begin + run, window.size);
    for (int sweep = 0; sweep < task.feature.width; sweep += TEAM_COLUMNS) {
      if (sweep) __syncthreads();
      const int column = sweep + team_column();
      const float* rows = call.rows + task.feature.first_column + column;
      const float* cache = CACHED ? call.caches[task.feature.table].rows + task.feature.first_column + column : nullptr;
      if (column < task.feature.width)
        call.weights ? sum_run<true>(bags, rows, cache, begin, end) : sum_run<false>(bags, rows, cache, begin, end);
      __syncthreads();
      if (column < task.feature.width) write_bags(call, task, bags, window, run, column, overwrite);
    }
    overwrite = false;
  });
}

// Adds, for each lookup, the dot product of its row and its bag's gradient to Call::gradient.
__device__ __forceinline__ void differentiate_weights(const Call& call, const Task& task, Bags& bags) {
  // Lookups that a team works on at once, to cover the latency of L2.
  constexpr int BATCH = 4;
  bags.for_each_window(call, task, [&](const Window& window) {
    const int run = run_length<BATCH>(window.size);
    for (int base = team_id() * run; window.size && base < (team_id() + 1) * run; base += BATCH) {
      float dots[BATCH] = {};
      for (int column = team_column(); column < task.feature.width; column += TEAM_COLUMNS) {
        Floats<VECTOR> rows[BATCH] = {}, grads[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          if (bags.row[base + i] < 0) continue;
          rows[i] =
              floats<VECTOR>(call.rows + i64(bags.row[base + i]) * ROW_STRIDE + task.feature.first_column + column);
          grads[i] = load_constant<VECTOR>(task.pooled(call, bags.bag[base + i]) + column);
        }
#pragma unroll
        for (int i = 0; i < BATCH * VECTOR; ++i)
          dots[i / VECTOR] += rows[i / VECTOR].at[i % VECTOR] * grads[i / VECTOR].at[i % VECTOR];
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
#pragma unroll
        for (int distance = TEAM_LANES / 2; distance; distance /= 2)
          dots[i] += __shfl_xor_sync(ALL_LANES, dots[i], distance);
        if (team_column() == 0 && bags.row[base + i] >= 0) {
          add_atomically<1>(call.gradient + window.first + base + i, {bags.scale(task, bags.bag[base + i]) * dots[i]});
        }
      }
    }
  });
}
