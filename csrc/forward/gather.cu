// Pools bags from uncompressed tables of any widths, in one launch. Wave::caches holds the tables, without an index.
//
// The grid has the same number of blocks for each feature. A team of lanes owns a bag, and each lane VECTOR
// neighbouring columns; a team has as many lanes as its feature's rows can use. There is no shared memory.
#include "common/batch.cuh"

// Independent row loads per lane, to cover the latency of device memory.
constexpr int ROWS_IN_FLIGHT = 8;

KERNEL(THREADS) gather(Wave wave, Batch batch, Reports reports, Output output) {
  await_previous_kernel();
  check_offsets(batch, reports);
  const FeatureBlock block(wave);
  const Feature& feature = block.feature;
  const float* table = wave.caches[feature.table].rows;
  int lane_bits = 0;
  while (VECTOR << lane_bits < feature.width && 1 << lane_bits < WARP) ++lane_bits;
  const i64 bag = i64(block.index) * (THREADS >> lane_bits) + (threadIdx.x >> lane_bits);
  if (bag >= batch.size) return;
  const int begin = bag_start(batch, feature, bag), end = bag_start(batch, feature, bag + 1);
  const float scale = feature.mean ? 1.f / most(end - begin, 1) : 1.f;
  const int first_column = (threadIdx.x & ((1 << lane_bits) - 1)) * VECTOR;
  for (int column = first_column; column < feature.width; column += VECTOR << lane_bits) {
    Floats<VECTOR> sum = {};
    for (int first = begin; first < end; first += ROWS_IN_FLIGHT) {
      i64 ids[ROWS_IN_FLIGHT];
      load_ids(batch, feature, first, 1, end - 1, ids);
      Floats<VECTOR> rows[ROWS_IN_FLIGHT] = {};
      bool found_bad = false;
      i64 bad_id = 0;
      UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
        if (!is_valid(feature, ids[i])) {
          found_bad = true;
          bad_id = ids[i];
        } else if (first + i < end) {
          rows[i] = load_constant<VECTOR>(table + ids[i] * feature.width + column);
        }
      }
      UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i)
          add_scaled(sum, batch.weights && first + i < end ? __ldg(batch.weights + first + i) : 1.f, rows[i]);
      if (found_bad && column == 0) reports.add_bad_id(feature, bad_id);
    }
    Floats<VECTOR> result = {};
    add_scaled(result, scale, sum);
    floats<VECTOR>(output.row(bag) + feature.output + column) = result;
  }
}

// The same for sequences. A feature's blocks stride over the vectors of its output rows.
KERNEL(THREADS) gather_rows(Wave wave, Batch batch, Reports reports, Output output) {
  await_previous_kernel();
  check_offsets(batch, reports);
  const FeatureBlock block(wave);
  const Feature& feature = block.feature;
  const float* table = wave.caches[feature.table].rows;
  const int begin = bag_start(batch, feature, 0), vectors = feature.width / VECTOR;
  const i64 size = i64(bag_start(batch, feature, batch.size) - begin) * vectors;
  for (i64 at = i64(block.index) * THREADS + threadIdx.x; at < size; at += i64(block.count) * THREADS) {
    const int position = begin + at / vectors, column = at % vectors * VECTOR;
    i64 id[1];
    load_ids(batch, feature, position, 0, position, id);
    const bool valid = is_valid(feature, id[0]);
    if (!valid && column == 0) reports.add_bad_id(feature, id[0]);
    floats<VECTOR>(output.row(position) + column) =
        valid ? load_constant<VECTOR>(table + id[0] * feature.width + column) : Floats<VECTOR>{};
  }
}
