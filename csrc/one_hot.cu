// The forward pass without grouping, for small batches with about one id per bag: there is little to share, and one
// launch costs less than six.
//
// A warp owns one middle column digit j of one bag, and a lane one index s of the second rank. Rows go from
// registers straight to the output. There is no shared memory.
#include "lookups.cuh"
#include "shape.cuh"

// Adds weight * C[i][s] * D[s][c] to sums[i * Q3 + c].
__device__ __forceinline__ void add_row(const float* a, const float* b, const float* d, float weight,
                                        float (&sums)[Q1 * Q3]) {
  constexpr int A_VECTOR = vector_for(R1), D_VECTOR = vector_for(Q3);
  for (int s = lane_id(); s < R2; s += WARP) {
    float c[Q1] = {};
#pragma unroll 4
    for (int r = 0; r < R1; r += A_VECTOR) {
      float column[A_VECTOR];
#pragma unroll
      for (int v = 0; v < A_VECTOR; ++v) column[v] = __ldg(b + (r + v) * Q2 * R2 + s);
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

extern "C" __global__ void __launch_bounds__(THREADS, 2) one_hot(const __grid_constant__ Call call) {
  const i64 warp = i64(blockIdx.x) * WARPS + warp_id(), bags = warp / Q2;
  if (bags >= i64(call.num_features) * call.batch_size) return;
  const int j = warp % Q2, bag = u32(bags) % call.batch_size;
  const Feature feature = call.features[u32(bags) / call.batch_size];
  const Table table = call.tables[feature.table];
  const int begin = bag_start(call, feature, bag), end = bag_start(call, feature, bag + 1);
  float sums[Q1 * Q3] = {};
  for (int position = begin; position < end; ++position) {
    const i64 id = load_index(call.ids, call.wide_ids, position);
    const i64 row = rows_of(feature, {id}).at[0];
    if (row < 0) {
      if (j == 0 && lane_id() == 0) report_bad_id(call, feature, id);
      continue;
    }
    const RowDigits place = digits_of(table, row);
    const float* b = table.core[1] + i64(place.d2) * B_FLOATS + j * R2;
    const float weight = call.weights ? __ldg(call.weights + position) : 1.f;
    add_row(table.core[0] + place.d1 * A_FLOATS, b, table.core[2] + place.d3 * D_FLOATS, weight, sums);
  }
  const float scale = feature.mean ? 1.f / most(end - begin, 1) : 1.f;
  float* out = call.pooled + bag * call.pooled_stride + feature.output;
#pragma unroll
  for (int i = 0; i < Q1 * Q3; ++i) {
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
    const int column = (i / Q3 * Q2 + j) * Q3 + i % Q3 - feature.first_column;
    if (lane_id() == i % WARP && column >= 0 && column < feature.width) out[column] = scale * sums[i];
  }
}
