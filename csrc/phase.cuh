// Orders the phases of a persistent kernel.
//
// Blocks take a phase's work by ticket, so an idle block steals whatever is next, and the phase ends when every piece
// is reported done. Only running blocks hold tickets: the grid need not be resident at once, and cannot deadlock.
#pragma once

#include "call.cuh"

class Phases {
 public:
  __device__ explicit Phases(const Call& call) : counters_(call.tickets) {}

  // Called by one thread. A ticket at or above the phase's size means that nothing is left.
  __device__ __forceinline__ int take_ticket() const { return atomicAdd(counters_, 1); }

  // Reports this block's `finished` pieces, and waits for all `size` unless the kernel ends here.
  __device__ __forceinline__ void finish(int finished, int size, bool last = false) {
    if (last) return;
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      if (finished) atomicAdd(counters_ + 1, finished);
      await_counter(counters_ + 1, size);
      __threadfence();
    }
    __syncthreads();
    counters_ += 2;
  }

  // A whole phase in which a block calls work(ticket). The next ticket is under way meanwhile.
  template <typename Work>
  __device__ __forceinline__ void run(int size, bool last, Work work) {
    __shared__ int tickets[2];
    int next = threadIdx.x == 0 ? take_ticket() : 0;
    for (int finished = 0;; ++finished) {
      if (threadIdx.x == 0) tickets[finished % 2] = next;
      __syncthreads();
      const int ticket = tickets[finished % 2];
      if (ticket >= size) return finish(finished, size, last);
      // Near the end, a ticket taken early could keep work from an idle block.
      const bool early = ticket + int(gridDim.x) * 2 < size;
      if (threadIdx.x == 0 && early) next = take_ticket();
      work(ticket);
      if (threadIdx.x == 0 && !early) next = take_ticket();
    }
  }

 private:
  int* counters_;
};

__device__ __forceinline__ int total_rows(const Call& call) { return call.counts[call.num_slices].rows; }

__device__ __forceinline__ int last_round(const Call& call) { return total_rows(call) / call.round_rows; }
