// Gives each unique row of a sequence lookup its home: one of the positions at which the batch asks for it.
//
// The forward kernel rebuilds a row straight into the output at its home, and the backward kernel reads the gradient of
// a row that has no other position straight from there. Only kernels that are compiled with SEQUENCES do so.
#pragma once

#include "call.cuh"

// An entry of Call::homes is 0 until it is claimed, and then twice one more than the lookup's index, plus this flag.
constexpr u32 REPEATED = 1;

// Called once for each lookup that has a slot.
__device__ __forceinline__ void claim_home(const Call& call, int slot, u32 index) {
  if (!SEQUENCES) return;
  u32 home = *static_cast<const volatile u32*>(call.homes + slot);
  if (!home) home = atomicCAS(call.homes + slot, 0u, 2 * (index + 1));
  if (home && !(home & REPEATED)) atomicOr(call.homes + slot, REPEATED);
}

// Wrong offsets can leave a row without a home. It then takes the first position.
__device__ __forceinline__ int position_of(const Call& call, u32 home) {
  return call.first_lookup + most(home / 2, 1u) - 1;
}

// In the output, or in backward in its gradient.
__device__ __forceinline__ float* row_at(const Call& call, int position) {
  return call.pooled + position * call.pooled_stride;
}
