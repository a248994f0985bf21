// How a block holds a tile on chip. ops/cuda/tiling.py chooses the macros.
//
// A block works on a part of fixed size of each matrix, and larger shapes take several passes. All products are
// linear, so passes simply add up. Indices beyond a shape count as zeros.
//
//   index   in one pass    passes
//   i       PASS_I         I_PASSES, in turn for each tile
//   j       4, one a warp  J_PASSES
//   k       ITEM_K         K_BLOCKS, all within an item
//   r       32             R_PASSES
//   s       16 BANDS       S_PASSES
//
// A tile has up to 64 lines m = (group, i). Both ranks are permuted on chip, so that a lane's share of B, dB and dA is
// whole vectors of memory:
//   place 16 x + 8 y + 2 t + e of the first rank holds r = 16 x + 4 t + 2 y + e;
//   place 8 y + g of band x of the second rank holds s = 2 BANDS g + 2 x + y.
//
// Each factor is split once into a high and a low bf16 half. Shared memory holds matrices of 128-byte lines, whose
// 16-byte chunks are XORed with the line's number modulo 8, so that neither rows nor columns meet in a bank:
//   A [m][half, r]      B [band][half][r][j, s]      C [half][band][m][j, s]
#pragma once

#include "common/shape.cuh"
#include "common/tensor_cores.cuh"
#include "tiles/records.cuh"

constexpr int TILE_THREADS = TILE_WARPS * WARP;
constexpr int TILE_LINES = 64;
// The height of a tensor-core product, which is also a warp's share of the lines, and the width of a band.
constexpr int STRIP = 16;
constexpr int PASS_I = TILE_LINES / TILE_GROUPS;
constexpr int PASS_J = TILE_WARPS;
constexpr int PASS_R = 2 * STRIP;
constexpr int PASS_S = BANDS * STRIP;
constexpr int ITEM_K = 8 / ITEM_ROWS;
// A group has this many sets of eight pairs (i, j).
constexpr int OCTETS = PASS_I * PASS_J / 8;

constexpr u32 LINE = 128, CHUNK = 16, LINE_CHUNKS = LINE / CHUNK;
constexpr u32 A_HALF = LINE / 2, A_BYTES = TILE_LINES * LINE;
constexpr u32 B_HALF = PASS_R * LINE, B_BAND = 2 * B_HALF, B_BYTES = BANDS * B_BAND;
constexpr u32 C_BAND = TILE_LINES * LINE, C_HALF = BANDS * C_BAND, C_BYTES = 2 * C_HALF;

// The part of each matrix B that a block takes in one walk over its tiles.
struct Pass {
  static constexpr int COUNT = J_PASSES * R_PASSES * S_PASSES;

  int j, r, s;

  DEVICE explicit Pass(u32 number)
      : j(number / (R_PASSES * S_PASSES) % J_PASSES), r(number / S_PASSES % R_PASSES), s(number % S_PASSES) {}
};

// Whether `index` is below SIZE. It is below the next multiple of STEP, so the compiler often knows.
template <int SIZE, int STEP>
DEVICE bool is_below(int index) {
  return SIZE % STEP == 0 || index < SIZE;
}

// For lanes whose `line` equals their number modulo 8.
DEVICE u32 swizzled(u32 start, int line, int chunk) {
  return (start + line * LINE + chunk * CHUNK) ^ (lane_id() % LINE_CHUNKS * CHUNK);
}

// This lane's address for the four matrices of 16 lines of B or C that hold the columns of `j`.
DEVICE u32 address_of_columns(int j) {
  return swizzled(0, lane_id() / 16 * 8 + lane_id() % 8, 2 * j + lane_id() / 8 % 2);
}

// This lane's address for the four matrices of a band of one group's C, whose rows are the pairs (i, j) of an octet.
class GroupAddress {
 public:
  // `second` picks the second octet, or the low half if there is only one. `chunk` picks eight places of the band.
  DEVICE GroupAddress(u32 c_start, int second, int chunk) : c_start_(c_start) {
    const int j = lane_id() % PASS_J;
    const int line = lane_id() / PASS_J % 2 + (OCTETS == 2 ? 2 * second : 0);
    const u32 half = OCTETS == 1 ? second * C_HALF : 0;
    in_first_group_ = remembered(half + line * LINE + ((2 * j + chunk) ^ line) * CHUNK);
  }

  DEVICE u32 of(RowWord word) const {
    const u32 line = word.group() * PASS_I;
    return c_start_ + (in_first_group_ ^ (line * LINE + line % LINE_CHUNKS * CHUNK));
  }

 private:
  u32 c_start_, in_first_group_;
};

// One group's C. With two octets, the inner index picks the half. With one, both halves share an operand.
struct GroupMatrix {
  Words at[BANDS][OCTETS] = {};

  template <bool TRANSPOSE>
  DEVICE void load(u32 address) {
    UNROLL for (int band = 0; band < BANDS; ++band) {
      UNROLL for (int half = 0; half < OCTETS; ++half) at[band][half] =
          load_matrices<TRANSPOSE>(address + band * C_BAND + half * C_HALF);
    }
  }
};

// A lane's floats of an item's E or dE: two values of k, for pair g of each octet, in each block of k.
class ItemColumns {
 public:
  using Part = Edge<2, Q3>;

  DEVICE ItemColumns(const Pass& pass, int i_pass)
      : i_(i_pass * PASS_I + lane_id() / 4 / PASS_J),
        j_(pass.j * PASS_J + lane_id() / 4 % PASS_J),
        k_(2 * lane_id() % ITEM_K) {}

  // Which of the item's rows this lane has.
  DEVICE static u32 row() { return 2 * lane_id() % 8 / ITEM_K; }

  DEVICE int first_column() const { return (i_ * Q2 + j_) * Q3 + k_; }

  // From first_column().
  DEVICE static int offset(int block, int octet) { return 2 * octet * Q2 * Q3 + block * ITEM_K; }

  DEVICE Part part(int block, int octet, bool row_exists) const {
    const bool exists = row_exists && is_below<Q1, PASS_I>(i_ + 2 * octet) && is_below<Q2, PASS_J>(j_);
    const int count = Q3 % ITEM_K ? Q3 - k_ - block * ITEM_K : 2;
    return {exists ? count : 0};
  }

 private:
  const int i_, j_, k_;
};
