// Runs a grid. Blocks run one after another, and their threads are fibers that switch at barriers and warp collectives.
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include "cuda.h"

namespace emulation {

// With a power of two, the tops of all stacks would compete for the same few lines of the processor's cache.
constexpr int STACK_BYTES = 64 * 1024 + 9 * 64;

struct Meeting {
  unsigned arrived, generation;
};

static void* scheduler[5];
static Meeting block_meeting, warp_meetings[MAX_THREADS];  // a warp's by the first lane of the mask
static Mailbox mailboxes[2][MAX_THREADS];
static void (*start_kernel)();
static int running;
static unsigned blocks_started;  // a thread that has ended waits for this to change

void fail(const char* why) {
  fprintf(stderr, "kernel emulation: %s (block %u, thread %u)\n", why, blockIdx.x, threadIdx.x);
  abort();
}

#ifdef __x86_64__

// Saves the running thread's place in `from`, laid out as by __builtin_setjmp, and goes on at the one in `to`. Unlike
// the portable form below, it makes no call that never returns, after which the processor would mispredict every
// return.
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

[[gnu::noinline]] static void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] static void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

#endif

// Lets the next lane of this warp run that can. After the warp's last lane it is the scheduler's turn.
[[gnu::always_inline]] inline void pass_on() {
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

[[gnu::always_inline]] inline const Mailbox* exchange_bytes(u32 mask, const void* value, int size) {
  const int first = threadIdx.x / WARP * WARP;
  Meeting& meeting = warp_meetings[first + __builtin_ctz(mask)];
  Mailbox* const boxes = mailboxes[meeting.generation % 2] + first;
  memcpy(boxes[threadIdx.x % WARP], value, size);
  meet(meeting, mask == ALL_LANES ? WARP : __builtin_popcount(mask));
  return boxes;
}

const Mailbox* exchange(u32 mask, u64 value) { return exchange_bytes(mask, &value, sizeof(value)); }

const Mailbox* exchange(u32 mask, const Mailbox& values) { return exchange_bytes(mask, values, sizeof(values)); }

unsigned meetings_of_warp() { return warp_meetings[warp_id() * WARP].generation; }

static void fiber_main() {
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

[[gnu::noipa]] static void create(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack = static_cast<char*>(malloc(STACK_BYTES)), 0, STACK_BYTES};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Runs the lanes of a warp in turn, until all wait for another warp or have ended. Returns whether any has run.
[[gnu::noipa]] static bool run_warp(unsigned first) {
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

void run_grid(void (*start)(), unsigned blocks, unsigned threads, int shared_bytes) {
  if (!blocks) fail("empty grid");
  start_kernel = start;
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

void __syncthreads() { emulation::meet(emulation::block_meeting, blockDim.x); }

u32 __ballot_sync(u32 mask, int vote) {
  const auto boxes = emulation::exchange(mask, vote);
  u32 votes = 0;
  for (int lane = 0; lane < WARP; ++lane) votes |= u32(boxes[lane][0] != 0) << lane;
  return votes & mask;
}

u32 __match_any_sync(u32 mask, u64 value) {
  const auto boxes = emulation::exchange(mask, value);
  u32 equal = 0;
  for (int lane = 0; lane < WARP; ++lane) equal |= u32(!__builtin_memcmp(boxes[lane], &value, sizeof(value))) << lane;
  return equal & mask;
}

u32 __reduce_max_sync(u32 mask, u32 value) {
  const auto boxes = emulation::exchange(mask, value);
  for (int lane = 0; lane < WARP; ++lane) value = most(value, boxes[lane][0]);
  return value;
}

u32 __reduce_or_sync(u32 mask, u32 value) {
  const auto boxes = emulation::exchange(mask, value);
  for (int lane = 0; lane < WARP; ++lane) value |= boxes[lane][0];
  return value;
}

int __reduce_add_sync(u32 mask, int value) {
  const auto boxes = emulation::exchange(mask, value);
  int sum = 0;
  for (int lane = 0; lane < WARP; ++lane) sum += boxes[lane][0];
  return sum;
}
