// The type of the cores' elements. The forward kernels can also read 16-bit cores, which they widen as they load them.
#pragma once

#include "hardware.cuh"

// 0 is fp32, 1 is fp16 and 2 is bf16, as in ops/cuda/backend.py.
#ifndef CORE_FORMAT
#define CORE_FORMAT 0
#endif

#if CORE_FORMAT == 0
using Core = float;
#else
using Core = u16;

template <int N>
__device__ __forceinline__ Floats<N> load_constant(const Core* address) {
  const i64 bits = N == 4   ? __ldg(reinterpret_cast<const i64*>(address))
                   : N == 2 ? __ldg(reinterpret_cast<const u32*>(address))
                            : __ldg(address);
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const u16 own = u16(bits >> 16 * i);
    values.at[i] = CORE_FORMAT == 1 ? half_to_float(own) : __uint_as_float(u32(own) << 16);
  }
  return values;
}
#endif
