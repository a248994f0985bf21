// Finds the tables whose part of the output's gradient, or whose per-sample weights, are not all finite. It runs before
// anything is stepped, so that such a table can skip its whole step.
//
// The grid has the same number of blocks for each feature. Neighbouring blocks have neighbouring features, which share
// the gradient's rows. A team of TEAM_LANES takes a row, and each of its lanes VECTOR neighbouring columns.
#include "backward/step.cuh"
#include "common/grouping.cuh"

constexpr int CHECK_THREADS = 256;
// Independent loads per lane, to cover the latency of device memory.
constexpr int ROWS_IN_FLIGHT = 8;

KERNEL(CHECK_THREADS) check_gradient(Wave wave, Batch batch, Output gradient, Update update) {
  await_previous_kernel();
  constexpr int TEAMS = CHECK_THREADS / TEAM_LANES;
  const Feature feature = wave.features[blockIdx.x % wave.num_features];
  const int block = blockIdx.x / wave.num_features, blocks = gridDim.x / wave.num_features;
  const Range positions = positions_of(batch, feature);
  const Range rows = SEQUENCES ? positions : Range{0, batch.size};
  // Zero times a number is zero only if that is finite, and else stays NaN through any sum.
  float zero = 0.f;
  const i64 first_row = rows.begin + block * TEAMS * ROWS_IN_FLIGHT + threadIdx.x / TEAM_LANES;
  for (i64 first = first_row; first < rows.end; first += blocks * TEAMS * ROWS_IN_FLIGHT) {
    for (int column = threadIdx.x % TEAM_LANES * VECTOR; column < feature.width; column += TEAM_LANES * VECTOR) {
      Floats<VECTOR> values[ROWS_IN_FLIGHT];
      UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
        const int row = least<i64>(first + i * TEAMS, rows.end - 1);
        values[i] = load_through_l2<VECTOR>(gradient.row(row) + feature.output + column);
      }
      UNROLL for (const auto& own : values) { UNROLL for (const float value : own.at) zero += 0.f * value; }
    }
  }
  constexpr int WEIGHTS_AT_ONCE = CHECK_THREADS * ROWS_IN_FLIGHT;
  const i64 first_weight = positions.begin + i64(block) * WEIGHTS_AT_ONCE + threadIdx.x;
  NO_UNROLL for (i64 first = first_weight; batch.weights && first < positions.end;
                 first += i64(blocks) * WEIGHTS_AT_ONCE) {
    UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i) zero +=
        0.f * __ldg(batch.weights + least<i64>(first + i * CHECK_THREADS, positions.end - 1));
  }
  if (zero != 0.f) update.skipped[wave.tables[feature.table].index] = 1;
}
