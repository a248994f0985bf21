// Pools bags by gathering from the row buffer, and forms the gradient of the per-sample weights in the same way.
//
// A team owns a bag. Each bag is summed in the order of its ids, so the output does not depend on timing.
#pragma once

#include "bags.cuh"

// Independent row loads per lane, to cover the latency of L2.
constexpr int ROWS_IN_FLIGHT = 8;

template <bool WEIGHTED>
__device__ __forceinline__ Floats<VECTOR> sum_rows(const Bags& bags, const float* rows, int begin, int end) {
  Floats<VECTOR> sum = {};
  for (int base = begin; base < end; base += ROWS_IN_FLIGHT) {
    Floats<VECTOR> loaded[ROWS_IN_FLIGHT];
    float weights[ROWS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
      const int row = base + i < end ? bags.row[base + i] : -1;
      loaded[i] = row >= 0 ? floats<VECTOR>(rows + i64(row) * ROW_STRIDE) : Floats<VECTOR>{};
      weights[i] = WEIGHTED && row >= 0 ? bags.weight[base + i] : 1.f;
    }
#pragma unroll
    for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
#pragma unroll
      for (int v = 0; v < VECTOR; ++v) sum.at[v] += weights[i] * loaded[i].at[v];
    }
  }
  return sum;
}

__device__ __forceinline__ void pool(const Call& call, const Task& task, Bags& bags) {
  bool overwrite = task.first_visit;
  bags.for_each_window(call, task, [&](int first, int size) {
    for (int bag = team_id(); bag < task.bags; bag += TEAMS) {
      const int begin = bags.offset(bag, first, size), end = bags.offset(bag + 1, first, size);
      if (begin >= end && !overwrite) continue;
      const float scale = bags.scale(task, bag);
      for (int column = first_team_column(); column < task.feature.width; column += TEAM_COLUMNS) {
        float* to = task.pooled(call, bag) + column;
        Floats<VECTOR> result = overwrite ? Floats<VECTOR>{} : floats<VECTOR>(to);
        const float* rows = call.rows + task.feature.first_column + column;
        const Floats<VECTOR> sum = call.weights ? sum_rows<true>(bags, rows, begin, end) : sum_rows<false>(bags, rows, begin, end);
#pragma unroll
        for (int v = 0; v < VECTOR; ++v) result.at[v] += scale * sum.at[v];
        floats<VECTOR>(to) = result;
      }
    }
    overwrite = false;
  });
}

// Adds, for each lookup, the dot product of its row and its bag's gradient to Call::gradient.
__device__ __forceinline__ void differentiate_weights(const Call& call, const Task& task, Bags& bags) {
  const u32 team_mask = ALL_LANES >> (WARP - TEAM_LANES) << lane_id() / TEAM_LANES * TEAM_LANES;
  bags.for_each_window(call, task, [&](int first, int size) {
    for (int bag = team_id(); bag < task.bags; bag += TEAMS) {
      const float scale = bags.scale(task, bag);
      const int end = bags.offset(bag + 1, first, size);
      for (int i = bags.offset(bag, first, size); i < end; ++i) {
        if (bags.row[i] < 0) continue;
        const float* row = call.rows + i64(bags.row[i]) * ROW_STRIDE + task.feature.first_column;
        float dot = 0;
        for (int column = first_team_column(); column < task.feature.width; column += TEAM_COLUMNS) {
          const Floats<VECTOR> e = floats<VECTOR>(row + column), grad = load_constant<VECTOR>(task.pooled(call, bag) + column);
#pragma unroll
          for (int v = 0; v < VECTOR; ++v) dot += e.at[v] * grad.at[v];
        }
#pragma unroll
        for (int distance = TEAM_LANES / 2; distance; distance /= 2) dot += __shfl_xor_sync(team_mask, dot, distance);
        if (first_team_column() == 0) add_atomically<1>(call.gradient + first + i, {scale * dot});
      }
    }
  });
}
