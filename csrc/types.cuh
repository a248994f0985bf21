// Scalar and vector types, and integer helpers. NVRTC brings no standard headers.
#pragma once

using i64 = long long;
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

template <int N, typename T>
__device__ __forceinline__ Vector<T, N> load_vector(const T* address) {
  return *reinterpret_cast<const Vector<T, N>*>(address);
}

template <int N>
__device__ __forceinline__ Floats<N>& floats(float* address) {
  return *reinterpret_cast<Floats<N>*>(address);
}

template <int N>
__device__ __forceinline__ Floats<N> floats(const float* address) {
  return load_vector<N>(address);
}

template <int N>
__device__ __forceinline__ void add_scaled(Floats<N>& sum, float factor, const Floats<N>& values) {
#pragma unroll
  for (int v = 0; v < N; ++v) sum.at[v] += factor * values.at[v];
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
