// Rebuilds the unique rows of a round into the row buffer. The prefix products C never leave the chip.
//
// A warp owns a part: as many groups of a chunk as fill 16 rows of stacked slices A. It needs no other warp, so there
// is no barrier. B and D stream from global memory through registers. A warp's shared memory holds the part's C and
// the last digits of its rows.
#pragma once

#include "digits.cuh"
#include "edges.cuh"
#include "items.cuh"
#include "phase.cuh"

constexpr int PART_GROUPS = TILE / Q1;
constexpr int CHUNK_PARTS = ceil_div(CHUNK_GROUPS, PART_GROUPS);

struct Part {
  const Table* table;
  int d2, groups;
  int first_slot, end_slot;
  Group group;  // this lane's; beyond the last one, an empty one at the part's end

  // A chunk with many rows is cut into more parts than its groups need, to share the rows among warps.
  __device__ __forceinline__ static int count(const Chunk& chunk) {
    constexpr int PART_ROWS = 64;
    return least(most(ceil_div(chunk.groups, PART_GROUPS), least(chunk.rows / PART_ROWS, CHUNK_PARTS)), chunk.groups);
  }

  __device__ __forceinline__ Part(const Call& call, const Chunk& chunk, u32 index, u32 count)
      : table(call.tables + chunk.table), d2(chunk.d2) {
    const int first = index * chunk.groups / count, own = first + lane_id();
    groups = (index + 1) * chunk.groups / count - first;
    group = own < chunk.groups ? call.groups[chunk.first_group + own] : Group{0, chunk.first_slot + chunk.rows};
    first_slot = most(__shfl_sync(ALL_LANES, group.first_slot, 0), chunk.first_slot);
    end_slot = __shfl_sync(ALL_LANES, group.first_slot, groups);
    group.first_slot = least(group.first_slot, end_slot);
  }
};

class alignas(16) RowBuilder {
 public:
  // Writes the rows of a part of the round that starts at `round_slot`.
  __device__ __forceinline__ void build(const Call& call, const Part& part, int round_slot) {
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      Digits digits = request_digits(call, part, part.first_slot);
      multiply_prefixes(part, pass, [&] { list_digits(digits); });
      write_rows(call, part, round_slot, pass);
    }
  }

  // With three cells each, four lanes cover a group of a table of 56 million rows at once.
  using Digits = DigitReader<WARP, (PART_GROUPS > 8 ? 16 : 8), 3>;

  __device__ __forceinline__ static Digits request_digits(const Call& call, const Part& part, int first_slot) {
    const int group = Digits::own_group();
    const u32 first_cell = first_cell_of(*part.table, __shfl_sync(ALL_LANES, part.group.d1, group), part.d2);
    return {call, first_cell, group < part.groups ? part.table->words : 0, first_slot, least(part.end_slot - first_slot, DIGIT_ROWS)};
  }

  __device__ __forceinline__ void list_digits(Digits& digits) { digits.write(d3_); }

  // Needs C, and the digits of the first rows.
  __device__ __forceinline__ void write_rows(const Call& call, const Part& part, int round_slot, int pass) {
    for (int first = part.first_slot;;) {
      __syncwarp();
      const int start = clamped(part.group.first_slot - first, 0, least(part.end_slot - first, DIGIT_ROWS));
      const int next = __shfl_sync(ALL_LANES, start, lane_id() + 1);
      const Items<8> items(start, lane_id() < part.groups ? next : start);
      multiply_rows(items, part.table->core[2], call.rows + i64(first - round_slot) * ROW_STRIDE, pass);
      __syncwarp();
      if ((first += DIGIT_ROWS) >= part.end_slot) return;
      Digits digits = request_digits(call, part, first);
      list_digits(digits);
    }
  }

  // C^T = B^T A^T, 32 columns of C at a time. A lane takes four neighbouring floats of each factor: of A along the
  // depth, and of B as rows g and g + 8 of two products. meanwhile() runs while the first loads are under way.
  template <typename Meanwhile>
  __device__ __forceinline__ void multiply_prefixes(const Part& part, int pass, Meanwhile meanwhile) {
    // A unit is 16 rows of 32 columns of B. One is loaded while the one before is used.
    constexpr int B_AHEAD = 2, DEPTHS = R1_PADDED / TILE, UNITS = ceil_div(PASS_Q2 * R2_PADDED, WARP) * DEPTHS;
    const int g = lane_g(), t = lane_t();
    const float* b = part.table->core[1] + i64(part.d2) * B_FLOATS + pass * PASS_Q2 * R2 + 4 * t * Q2 * R2;
    const auto j_of = [&](int unit) { return u32(unit / DEPTHS * WARP + 4 * g) / R2_PADDED; };
    const auto s_of = [&](int unit) { return u32(unit / DEPTHS * WARP + 4 * g) % R2_PADDED; };
    Floats<4> ahead[B_AHEAD][4];
    const auto load_b = [&](int unit) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = unit % DEPTHS * TILE + i;
        const bool inside = (R1 == R1_PADDED || r + 4 * t < R1) && j_of(unit) < PASS_Q2;
        ahead[unit % B_AHEAD][i] = inside ? load_within<R2, 4>(b + (r * Q2 + j_of(unit)) * R2, s_of(unit)) : Floats<4>{};
      }
    };
#pragma unroll
    for (int unit = 0; unit < least(B_AHEAD, UNITS); ++unit) load_b(unit);

    Floats<4> a_values[2][DEPTHS];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const u32 row = least(pair_of_column(n, g), part.groups * Q1 - 1);
      const float* from = part.table->core[0] + (__shfl_sync(ALL_LANES, part.group.d1, row / Q1) * Q1 + row % Q1) * R1;
#pragma unroll
      for (int depth = 0; depth < DEPTHS; ++depth) a_values[n][depth] = load_within<R1, 4>(from, depth * TILE + 4 * t);
    }
    meanwhile();
    Fragment<2> a[2][2 * DEPTHS];
#pragma unroll
    for (int i = 0; i < 4 * DEPTHS; ++i) {
      const int n = i % 2, step = i / 2;
      a[n][step] = right_factor(a_values[n][step / 2].at[step % 2 * 2], a_values[n][step / 2].at[step % 2 * 2 + 1]);
    }

#pragma unroll
    for (int first = 0; first < UNITS; first += DEPTHS) {
      float c[2][2][4] = {};
#pragma unroll
      for (int unit = first; unit < first + DEPTHS; ++unit) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int step = i / 2, m = i % 2;
          const Floats<4> &near = ahead[unit % B_AHEAD][2 * step], &far = ahead[unit % B_AHEAD][2 * step + 1];
          const Fragment<4> left = left_factor(near.at[2 * m], near.at[2 * m + 1], far.at[2 * m], far.at[2 * m + 1]);
#pragma unroll
          for (int n = 0; n < 2; ++n) add_product(c[m][n], left, a[n][2 * (unit - first) + step]);
        }
        if (unit + B_AHEAD < UNITS) load_b(unit + B_AHEAD);
      }
      if (j_of(first) >= PASS_Q2) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int n = i / 2, right = i % 2;
        floats<4>(segment(4 * i + t, j_of(first)) + s_of(first)) = {c[0][n][right], c[0][n][2 + right], c[1][n][right], c[1][n][2 + right]};
      }
    }
  }

  // The R2_PADDED floats of C for one pair of one group.
  __device__ __forceinline__ float* pair(int group, u32 pair) { return segment(group * Q1 + pair / PASS_Q2, pair % PASS_Q2); }

 private:
  // Rows whose digits are listed at a time. More would take shared memory from L1, which holds the slices D.
  static constexpr int DIGIT_ROWS = 256;
  // The registers for items in flight: two items at rank 32. More would spill.
  static constexpr int RING_FLOATS = 32;
  static constexpr int SEGMENT = R2_PADDED + 4, STEPS = R2_PADDED / DEPTH;

  struct Item {
    int group;
    int target;  // where this lane's twin goes, counted from the first row; -1 if it has none
    Floats<2> d[STEPS][2];
  };

  // Four floats between segments put the eight pairs that are read at once in different banks, and eight floats after
  // every other row do so for the four rows that are written at once.
  __device__ __forceinline__ float* segment(u32 row, u32 j) { return c_ + (row * PASS_Q2 + j) * SEGMENT + row / 2 * 8; }

  // E^T = D^T C^T. An item's slices D are the left factor, with a twin in rows g and g + 8.
  __device__ __forceinline__ void multiply_rows(const Items<8>& items, const float* core, float* rows, int pass) {
    const int g = lane_g(), t = lane_t();
    int pairs[PAIR_TILES];
#pragma unroll
    for (int tile = 0; tile < PAIR_TILES; ++tile) pairs[tile] = least(pair_of_column(tile, g), PAIRS - 1);
    const auto load = [&](int index, Item& item) {
      const auto place = items[index];
      const Twin twin(place, g);
      item.group = place.group;
      item.target = twin.valid ? int(twin.row * ROW_STRIDE + twin.column) : -1;
      const float* d = core + (d3_[twin.row] * D_FLOATS + t * Q3 + twin.column);
#pragma unroll
      for (int s = 0; s < R2_PADDED; s += 4) {
        const bool padding = R2 != R2_PADDED && s + t >= R2;
        item.d[s / DEPTH][s / 4 % 2] = padding ? Floats<2>{} : load_twin(d + s * Q3, twin.column, FromCore{});
      }
    };
    Ring<Item, clamped(RING_FLOATS / (4 * STEPS), 1, 4)> ring;
    ring.begin = 0;
    ring.end = items.count;
    ring.fill(load);
    ring.drain(load, [&](const Item& item) {
      Product e[PAIR_TILES];
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const auto& d = item.d[step];
        const Fragment<4> left = left_factor(d[0].at[0], d[0].at[1], d[1].at[0], d[1].at[1]);
#pragma unroll
        for (int tile = 0; tile < PAIR_TILES; ++tile) {
          const float* c = pair(item.group, pairs[tile]) + step * DEPTH + t;
          e[tile].add(left, right_factor(c[0], c[4]));
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * PAIR_TILES; ++i) {
        if (item.target < 0 || 4 * i + t >= PAIRS) continue;
        const Product& own = e[i / 2];
        float* to = rows + item.target + column_of(4 * i + t, pass);
        if constexpr (Q3 % 2 == 0) {
          floats<2>(to) = {own[i % 2], own[i % 2 + 2]};
        } else {
          to[0] = own[i % 2];
          if (item.target % ROW_STRIDE + 1 < Q3) to[1] = own[i % 2 + 2];
        }
      }
    });
  }

  float c_[TILE * PASS_Q2 * SEGMENT + TILE / 2 * 8];
  u16 d3_[DIGIT_ROWS];
};

// Calls visit(part) for the part that `ticket` stands for. Each chunk has CHUNK_PARTS tickets, and may need fewer.
template <typename Visit>
__device__ __forceinline__ void visit_part(const Call& call, const ChunkRange& range, u32 ticket, Visit visit) {
  const Chunk chunk = call.chunks[range.first_chunk + ticket / CHUNK_PARTS];
  const u32 index = ticket % CHUNK_PARTS, count = Part::count(chunk);
  if (index >= count) return;
  // The parts of a chunk run side by side, and together bring its slice B into L2.
  const float* b = call.tables[chunk.table].core[1] + i64(chunk.d2) * B_FLOATS;
  for (u32 i = (index * WARP + lane_id()) * LINE_FLOATS; i < B_FLOATS; i += count * WARP * LINE_FLOATS) prefetch_line(b + i);
  visit(Part(call, chunk, index, count));
}

__device__ __forceinline__ void rebuild_rows(const Call& call, int round, Phases& phases, RowBuilder& builder) {
  const ChunkRange range(call, round);
  phases.run_by_warp(range.chunks * CHUNK_PARTS, false, [&](int ticket) {
    visit_part(call, range, ticket, [&](const Part& part) { builder.build(call, part, range.first_slot); });
  });
}
