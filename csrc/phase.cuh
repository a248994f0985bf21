// Orders the phases of a persistent kernel.
//
// Blocks or warps take a phase's work by ticket, so an idle one steals whatever is next, and the phase ends when every
// piece is reported done. Only running blocks hold tickets: the grid need not be resident at once, and cannot deadlock.
#pragma once

#include "call.cuh"

class Phases {
 public:
  __device__ explicit Phases(const Call& call) : call_(call) {}

  // Called by one thread. A ticket at or above the phase's size means that nothing is left.
  // An atomicAdd would be merged across the warp by the compiler, which makes the caller wait for it at once.
  __device__ __forceinline__ int take_ticket() const {
    return atomicInc(reinterpret_cast<u32*>(counters()), 0x7fffffff);
  }

  // Each thread reports the pieces that it took tickets for. The block waits for all `size` unless the kernel ends
  // here.
  __device__ __forceinline__ void finish(int finished, int size, bool last) {
    if (last) return;
    __syncthreads();
    if (finished) {
      __threadfence();
      atomicAdd(counters() + 1, finished);
    }
    __syncthreads();
    if (thread_id() == 0) {
      await_counter(counters() + 1, size);
      __threadfence();
    }
    __syncthreads();
    ++phase_;
  }

  // A whole phase in which a block calls work(ticket).
  template <typename Work>
  __device__ __forceinline__ void run_by_block(int size, bool last, Work work) {
    __shared__ int tickets[2];
    const auto share = [](int ticket, int turn) {
      if (thread_id() == 0) tickets[turn % 2] = ticket;
      __syncthreads();
      return tickets[turn % 2];
    };
    run(thread_id() == 0, gridDim.x, size, last, share, work);
  }

  // A whole phase in which a warp calls work(ticket).
  template <typename Work>
  __device__ __forceinline__ void run_by_warp(int size, bool last, Work work) {
    const auto share = [](int ticket, int) { return __shfl_sync(ALL_LANES, ticket, 0); };
    run(lane_id() == 0, gridDim.x * (THREADS / WARP), size, last, share, work);
  }

 private:
  template <typename Share, typename Work>
  __device__ __forceinline__ void run(bool leads, int workers, int size, bool last, Share share, Work work) {
    int next = leads ? take_ticket() : 0;
    for (int finished = 0;; ++finished) {
      const int ticket = share(next, finished);
      if (ticket >= size) return finish(leads ? finished : 0, size, last);
      // The next ticket is under way during the work, except near the end, where it could keep work from an idle
      // worker.
      const bool early = ticket + 2 * workers < size;
      if (leads && early) next = take_ticket();
      work(ticket);
      if (leads && !early) next = take_ticket();
    }
  }

  // A phase has two: the tickets taken, and the pieces done.
  __device__ __forceinline__ int* counters() const { return call_.tickets + 2 * phase_; }

  const Call& call_;
  int phase_ = 0;
};

__device__ __forceinline__ int total_rows(const Call& call) { return call.counts[call.num_slices].rows; }

__device__ __forceinline__ int last_round(const Call& call) { return total_rows(call) / call.round_rows; }

// Whether the backward kernel reads the gradients of unrepeated rows from their homes (homes.cuh).
__device__ __forceinline__ bool uses_homes(const Call& call) {
  return SEQUENCES || (HOMES && call.homes && total_rows(call) >= call.home_rows);
}

// The chunks of one round, or of several.
struct ChunkRange {
  int first_chunk, chunks, first_slot;

  __device__ ChunkRange(const Call& call, int round, int rounds = 1)
      : first_chunk(call.rounds[round].first_chunk),
        chunks(call.rounds[round + rounds].first_chunk - first_chunk),
        first_slot(round * call.round_rows) {}
};
