// The instructions that plain C++ cannot express, apart from those of tensor_cores.cuh.
// The tests replace both headers with host twins.
#pragma once

#include "common/types.cuh"

#if __CUDA_ARCH__ >= 900
constexpr bool SM90_OR_LATER = true;
#else
constexpr bool SM90_OR_LATER = false;
#endif

DEVICE int lane_id() { return threadIdx.x % WARP; }

DEVICE int warp_id() { return threadIdx.x / WARP; }

// Keeps the compiler from working out a value anew at each use.
DEVICE u32 remembered(u32 value) { return __shfl_sync(ALL_LANES, value, lane_id()); }

// The block's dynamic shared memory.
template <typename T>
DEVICE T& shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

// The address of `pointer` within shared memory.
DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Always 0, which the compiler cannot know, since the host could change it.
__constant__ u32 OPAQUE_ZERO;

// Returns 0, but only once `loaded` has arrived. Adding it to an address orders one load after another.
//
// A warp has six scoreboards, and the assembler tends to put all long loads on one. Waiting for an old load then also
// waits for every newer one, so a prefetch must be issued just after the older loads have arrived.
DEVICE u32 zero_after(u32 loaded) { return loaded & OPAQUE_ZERO; }

// Every kernel starts with this. From sm_90 on it is launched while the one before it is still ending, which saves a
// microsecond or two. The branch keeps the compiler from moving loads of constant memory ahead of the wait.
DEVICE void await_previous_kernel() {
  if constexpr (SM90_OR_LATER) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    if (OPAQUE_ZERO) __trap();
  }
}

// base + index * STRIDE * stride, in one instruction that the compiler does not take apart. A step is below 4 GiB.
template <int STRIDE = 1, typename T>
DEVICE T* advanced(T* base, u32 index, u32 stride = 1) {
  u64 address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(stride * u32(STRIDE * sizeof(T))), "l"(base));
  return reinterpret_cast<T*>(address);
}

// Loads global memory that the running kernel does not write, through L1.
template <int N>
DEVICE Floats<N> load_constant(const float* address) {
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

DEVICE Words load_constant(const Words* address) {
  const uint4 v = __ldg(reinterpret_cast<const uint4*>(address));
  return {v.x, v.y, v.z, v.w};
}

// Loads global memory that is not needed again, or gives zeros unless `exists`.
template <int N>
DEVICE Floats<N> load_once(const float* address, bool exists = true) {
  Floats<N> v = {};
  if constexpr (N == 4) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.v4.f32 {%0, %1, %2, %3}, [%4];}"
                 : "+f"(v.at[0]), "+f"(v.at[1]), "+f"(v.at[2]), "+f"(v.at[3])
                 : "l"(address), "r"(u32(exists)));
  } else if constexpr (N == 2) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.L1::no_allocate.v2.f32 {%0, %1}, [%2];}"
                 : "+f"(v.at[0]), "+f"(v.at[1])
                 : "l"(address), "r"(u32(exists)));
  } else {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.L1::no_allocate.f32 %0, [%1];}"
                 : "+f"(v.at[0])
                 : "l"(address), "r"(u32(exists)));
  }
  return v;
}

// Loads global memory past L1, and leaves it in L2 for another use.
template <int N>
DEVICE Floats<N> load_through_l2(const float* address) {
  if constexpr (N == 4) {
    const float4 v = __ldcg(reinterpret_cast<const float4*>(address));
    return {v.x, v.y, v.z, v.w};
  } else if constexpr (N == 2) {
    const float2 v = __ldcg(reinterpret_cast<const float2*>(address));
    return {v.x, v.y};
  } else {
    return {__ldcg(address)};
  }
}

// Loads an id or an offset without taking room in L1.
DEVICE i64 load_once(const i64* address) {
  i64 value;
  asm("ld.global.nc.L1::no_allocate.s64 %0, [%1];" : "=l"(value) : "l"(address));
  return value;
}

DEVICE int load_once(const int* address) {
  int value;
  asm("ld.global.nc.L1::no_allocate.s32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

// Stores to global memory, in lines that are the first to leave the caches.
template <int N>
DEVICE void store_streaming(float* address, const Floats<N>& v) {
  if constexpr (N == 4) {
    __stcs(reinterpret_cast<float4*>(address), {v.at[0], v.at[1], v.at[2], v.at[3]});
  } else if constexpr (N == 2) {
    __stcs(reinterpret_cast<float2*>(address), {v.at[0], v.at[1]});
  } else {
    __stcs(address, v.at[0]);
  }
}

DEVICE void store_streaming(int* address, int value) { __stcs(address, value); }

// As store_streaming, for an address that may also be in shared memory.
template <int N>
DEVICE void store_anywhere(float* address, const Floats<N>& v) {
  if constexpr (N == 4) {
    asm volatile("st.cs.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(v.at[0]), "f"(v.at[1]), "f"(v.at[2]),
                 "f"(v.at[3]));
  } else if constexpr (N == 2) {
    asm volatile("st.cs.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(v.at[0]), "f"(v.at[1]));
  } else {
    asm volatile("st.cs.f32 [%0], %1;" ::"l"(address), "f"(v.at[0]));
  }
}

// Adds to global memory atomically: one instruction from sm_90 on, one per float before.
template <int N>
DEVICE void add_atomically(float* address, const Floats<N>& v) {
  if constexpr (N == 4 && SM90_OR_LATER) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address), "f"(v.at[0]), "f"(v.at[1]),
                 "f"(v.at[2]), "f"(v.at[3]));
  } else if constexpr (N == 2 && SM90_OR_LATER) {
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(address), "f"(v.at[0]), "f"(v.at[1]));
  } else {
    UNROLL for (int i = 0; i < N; ++i) asm volatile("red.global.add.f32 [%0], %1;" ::"l"(address + i), "f"(v.at[i]));
  }
}

// An atomic OR in global memory. Unlike atomicOr, it never makes the old value come back.
DEVICE void set_bits(u32* word, u32 mask) { asm volatile("red.global.or.b32 [%0], %1;" ::"l"(word), "r"(mask)); }

// Starts bringing memory into L2, where one instruction can. Address and size are multiples of 16 bytes.
DEVICE void prefetch(const void* address, u32 bytes) {
  if constexpr (SM90_OR_LATER) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
  }
}

// Starts a copy of 16 bytes from global to shared memory. Unless the source `exists`, it writes zeros.
DEVICE void copy_async(u32 to, const Words* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

// Waits for this thread's copies.
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// This root and quotient are within two units in the last place. The exact ones are subroutines, which cost their
// caller registers.
DEVICE float quick_root(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

DEVICE float quick_quotient(float a, float b) { return __fdividef(a, b); }

// Waits until other blocks have raised `*counter` to `target`.
DEVICE void await_counter(const int* counter, int target) {
  while (*static_cast<const volatile int*>(counter) < target) __nanosleep(100);
}

// Waits until another block has written `*address`, and returns its value.
DEVICE i64 await_nonzero(const i64* address) {
  for (;;) {
    const i64 value = *static_cast<const volatile i64*>(address);
    if (value) return value;
  }
}
