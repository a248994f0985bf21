// Vector accesses to a core that may reach beyond a size which is no multiple of the vector.
#pragma once

#include "cores.cuh"

// The floats at indices `at` onward, and zeros from index SIZE on. `at` is a multiple of N.
template <int SIZE, int N>
__device__ __forceinline__ Floats<N> load_within(const Core* from, int at) {
  if constexpr (SIZE % N == 0) {
    return at < SIZE ? load_constant<N>(from + at) : Floats<N>{};
  } else {
    Floats<N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) values.at[i] = at + i < SIZE ? load_constant<1>(from + at + i).at[0] : 0.f;
    return values;
  }
}

// Adds those of `values`, for indices `at` onward, that lie below SIZE.
template <int SIZE, int N>
__device__ __forceinline__ void add_within(float* to, int at, const Floats<N>& values) {
  if constexpr (SIZE % N == 0) {
    if (at < SIZE) add_atomically(to + at, values);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (at + i < SIZE) add_atomically<1>(to + at + i, {values.at[i]});
    }
  }
}
