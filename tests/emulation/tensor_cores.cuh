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

}  // namespace emulation

inline u32 to_bf16_pair(float low, float high) { return emulation::to_bf16(high) << 16 | emulation::to_bf16(low); }

u32 transposed(u32 matrix);

template <bool TRANSPOSE>
Words load_matrices(u32 address);

void store_transposed(u32 address, const Words& words);

void multiply_16_deep(float* sums, const Words& left, u32 right0, u32 right1);

template <bool TRANSPOSE>
void start_wide_product(float (&)[16], const Words&, u32) {
  emulation::fail("there is no wgmma");
}

template <int N, typename Start>
void run_wide_products(float (&)[N][16], Start start) {
  start();
}

inline void sync_for_wide_products() { __syncthreads(); }
