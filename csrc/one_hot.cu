// The forward pass without grouping, for small batches: there is little to share, and one launch costs less than six.
//
// A lane owns one index s of the second rank. In `one_hot`, for about one id per bag, a warp owns one middle column
// digit j of one bag, and rows go from registers straight to the output. In `few_bags` a block does: its warps take
// turns over the bag's ids, and shared memory holds the Q1 * Q3 sums of each.
#include "hot.cuh"
#include "lookups.cuh"
#include "shape.cuh"

// Adds weight * C[i][s] * D[s][c] to sums[i * Q3 + c].
__device__ __forceinline__ void add_row(const Core* a, const Core* b, const Core* d, float weight,
                                        float (&sums)[Q1 * Q3]) {
  constexpr int A_VECTOR = vector_for(R1), D_VECTOR = vector_for(Q3);
  for (int s = lane_id(); s < R2; s += WARP) {
    float c[Q1] = {};
#pragma unroll 4
    for (int r = 0; r < R1; r += A_VECTOR) {
      float column[A_VECTOR];
#pragma unroll
      for (int v = 0; v < A_VECTOR; ++v) column[v] = load_constant<1>(b + (r + v) * Q2 * R2 + s).at[0];
#pragma unroll
      for (int i = 0; i < Q1; ++i) {
        const Floats<A_VECTOR> row = load_constant<A_VECTOR>(a + i * R1 + r);
#pragma unroll
        for (int v = 0; v < A_VECTOR; ++v) c[i] += row.at[v] * column[v];
      }
    }
#pragma unroll
    for (int base = 0; base < Q3; base += D_VECTOR) {
      const Floats<D_VECTOR> last = load_constant<D_VECTOR>(d + s * Q3 + base);
#pragma unroll
      for (int i = 0; i < Q1 * D_VECTOR; ++i)
        sums[i / D_VECTOR * Q3 + base + i % D_VECTOR] += weight * c[i / D_VECTOR] * last.at[i % D_VECTOR];
    }
  }
}

// The columns of one bag that have the middle digit j. The bags of all features are numbered through.
class BagColumns {
 public:
  __device__ __forceinline__ BagColumns(const Call& call, u32 bags, int j)
      : call_(call),
        j_(j),
        bag_(bags % call.batch_size),
        feature_(call.features[bags / call.batch_size]),
        begin_(bag_start(call, feature_, bag_)),
        end_(bag_start(call, feature_, bag_ + 1)) {}

  // Gives every lane the sums over the bag's ids `first`, `first + step`, ...
  __device__ __forceinline__ void sum(int first, int step, float (&sums)[Q1 * Q3]) const {
    const Table table = call_.tables[feature_.table];
    for (int position = begin_ + first; position < end_; position += step) {
      i64 id[1];
      load_ids(call_, feature_, position, 0, position, id);
      const int slot = cached_slots(call_, feature_, id).at[0];
      const i64 row = rows_of(feature_, id).at[0];
      if (row < 0) {
        if (j_ == 0 && lane_id() == 0) report_bad_id(call_, feature_, id[0]);
        continue;
      }
      const float weight = call_.weights ? __ldg(call_.weights + position) : 1.f;
      if (slot >= 0) {
        add_dense(call_.caches[feature_.table].rows + i64(slot) * ROW_STRIDE, ROW_STRIDE, weight, sums);
        continue;
      }
      if constexpr (HOT) add_hot(call_.hots[feature_.table], row, weight, sums);
      const RowDigits place = digits_of(table, row);
      const Core* b = table.core[1] + i64(place.d2) * B_FLOATS + j_ * R2;
      add_row(table.core[0] + place.d1 * A_FLOATS, b, table.core[2] + place.d3 * D_FLOATS, weight, sums);
    }
#pragma unroll
    for (float& sum : sums) {
#pragma unroll
      for (int distance = WARP / 2; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
  }

  __device__ __forceinline__ void write(int i, float sum) const {
    const int column = column_at(i) - feature_.first_column;
    if (column < 0 || column >= feature_.width) return;
    const float scale = feature_.mean ? 1.f / most(end_ - begin_, 1) : 1.f;
    call_.pooled[bag_ * call_.pooled_stride + feature_.output + column] = scale * sum;
  }

 private:
  __device__ __forceinline__ int column_at(int i) const { return (i / Q3 * Q2 + j_) * Q3 + i % Q3; }

  __device__ __forceinline__ void add_hot(const Hot& hot, i64 row, float weight, float (&sums)[Q1 * Q3]) const {
    const int slot = hot.slots ? HotIndex(hot).find(row) : -1;
    if (slot >= 0) add_dense(hot.weight + i64(slot) * hot.width, hot.width, weight, sums);
  }

  // Each column goes to the sum of one lane. The columns beyond `width` are padding.
  __device__ __forceinline__ void add_dense(const float* row, int width, float weight, float (&sums)[Q1 * Q3]) const {
#pragma unroll
    for (int base = 0; base < Q1 * Q3; base += WARP) {
      const float value = weight * __ldg(row + least(column_at(base + lane_id()), width - 1));
#pragma unroll
      for (int i = base; i < least(base + WARP, Q1 * Q3); ++i) sums[i] += lane_id() == i - base ? value : 0.f;
    }
  }

  const Call& call_;
  const int j_, bag_;
  const Feature feature_;
  const int begin_, end_;
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) one_hot(const __grid_constant__ Call call) {
  check_offsets(call);
  const i64 warp = i64(blockIdx.x) * WARPS + warp_id();
  if (warp / Q2 >= i64(call.num_features) * call.batch_size) return;
  const BagColumns bag(call, warp / Q2, warp % Q2);
  float sums[Q1 * Q3] = {};
  bag.sum(0, 1, sums);
#pragma unroll
  for (int i = 0; i < Q1 * Q3; ++i) {
    if (lane_id() == i % WARP) bag.write(i, sums[i]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) few_bags(const __grid_constant__ Call call) {
  __shared__ float parts[WARPS][Q1 * Q3];
  check_offsets(call);
  const BagColumns bag(call, blockIdx.x / Q2, blockIdx.x % Q2);
  float sums[Q1 * Q3] = {};
  bag.sum(warp_id(), WARPS, sums);
#pragma unroll
  for (int i = 0; i < Q1 * Q3; ++i) {
    if (lane_id() == i % WARP) parts[warp_id()][i] = sums[i];
  }
  __syncthreads();
  if (thread_id() >= Q1 * Q3) return;
  float sum = 0.f;
  for (int warp = 0; warp < WARPS; ++warp) sum += parts[warp][thread_id()];
  bag.write(thread_id(), sum);
}
