// Stands in for csrc/common/tensor_cores.cuh, as on a GPU without wgmma.
#pragma once

#include "common/hardware.cuh"

constexpr bool WGMMA = false;

namespace emulation {

// Rounds to the nearest, and ties to even.
inline u32 to_bf16(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 half_of(u32 pair, int index) { return pair >> 16 * index & 0xffff; }

inline float float_of(u32 pair, int index) { return __uint_as_float(half_of(pair, index) << 16); }

inline u16* matrix_row(u32 address) {
  check_alignment<4>(shared + address);
  return reinterpret_cast<u16*>(shared + address);
}

}  // namespace emulation

inline u32 to_bf16_pair(float low, float high) { return emulation::to_bf16(high) << 16 | emulation::to_bf16(low); }

inline u32 transposed(u32 matrix) {
  const auto boxes = emulation::exchange(ALL_LANES, &matrix, sizeof(matrix));
  const int g = lane_id() / 4, t = lane_id() % 4;
  const auto element = [&](int row) { return emulation::half_of(boxes[4 * row + g / 2][0], g % 2); };
  return element(2 * t + 1) << 16 | element(2 * t);
}

template <bool TRANSPOSE>
[[gnu::noinline]] Words load_matrices(u32 address) {
  const auto boxes = emulation::exchange(ALL_LANES, &address, sizeof(address));
  const int g = lane_id() / 4, t = lane_id() % 4;
  Words words;
  for (int i = 0; i < 4; ++i) {
    const auto element = [&](int row, int column) -> u32 {
      return emulation::matrix_row(boxes[8 * i + row][0])[column];
    };
    words.at[i] =
        TRANSPOSE ? element(2 * t + 1, g) << 16 | element(2 * t, g) : element(g, 2 * t + 1) << 16 | element(g, 2 * t);
  }
  return words;
}

[[gnu::noinline]] inline void store_transposed(u32 address, const Words& words) {
  const auto boxes = emulation::exchange(ALL_LANES, &address, sizeof(address));
  const int g = lane_id() / 4, t = lane_id() % 4;
  for (int i = 0; i < 8; ++i)
    emulation::matrix_row(boxes[8 * (i / 2) + 2 * t + i % 2][0])[g] = emulation::half_of(words.at[i / 2], i % 2);
}

namespace emulation {

typedef double EightDoubles __attribute__((vector_size(64)));

// A warp's latest product, and the meeting of its lanes at which they posted the factors.
struct Product {
  unsigned generation;
  EightDoubles rows[16];
};

inline void multiply(Product& product, const u32 (*boxes)[6]) {
  EightDoubles right[16];
  for (int k = 0; k < 16; ++k)
    for (int column = 0; column < 8; ++column)
      right[k][column] = float_of(boxes[4 * column + k / 2 % 4][4 + k / 8], k % 2);
  for (int row = 0; row < 16; ++row) {
    EightDoubles totals = {};
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k)
      totals += double(float_of(boxes[4 * (row % 8) + k / 2 % 4][k / 8 * 2 + row / 8], k % 2)) * right[k];
    product.rows[row] = totals;
  }
}

}  // namespace emulation

// The first lane to go on forms the whole product. No lane gets to the next before all have taken their share.
[[gnu::noinline]] inline void multiply_16_deep(float* sums, const Words& left, u32 right0, u32 right1) {
  static emulation::Product products[emulation::MAX_THREADS / WARP];
  const u32 own[6] = {left.at[0], left.at[1], left.at[2], left.at[3], right0, right1};
  const unsigned generation = emulation::warp_meetings[warp_id() * WARP].generation + 1;
  const auto boxes = emulation::exchange(ALL_LANES, own, sizeof(own));
  emulation::Product& product = products[warp_id()];
  if (product.generation != generation) {
    product.generation = generation;
    emulation::multiply(product, boxes);
  }
  const int g = lane_id() / 4, t = lane_id() % 4;
  for (int i = 0; i < 4; ++i) sums[i] = float(sums[i] + product.rows[g + 8 * (i / 2)][2 * t + i % 2]);
}

template <bool TRANSPOSE>
void start_wide_product(float (&)[16], const Words&, u32) {
  emulation::fail("there is no wgmma");
}

template <int N, typename Start>
void run_wide_products(float (&)[N][16], Start start) {
  start();
}

inline void sync_for_wide_products() { __syncthreads(); }
