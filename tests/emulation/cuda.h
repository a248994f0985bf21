// Stands in for CUDA itself, so that g++ can compile and run the kernels.
//
// Blocks run one after another. A block's threads are fibers that switch only at barriers and warp collectives.
// Asynchronous copies land as late as they may, and shared memory starts as NaNs, so that a missing wait or an
// unwritten value shows in the result.
#pragma once

#include <ucontext.h>

// C's headers, which compile much faster than those of C++.
#include <stdio.h>
#include <stdlib.h>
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
static Index threadIdx, blockIdx, blockDim, gridDim;

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

#include "common/types.cuh"

inline int lane_id() { return threadIdx.x % WARP; }
inline int warp_id() { return threadIdx.x / WARP; }

namespace emulation {

constexpr int MAX_THREADS = 1024, MAX_COPIES = 8;
// With a power of two, the tops of all stacks would compete for the same few lines of the processor's cache.
constexpr int STACK_BYTES = 64 * 1024 + 9 * 64;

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

  [[gnu::always_inline, gnu::no_sanitize_address]] bool can_run() const { return *awaited != awaited_value; }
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
static unsigned blocks_started;  // a thread that has ended waits for this to change
static bool has_awaited_previous_kernel;

[[noreturn]] inline void fail(const char* why) {
  fprintf(stderr, "kernel emulation: %s (block %u, thread %u)\n", why, blockIdx.x, threadIdx.x);
  abort();
}

#ifdef __x86_64__

// Saves the running thread's place in `from`, laid out as by __builtin_setjmp, and goes on at the one in `to`. Unlike the
// portable form below, it makes no call that never returns, after which the processor would mispredict every return.
[[gnu::always_inline]] inline void transfer(void** from, void** to) {
  asm volatile(
      "lea 1f(%%rip), %%rax; mov %%rbp, (%0); mov %%rax, 8(%0); mov %%rsp, 16(%0);"
      "mov (%1), %%rbp; mov 16(%1), %%rsp; jmp *8(%1); 1:"
      : "+D"(from), "+S"(to)
      :
      : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0", "xmm1", "xmm2",
        "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15",
        "cc", "memory");
}

#else

[[gnu::noinline, gnu::no_sanitize_address]] static void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa, gnu::no_sanitize_address]] static void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

#endif

// Lets the next lane of this warp run that can. After the warp's last lane it is the scheduler's turn.
[[gnu::noipa, gnu::no_sanitize_address]] static void pass_on() {
  void** const from = fibers[threadIdx.x].resume;
  void** to = scheduler;
  for (unsigned next = threadIdx.x + 1; next % WARP; ++next) {
    if (fibers[next].can_run()) {
      threadIdx.x = next;
      to = fibers[next].resume;
      break;
    }
  }
  transfer(from, to);
}

[[gnu::always_inline]] inline void meet(Meeting& meeting, unsigned size) {
  if (++meeting.arrived == size) {
    meeting = {0, meeting.generation + 1};
    return;
  }
  Fiber& self = fibers[threadIdx.x];
  self.awaited = &meeting.generation;
  self.awaited_value = meeting.generation;
  pass_on();
}

// Posts `size` bytes, waits for the lanes of `mask`, and returns the warp's mailboxes.
[[gnu::always_inline]] inline auto exchange(u32 mask, const void* value, int size) {
  const int first = threadIdx.x / WARP * WARP;
  Meeting& meeting = warp_meetings[first + __builtin_ctz(mask)];
  auto boxes = mailboxes[meeting.generation % 2] + first;
  memcpy(boxes[threadIdx.x % WARP], value, size);
  meet(meeting, mask == ALL_LANES ? WARP : __builtin_popcount(mask));
  return boxes;
}

[[gnu::no_sanitize_address]] static void fiber_main() {
  Fiber& self = fibers[threadIdx.x];
  self.awaited = &blocks_started;
  self.awaited_value = blocks_started;
  transfer(self.resume, scheduler);
  for (;;) {
    self.num_copies = 0;
    start_kernel();
    self.awaited = &blocks_started;
    self.awaited_value = blocks_started;
    --running;
    pass_on();
  }
}

[[gnu::noipa, gnu::no_sanitize_address]] static void create(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack = static_cast<char*>(malloc(STACK_BYTES)), 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Runs the lanes of a warp in turn, until all wait for another warp or have ended. Returns whether any has run.
[[gnu::noipa, gnu::no_sanitize_address]] static bool run_warp(unsigned first) {
  for (bool moved = false;; moved = true) {
    unsigned thread = first;
    while (thread < first + WARP && !fibers[thread].can_run()) ++thread;
    if (thread == first + WARP) return moved;
    threadIdx.x = thread;
    transfer(scheduler, fibers[thread].resume);
  }
}

[[gnu::noinline]] static void run_block() {
  running = blockDim.x;
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x)
    if (!fibers[threadIdx.x].stack) create(fibers[threadIdx.x]);
  ++blocks_started;
  // Each warp runs as far as it can before the next, and the order alternates, so that a missing barrier shows.
  for (bool backwards = false; running; backwards = !backwards) {
    bool block_moved = false;
    for (unsigned i = 0; i < blockDim.x / WARP; ++i)
      block_moved |= run_warp((backwards ? blockDim.x / WARP - 1 - i : i) * WARP);
    if (!block_moved) fail("threads wait for a barrier that the others never reach");
  }
}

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
  if (!blocks) fail("empty grid");
  const auto call = [&]<size_t... I>(std::index_sequence<I...>) {
    kernel(argument<Parameters>(arguments[I], sizes[I])...);
  };
  static decltype(&call) current;
  current = &call;
  start_kernel = [] { (*current)(std::index_sequence_for<Parameters...>{}); };
  has_awaited_previous_kernel = false;
  gridDim = {blocks};
  blockDim = {threads};
  shared = static_cast<char*>(malloc(shared_bytes));
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(shared, 0xff, shared_bytes);
    run_block();
  }
  free(shared);
  if (!has_awaited_previous_kernel) fail("the kernel does not wait for the one before it");
}

}  // namespace emulation

#define EXPORT_KERNEL(name)                                                                             \
  extern "C" [[gnu::visibility("default")]] void launch_##name(unsigned blocks, unsigned threads,       \
                                                               int shared, void** arguments, int* sizes) { \
    emulation::launch(name, blocks, threads, shared, arguments, sizes);                                        \
  }

// CUDA's built-in functions.

inline void __syncthreads() { emulation::meet(emulation::block_meeting, blockDim.x); }
inline void __syncwarp() { emulation::exchange(ALL_LANES, "", 0); }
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
u32 __match_any_sync(u32 mask, T value) {
  const auto boxes = emulation::exchange(mask, &value, sizeof(value));
  u32 equal = 0;
  for (int lane = 0; lane < WARP; ++lane) equal |= u32(!__builtin_memcmp(boxes[lane], &value, sizeof(value))) << lane;
  return equal & mask;
}

inline u32 __reduce_max_sync(u32 mask, u32 value) {
  const auto boxes = emulation::exchange(mask, &value, sizeof(value));
  for (int lane = 0; lane < WARP; ++lane) value = most(value, boxes[lane][0]);
  return value;
}

inline u32 __reduce_or_sync(u32 mask, u32 value) {
  const auto boxes = emulation::exchange(mask, &value, sizeof(value));
  for (int lane = 0; lane < WARP; ++lane) value |= boxes[lane][0];
  return value;
}

inline int __reduce_add_sync(u32 mask, int value) {
  const auto boxes = emulation::exchange(mask, &value, sizeof(value));
  int sum = 0;
  for (int lane = 0; lane < WARP; ++lane) sum += boxes[lane][0];
  return sum;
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
