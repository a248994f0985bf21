// The sizes that follow from a table's shape, for which the macros Q1, Q2, Q3, R1 and R2 stand.
//
// The matrices of the three cores are A [i, r], B [r, j, s] and D [s, k], with i < Q1, j < Q2, k < Q3, r < R1 and
// s < R2. A prefix has the product C = A B, and a row is E [i, j, k] = C D.
#pragma once

#include "common/types.cuh"

constexpr int A_FLOATS = Q1 * R1;
constexpr int B_FLOATS = R1 * Q2 * R2;
constexpr int D_FLOATS = R2 * Q3;
// The floats from one row of the row buffer, or of a cache, to the next.
constexpr int ROW_STRIDE = round_up(Q1 * Q2 * Q3, 4);
