// Every instruction that plain C++ cannot express. The tests replace this header with host twins.
#pragma once

#include "types.cuh"

// threadIdx.x, hidden from the optimizer. It would otherwise work out every phase's addresses at the start of a
// persistent kernel, and run out of registers to keep them in.
__device__ __forceinline__ u32 thread_id() {
  u32 id;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
  __builtin_assume(id < 1024);
  return id;
}

__device__ __forceinline__ int lane_id() { return thread_id() % WARP; }

__device__ __forceinline__ int warp_id() { return thread_id() / WARP; }

// The block's dynamic shared memory.
template <typename T>
__device__ __forceinline__ T& shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

// Loads global memory that the running kernel does not write.
template <int N>
__device__ __forceinline__ Floats<N> load_constant(const float* address) {
  if constexpr (N == 4) {
    const float4 v = __ldg(reinterpret_cast<const float4*>(address));
    return {v.x, v.y, v.z, v.w};
  } else if constexpr (N == 2) {
    const float2 v = __ldg(reinterpret_cast<const float2*>(address));
    return {v.x, v.y};
  } else {
    return {__ldg(address)};
  }
}

// Loads global memory from L2, where atomics act.
template <int N>
__device__ __forceinline__ Floats<N> load_coherent(const float* address) {
  if constexpr (N == 4) {
    Floats<4> v;
    asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.at[0]), "=f"(v.at[1]), "=f"(v.at[2]), "=f"(v.at[3])
                 : "l"(address)
                 : "memory");
    return v;
  } else {
    return {*static_cast<const volatile float*>(address)};
  }
}

__device__ __forceinline__ float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// These two are within two units in the last place. The exact ones are subroutines, which cost their caller registers.
__device__ __forceinline__ float quick_root(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float quick_quotient(float a, float b) { return __fdividef(a, b); }

#if __CUDA_ARCH__ >= 900
constexpr bool VECTOR_ATOMICS = true;
#else
constexpr bool VECTOR_ATOMICS = false;
#endif

// Adds to global memory atomically: one instruction from sm_90 on, one per float before.
template <int N>
__device__ __forceinline__ void add_atomically(float* address, const Floats<N>& v) {
  if constexpr (N == 4 && VECTOR_ATOMICS) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(v.at[0]), "f"(v.at[1]),
                 "f"(v.at[2]), "f"(v.at[3]));
  } else if constexpr (N == 2 && VECTOR_ATOMICS) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(v.at[0]), "f"(v.at[1]));
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address + i), "f"(v.at[i]));
  }
}

// Brings the 128-byte line at `address` into L2.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Keeps the loads before it there. To save registers, the assembler would otherwise issue each just before its use.
__device__ __forceinline__ void issue_loads() { __syncwarp(__activemask()); }

// Starts a copy of N four-byte words from global to shared memory.
template <int N>
__device__ __forceinline__ void copy_async(void* to, const void* from) {
  const u32 shared = static_cast<u32>(__cvta_generic_to_shared(to));
  if constexpr (N == 4) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(from) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared), "l"(from), "n"(4 * N) : "memory");
  }
}

// Waits for this thread's copies.
__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// sum += a b for a 16 x 8 matrix a and an 8 x 8 matrix b in TF32. With g = lane / 4 and t = lane % 4, a lane holds
// a[g][t], a[g+8][t], a[g][t+4], a[g+8][t+4];  b[t][g], b[t+4][g];  sum[g][2t], [g][2t+1], [g+8][2t], [g+8][2t+1].
__device__ __forceinline__ void mma_tf32(float (&sum)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Waits until another block has raised `*counter` to `target`.
__device__ __forceinline__ void await_counter(const int* counter, int target) {
  while (*static_cast<const volatile int*>(counter) < target) __nanosleep(100);
}

// Waits until another block has written `*address`, and returns its value.
__device__ __forceinline__ i64 await_nonzero(const i64* address) {
  for (;;) {
    if (const i64 value = *static_cast<const volatile i64*>(address)) return value;
  }
}
