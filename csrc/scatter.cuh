// Sums the gradient of each unique row, dE, into the row buffer.
//
// A block copies its task's output gradients to the output buffer in shared memory. In each window, lookups of the
// same row then elect a leader and link themselves to it; a team sums a leader's list on chip and issues one
// vectorized atomic. So a hot id costs one atomic per window, however often it occurs.
#pragma once

#include "bags.cuh"

struct ScatterGradients {
  static constexpr int END = -1;
  static_assert((WINDOW & (WINDOW - 1)) == 0, "the hash is a mask");

  Bags bags;
  float output_buffer[TASK_BAGS * ROW_STRIDE];
  int candidate[WINDOW];  // by hash of the row: one lookup that has that hash
  int link[WINDOW];       // of a leader, its first follower; of a follower, the next
  u16 bag_of[WINDOW];

  __device__ __forceinline__ void run(const Call& call, const Task& task) {
    for (int bag = team_id(); bag < task.bags; bag += TEAMS) {
      for (int column = first_team_column(); column < task.feature.width; column += TEAM_COLUMNS) {
        copy_async<VECTOR>(output_buffer + bag * ROW_STRIDE + column, task.pooled(call, bag) + column);
      }
    }
    bags.for_each_window(call, task, [&](int first, int size) {
      nominate(call, task, first, size);
      __syncthreads();
      const u32 followers = follow(size);
      await_copies<0>();
      __syncthreads();
#pragma unroll
      for (int i = 0; i < LOOKUPS_PER_THREAD; ++i) {
        if (followers >> i & 1) bags.row[i * THREADS + threadIdx.x] = -1;
      }
      __syncthreads();
      flush(call, task, size);
    });
  }

  __device__ __forceinline__ static int hash(int row) { return (u32(row) * 0x9e3779b1u) >> 16 & (WINDOW - 1); }

  // Also notes each lookup's bag, and folds the mean into its weight.
  __device__ __forceinline__ void nominate(const Call& call, const Task& task, int first, int size) {
    for (int bag = team_id(); bag < task.bags; bag += TEAMS) {
      const int end = bags.offset(bag + 1, first, size);
      const float scale = bags.scale(task, bag);
      for (int i = bags.offset(bag, first, size) + threadIdx.x % TEAM_LANES; i < end; i += TEAM_LANES) {
        bag_of[i] = bag;
        bags.weight[i] = call.weights ? scale * bags.weight[i] : scale;
      }
    }
    for (int i = threadIdx.x; i < size; i += THREADS) {
      link[i] = END;
      if (bags.row[i] >= 0) atomicExch(candidate + hash(bags.row[i]), i);
    }
  }

  // Returns a bit for each of this thread's lookups that found a leader. One whose candidate has another row leads.
  __device__ __forceinline__ u32 follow(int size) {
    u32 followers = 0;
    for (int i = threadIdx.x; i < size; i += THREADS) {
      const int row = bags.row[i];
      if (row < 0) continue;
      const int leader = candidate[hash(row)];
      if (leader != i && bags.row[leader] == row) {
        link[i] = atomicExch(link + leader, i);
        followers |= 1u << i / THREADS;
      }
    }
    return followers;
  }

  __device__ __forceinline__ void flush(const Call& call, const Task& task, int size) {
    for (int column = first_team_column(); column < task.feature.width; column += TEAM_COLUMNS) {
      float* rows = call.rows + task.feature.first_column + column;
      for (int leader = team_id(); leader < size; leader += TEAMS) {
        const int row = bags.row[leader];
        if (row < 0) continue;
        Floats<VECTOR> sum = {};
        int i = leader;
        do {
          const Floats<VECTOR> grad = floats<VECTOR>(output_buffer + bag_of[i] * ROW_STRIDE + column);
#pragma unroll
          for (int v = 0; v < VECTOR; ++v) sum.at[v] += bags.weight[i] * grad.at[v];
          i = link[i];
        } while (i != END);
        add_atomically(rows + i64(row) * ROW_STRIDE, sum);
      }
    }
  }
};
