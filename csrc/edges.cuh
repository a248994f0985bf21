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

// Calls visit(i, values) with the part of `values`, for indices `at` onward, that lies below SIZE: whole or float by
// float, where i is the first one's place in `values`.
template <int SIZE, int N, typename Visit>
__device__ __forceinline__ void for_part_within(int at, const Floats<N>& values, Visit visit) {
  if constexpr (SIZE % N == 0) {
    if (at < SIZE) visit(0, values);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (at + i < SIZE) visit(i, Floats<1>{values.at[i]});
    }
  }
}

template <int SIZE, int N>
__device__ __forceinline__ void add_within(float* to, int at, const Floats<N>& values) {
  for_part_within<SIZE>(at, values, [&](int i, const auto& part) { add_atomically(to + at + i, part); });
}
