// Gives each unique row its home: the place in the output of one of the lookups that ask for it.
//
// The backward kernel reads the gradient of a row that has no other lookup straight from there, and only the repeated
// rows go through the row buffer. In a sequence, grouping finds the homes, and the forward kernel rebuilds each row
// into its own. For bags, the backward kernel finds those of each round where that pays (scatter.cuh).
#pragma once

#include "call.cuh"

// An entry of Call::homes is 0 until it is claimed, and then twice one more than a place, plus this flag. A place is
// the index of a lookup in a sequence, or of four floats in a pooled output.
constexpr u32 REPEATED = 1;

// Called once for each lookup. Those without a row have a negative slot.
template <int N>
__device__ __forceinline__ void claim_homes(const Call& call, const int (&slots)[N], const u32 (&places)[N]) {
  u32 homes[N];
#pragma unroll
  for (int i = 0; i < N; ++i)
    homes[i] = slots[i] < 0 ? REPEATED : *static_cast<const volatile u32*>(call.homes + slots[i]);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (!homes[i]) homes[i] = atomicCAS(call.homes + slots[i], 0u, 2 * (places[i] + 1));
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (homes[i] && !(homes[i] & REPEATED)) atomicOr(call.homes + slots[i], REPEATED);
  }
}

// For the groupings.
__device__ __forceinline__ void claim_home(const Call& call, int slot, u32 index) {
  if (SEQUENCES) claim_homes<1>(call, {slot}, {index});
}

// The homes of a round's rows, from its first slot on.
__device__ __forceinline__ const u32* homes_of_round(const Call& call, int first_slot) {
  return call.homes + (SEQUENCES ? first_slot : 0);
}

// Whether a row's gradient is in the row buffer. Wrong offsets can leave a row without a home.
__device__ __forceinline__ bool is_buffered(u32 home) { return !home || home & REPEATED; }

// In a sequence. A row without a home takes the first position.
__device__ __forceinline__ int position_of(const Call& call, u32 home) {
  return call.first_lookup + most(home / 2, 1u) - 1;
}

// In the output, or in backward in its gradient.
__device__ __forceinline__ float* row_at(const Call& call, int position) {
  return call.pooled + position * call.pooled_stride;
}

__device__ __forceinline__ const float* gradient_at(const Call& call, u32 home) {
  return SEQUENCES ? row_at(call, position_of(call, home)) : call.pooled + 4 * i64(home / 2 - 1);
}
