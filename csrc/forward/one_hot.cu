// The forward pass without grouping, for small batches: there is little to share, and one launch costs less than six.
//
// A lane owns one index s of the second rank. In `one_hot`, for about one id per bag, a warp owns one middle column
// digit j of one bag, and rows go from registers straight to the output. In `few_bags` a block does: its warps take
// turns over the bag's ids, and shared memory holds the Q1 * Q3 sums of each.
#include "common/cache.cuh"
#include "common/hot.cuh"
#include "common/shape.cuh"

// Whether any table has hot rows of 8 bits.
#ifdef PACKED
#include "hot/packed.cuh"
#endif

constexpr int WARPS = THREADS / WARP;

// Adds weight * C[i][s] * D[s][c] to sums[i * Q3 + c].
DEVICE void add_row(const Core* a, const Core* b, const Core* d, float weight, float (&sums)[Q1 * Q3]) {
  constexpr int A_VECTOR = vector_for(R1), D_VECTOR = vector_for(Q3);
  for (int s = lane_id(); s < R2; s += WARP) {
    float c[Q1] = {};
#pragma unroll 4
    for (int r = 0; r < R1; r += A_VECTOR) {
      float column[A_VECTOR];
      UNROLL for (int v = 0; v < A_VECTOR; ++v) column[v] = load_constant<1>(b + (r + v) * Q2 * R2 + s).at[0];
      UNROLL for (int i = 0; i < Q1; ++i) {
        const Floats<A_VECTOR> row = load_constant<A_VECTOR>(a + i * R1 + r);
        UNROLL for (int v = 0; v < A_VECTOR; ++v) c[i] += row.at[v] * column[v];
      }
    }
    UNROLL for (int base = 0; base < Q3; base += D_VECTOR) {
      const Floats<D_VECTOR> last = load_constant<D_VECTOR>(d + s * Q3 + base);
      UNROLL for (int i = 0; i < Q1 * D_VECTOR; ++i) sums[i / D_VECTOR * Q3 + base + i % D_VECTOR] +=
          weight * c[i / D_VECTOR] * last.at[i % D_VECTOR];
    }
  }
}

// The columns of one bag that have the middle digit j. The bags of all features are numbered through.
class BagColumns {
 public:
  DEVICE BagColumns(const Wave& wave, const Batch& batch, u32 bags, int j)
      : wave_(wave),
        batch_(batch),
        j_(j),
        bag_(bags % batch.size),
        feature_(wave.features[bags / batch.size]),
        begin_(bag_start(batch, feature_, bag_)),
        end_(bag_start(batch, feature_, bag_ + 1)) {}

  // Gives every lane the sums over the bag's ids `first`, `first + step`, ...
  DEVICE void sum(int first, int step, const Reports& reports, float (&sums)[Q1 * Q3]) const {
    const Table table = wave_.tables[feature_.table];
    for (int position = begin_ + first; position < end_; position += step) {
      i64 id[1];
      load_ids(batch_, feature_, position, 0, position, id);
      const int slot = find_cached(wave_, feature_, id).at[0];
      const i64 row = rows_of(feature_, id).at[0];
      if (row < 0) {
        if (j_ == 0 && lane_id() == 0 && is_bad(feature_, id[0])) reports.add_bad_id(feature_, id[0]);
        continue;
      }
      const float weight = batch_.weights ? __ldg(batch_.weights + position) : 1.f;
      if (slot >= 0) {
        add_dense(wave_.caches[feature_.table].rows + i64(slot) * ROW_STRIDE, ROW_STRIDE, weight, sums);
        continue;
      }
      if constexpr (HOT) add_hot(wave_.hots[feature_.table], row, weight, sums);
#ifdef PACKED
      add_packed(wave_.hots[feature_.table], row, weight, sums);
#endif
      const RowDigits place = digits_of(table, row);
      const Core* b = table.core[1] + i64(place.d2) * B_FLOATS + j_ * R2;
      add_row(table.core[0] + place.d1 * A_FLOATS, b, table.core[2] + place.d3 * D_FLOATS, weight, sums);
    }
    UNROLL for (float& sum : sums) {
      UNROLL for (int distance = WARP / 2; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    }
  }

  DEVICE void write(const Output& output, int i, float sum) const {
    const int column = column_at(i) - feature_.first_column;
    if (column < 0 || column >= feature_.width) return;
    const float scale = feature_.mean ? 1.f / most(end_ - begin_, 1) : 1.f;
    output.row(bag_)[feature_.output + column] = scale * sum;
  }

 private:
  DEVICE int column_at(int i) const { return (i / Q3 * Q2 + j_) * Q3 + i % Q3; }

  DEVICE void add_hot(const Hot& hot, i64 row, float weight, float (&sums)[Q1 * Q3]) const {
    const int slot = hot.slots && !hot.codes ? HotIndex(hot).find(row) : -1;
    if (slot >= 0) add_dense(hot.weight + i64(slot) * hot.width, hot.width, weight, sums);
  }

#ifdef PACKED
  DEVICE void add_packed(const Hot& hot, i64 row, float weight, float (&sums)[Q1 * Q3]) const {
    const PackedRows rows(hot);
    const auto [slot, scale] = hot.codes ? rows.find(row) : Hit{-1, 0};
    if (slot < 0) return;
    const float factor = weight * unit_of(scale);
    const auto* codes = reinterpret_cast<const signed char*>(&rows.word(slot, 0));
    add_columns([&](int column) { return column < hot.width ? factor * codes[column] : 0.f; }, sums);
  }
#endif

  // The columns beyond `width` are padding.
  DEVICE void add_dense(const float* row, int width, float weight, float (&sums)[Q1 * Q3]) const {
    add_columns([&](int column) { return weight * __ldg(row + least(column, width - 1)); }, sums);
  }

  // Each column goes to the sum of one lane.
  template <typename Value>
  DEVICE void add_columns(Value value_at, float (&sums)[Q1 * Q3]) const {
    UNROLL for (int base = 0; base < Q1 * Q3; base += WARP) {
      const float value = value_at(column_at(base + lane_id()));
      UNROLL for (int i = base; i < least(base + WARP, Q1 * Q3); ++i) sums[i] += lane_id() == i - base ? value : 0.f;
    }
  }

  const Wave& wave_;
  const Batch& batch_;
  const int j_, bag_;
  const Feature feature_;
  const int begin_, end_;
};

KERNEL(THREADS, 2) one_hot(Wave wave, Batch batch, Reports reports, Output output) {
  await_previous_kernel();
  check_offsets(batch, reports);
  const i64 warp = i64(blockIdx.x) * WARPS + warp_id();
  if (warp / Q2 >= i64(wave.num_features) * batch.size) return;
  const BagColumns bag(wave, batch, warp / Q2, warp % Q2);
  float sums[Q1 * Q3] = {};
  bag.sum(0, 1, reports, sums);
  UNROLL for (int i = 0; i < Q1 * Q3; ++i) {
    if (lane_id() == i % WARP) bag.write(output, i, sums[i]);
  }
}

KERNEL(THREADS, 2) few_bags(Wave wave, Batch batch, Reports reports, Output output) {
  await_previous_kernel();
  __shared__ float parts[WARPS][Q1 * Q3];
  check_offsets(batch, reports);
  const BagColumns bag(wave, batch, blockIdx.x / Q2, blockIdx.x % Q2);
  float sums[Q1 * Q3] = {};
  bag.sum(warp_id(), WARPS, reports, sums);
  UNROLL for (int i = 0; i < Q1 * Q3; ++i) {
    if (lane_id() == i % WARP) parts[warp_id()][i] = sums[i];
  }
  __syncthreads();
  if (threadIdx.x >= Q1 * Q3) return;
  float sum = 0.f;
  for (int warp = 0; warp < WARPS; ++warp) sum += parts[warp][threadIdx.x];
  bag.write(output, threadIdx.x, sum);
}
