// Splits the first and the last cores into halves ahead of the tiles, in the order in which those read them.
//
// A matrix A becomes [r pass][i] lines, as in shared memory. A matrix D becomes [s pass][k block][band] operands, of
// which a lane holds one vector. The grid has the same number of blocks for each table.
#pragma once

#include "tiles/halves.cuh"

constexpr int PACK_THREADS = 256;
constexpr int A_LINES = I_PASSES * PASS_I;
constexpr int A_VECTORS = R_PASSES * A_LINES * LINE_CHUNKS;
constexpr int OPERAND_VECTORS = 4 * ITEM_K;
constexpr int D_PASS_VECTORS = K_BLOCKS * BANDS * OPERAND_VECTORS;
constexpr int D_VECTORS = S_PASSES * D_PASS_VECTORS;

struct PackedCores {
  Words* a;
  Words* d;
};

// Calls visit(table, index) for each index below count(table).
template <typename Count, typename Visit>
DEVICE void for_each_index_of_tables(const Wave& wave, Count count, Visit visit) {
  const u32 blocks = gridDim.x / wave.num_tables;
  const Table table = wave.tables[blockIdx.x / blocks];
  const u32 first = blockIdx.x % blocks * blockDim.x + threadIdx.x;
  for (u32 index = first; index < count(table); index += blocks * blockDim.x) visit(table, index);
}

// A thread takes one chunk of each half of a line.
DEVICE void pack_first_cores(const Wave& wave, Words* packed) {
  constexpr u32 CHUNKS = LINE_CHUNKS / 2;
  const auto count = [](const Table& table) { return table.p1 * (A_VECTORS / 2); };
  for_each_index_of_tables(wave, count, [&](const Table& table, u32 index) {
    const u32 line = index / CHUNKS, chunk = index % CHUNKS;
    const int i = line % A_LINES, r_pass = line / A_LINES % R_PASSES, d1 = line / (A_LINES * R_PASSES);
    const Core* from = table.core[0] + (d1 * Q1 + i) * R1;
    float values[8];
    UNROLL for (int place = 0; place < 8; ++place) {
      const int r = r_pass * PASS_R + chunk / 2 * STRIP + place / 2 * 4 + chunk % 2 * 2 + place % 2;
      values[place] = i < Q1 && r < R1 ? load_constant<1>(from + r).at[0] : 0.f;
    }
    const Halves halves = split_eight(values);
    Words* to = packed + u64(table.first_a) * A_VECTORS + line * LINE_CHUNKS + chunk;
    to[0] = halves.high;
    to[CHUNKS] = halves.low;
  });
}

// Where the four floats (y, e) of a packed vector of D come from. For the forward pass D is a right factor, and e
// counts along s. For the backward pass it is a left factor, and e counts along k.
template <bool FORWARD>
struct LastCoreVector {
  int d3, s, k;

  DEVICE explicit LastCoreVector(u32 index) {
    const int lane = index % OPERAND_VECTORS, band = index / OPERAND_VECTORS % BANDS;
    const int block = index / (OPERAND_VECTORS * BANDS) % K_BLOCKS, s_pass = index / D_PASS_VECTORS % S_PASSES;
    const int g = FORWARD ? lane % 4 * 2 : lane / (ITEM_K / 2);
    d3 = index / D_VECTORS;
    s = s_pass * PASS_S + 2 * BANDS * g + 2 * band;
    k = block * ITEM_K + (FORWARD ? lane / 4 : lane % (ITEM_K / 2) * 2);
  }

  DEVICE int s_of(int place) const { return s + place / 2 + (FORWARD ? place % 2 * 2 * BANDS : 0); }
  DEVICE int k_of(int place) const { return k + (FORWARD ? 0 : place % 2); }
  DEVICE bool exists(int place) const { return s_of(place) < R2 && k_of(place) < Q3; }
  DEVICE int offset(int place) const { return d3 * D_FLOATS + s_of(place) * Q3 + k_of(place); }
};

DEVICE u32 packed_last_vectors(const Table& table) { return table.p3.value * D_VECTORS; }

template <bool FORWARD>
DEVICE void pack_last_cores(const Wave& wave, Words* packed) {
  const auto count = [](const Table& table) { return packed_last_vectors(table); };
  for_each_index_of_tables(wave, count, [&](const Table& table, u32 index) {
    const LastCoreVector<FORWARD> own(index);
    float values[4];
    UNROLL for (int place = 0; place < 4; ++place) values[place] =
        own.exists(place) ? load_constant<1>(table.core[2] + own.offset(place)).at[0] : 0.f;
    packed[u64(table.first_d) * D_VECTORS + index] = split_four(values);
  });
}
