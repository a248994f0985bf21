// Stands in for CUDA itself, so that g++ can compile and run the kernels.
//
// Asynchronous copies land as late as they may, and shared memory starts as NaNs, so that a missing wait or an
// unwritten value shows in the result.
#pragma once

#include <string.h>

#include <utility>

extern "C" float sqrtf(float), expm1f(float), log1pf(float), fabsf(float), floorf(float), powf(float, float);

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx, blockDim, gridDim;

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

#include "common/types.cuh"

inline int lane_id() { return threadIdx.x % WARP; }
inline int warp_id() { return threadIdx.x / WARP; }

namespace emulation {

constexpr int MAX_THREADS = 1024, MAX_COPIES = 8;

struct Copy {
  void* to;
  const void* from;  // null for zeros
};

struct Fiber {
  void* resume[5];
  char* stack;
  const unsigned* awaited;  // runs again once this differs from `awaited_value`
  unsigned awaited_value;
  int num_copies;
  Copy copies[MAX_COPIES];

  bool can_run() const { return *awaited != awaited_value; }
};

using Mailbox = u32[6];

inline Fiber fibers[MAX_THREADS];
inline char* shared;
inline bool has_awaited_previous_kernel;

[[noreturn]] void fail(const char* why);

// Runs `start` on every thread of a grid.
void run_grid(void (*start)(), unsigned blocks, unsigned threads, int shared_bytes);

// Posts `value`, waits for the lanes of `mask`, and returns the warp's mailboxes.
const Mailbox* exchange(u32 mask, u64 value);
const Mailbox* exchange(u32 mask, const Mailbox& values);

// The number of meetings that all lanes of this warp have ended.
unsigned meetings_of_warp();

template <int N>
inline void check_alignment(const void* address) {
  if (reinterpret_cast<size_t>(address) % (4 * N)) fail("misaligned vector");
}

template <typename T>
T argument(const void* address, int size) {
  if (size != sizeof(T)) fail("an argument has another size on the host");
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
}

// `sizes` has the bytes of each argument, and then a 0.
template <typename... Parameters>
void launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, int shared_bytes, void** arguments,
            const int* sizes) {
  if (sizes[sizeof...(Parameters)]) fail("too many arguments");
  const auto call = [&]<size_t... I>(std::index_sequence<I...>) {
    kernel(argument<Parameters>(arguments[I], sizes[I])...);
  };
  static decltype(&call) current;
  current = &call;
  run_grid([] { (*current)(std::index_sequence_for<Parameters...>{}); }, blocks, threads, shared_bytes);
}

}  // namespace emulation

#define EXPORT_KERNEL(name)                                                                                   \
  extern "C" [[gnu::visibility("default")]] void launch_##name(unsigned blocks, unsigned threads, int shared, \
                                                               void** arguments, int* sizes) {                \
    emulation::launch(name, blocks, threads, shared, arguments, sizes);                                       \
  }

// CUDA's built-in functions.

void __syncthreads();
u32 __ballot_sync(u32 mask, int vote);
u32 __match_any_sync(u32 mask, u64 value);
u32 __reduce_max_sync(u32 mask, u32 value);
u32 __reduce_or_sync(u32 mask, u32 value);
int __reduce_add_sync(u32 mask, int value);

inline void __syncwarp() { emulation::exchange(ALL_LANES, 0); }
inline void __threadfence() {}
inline void __threadfence_system() {}
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)(a)*b >> 64; }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }

template <typename T>
T __ldg(const T* address) {
  return *address;
}

template <typename T>
T __shfl_sync(u32 mask, T value, int lane) {
  static_assert(sizeof(T) <= sizeof(u64));
  u64 bits = 0;
  memcpy(&bits, &value, sizeof(T));
  memcpy(&value, emulation::exchange(mask, bits)[lane % WARP], sizeof(T));
  return value;
}

template <typename T>
T __shfl_up_sync(u32 mask, T value, int distance) {
  return __shfl_sync(mask, value, lane_id() < distance ? lane_id() : lane_id() - distance);
}

template <typename T>
T __shfl_xor_sync(u32 mask, T value, int bits) {
  return __shfl_sync(mask, value, lane_id() ^ bits);
}

template <typename T>
T atomicExch(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}

template <typename T>
T atomicAdd(T* address, T value) {
  return atomicExch(address, *address + value);
}

template <typename T>
T atomicMax(T* address, T value) {
  return atomicExch(address, most(*address, value));
}

template <typename T>
T atomicCAS(T* address, T expected, T value) {
  return atomicExch(address, *address == expected ? value : *address);
}

inline u32 atomicInc(u32* address, u32 limit) { return atomicExch(address, *address >= limit ? 0 : *address + 1); }

template <typename T>
T atomicOr(T* address, T value) {
  return atomicExch(address, *address | value);
}
