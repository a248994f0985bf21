// Stands in for csrc/common/hardware.cuh.
#pragma once

#include "cuda.h"

template <typename T>
T& shared_memory() {
  return *reinterpret_cast<T*>(emulation::shared);
}

inline u32 shared_address(const void* pointer) { return static_cast<const char*>(pointer) - emulation::shared; }

inline u32 remembered(u32 value) { return __shfl_sync(ALL_LANES, value, lane_id()); }

inline u32 zero_after(u32) { return 0; }

inline void await_previous_kernel() { emulation::has_awaited_previous_kernel = true; }

template <int STRIDE = 1, typename T>
T* advanced(T* base, u32 index, u32 stride = 1) {
  return base + u64(index) * STRIDE * stride;
}

template <int N>
Floats<N> load_constant(const float* address) {
  emulation::check_alignment<N>(address);
  return floats<N>(address);
}

inline Words load_constant(const Words* address) { return *address; }

template <int N>
Floats<N> load_once(const float* address, bool exists = true) {
  return exists ? load_constant<N>(address) : Floats<N>{};
}

template <int N>
Floats<N> load_through_l2(const float* address) {
  return load_constant<N>(address);
}

inline i64 load_once(const i64* address) { return *address; }

inline int load_once(const int* address) { return *address; }

inline void store_streaming(int* address, int value) { *address = value; }

template <int N>
void store_streaming(float* address, const Floats<N>& values) {
  emulation::check_alignment<N>(address);
  floats<N>(address) = values;
}

template <int N>
void store_anywhere(float* address, const Floats<N>& values) {
  store_streaming(address, values);
}

template <int N>
void add_atomically(float* address, const Floats<N>& values) {
  emulation::check_alignment<N>(address);
  for (int i = 0; i < N; ++i) address[i] += values.at[i];
}

inline void set_bits(u32* word, u32 mask) { *word |= mask; }

inline void prefetch(const void* address, u32) { emulation::check_alignment<4>(address); }

inline void copy_async(u32 to, const Words* from, bool exists) {
  emulation::Fiber& self = emulation::fibers[threadIdx.x];
  if (self.num_copies == emulation::MAX_COPIES) emulation::fail("too many copies under way");
  emulation::check_alignment<4>(emulation::shared + to);
  memset(emulation::shared + to, 0xff, sizeof(Words));
  self.copies[self.num_copies++] = {emulation::shared + to, exists ? from : nullptr};
}

inline void await_copies() {
  emulation::Fiber& self = emulation::fibers[threadIdx.x];
  for (int i = 0; i < self.num_copies; ++i) {
    const auto [to, from] = self.copies[i];
    *static_cast<Words*>(to) = from ? *static_cast<const Words*>(from) : Words{};
  }
  self.num_copies = 0;
}

inline float half_to_float(u16 bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  if (exponent == 31) return __uint_as_float(u32(bits >> 15) << 31 | 0x7f800000u | fraction);
  const float size = __builtin_ldexpf(fraction + (exponent ? 1024 : 0), most(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

inline float quick_root(float value) { return __builtin_sqrtf(value); }

inline float quick_quotient(float a, float b) { return a / b; }

inline void await_counter(const int* counter, int target) {
  if (*counter != target) emulation::fail("a phase ended with the wrong amount of work done");
}

inline i64 await_nonzero(const i64* address) {
  if (!*address) emulation::fail("a block waits for one that has not run");
  return *address;
}
