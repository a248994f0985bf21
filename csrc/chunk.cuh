// Brings a chunk on chip for the backward kernel, in which a block owns one pass of one chunk.
//
// That takes four dependent reads: the ticket, the chunk's record, its groups, and its slices and digits. Each is an
// asynchronous request, so that gradients.cuh can issue it well before it is needed.
#pragma once

#include "homes.cuh"
#include "phase.cuh"
#include "prefixes.cuh"

static_assert(CHUNK_GROUPS <= WARP, "a lane stands for a group");

// The chunk that a block takes after the next.
struct alignas(16) Upcoming {
  Chunk chunk;
  int ticket, in_run;
};

struct alignas(16) Header {
  Chunk chunk;
  Table table;
  Rate rate;
  Group groups[WARP];
  int ticket, first_row;  // the latter in the row buffer
  int in_run;             // whether the block came here from the chunk before, and not by a ticket
  u32 homes[HOMES ? CHUNK_ROWS : 1];
  u16 d3[CHUNK_ROWS];

  __device__ __forceinline__ int pass() const { return ticket % PASSES; }

  // The gradient dE of one of the chunk's rows. `rows` is where the chunk starts in the row buffer.
  __device__ __forceinline__ const float* gradient_of(const Call& call, const float* rows, u32 row, u32 column) const {
    if (HOMES && !is_buffered(homes[row])) return gradient_at(call, homes[row]) + column;
    return rows + (row * ROW_STRIDE + column);
  }

  // Counted from the chunk's first row.
  __device__ __forceinline__ int group_start(int group) const {
    return group < chunk.groups ? most(groups[group].first_slot - chunk.first_slot, 0) : chunk.rows;
  }
};

template <typename T>
__device__ __forceinline__ void clear_shared(T& memory) {
  for (int i = 4 * thread_id(); i < int(sizeof(T) / 4); i += 4 * THREADS)
    floats<4>(reinterpret_cast<float*>(&memory) + i) = {};
}

template <int BYTES>
__device__ __forceinline__ void copy_record(void* to, const void* from, u32 copier) {
  if (copier < BYTES / 16)
    copy_async<4>(static_cast<char*>(to) + 16 * copier, static_cast<const char*>(from) + 16 * copier);
}

__device__ __forceinline__ bool continues(const Call& call, const Header& header) {
  return call.rates && header.chunk.flags & Chunk::CONTINUES;
}

// The next three are called by the thread that holds the tickets. This gives the one that comes after `header`.
__device__ __forceinline__ int next_ticket(const Call& call, const Header& header, const Phases& phases) {
  return continues(call, header) ? header.ticket + PASSES : phases.take_ticket();
}

// A chunk in the middle of a run is left to the block that took the run's first.
__device__ __forceinline__ void accept_chunk(const Call& call, const Upcoming& upcoming, Header& header) {
  const bool follows = call.rates && !upcoming.in_run && upcoming.chunk.flags & Chunk::FOLLOWS;
  header.chunk = follows ? Chunk{} : upcoming.chunk;
  header.ticket = upcoming.ticket;
  header.in_run = upcoming.in_run;
}

// Beyond the range, the chunk is empty.
__device__ __forceinline__ void request_chunk(const Call& call, const ChunkRange& range, int ticket,
                                              const Header& before, Upcoming& upcoming) {
  upcoming.ticket = ticket;
  upcoming.in_run = continues(call, before);
  if (ticket < range.chunks * PASSES) {
#pragma unroll
    for (int part = 0; part < 2; ++part)
      copy_record<sizeof(Chunk)>(&upcoming.chunk, call.chunks + range.first_chunk + ticket / PASSES, part);
  } else {
    upcoming.chunk = {};
  }
}

__device__ __forceinline__ void request_groups(const Call& call, const ChunkRange& range, bool has_homes,
                                               Header& header) {
  const Chunk& chunk = header.chunk;
  // Without homes, the header's stay 0.
  for (int row = thread_id(); has_homes && row < chunk.rows; row += THREADS)
    copy_async<1>(header.homes + row,
                  homes_of_round(call, range.first_slot) + chunk.first_slot - range.first_slot + row);
  // The first warp is busy with tickets.
  if (warp_id() != 1) return;
  if (lane_id() < chunk.groups) copy_async<2>(header.groups + lane_id(), call.groups + chunk.first_group + lane_id());
  copy_record<sizeof(Table)>(&header.table, call.tables + chunk.table, lane_id());
  if (lane_id() == 0) header.first_row = chunk.first_slot - range.first_slot;
}

__device__ __forceinline__ void request_rate(const Call& call, Header& header) {
  if (call.rates && thread_id() == WARP) copy_async<4>(&header.rate, call.rates + header.table.index);
}

// Where the chunk's pass of its slice starts in the middle core.
__device__ __forceinline__ i64 slice_start(const Header& header) {
  return i64(header.chunk.d2) * B_FLOATS + header.pass() * PASS_Q2 * R2;
}

// Brings a whole slice into L2, from the middle core or from an array like it.
__device__ __forceinline__ void prefetch_slice(const float* core, const Header& header) {
  for (int i = thread_id() * LINE_FLOATS; i < B_FLOATS; i += THREADS * LINE_FLOATS)
    prefetch_line(core + i64(header.chunk.d2) * B_FLOATS + i);
}

__device__ __forceinline__ void request_slices(const Header& header, Slices& slices, bool with_b) {
  constexpr int A_VECTOR = vector_for(R1), B_VECTOR = vector_for(R2), B_COLUMNS = PASS_Q2 * R2;
  const u32 a_floats = header.chunk.groups * A_FLOATS;
  if (a_floats == 0) return;
  const float* b = header.table.core[1] + slice_start(header);
#pragma unroll 4
  for (u32 base = 0; with_b && base < R1 * B_COLUMNS; base += THREADS * B_VECTOR) {
    const u32 i = base + thread_id() * B_VECTOR, r = i / B_COLUMNS, column = i % B_COLUMNS;
    float* to = slices.b + r * B_STRIDE + column / R2 * R2_PADDED + column % R2;
    if (R1 * B_COLUMNS % (THREADS * B_VECTOR) == 0 || r < R1) copy_async<B_VECTOR>(to, b + r * Q2 * R2 + column);
  }
  const float* a = header.table.core[0];
#pragma unroll 2
  for (u32 base = 0; base < CHUNK_GROUPS * A_FLOATS; base += THREADS * A_VECTOR) {
    const u32 i = base + thread_id() * A_VECTOR;
    if (i >= a_floats) break;
    copy_async<A_VECTOR>(slices.a + i / R1 * A_STRIDE + i % R1,
                         a + header.groups[i / A_FLOATS].d1 * A_FLOATS + i % A_FLOATS);
  }
}
