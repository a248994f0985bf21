// Stands in for csrc/hardware.cuh and for CUDA itself, so that g++ can compile and run the kernels.
//
// Blocks run one after another. A block's threads are fibers that switch only at barriers and warp collectives.
// Asynchronous copies land as late as they may, and shared memory starts as NaNs, so that a missing wait or an
// unwritten value shows in the result.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#define __constant__ static
#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct Index {
  unsigned x;
};
static Index threadIdx, blockIdx, blockDim, gridDim;

#include "types.cuh"

inline u32 thread_id() { return threadIdx.x; }
inline int lane_id() { return threadIdx.x % WARP; }
inline int warp_id() { return threadIdx.x / WARP; }

namespace emulation {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 64 * 1024;

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct Fiber {
  void* resume[5];
  char* stack;
  bool done;
  const unsigned* awaited;  // runs again once this differs from `awaited_value`
  unsigned awaited_value;
  std::vector<Copy> copies;
};

struct Meeting {
  unsigned arrived, generation;
};

static Fiber fibers[MAX_THREADS];
static void* scheduler[5];
static Meeting block_meeting, warp_meetings[MAX_THREADS];  // a warp's by the first lane of the mask
static u32 mailboxes[2][MAX_THREADS][6];
static char* shared;
static void (*start_kernel)();
static int running;

[[noreturn]] inline void fail(const char* why) {
  fprintf(stderr, "kernel emulation: %s (block %u, thread %u)\n", why, blockIdx.x, threadIdx.x);
  abort();
}

[[gnu::noinline, gnu::no_sanitize_address]] static void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa, gnu::no_sanitize_address]] static void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

inline void meet(Meeting& meeting, unsigned size) {
  if (++meeting.arrived == size) {
    meeting = {0, meeting.generation + 1};
    return;
  }
  Fiber& self = fibers[threadIdx.x];
  self.awaited = &meeting.generation;
  self.awaited_value = meeting.generation;
  transfer(self.resume, scheduler);
}

// Posts `size` bytes, waits for the lanes of `mask`, and returns the warp's mailboxes.
inline auto exchange(u32 mask, const void* value, int size) {
  const int first = threadIdx.x / WARP * WARP;
  Meeting& meeting = warp_meetings[first + __builtin_ctz(mask)];
  auto boxes = mailboxes[meeting.generation % 2] + first;
  memcpy(boxes[threadIdx.x % WARP], value, size);
  meet(meeting, __builtin_popcount(mask));
  return boxes;
}

[[gnu::no_sanitize_address]] static void fiber_main() {
  for (Fiber& self = fibers[threadIdx.x];;) {
    transfer(self.resume, scheduler);
    start_kernel();
    self.done = true;
    --running;
  }
}

[[gnu::noipa, gnu::no_sanitize_address]] static void create(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack = static_cast<char*>(malloc(STACK_BYTES)), 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

inline void run_block() {
  running = blockDim.x;
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
    Fiber& fiber = fibers[threadIdx.x];
    if (!fiber.stack) create(fiber);
    fiber.done = false;
    fiber.awaited = nullptr;
    fiber.copies.clear();
  }
  // Each warp runs as far as it can before the next, and the order alternates, so that a missing barrier shows.
  for (bool backwards = false; running; backwards = !backwards) {
    bool block_moved = false;
    for (unsigned i = 0; i < blockDim.x / WARP; ++i) {
      const unsigned first = (backwards ? blockDim.x / WARP - 1 - i : i) * WARP;
      for (bool moved = true; moved; block_moved |= moved) {
        moved = false;
        for (threadIdx.x = first; threadIdx.x < first + WARP; ++threadIdx.x) {
          Fiber& fiber = fibers[threadIdx.x];
          if (fiber.done || (fiber.awaited && *fiber.awaited == fiber.awaited_value)) continue;
          fiber.awaited = nullptr;
          transfer(scheduler, fiber.resume);
          moved = block_moved = true;
        }
      }
    }
    if (!block_moved) fail("threads wait for a barrier that the others never reach");
  }
}

template <int N>
inline void check_alignment(const void* address) {
  if (reinterpret_cast<size_t>(address) % (4 * N)) fail("misaligned vector");
}

template <typename Argument>
void launch(void (*kernel)(Argument), unsigned blocks, unsigned threads, int shared_bytes, const void* argument,
            size_t argument_bytes) {
  static void (*current)(Argument);
  static Argument copy;
  if (argument_bytes != sizeof(Argument)) fail("the host's record has another size");
  if (!blocks) fail("empty grid");
  current = kernel;
  memcpy(&copy, argument, sizeof(Argument));
  start_kernel = [] { current(copy); };
  gridDim = {blocks};
  blockDim = {threads};
  shared = static_cast<char*>(malloc(shared_bytes));
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(shared, 0xff, shared_bytes);
    run_block();
  }
  free(shared);
}

}  // namespace emulation

#define EXPORT_KERNEL(name)                                                                                         \
  extern "C" void launch_##name(unsigned blocks, unsigned threads, int shared, const void* argument, size_t size) { \
    emulation::launch(name, blocks, threads, shared, argument, size);                                               \
  }

// CUDA's built-in functions.

inline void __syncthreads() { emulation::meet(emulation::block_meeting, blockDim.x); }
inline void __syncwarp() { emulation::exchange(ALL_LANES, "", 0); }
inline void __threadfence() {}
inline void __threadfence_system() {}
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)(a)*b >> 64; }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }

template <typename T>
T __ldg(const T* address) {
  return *address;
}

template <typename T>
T __shfl_sync(u32 mask, T value, int lane) {
  memcpy(&value, emulation::exchange(mask, &value, sizeof(T))[lane % WARP], sizeof(T));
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

inline u32 __ballot_sync(u32 mask, int vote) {
  const auto boxes = emulation::exchange(mask, &vote, sizeof(vote));
  u32 votes = 0;
  for (int lane = 0; lane < WARP; ++lane) votes |= u32(boxes[lane][0] != 0) << lane;
  return votes & mask;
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

inline u32 atomicCAS(u32* address, u32 expected, u32 value) {
  return atomicExch(address, *address == expected ? value : *address);
}

inline u32 atomicInc(u32* address, u32 limit) { return atomicExch(address, *address >= limit ? 0 : *address + 1); }

template <typename T>
T atomicOr(T* address, T value) {
  return atomicExch(address, *address | value);
}

// The twins of csrc/hardware.cuh.

template <typename T>
T& shared_memory() {
  return *reinterpret_cast<T*>(emulation::shared);
}

template <int N>
Floats<N> load_constant(const float* address) {
  emulation::check_alignment<N>(address);
  return floats<N>(address);
}

template <int N>
void add_atomically(float* address, const Floats<N>& values) {
  emulation::check_alignment<N>(address);
  for (int i = 0; i < N; ++i) address[i] += values.at[i];
}

inline float quick_root(float value) { return std::sqrt(value); }

inline float quick_quotient(float a, float b) { return a / b; }

inline float half_to_float(u16 bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                    : std::ldexp(float(fraction + (exponent ? 1024 : 0)), most(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

inline void prefetch_line(const void*) {}

inline void issue_loads() {}

template <int N>
void copy_async(void* to, const void* from) {
  emulation::check_alignment<N>(to);
  emulation::check_alignment<N>(from);
  memset(to, 0xff, 4 * N);
  emulation::fibers[threadIdx.x].copies.push_back({to, from, 4 * N});
}

inline void await_copies() {
  std::vector<emulation::Copy>& copies = emulation::fibers[threadIdx.x].copies;
  for (const emulation::Copy& copy : copies) memcpy(copy.to, copy.from, copy.bytes);
  copies.clear();
}

inline void mma_tf32(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  u32 own[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  for (u32& bits : own) bits &= 0xffffe000u;
  const auto boxes = emulation::exchange(ALL_LANES, own, sizeof(own));
  const int g = lane_id() / 4, t = lane_id() % 4;
  for (int i = 0; i < 4; ++i) {
    double total = sum[i];
    for (int k = 0; k < 8; ++k) {
      total += double(__uint_as_float(boxes[4 * g + k % 4][i / 2 + k / 4 * 2])) *
               __uint_as_float(boxes[4 * (2 * t + i % 2) + k % 4][4 + k / 4]);
    }
    sum[i] = float(total);
  }
}

inline void await_counter(const int* counter, int target) {
  if (*counter != target) emulation::fail("a phase ended with the wrong amount of work done");
}

inline i64 await_nonzero(const i64* address) {
  if (!*address) emulation::fail("a block waits for one that has not run");
  return *address;
}

template <int N>
Floats<N> load_coherent(const float* address) {
  return load_constant<N>(address);
}
