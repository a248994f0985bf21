// Scalar and vector types, and integer helpers. NVRTC brings no standard headers.
#pragma once

#define DEVICE __device__ __forceinline__
// Takes the threads of a block, and optionally the blocks that are to fit on a multiprocessor.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

// N values that move together, 16 bytes to an instruction; N is a power of two.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

template <int N>
using Floats = Vector<float, N>;
using Words = Vector<u32, 4>;

template <int N, typename T>
DEVICE Vector<T, N> load_vector(const T* address) {
  return *reinterpret_cast<const Vector<T, N>*>(address);
}

template <int N>
DEVICE Floats<N>& floats(float* address) {
  return *reinterpret_cast<Floats<N>*>(address);
}

template <int N>
DEVICE Floats<N> floats(const float* address) {
  return load_vector<N>(address);
}

template <int N>
DEVICE void add_scaled(Floats<N>& sum, float factor, const Floats<N>& values) {
  UNROLL for (int v = 0; v < N; ++v) sum.at[v] += factor * values.at[v];
}

template <typename T>
__device__ constexpr T least(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
__device__ constexpr T most(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
__device__ constexpr T clamped(T value, T low, T high) {
  return least(most(value, low), high);
}

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

__device__ constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// The widest vector that divides `count` floats.
__device__ constexpr int vector_for(int count) { return count % 4 == 0 ? 4 : count % 2 == 0 ? 2 : 1; }

// Divides by a run-time value with one multiplication. `reciprocal` is (2^32 - 1) / value.
struct Divisor {
  u32 value, reciprocal;
};

struct Division {
  u32 quotient, remainder;
};

DEVICE Division divide(u32 number, Divisor divisor) {
  u32 quotient = u64(number) * divisor.reciprocal >> 32;
  u32 remainder = number - quotient * divisor.value;
  // The estimate is at most one too small.
  if (remainder >= divisor.value) {
    remainder -= divisor.value;
    ++quotient;
  }
  return {quotient, remainder};
}

// Divides a number below 2^31 with no correction. ops/cuda/wave.py works out the fields.
struct ExactDivisor {
  u32 multiplier, shift;

  DEVICE u32 quotient_of(u32 number) const { return u64(number) * multiplier >> shift; }
};

// The numbers from `begin` up to, but without, `end`.
struct Range {
  int begin, end;

  DEVICE int size() const { return end - begin; }
};

DEVICE bool is_finite(float value) { return (__float_as_uint(value) & 0x7f800000u) != 0x7f800000u; }
