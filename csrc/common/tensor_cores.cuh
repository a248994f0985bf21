// Matrix instructions on bf16 numbers, two to a word, with fp32 sums.
//
// Lane 4 g + t of a warp holds row g, and columns 2 t and 2 t + 1, of an 8 x 8 matrix. A right factor is held
// transposed. Larger operands are several such matrices, first down the rows and then along the columns.
#pragma once

#include "common/hardware.cuh"

// Whether four warps can multiply together, with the right factor straight from shared memory. Only Hopper can.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(WITHOUT_WGMMA)
constexpr bool WGMMA = true;
#else
constexpr bool WGMMA = false;
#endif

// Two floats, each rounded to the nearest bf16.
DEVICE u32 to_bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 transposed(u32 matrix) {
  u32 result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

// Loads four matrices from shared memory. Lane 8 i + n gives the address of row n of matrix i.
template <bool TRANSPOSE>
DEVICE Words load_matrices(u32 address) {
  Words v;
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.at[0]), "=r"(v.at[1]), "=r"(v.at[2]), "=r"(v.at[3])
                 : "r"(address)
                 : "memory");
  }
  return v;
}

// The reverse of load_matrices<true>.
DEVICE void store_transposed(u32 address, const Words& v) {
  if constexpr (SM90_OR_LATER) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.at[0]),
                 "r"(v.at[1]), "r"(v.at[2]), "r"(v.at[3])
                 : "memory");
  } else {
    UNROLL for (int i = 0; i < 4; ++i) {
      const u32 row = __shfl_sync(ALL_LANES, address, 8 * i + lane_id() / 4);
      asm volatile("st.shared.u32 [%0], %1;" ::"r"(row + lane_id() % 4 * 4), "r"(transposed(v.at[i])) : "memory");
    }
  }
}

// Four sums += left right, for a left factor of 16 x 16 and a right one of 16 x 8.
DEVICE void multiply_16_deep(float* sums, const Words& left, u32 right0, u32 right1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "r"(right0), "r"(right1));
}

#define SIXTEEN_SUMS(s)                                                                                       \
  "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]), "+f"(s[4]), "+f"(s[5]), "+f"(s[6]), "+f"(s[7]), "+f"(s[8]), \
      "+f"(s[9]), "+f"(s[10]), "+f"(s[11]), "+f"(s[12]), "+f"(s[13]), "+f"(s[14]), "+f"(s[15])

// Starts sums += left right on four warps, for a left factor of 64 x 16 and a right one of 16 x 32. The right one is
// in shared memory, in swizzled lines of 128 bytes. Its depth runs along the lines, or with TRANSPOSE down them.
template <bool TRANSPOSE>
DEVICE void start_wide_product(float (&sums)[16], const Words& left, u32 right) {
  if constexpr (WGMMA) {
    // The descriptor's fields, in units of 16 bytes: eight lines take 1,024 bytes, and the swizzle is that of 128.
    constexpr u32 EIGHT_LINES = 64, SWIZZLE = 1u << 30;
    const u64 descriptor = u64(SWIZZLE | EIGHT_LINES) << 32 | ((right >> 4) + (EIGHT_LINES << 16));
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, 1, 1, 1, "
        "%21;"
        : SIXTEEN_SUMS(sums)
        : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]), "l"(descriptor), "n"(int(TRANSPOSE))
        : "memory");
  }
}

// Calls `start`, which starts wide products into `sums`, and waits for them.
template <int N, typename Start>
DEVICE void run_wide_products(float (&sums)[N][16], Start start) {
  // The empty statements keep the compiler from moving a use of the sums in between.
  UNROLL for (auto& own : sums) asm volatile("" : SIXTEEN_SUMS(own)::"memory");
  if constexpr (WGMMA) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  if constexpr (WGMMA) asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  UNROLL for (auto& own : sums) asm volatile("" : SIXTEEN_SUMS(own)::"memory");
}

// A barrier of the block, after which wide products see what its threads have written to shared memory.
DEVICE void sync_for_wide_products() {
  if constexpr (WGMMA) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}
