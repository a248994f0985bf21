// Turns the row gradients dE of a round into gradients of the three cores, chunk by chunk.
//
// A block owns one pass of a chunk. It forms C again (prefixes.cuh); adds dD and sums dC per prefix, in place of C
// (row_gradients.cuh); and only then forms dA = dC B^T and dB = A^T dC. Shared memory holds the Headers of two
// chunks under way, the Upcoming one, one Slices and one Prefixes.
#pragma once

#include "digits.cuh"
#include "hot_rows.cuh"
#include "row_gradients.cuh"
#include "step.cuh"

struct CoreGradients {
  Header headers[2];
  Upcoming upcoming;
  Slices staged;
  Prefixes prefixes;

  __device__ __forceinline__ void run_phase(const Call& call, int round, Phases& phases, bool last) {
    // The loop starts with two empty chunks, during which the first real one arrives.
    constexpr int EMPTY_CHUNKS = 2;
    const ChunkRange range(call, round);
    const int size = range.chunks * PASSES;
    const bool has_homes = uses_homes(call);
    clear_shared(headers);
    clear_shared(staged);
    for (int step = 0, finished = 0;; ++step) {
      Header *const current = headers + step % 2, *const next = headers + (step + 1) % 2;
      await_copies();
      if (step && thread_id() == 0) accept_chunk(call, upcoming, *next);
      __syncthreads();
      if (step >= EMPTY_CHUNKS && current->ticket >= size)
        return phases.finish(thread_id() ? 0 : finished - EMPTY_CHUNKS, size, last);
      finished += !current->in_run;
      const int ticket = thread_id() == 0 ? next_ticket(call, *next, phases) : 0;
      request_groups(call, range, has_homes, *next);
      // The first rows are loaded during the product, unless its fragments of B need their registers.
      if constexpr (R1 > 32) multiply_prefixes(current->chunk.groups, staged, prefixes);
      RowGradients rows(call, *current);
      if constexpr (R1 <= 32) multiply_prefixes(current->chunk.groups, staged, prefixes);
      await_copies();
      __syncthreads();

      if (thread_id() == 0) request_chunk(call, range, ticket, *next, upcoming);
      request_rate(call, *next);
      if (current->chunk.groups && current->rate.sum) prefetch_slice(current->rate.sum, *current);
      rows.run(prefixes);
      auto digits = request_digits(call, *next);
      prefetch_rows(call, *next);
      __syncthreads();

      add_outer_products(call, *current, staged);
      __syncthreads();
      request_slices(*next, staged, !next->in_run);
      digits.write(next->d3);
      if constexpr (HOT) {
        // Their loads wait alongside those of the next slices.
        differentiate_hot_rows(call, *current);
        __syncthreads();
      }
    }
  }

 protected:
  // Eight threads share a group. With two cells each they cover a table of 134 million rows at once.
  using Digits = DigitReader<THREADS, WARP, 2>;

  __device__ __forceinline__ static Digits request_digits(const Call& call, const Header& header) {
    const Chunk& chunk = header.chunk;
    const int group = Digits::own_group();
    const u32 first_cell = first_cell_of(header.table, header.groups[group].d1, chunk.d2);
    return {call, first_cell, group < chunk.groups ? header.table.words : 0, chunk.first_slot, chunk.rows};
  }

  __device__ __forceinline__ static void prefetch_rows(const Call& call, const Header& header) {
    const float* rows = call.rows + i64(header.first_row) * ROW_STRIDE;
    for (int i = thread_id() * LINE_FLOATS; i < header.chunk.rows * ROW_STRIDE; i += THREADS * LINE_FLOATS)
      prefetch_line(HOMES ? header.gradient_of(call, rows, i / ROW_STRIDE, i % ROW_STRIDE) : rows + i);
  }

  // Given Call::hot_rates, it steps the chunk's hot rows; else it adds their gradients to Call::gradient.
  __device__ __forceinline__ static void differentiate_hot_rows(const Call& call, const Header& header) {
    constexpr int WARP_ROWS = clamped(1024 / ROW_STRIDE, 8, WARP);
    const Chunk& chunk = header.chunk;
    if (warp_id() * WARP_ROWS >= chunk.rows || header.pass() || (call.rates && !call.hot_rates)) return;
    const Hot hot = call.hots[chunk.table];
    if (!hot.slots) return;
    const Rate rate = call.rates ? call.hot_rates[hot.rate] : Rate{};
    const Group group = lane_id() < chunk.groups ? header.groups[lane_id()] : Group{0, chunk.first_slot + chunk.rows};
    const float* rows = call.rows + i64(header.first_row) * ROW_STRIDE;
#pragma unroll 1
    for (int first = warp_id() * WARP_ROWS; first < chunk.rows; first += WARPS * WARP_ROWS) {
      const auto load = [&](auto vector, i64 at, u32 lane, u32 column) {
        constexpr int N = sizeof(vector) / 4;
        const Floats<N> gradient = load_coherent<N>(header.gradient_of(call, rows, first + lane, column));
        return Vector<Floats<N>, 2>{gradient, rate.sum ? floats<N>(rate.sum + at) : vector};
      };
      // An atomic addition spares the wait for the weights.
      const auto take = [&](i64 at, u32, u32, const auto& loaded) {
        const auto gradient = loaded.at[0], sums = loaded.at[1];
        if (!call.rates) return add_atomically(call.gradient + hot.gradient + at, gradient);
        Floats<sizeof(gradient) / 4> change = {};
        add_scaled(change, -rate.lr, rate.sum ? adapt(rate, at, sums, gradient) : gradient);
        if (rate.lr != 0) add_atomically(const_cast<float*>(hot.weight) + at, change);
      };
      for_each_hot_vector<4>(hot, header.table, chunk.d2, group, chunk.first_slot + first,
                             least(chunk.rows - first, WARP_ROWS), header.d3 + first, rate.sum, load, take);
    }
  }

  __device__ __forceinline__ void add_outer_products(const Call& call, const Header& header, const Slices& staged) {
    if (!header.chunk.groups) return;
    first_core(header, staged, call.gradient + header.table.gradient[0]);
    middle_core(call, header, staged);
  }

  // dA = dC B^T. A warp owns 16 x 16 of it.
  __device__ __forceinline__ void first_core(const Header& header, const Slices& staged, float* gradient) {
    constexpr int RANK_TILES = R1_PADDED / TILE;
    const int g = lane_g(), t = lane_t(), height = header.chunk.groups * Q1;
    for (int task = warp_id(); task < ceil_div(height, TILE) * RANK_TILES; task += WARPS) {
      const int row = task / RANK_TILES * TILE + g, r = task % RANK_TILES * TILE;
      Product d_a[2];
#pragma unroll
      for (int column = 0; column < WIDTH; column += DEPTH) {
        const float* from = prefixes.at(row, column) + 2 * t;
        const Floats<2> upper = floats<2>(from), lower = floats<2>(from + 8 * C_STRIDE);
        const Fragment<4> d_c = left_factor(upper.at[0], lower.at[0], upper.at[1], lower.at[1]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Floats<2> b = floats<2>(staged.b + (r + half * 8 + g) * B_STRIDE + column + 2 * t);
          d_a[half].add(d_c, right_factor(b.at[0], b.at[1]));
        }
      }
#pragma unroll
      for (int down = 0; down < 2; ++down) {
        const int own = row + down * 8;
        if (own >= height) continue;
        float* to = gradient + header.groups[own / Q1].d1 * A_FLOATS + own % Q1 * R1;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          add_within<R1, 2>(to, r + half * 8 + 2 * t, {d_a[half][2 * down], d_a[half][2 * down + 1]});
        }
      }
    }
  }

  // dB = A^T dC. A warp owns 16 columns of up to 32 rows. Its products take even and odd rows and columns, so that
  // each lane loads and adds neighbouring floats.
  __device__ __forceinline__ void middle_core(const Call& call, const Header& header, const Slices& staged) {
    constexpr int COLUMN_TILES = WIDTH / TILE, TILES = R1_PADDED % (2 * TILE) == 0 && COLUMN_TILES >= WARPS ? 2 : 1;
    const int g = lane_g(), t = lane_t(), height = header.chunk.groups * Q1;
    for (int task = warp_id(); task < COLUMN_TILES * R1_PADDED / (TILES * TILE); task += WARPS) {
      const int column = task % COLUMN_TILES * TILE, r = task / COLUMN_TILES * TILES * TILE + 2 * g;
      Product d_b[TILES][2];
#pragma unroll 2
      for (int base = 0; base < height; base += DEPTH) {
        const int row = base + t;
        // Rows beyond the chunk hold what earlier chunks left, in both factors; a NaN there would survive times 0.
        const float* from = prefixes.at(row, column + 2 * g);
        const Floats<2> upper = row < height ? floats<2>(from) : Floats<2>{};
        const Floats<2> lower = row + 4 < height ? floats<2>(from + 4 * C_STRIDE) : Floats<2>{};
        const Fragment<2> even = right_factor(upper.at[0], lower.at[0]), odd = right_factor(upper.at[1], lower.at[1]);
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
          const float* a = staged.a + row * A_STRIDE + r + tile * TILE;
          const Floats<2> near = row < height ? floats<2>(a) : Floats<2>{};
          const Floats<2> far = row + 4 < height ? floats<2>(a + 4 * A_STRIDE) : Floats<2>{};
          const Fragment<4> left = left_factor(near.at[0], near.at[1], far.at[0], far.at[1]);
          d_b[tile][0].add(left, even);
          d_b[tile][1].add(left, odd);
        }
      }
      const int j = (column + 4 * t) / R2_PADDED, s = (column + 4 * t) % R2_PADDED;
      if (WIDTH != PASS_Q2 * R2_PADDED && j >= PASS_Q2) continue;
      constexpr int N = R2 % 4 ? 1 : 4;
      SliceGradient::Piece<N> pieces[2 * TILES * 4 / N];
#pragma unroll
      for (int i = 0; i < 2 * TILES * 4; ++i) {
        const int tile = i / 8, down = i / 4 % 2, own = r + tile * TILE + down, right = i % 4;
        auto& piece = pieces[i / N];
        piece.gradient.at[i % N] = d_b[tile][right % 2][2 * down + right / 2];
        if (i % N) continue;
        piece.exists = (R1 == R1_PADDED || own < R1) && (R2 == R2_PADDED || s + right < R2);
        piece.at = (own * Q2 + j) * R2 + s + right;
        piece.staged = staged.b + own * B_STRIDE + column + 4 * t + right;
      }
      SliceGradient(call, header).take(pieces);
    }
  }
};
