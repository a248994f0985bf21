// The sizes that follow from a table's shape. ops/cuda/tiling.py defines Q1, Q2, Q3, R1, R2 and chooses the tiles.
//
// Slices of the three cores are A [Q1 x R1], B [R1 x Q2 R2] and D [R2 x Q3]. A prefix has the product C = A B, and
// a row is E = C D. A pass covers PASS_Q2 values of the middle column digit, so that large slices fit on chip.
#pragma once

#include "call.cuh"

constexpr int WARPS = THREADS / WARP;
constexpr int PASSES = Q2 / PASS_Q2;
// Floats between rows of the row buffer, which are read four at a time.
constexpr int ROW_STRIDE = round_up(Q1 * Q2 * Q3, 4);
// The rows of C that meet one slice D in a pass: a pair (i, j) of leading column digits each.
constexpr int PAIRS = Q1 * PASS_Q2;

// The floats of a cache line.
constexpr int LINE_FLOATS = 32;

// Tensor-core tiles are TILE wide and DEPTH deep. Shared memory is padded to those sizes with zeros.
constexpr int R1_PADDED = round_up(R1, TILE);
constexpr int R2_PADDED = round_up(R2, DEPTH);
// A chunk's slices A are stacked to HEIGHT rows; a pass's part of B has WIDTH columns.
constexpr int HEIGHT = round_up(CHUNK_GROUPS * Q1, TILE);
constexpr int WIDTH = round_up(PASS_Q2 * R2_PADDED, TILE);

constexpr int A_FLOATS = Q1 * R1, B_FLOATS = R1 * Q2 * R2, D_FLOATS = R2 * Q3;

// Where the floats of pair `pair` start in a row.
__device__ __forceinline__ int column_of(int pair, int pass) {
  return (pair / PASS_Q2 * Q2 + pass * PASS_Q2 + pair % PASS_Q2) * Q3;
}
