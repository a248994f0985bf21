// Turns a chunk's row gradients dE into gradients of the three cores.
//
// First a warp owns a run of whole groups, and a lane one index s of the second rank. For each row it adds
// dD = C^T dE to the last core, and sums dC = dE D^T in registers; at the group's end, dC replaces C in shared
// memory. Only then do all warps form dA = dC B^T and dB = A^T dC on tensor cores, once per chunk.
#pragma once

#include "chunk.cuh"

struct CoreGradients {
  static constexpr bool SLICES_OUTLIVE_ROWS = true;
  static constexpr int C_STRIDE = WIDTH + 8;  // as B_STRIDE
  // A warp loads a batch of rows while it works on the one before; their slices D take 16 registers.
  static constexpr int BATCH = clamped(16 / Q3, 1, 4);
  static constexpr int E_FLOATS = round_up(PAIRS * Q3, 4);
  static constexpr int D_VECTOR = vector_for(Q3);
  // Changing groups costs about as much as this many rows.
  static constexpr int GROUP_COST = 1;

  Header header[2];
  Slices slices[BACKWARD_BUFFERS];
  Prefixes<R2_PADDED, C_STRIDE> prefixes;
  alignas(16) float row_gradients[ROW_WARPS][2][BATCH * E_FLOATS];

  struct Column {
    Floats<D_VECTOR> part[Q3 / D_VECTOR];

    __device__ __forceinline__ float& operator[](int c) { return part[c / D_VECTOR].at[c % D_VECTOR]; }
  };

  __device__ __forceinline__ void rows(const Call& call, const Header& chunk) {
    const int cost = chunk.group_start[lane_id()] + GROUP_COST * lane_id(), total = chunk.rows + GROUP_COST * chunk.groups;
    const auto first_group = [&](int warp) { return __popc(__ballot_sync(ALL_LANES, cost * ROW_WARPS < warp * total)); };
    const int begin = first_group(warp_id()), end = first_group(warp_id() + 1);
    if (begin == end) return;
    for (int s = lane_id(); s < round_up(R2, WARP); s += WARP) walk_groups(call, chunk, begin, chunk.group_start[end], s);
  }

  __device__ __forceinline__ void copy_row_gradients(const Call& call, const Header& chunk, int row, int end, float* to) {
    constexpr int RUN = PASSES == 1 ? E_FLOATS : PASS_Q2 * Q3, VECTOR_E = vector_for(RUN);
    constexpr int USED = PASSES == 1 ? E_FLOATS : PAIRS * Q3;
    const float* from = call.rows + i64(chunk.first_row + row) * ROW_STRIDE + (PASSES == 1 ? 0 : chunk.pass * RUN);
#pragma unroll
    for (int base = 0; base < BATCH * USED; base += WARP * VECTOR_E) {
      const int i = base + lane_id() * VECTOR_E, within = i / USED, at = i % USED;
      if (within < BATCH && row + within < end) {
        copy_async<VECTOR_E>(to + within * E_FLOATS + at, from + within * ROW_STRIDE + at / RUN * Q2 * Q3 + at % RUN);
      }
    }
  }

  __device__ __forceinline__ void walk_groups(const Call& call, const Header& chunk, int group, int end, int s) {
    const bool active = R2 % WARP == 0 || s < R2;
    const float* core = chunk.core[2] + (active ? s : 0) * Q3;
    float* gradient = call.gradient + call.tables[chunk.table].gradient[2];
    float c[PAIRS], d_c[PAIRS];
    int group_end;
    const auto open_group = [&] {
      group_end = chunk.group_start[group + 1];
#pragma unroll
      for (int pair = 0; pair < PAIRS; ++pair) {
        c[pair] = active ? prefixes.pair(group, pair)[s] : 0.f;
        d_c[pair] = 0;
      }
    };
    Column next[BATCH];
    const auto load = [&](int row, int buffer) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const float* d = core + chunk.d3[least(row + i, end - 1)] * D_FLOATS;
#pragma unroll
        for (int v = 0; v < Q3 / D_VECTOR; ++v) next[i].part[v] = load_constant<D_VECTOR>(d + v * D_VECTOR);
      }
      copy_row_gradients(call, chunk, row, end, row_gradients[warp_id()][buffer]);
    };

    int row = chunk.group_start[group];
    load(row, 0);
    await_copies<1>();
    open_group();
    for (int buffer = 0; row < end; buffer ^= 1) {
      Column d[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) d[i] = next[i];
      if (row + BATCH < end) load(row + BATCH, buffer ^ 1);
      await_copies<1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (row == end) break;
        Column d_d = {};
        const float* d_e = row_gradients[warp_id()][buffer] + i * E_FLOATS;
#pragma unroll
        for (int base = 0; base < E_FLOATS; base += 4) {
          const Floats<4> e = floats<4>(d_e + base);
#pragma unroll
          for (int at = base; at < least(base + 4, PAIRS * Q3); ++at) {
            d_d[at % Q3] += c[at / Q3] * e.at[at % 4];
            d_c[at / Q3] += d[i][at % Q3] * e.at[at % 4];
          }
        }
        add_column(gradient + chunk.d3[row] * D_FLOATS, s, d_d);
        if (++row < group_end) continue;
#pragma unroll
        for (int pair = 0; pair < PAIRS; ++pair) {
          if (active) prefixes.pair(group, pair)[s] = d_c[pair];
        }
        ++group;
        if (row < end) open_group();
      }
      __syncwarp();
    }
  }

  __device__ __forceinline__ static void add_column(float* slice, int s, Column& d_d) {
    if constexpr (Q3 % 8 == 0) {
      // L2 adds 32 bytes at a time. Neighbouring lanes swap halves, so that each instruction fills those sectors.
      const bool odd = s % 2;
#pragma unroll
      for (int v = 0; v < Q3 / 4; v += 2) {
        Floats<4> first, second;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float low = d_d.part[v].at[i], high = d_d.part[v + 1].at[i];
          const float swapped = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
          first.at[i] = odd ? swapped : low;
          second.at[i] = odd ? high : swapped;
        }
        float* to = slice + (s - odd) * Q3 + (v + odd) * 4;
        if (s - odd < R2) add_atomically(to, first);
        if (s - odd + 1 < R2) add_atomically(to + Q3, second);
      }
    } else if (s < R2) {
#pragma unroll
      for (int v = 0; v < Q3 / D_VECTOR; ++v) add_atomically(slice + s * Q3 + v * D_VECTOR, d_d.part[v]);
    }
  }

  __device__ __forceinline__ void cores(const Call& call, const Header& chunk, const Slices& staged) {
    if (chunk.groups == 0) return;
    const Table& table = call.tables[chunk.table];
    first_core(chunk, staged, call.gradient + table.gradient[0]);
    middle_core(chunk, staged, call.gradient + table.gradient[1] + i64(chunk.d2) * B_FLOATS + chunk.pass * PASS_Q2 * R2);
  }

  // Adds the part of `values`, for indices `at` onward, that lies below SIZE.
  template <int SIZE, int N>
  __device__ __forceinline__ static void add_within(float* to, int at, const Floats<N>& values) {
    if constexpr (SIZE % N == 0) {
      if (at < SIZE) add_atomically(to + at, values);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (at + i < SIZE) add_atomically<1>(to + at + i, {values.at[i]});
      }
    }
  }

  // dA = dC B^T. A warp owns 16 x 16 of it.
  __device__ __forceinline__ void first_core(const Header& chunk, const Slices& staged, float* gradient) {
    constexpr int RANK_TILES = R1_PADDED / TILE;
    const int g = lane_g(), t = lane_t(), height = chunk.groups * Q1;
    for (int task = warp_id(); task < ceil_div(height, TILE) * RANK_TILES; task += WARPS) {
      const int row = task / RANK_TILES * TILE + g, r = task % RANK_TILES * TILE;
      Product d_a[2];
#pragma unroll 8
      for (int column = 2 * t; column < WIDTH; column += DEPTH) {
        const float* from = prefixes.values + row * C_STRIDE + column;
        const Floats<2> upper = floats<2>(from), lower = floats<2>(from + 8 * C_STRIDE);
        const Fragment<4> d_c = left_factor(upper.at[0], lower.at[0], upper.at[1], lower.at[1]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Floats<2> b = floats<2>(staged.b + (r + half * 8 + g) * B_STRIDE + column);
          d_a[half].add(d_c, right_factor(b.at[0], b.at[1]));
        }
      }
#pragma unroll
      for (int down = 0; down < 2; ++down) {
        const int own = row + down * 8;
        if (own >= height) continue;
        float* to = gradient + chunk.d1[own / Q1] * A_FLOATS + own % Q1 * R1;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          add_within<R1, 2>(to, r + half * 8 + 2 * t, {d_a[half][2 * down], d_a[half][2 * down + 1]});
        }
      }
    }
  }

  // dB = A^T dC. A warp owns 16 columns of up to 32 rows. Its products take even and odd rows and columns, so that
  // each lane loads and adds neighbouring floats.
  __device__ __forceinline__ void middle_core(const Header& chunk, const Slices& staged, float* gradient) {
    constexpr int COLUMN_TILES = WIDTH / TILE, TILES = R1_PADDED % (2 * TILE) == 0 && COLUMN_TILES >= WARPS ? 2 : 1;
    const int g = lane_g(), t = lane_t(), height = chunk.groups * Q1;
    for (int task = warp_id(); task < COLUMN_TILES * R1_PADDED / (TILES * TILE); task += WARPS) {
      const int column = task % COLUMN_TILES * TILE, r = task / COLUMN_TILES * TILES * TILE + 2 * g;
      Product d_b[TILES][2];
#pragma unroll 2
      for (int base = 0; base < height; base += DEPTH) {
        const int row = base + t;
        // Rows beyond the chunk hold what earlier chunks left.
        const float* from = prefixes.values + row * C_STRIDE + column + 2 * g;
        const Floats<2> upper = row < height ? floats<2>(from) : Floats<2>{};
        const Floats<2> lower = row + 4 < height ? floats<2>(from + 4 * C_STRIDE) : Floats<2>{};
        const Fragment<2> even = right_factor(upper.at[0], lower.at[0]), odd = right_factor(upper.at[1], lower.at[1]);
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
          const float* a = staged.a + row * A_STRIDE + r + tile * TILE;
          const Floats<2> near = floats<2>(a), far = floats<2>(a + 4 * A_STRIDE);
          const Fragment<4> left = left_factor(near.at[0], near.at[1], far.at[0], far.at[1]);
          d_b[tile][0].add(left, even);
          d_b[tile][1].add(left, odd);
        }
      }
      const int j = (column + 4 * t) / R2_PADDED, s = (column + 4 * t) % R2_PADDED;
#pragma unroll
      for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
        for (int down = 0; down < 2; ++down) {
          const int own = r + tile * TILE + down;
          const Product &even = d_b[tile][0], &odd = d_b[tile][1];
          const Floats<4> values = {even[2 * down], odd[2 * down], even[2 * down + 1], odd[2 * down + 1]};
          if (own < R1 && j < PASS_Q2) add_within<R2>(gradient + (own * Q2 + j) * R2, s, values);
        }
      }
    }
  }
};
