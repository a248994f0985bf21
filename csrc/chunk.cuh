// Brings a chunk on chip and forms its prefix products C = A B: the part that forward and backward share.
//
// A block owns one pass of one chunk. Its last warp fetches the next while the others work on the rows.
// Shared memory holds Header (two, used in turn), Slices, and Prefixes.
#pragma once

#include "phase.cuh"
#include "product.cuh"
#include "shape.cuh"

constexpr int ROW_WARPS = WARPS - 1;
static_assert(CHUNK_GROUPS <= WARP, "a lane stands for a group");

// Odd multiples of 8 floats put the 8-byte fragment loads of half a warp in different banks.
constexpr int A_STRIDE = R1_PADDED + 8;
constexpr int B_STRIDE = WIDTH + 8;

struct alignas(16) Header {
  const float* core[3];
  int ticket, table, d2, pass, groups, rows;
  int first_row;               // in the row buffer
  int d1[WARP];                // of each group
  int group_start[WARP + 1];   // counted from the chunk's first row; `rows` beyond the last group
  u16 d3[CHUNK_ROWS];
};

struct alignas(16) Slices {
  float a[HEIGHT * A_STRIDE];
  float b[R1_PADDED * B_STRIDE];
};

// C for all groups. Row group * Q1 + i holds, for each j, the R2 floats of pair (i, j), SEGMENT floats apart.
template <int SEGMENT, int STRIDE>
struct alignas(16) Prefixes {
  float values[HEIGHT * STRIDE];

  __device__ __forceinline__ float* at(int row, int column) {
    return values + row * STRIDE + column / R2_PADDED * SEGMENT + column % R2_PADDED;
  }

  __device__ __forceinline__ float* pair(int group, int pair) {
    return values + (group * Q1 + pair / PASS_Q2) * STRIDE + pair % PASS_Q2 * SEGMENT;
  }
};

// The tickets of one round: a pass of a chunk each.
struct ChunkRange {
  int first_chunk, size, first_slot;

  __device__ ChunkRange(const Call& call, int round)
      : first_chunk(call.rounds[round].first_chunk),
        size((call.rounds[round + 1].first_chunk - first_chunk) * PASSES),
        first_slot(round * call.round_rows) {}
};

template <typename T>
__device__ __forceinline__ void clear_shared(T& memory) {
  for (int i = 4 * threadIdx.x; i < int(sizeof(T) / 4); i += 4 * THREADS) floats<4>(reinterpret_cast<float*>(&memory) + i) = {};
}

// Starts the copies of A and B, shared among COPIERS threads.
template <int COPIERS>
__device__ __forceinline__ void copy_slices(const Header& header, Slices& slices, int copier) {
  constexpr int A_VECTOR = vector_for(R1), B_VECTOR = vector_for(R2), B_COLUMNS = PASS_Q2 * R2;
  if (header.groups == 0) return;
  const float* b = header.core[1] + i64(header.d2) * B_FLOATS + header.pass * B_COLUMNS;
#pragma unroll 8
  for (u32 i = copier * B_VECTOR; i < R1 * B_COLUMNS; i += COPIERS * B_VECTOR) {
    const u32 r = i / B_COLUMNS, column = i % B_COLUMNS;
    copy_async<B_VECTOR>(slices.b + r * B_STRIDE + column / R2 * R2_PADDED + column % R2, b + r * Q2 * R2 + column);
  }
  const float* a = header.core[0];
  const u32 end = header.groups * A_FLOATS;
#pragma unroll 4
  for (u32 i = copier * A_VECTOR; i < end; i += COPIERS * A_VECTOR) {
    copy_async<A_VECTOR>(slices.a + i / R1 * A_STRIDE + i % R1, a + header.d1[i / A_FLOATS] * A_FLOATS + i % A_FLOATS);
  }
}

// Cells that a lane loads at once; 12 hold the last digits of a table of 56 million rows.
constexpr int CELLS_IN_FLIGHT = 12;

// Each lane lists the last digits of its group.
__device__ __forceinline__ void expand_digits(const Cell* cells, u32 words, int row, Header& header, int rows) {
  for (u32 base = 0; base < words; base += CELLS_IN_FLIGHT) {
    u32 bits[CELLS_IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < CELLS_IN_FLIGHT; ++i) bits[i] = base + i < words ? __ldg(&cells[base + i].bits) : 0;
#pragma unroll
    for (int i = 0; i < CELLS_IN_FLIGHT; ++i) {
      for (u32 left = bits[i]; left; left &= left - 1, ++row) {
        if (u32(row) < u32(rows)) header.d3[row] = (base + i) * 32 + __ffs(left) - 1;
      }
    }
  }
}

// One warp fills `header` for lane 0's `ticket`, and `slices` too unless that is null.
__device__ __forceinline__ void fetch_chunk(const Call& call, const ChunkRange& range, int ticket, Header& header, Slices* slices) {
  const int lane = lane_id();
  ticket = __shfl_sync(ALL_LANES, ticket, 0);
  if (lane == 0) header.ticket = ticket;
  if (ticket >= range.size) return;
  const Chunk chunk = call.chunks[range.first_chunk + ticket / PASSES];
  const Table table = call.tables[chunk.table];
  const Group group = lane < chunk.groups ? call.groups[chunk.first_group + lane] : Group{0, chunk.first_slot + chunk.rows};
  const int start = group.first_slot - chunk.first_slot;
  header.d1[lane] = group.d1;
  header.group_start[lane] = most(start, 0);
  if (lane == 0) {
#pragma unroll
    for (int k = 0; k < 3; ++k) header.core[k] = table.core[k];
    header.table = chunk.table;
    header.d2 = chunk.d2;
    header.pass = ticket % PASSES;
    header.groups = chunk.groups;
    header.rows = header.group_start[WARP] = chunk.rows;
    header.first_row = chunk.first_slot - range.first_slot;
  }
  __syncwarp();
  if (slices) copy_slices<WARP>(header, *slices, lane);
  if (!call.cells) {
    for (int row = lane; row < chunk.rows; row += WARP) header.d3[row] = call.digits[chunk.first_slot + row];
  } else if (lane < chunk.groups) {
    expand_digits(call.cells + first_cell_of(table, group.d1, chunk.d2), table.words, start, header, chunk.rows);
  }
  await_copies<0>();
}

// C = A B. A warp keeps 16 columns of B in registers and walks down the stacked slices A.
template <typename C>
__device__ __forceinline__ void multiply_prefixes(const Header& header, const Slices& slices, C& prefixes) {
  constexpr int COLUMN_TILES = WIDTH / TILE, STEPS = ceil_div(R1, DEPTH);
  constexpr int SPLITS = most(WARPS / COLUMN_TILES, 1);  // warps that share a narrow B
  const int g = lane_g(), t = lane_t(), height = header.groups * Q1;
  for (int task = warp_id(); task < COLUMN_TILES * SPLITS; task += WARPS) {
    const int column = task % COLUMN_TILES * TILE;
    // A step's depth is taken in the order 2t, 2t + 1, and its two products take even and odd columns, so that
    // each lane loads and stores neighbouring floats.
    Fragment<2> b[STEPS][2];
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const float* from = slices.b + (step * DEPTH + 2 * t) * B_STRIDE + column + 2 * g;
      const Floats<2> upper = floats<2>(from), lower = floats<2>(from + B_STRIDE);
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) b[step][odd] = right_factor(upper.at[odd], lower.at[odd]);
    }
    for (int row = task / COLUMN_TILES * TILE; row < height; row += SPLITS * TILE) {
      Product even, odd;
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const float* from = slices.a + (row + g) * A_STRIDE + step * DEPTH + 2 * t;
        const Floats<2> upper = floats<2>(from), lower = floats<2>(from + 8 * A_STRIDE);
        const Fragment<4> a = left_factor(upper.at[0], lower.at[0], upper.at[1], lower.at[1]);
        even.add(a, b[step][0]);
        odd.add(a, b[step][1]);
      }
      floats<4>(prefixes.at(row + g, column + 4 * t)) = {even[0], odd[0], even[1], odd[1]};
      floats<4>(prefixes.at(row + g + 8, column + 4 * t)) = {even[2], odd[2], even[3], odd[3]};
    }
  }
}

// The persistent loop over a round's chunks. It returns how many this block did.
//
// Work supplies `header[2]`, `slices[]` and `prefixes`; rows(call, header), which ROW_WARPS warps run once C is
// ready; and, where SLICES_OUTLIVE_ROWS, cores(call, header, slices), which all warps run after that. The next
// slices are prefetched when a buffer is free for them: their own, or the other of a ping-pong pair.
template <typename Work>
__device__ __forceinline__ int run_chunks(const Call& call, const ChunkRange& range, const Phases& phases, Work& work) {
  constexpr int BUFFERS = sizeof(work.slices) / sizeof(Slices);
  constexpr bool PREFETCH = BUFFERS == 2 || !Work::SLICES_OUTLIVE_ROWS;
  const bool fetches = warp_id() == ROW_WARPS, takes_tickets = threadIdx.x == ROW_WARPS * WARP;
  int ticket = takes_tickets ? phases.take_ticket() : 0;
  clear_shared(work.slices);
  __syncthreads();
  if (fetches) fetch_chunk(call, range, ticket, work.header[0], PREFETCH ? work.slices : nullptr);
  for (int finished = 0;; ++finished) {
    __syncthreads();
    const Header& header = work.header[finished % 2];
    if (header.ticket >= range.size) return finished;
    if (takes_tickets) ticket = phases.take_ticket();
    Slices& slices = work.slices[finished % BUFFERS];
    if constexpr (!PREFETCH) {
      copy_slices<THREADS>(header, slices, threadIdx.x);
      await_copies<0>();
      __syncthreads();
    }
    multiply_prefixes(header, slices, work.prefixes);
    __syncthreads();
    if (fetches) {
      Slices* next = PREFETCH ? work.slices + (finished + 1) % BUFFERS : nullptr;
      fetch_chunk(call, range, ticket, work.header[(finished + 1) % 2], next);
    } else {
      work.rows(call, header);
    }
    if constexpr (Work::SLICES_OUTLIVE_ROWS) {
      __syncthreads();
      work.cores(call, header, slices);
    }
  }
}
