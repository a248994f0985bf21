// The type of the cores' elements, and accesses to the edges of a core. The forward kernels can also read 16-bit
// cores, which they widen as they load them.
#pragma once

#include "common/hardware.cuh"

// 0 is fp32, 1 is fp16 and 2 is bf16, as in ops/cuda/backend.py.
#ifndef CORE_FORMAT
#define CORE_FORMAT 0
#endif

#if CORE_FORMAT == 0
using Core = float;
#else
using Core = u16;

template <int N>
DEVICE Floats<N> load_constant(const Core* address) {
  const i64 bits = N == 4   ? __ldg(reinterpret_cast<const i64*>(address))
                   : N == 2 ? __ldg(reinterpret_cast<const u32*>(address))
                            : __ldg(address);
  Floats<N> values;
  UNROLL for (int i = 0; i < N; ++i) {
    const u16 own = u16(bits >> 16 * i);
    values.at[i] = CORE_FORMAT == 1 ? half_to_float(own) : __uint_as_float(u32(own) << 16);
  }
  return values;
}

template <int N>
DEVICE Floats<N> load_once(const Core* address, bool exists) {
  return exists ? load_constant<N>(address) : Floats<N>{};
}
#endif

// N neighbouring elements of a line of LENGTH, of which the first `count` exist. They start at a multiple of N, so
// they move as one vector if N divides LENGTH, and else one by one.
template <int N, int LENGTH>
struct Edge {
  static constexpr bool IS_VECTOR = LENGTH % N == 0;

  int count;

  // Those that do not exist are zero.
  template <bool LAST_USE = true, typename T>
  DEVICE Floats<N> load(const T* address) const {
    if constexpr (IS_VECTOR) return read<N, LAST_USE>(address, count > 0);
    Floats<N> values;
    UNROLL for (int i = 0; i < N; ++i) values.at[i] = read<1, LAST_USE>(address + i, i < count).at[0];
    return values;
  }

  DEVICE void store(float* address, const Floats<N>& values) const {
    write(address, values, [](float* to, const auto& part) { store_streaming(to, part); });
  }

  DEVICE void add(float* address, const Floats<N>& values) const {
    write(address, values, [](float* to, const auto& part) { add_atomically(to, part); });
  }

 private:
  template <int WIDTH, bool LAST_USE, typename T>
  DEVICE static Floats<WIDTH> read(const T* address, bool exists) {
    if constexpr (LAST_USE) {
      return load_once<WIDTH>(address, exists);
    } else {
      return exists ? load_through_l2<WIDTH>(address) : Floats<WIDTH>{};
    }
  }

  template <typename Write>
  DEVICE void write(float* address, const Floats<N>& values, Write write_part) const {
    if constexpr (IS_VECTOR) {
      if (count > 0) write_part(address, values);
    } else {
      UNROLL for (int i = 0; i < N; ++i) {
        if (i < count) write_part(address + i, Floats<1>{values.at[i]});
      }
    }
  }
};
