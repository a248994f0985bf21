// Pools bags from uncompressed tables of any widths, in one launch. Call::caches holds the tables, without an index.
//
// The grid has the same number of blocks for each feature. A team of lanes owns a bag, and each lane VECTOR
// neighbouring columns; a team has as many lanes as its feature's rows can use. There is no shared memory.
#include "lookups.cuh"

// Independent row loads per lane, to cover the latency of device memory.
constexpr int ROWS_IN_FLIGHT = 8;

extern "C" __global__ void __launch_bounds__(THREADS) gather(const __grid_constant__ Call call) {
  check_offsets(call);
  const int blocks = gridDim.x / call.num_features;
  const Feature feature = call.features[blockIdx.x / blocks];
  const float* table = call.caches[feature.table].rows;
  int lane_bits = 0;
  while (VECTOR << lane_bits < feature.width && 1 << lane_bits < WARP) ++lane_bits;
  const i64 bag = i64(blockIdx.x % blocks) * (THREADS >> lane_bits) + (threadIdx.x >> lane_bits);
  if (bag >= call.batch_size) return;
  const int begin = bag_start(call, feature, bag), end = bag_start(call, feature, bag + 1);
  const float scale = feature.mean ? 1.f / most(end - begin, 1) : 1.f;
  const int first_column = (threadIdx.x & ((1 << lane_bits) - 1)) * VECTOR;
  for (int column = first_column; column < feature.width; column += VECTOR << lane_bits) {
    Floats<VECTOR> sum = {};
    for (int first = begin; first < end; first += ROWS_IN_FLIGHT) {
      i64 ids[ROWS_IN_FLIGHT];
      load_ids(call, feature, first, 1, end - 1, ids);
      Floats<VECTOR> rows[ROWS_IN_FLIGHT] = {};
      bool found_bad = false;
      i64 bad_id = 0;
#pragma unroll
      for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
        if (ids[i] < 0 || ids[i] >= feature.rows) {
          found_bad = true;
          bad_id = ids[i];
        } else if (first + i < end) {
          rows[i] = load_constant<VECTOR>(table + ids[i] * feature.width + column);
        }
      }
#pragma unroll
      for (int i = 0; i < ROWS_IN_FLIGHT; ++i)
        add_scaled(sum, call.weights && first + i < end ? __ldg(call.weights + first + i) : 1.f, rows[i]);
      if (found_bad && column == 0) report_bad_id(call, feature, bad_id);
    }
    Floats<VECTOR> result = {};
    add_scaled(result, scale, sum);
    floats<VECTOR>(call.pooled + bag * call.pooled_stride + feature.output + column) = result;
  }
}

// The same for sequences. A feature's blocks stride over the vectors of its output rows.
extern "C" __global__ void __launch_bounds__(THREADS) gather_rows(const __grid_constant__ Call call) {
  check_offsets(call);
  const int blocks = gridDim.x / call.num_features;
  const Feature feature = call.features[blockIdx.x / blocks];
  const float* table = call.caches[feature.table].rows;
  const int begin = bag_start(call, feature, 0), vectors = feature.width / VECTOR;
  const i64 size = i64(bag_start(call, feature, call.batch_size) - begin) * vectors;
  for (i64 at = i64(blockIdx.x % blocks) * THREADS + threadIdx.x; at < size; at += i64(blocks) * THREADS) {
    const int position = begin + at / vectors, column = at % vectors * VECTOR;
    i64 id[1];
    load_ids(call, feature, position, 0, position, id);
    const bool valid = id[0] >= 0 && id[0] < feature.rows;
    if (!valid && column == 0) report_bad_id(call, feature, id[0]);
    floats<VECTOR>(call.pooled + position * call.pooled_stride + column) =
        valid ? load_constant<VECTOR>(table + id[0] * feature.width + column) : Floats<VECTOR>{};
  }
}
