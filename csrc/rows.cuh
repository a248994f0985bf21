// Rebuilds the unique rows of a round into the row buffer, or those of a sequence into the output. The prefix
// products C never leave the chip.
//
// A warp owns a part (part.cuh). It needs no other warp, so there is no barrier. B and D stream from global memory
// through registers. A warp's shared memory holds the Part, its C, and the last digits of its rows.
#pragma once

#include "digits.cuh"
#include "edges.cuh"
#include "homes.cuh"
#include "hot_rows.cuh"
#include "items.cuh"
#include "part.cuh"

class alignas(16) RowBuilder {
 public:
  Part part;

  __device__ __forceinline__ void build(const Call& call) {
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      Digits digits = request_digits(call, part.first_slot);
      multiply_prefixes(pass, [&] { list_digits(digits); });
      write_rows(call, pass);
    }
  }

  // With three cells each, four lanes cover a group of a table of 56 million rows at once.
  using Digits = DigitReader<WARP, (PART_GROUPS > 8 ? 16 : 8), 3>;

  __device__ __forceinline__ Digits request_digits(const Call& call, int first_slot) const {
    const int group = Digits::own_group();
    const u32 first_cell = part.first_cell + part.group[group].d1 * part.words;
    return {call, first_cell, group < part.groups ? part.words : 0, first_slot,
            least(part.end_slot - first_slot, DIGIT_ROWS)};
  }

  __device__ __forceinline__ void list_digits(Digits& digits) { digits.write(d3_); }

  // Needs C, and the digits of the first rows.
  __device__ __forceinline__ void write_rows(const Call& call, int pass) {
    for (int first = part.first_slot;;) {
      __syncwarp();
      const int rows = least(part.end_slot - first, DIGIT_ROWS), lane = lane_id();
      if (HAS_SHORT_PATH && rows <= SHORT_GROUP_ROWS * part.groups) {
        multiply_short_groups(call, first, rows, pass);
      } else {
        const Items<8> items(clamped(part.slot_of(lane) - first, 0, rows),
                             clamped(part.slot_of(lane + 1) - first, 0, rows));
        multiply_rows(call, items, first, pass);
      }
      if (HOT && pass == PASSES - 1) add_hot_rows(call, first, rows);
      const bool done = (first += DIGIT_ROWS) >= part.end_slot;
      __syncwarp();
      if (done) return;
      request_digits(call, first).write(d3_);
    }
  }

  // C^T = B^T A^T, 32 columns of C at a time. A lane takes four neighbouring floats of each factor: of A along the
  // depth, and of B as rows g and g + 8 of two products. meanwhile() runs while the first loads are under way.
  template <typename Meanwhile>
  __device__ __forceinline__ void multiply_prefixes(int pass, Meanwhile meanwhile) {
    // A unit is 16 rows of 32 columns of B. AHEAD units are in flight.
    constexpr int DEPTHS = R1_PADDED / TILE, AHEAD = DEPTHS % 2 ? 1 : 2, COLUMNS = PASS_Q2 * R2_PADDED;
    const int g = lane_g(), t = lane_t();
    const Core* b = part.b + pass * PASS_Q2 * R2 + 4 * t * Q2 * R2;
    Floats<4> ahead[AHEAD][4] = {};
    const auto load_b = [&](u32 column, int depth) {
      if (column >= COLUMNS) return;
      const Core* from = b + (R2 == R2_PADDED ? column : column / R2_PADDED * R2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int r = depth * TILE + i;
        Floats<4>& to = ahead[depth % AHEAD][i];
        if (R1 != R1_PADDED && r + 4 * t >= R1) {
          to = {};
        } else {
          to = R2 == R2_PADDED ? load_constant<4>(from + r * Q2 * R2)
                               : load_within<R2, 4>(from + r * Q2 * R2, column % R2_PADDED);
        }
      }
    };
#pragma unroll
    for (int depth = 0; depth < AHEAD; ++depth) load_b(4 * g, depth);

    Floats<4> a_values[2][DEPTHS];
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const u32 row = least(pair_of_column(n, g), part.groups * Q1 - 1);
      const Core* from = part.first_core + (part.group[row / Q1].d1 * Q1 + row % Q1) * R1;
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

#pragma unroll 1
    for (u32 base = 0; base < COLUMNS; base += WARP) {
      const u32 column = base + 4 * g;
      float c[2][2][4] = {};
#pragma unroll
      for (int depth = 0; depth < DEPTHS; ++depth) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int step = i / 2, m = i % 2;
          const Floats<4>&near = ahead[depth % AHEAD][2 * step], &far = ahead[depth % AHEAD][2 * step + 1];
          const Fragment<4> left = left_factor(near.at[2 * m], near.at[2 * m + 1], far.at[2 * m], far.at[2 * m + 1]);
#pragma unroll
          for (int n = 0; n < 2; ++n) add_product(c[m][n], left, a[n][2 * depth + step]);
        }
        load_b(column + (depth + AHEAD) / DEPTHS * WARP, (depth + AHEAD) % DEPTHS);
      }
      if (column >= COLUMNS) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int n = i / 2, right = i % 2;
        float* to = segment(4 * i + t, column / R2_PADDED) + column % R2_PADDED;
        floats<4>(to) = {c[0][n][right], c[0][n][2 + right], c[1][n][right], c[1][n][2 + right]};
      }
    }
  }

  // The R2_PADDED floats of C for one pair of one group.
  __device__ __forceinline__ float* pair(int group, u32 pair) {
    return segment(group * Q1 + pair / PASS_Q2, pair % PASS_Q2);
  }

 private:
  // The registers for items in flight: three items at rank 32.
  static constexpr int RING_FLOATS = 48;
  static constexpr int SEGMENT = R2_PADDED + 4, STEPS = R2_PADDED / DEPTH;
  // With Q3 = 4 an item has room for four rows of a group. Where a part's groups have at most SHORT_GROUP_ROWS on
  // average, plain arithmetic is faster than such half-empty items. At rank 64 it no longer is.
  static constexpr bool HAS_SHORT_PATH = Q3 == 4 && R2 <= 32 && PART_GROUPS <= 8;
  static constexpr int SHORT_GROUP_ROWS = 2;

  struct Item {
    int group;
    int target;  // where this lane's twin goes, counted from the first row or from its home; -1 if it has none
    u32 home;
    Floats<2> d[STEPS][2];
  };

  // Four floats between segments put the eight pairs that are read at once in different banks, and eight floats after
  // every other row do so for the four rows that are written at once.
  __device__ __forceinline__ float* segment(u32 row, u32 j) { return c_ + (row * PASS_Q2 + j) * SEGMENT + row / 2 * 8; }

  // E^T = D^T C^T. An item's slices D are the left factor, with a twin in rows g and g + 8.
  __device__ __forceinline__ void multiply_rows(const Call& call, const Items<8>& items, int first_slot, int pass) {
    const Core* core = part.last_core;
    float* rows = call.rows + i64(first_slot - part.round_slot) * ROW_STRIDE;
    const int g = lane_g(), t = lane_t();
    int pairs[PAIR_TILES];
#pragma unroll
    for (int tile = 0; tile < PAIR_TILES; ++tile) pairs[tile] = least(pair_of_column(tile, g), PAIRS - 1);
    const auto load = [&](int index, Item& item) {
      const auto place = items[index];
      const Twin twin(place, g);
      item.group = place.group;
      item.target = twin.valid ? int((SEQUENCES ? 0 : twin.row * ROW_STRIDE) + twin.column) : -1;
      if (SEQUENCES) item.home = __ldg(call.homes + first_slot + twin.row);
      const Core* d = core + (d3_[twin.row] * D_FLOATS + t * Q3 + twin.column);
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
        float* to =
            (SEQUENCES ? row_at(call, position_of(call, item.home)) : rows) + item.target + column_of(4 * i + t, pass);
        if constexpr (Q3 % 2 == 0) {
          floats<2>(to) = {own[i % 2], own[i % 2 + 2]};
        } else {
          to[0] = own[i % 2];
          if (item.target % ROW_STRIDE + 1 < Q3) to[1] = own[i % 2 + 2];
        }
      }
    });
  }

  // E = C D without tensor cores, for four rows of any groups at a time. Eight lanes share a row. Each sums a quarter
  // of the depth for four pairs, its own first, and then gets the other quarters of its own from its neighbours.
  __device__ __forceinline__ void multiply_short_groups(const Call& call, int first_slot, int rows, int pass) {
    constexpr int LANES = 8, AT_ONCE = WARP / LANES;
    const int t = lane_t(), own = lane_id() % LANES, place = lane_id() / LANES;
    const int group_end = part.group[own + 1].first_slot - first_slot;
    Floats<4> d[STEPS][2];
    const auto slice_of = [&](int row) { return part.last_core + (d3_[least(row, rows - 1)] * D_FLOATS + 2 * t * Q3); };
    const auto load = [&](const Core* slice, int step) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int s = step * DEPTH + i;
        d[step][i] = R2 == R2_PADDED || s + 2 * t < R2 ? load_constant<4>(slice + s * Q3) : Floats<4>{};
      }
    };
#pragma unroll
    for (int step = 0; step < STEPS; ++step) load(slice_of(place), step);
#pragma unroll 1
    for (int base = 0; base < rows; base += AT_ONCE) {
      const int row = least(base + place, rows - 1);
      // Each of the row's lanes says whether one group ends before it.
      const int group = __popc(__ballot_sync(ALL_LANES, group_end <= row) >> place * LANES & 0xff);
      const Core* next = slice_of(base + AT_ONCE + place);
      float* to = address_of(call, first_slot + row);
      Floats<4> sums[PAIR_TILES][4] = {};
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
#pragma unroll
        for (int i = 0; i < 4 * PAIR_TILES; ++i) {
          const int index = least(i / 4 * LANES + (own ^ i % 4), PAIRS - 1);
          const Floats<2> c = floats<2>(pair(group, index) + step * DEPTH + 2 * t);
          add_scaled(sums[i / 4][i % 4], c.at[0], d[step][0]);
          add_scaled(sums[i / 4][i % 4], c.at[1], d[step][1]);
        }
        if (base + AT_ONCE < rows) load(next, step);
      }
#pragma unroll
      for (int tile = 0; tile < PAIR_TILES; ++tile) {
        auto& sum = sums[tile];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          sum[0].at[k] += __shfl_xor_sync(ALL_LANES, sum[2].at[k], 2);
          sum[1].at[k] += __shfl_xor_sync(ALL_LANES, sum[3].at[k], 2);
          sum[0].at[k] += __shfl_xor_sync(ALL_LANES, sum[1].at[k], 1);
        }
        const int index = tile * LANES + own;
        if (base + place < rows && index < PAIRS) floats<4>(to + column_of(index, pass)) = sum[0];
      }
    }
  }

  // Where the row of `slot` is rebuilt.
  __device__ __forceinline__ float* address_of(const Call& call, int slot) const {
    return SEQUENCES ? row_at(call, position_of(call, __ldg(call.homes + slot)))
                     : call.rows + i64(slot - part.round_slot) * ROW_STRIDE;
  }

  // To the `rows` from `first_slot`, whose digits are listed.
  __device__ __forceinline__ void add_hot_rows(const Call& call, int first_slot, int rows) {
    __syncwarp();
    const Hot hot = call.hots[part.table_place];
    const Group group = lane_id() < TILE ? part.group[lane_id()] : Group{0, part.end_slot};
#pragma unroll 1
    for (int done = 0; hot.slots && done < rows; done += WARP) {
      const int first = first_slot + done;
      const auto load = [&](auto vector, i64 at, u32, u32) {
        return load_constant<sizeof(vector) / 4>(hot.weight + at);
      };
      const auto add = [&](i64, u32 lane, u32 column, const auto& addend) {
        add_atomically(address_of(call, first + lane) + column, addend);
      };
      for_each_hot_vector<8>(hot, call.tables[part.table_place], part.d2, group, first, least(rows - done, WARP),
                             d3_ + done, hot.weight, load, add);
    }
  }

  float c_[TILE * PASS_Q2 * SEGMENT + TILE / 2 * 8];
  u16 d3_[DIGIT_ROWS];
};

// Calls build() for each part of the chunk that `ticket` stands for. Most chunks of a small batch have one or two, and
// a ticket for each part that there might be would cost more than the work.
template <typename Build>
__device__ __forceinline__ void for_each_part(const Call& call, const ChunkRange& range, u32 ticket, Part& part,
                                              Build build) {
  const int at = range.first_chunk + ticket / call.chunk_tickets;
  for (u32 index = ticket % call.chunk_tickets;;) {
    const Chunk chunk = call.chunks[at];
    const u32 count = Part::count_in(chunk);
    if (index >= count) return;
    part.fetch(call, chunk, index, range.first_slot);
    build();
    if ((index += call.chunk_tickets) >= count) return;
  }
}

__device__ __forceinline__ void rebuild_rows(const Call& call, const ChunkRange& range, Phases& phases,
                                             RowBuilder& builder) {
  phases.run_by_warp(range.chunks * call.chunk_tickets, false, [&](int ticket) {
    for_each_part(call, range, ticket, builder.part, [&] { builder.build(call); });
  });
}
