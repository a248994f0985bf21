// Fills the rows of a sequence's output that are no row's home: from the home, from the cache, or for a bad id with
// zeros. This takes the place of pooling.
//
// Each lane first looks at one lookup. The warp then lists those that need a copy, and copies them as one run of
// vectors, ROW_VECTORS to a row. The blocks of a feature stride over its lookups.
#include "common/grouping.cuh"

constexpr int COPY_THREADS = 256;
// Independent loads per lane, to cover the latency of device memory.
constexpr int VECTORS_IN_FLIGHT = 8;

// Null for zeros.
DEVICE const float* source_of(const Wave& wave, const UniqueRows& unique, const Feature& feature, const Output& output,
                              int slot) {
  if (slot < 0) return nullptr;
  if (CACHED && slot >= IN_CACHE) return wave.caches[feature.table].rows + i64(slot - IN_CACHE) * (4 * ROW_VECTORS);
  return output.row(unique.homes[slot]);
}

KERNEL(COPY_THREADS) copy_repeats(Wave wave, Batch batch, UniqueRows unique, Output output) {
  await_previous_kernel();
  __shared__ const float* all_sources[COPY_THREADS];
  __shared__ int all_positions[COPY_THREADS];
  const float** sources = all_sources + warp_id() * WARP;
  int* positions = all_positions + warp_id() * WARP;
  const FeatureBlock block(wave);
  const Table& table = wave.tables[block.feature.table];
  const auto [begin, end] = positions_of(batch, block.feature);
  const i64 step = i64(block.count) * COPY_THREADS;
  for (i64 first = begin + block.index * COPY_THREADS + warp_id() * WARP; first < end; first += step) {
    const int position = first + lane_id();
    const int slot = find_slots<1>(wave, batch, unique, block.feature, table, position, 0, end - 1).at[0];
    const float* source = source_of(wave, unique, block.feature, output, slot);
    const bool copies = position < end && source != output.row(position);
    const u32 listed = __ballot_sync(ALL_LANES, copies);
    __syncwarp();
    if (copies) {
      const int place = __popc(listed & ((1u << lane_id()) - 1));
      sources[place] = source;
      positions[place] = position;
    }
    __syncwarp();
    const u32 vectors = __popc(listed) * ROW_VECTORS;
    for (u32 base = lane_id(); base < vectors; base += VECTORS_IN_FLIGHT * WARP) {
      Floats<4> values[VECTORS_IN_FLIGHT];
      UNROLL for (int i = 0; i < VECTORS_IN_FLIGHT; ++i) {
        const u32 at = least(base + i * WARP, vectors - 1);
        const float* from = sources[at / ROW_VECTORS];
        values[i] = from ? load_constant<4>(from + at % ROW_VECTORS * 4) : Floats<4>{};
      }
      UNROLL for (int i = 0; i < VECTORS_IN_FLIGHT; ++i) {
        const u32 at = base + i * WARP;
        if (at < vectors) store_streaming(output.row(positions[at / ROW_VECTORS]) + at % ROW_VECTORS * 4, values[i]);
      }
    }
  }
}
