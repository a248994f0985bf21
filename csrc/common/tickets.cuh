// Shares out a kernel's work: each block draws the number of its next piece from one counter, so an idle block steals
// whatever is left. Only running blocks hold work, so the grid need not be resident at once.
#pragma once

#include "common/hardware.cuh"

// Calls work(ticket) on whole blocks, once for each ticket below `count`, and returns how many this block took.
//
// Every block draws exactly one ticket too many, and the last of those takes `*counter` back to 0 for the next kernel.
// `mailbox` is shared memory, which `work` may use for other things after a barrier.
template <typename Work>
DEVICE int for_each_ticket(u32* counter, int count, int& mailbox, Work work) {
  for (int taken = 0;; ++taken) {
    int ticket = threadIdx.x == 0 ? atomicInc(counter, count + gridDim.x - 1) : 0;
    __syncthreads();
    if (threadIdx.x == 0) mailbox = ticket;
    __syncthreads();
    ticket = mailbox;
    if (ticket >= count) return taken;
    work(ticket);
  }
}

// Reports this block's `taken` tickets as done, and waits until all `count` are. Then it sees what their work wrote.
// Whoever holds a ticket is running, so this cannot deadlock.
DEVICE void await_tickets(int* done, int taken, int count) {
  if (threadIdx.x == 0) {
    __threadfence();
    if (taken) atomicAdd(done, taken);
    await_counter(done, count);
    __threadfence();
  }
  __syncthreads();
}
