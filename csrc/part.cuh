// A part: as many groups of a chunk as fill 16 rows of stacked slices A. It is one warp's work in the forward kernel.
// Its description lives in that warp's shared memory, which leaves the registers to the products.
#pragma once

#include "hot.cuh"
#include "phase.cuh"
#include "shape.cuh"

constexpr int PART_GROUPS = TILE / Q1;
// The most parts of a chunk.
constexpr int CHUNK_PARTS = ceil_div(CHUNK_GROUPS, PART_GROUPS);

struct alignas(16) Part {
  const Core *first_core, *b, *last_core;
  u32 first_cell, words;  // of the slice, and per prefix
  int groups, first_slot, end_slot;
  int round_slot, table_place, d2;
  Group group[TILE];  // beyond the last one, empty ones at the part's end

  // A chunk with many rows is cut into more parts than its groups need, to share the rows among warps.
  __device__ __forceinline__ static u32 count_in(const Chunk& chunk) {
    constexpr int PART_ROWS = 64;
    return least(most(ceil_div(chunk.groups, PART_GROUPS), least(chunk.rows / PART_ROWS, CHUNK_PARTS)), chunk.groups);
  }

  __device__ __forceinline__ void fetch(const Call& call, const Chunk& chunk, u32 index, int first_round_slot) {
    const u32 count = count_in(chunk);
    const int lane = lane_id(), first = index * chunk.groups / count, size = (index + 1) * chunk.groups / count - first;
    Group own = {0, chunk.first_slot + chunk.rows};
    if (first + lane < chunk.groups) own = call.groups[chunk.first_group + first + lane];
    const Table table = call.tables[chunk.table];
    const Core* slice = table.core[1] + i64(chunk.d2) * B_FLOATS;
    // The warps of a chunk run side by side, and together bring its slice B into L2.
    const u32 warps = least<u32>(count, call.chunk_tickets);
    for (u32 i = (index * WARP + lane) * LINE_FLOATS; index < warps && i < B_FLOATS; i += warps * WARP * LINE_FLOATS)
      prefetch_line(slice + i);

    const int end = __shfl_sync(ALL_LANES, own.first_slot, size);
    if (lane < TILE) group[lane] = {own.d1, least(own.first_slot, end)};
    if (lane == 0) {
      first_core = table.core[0];
      b = slice;
      last_core = table.core[2];
      first_cell = first_cell_of(table, 0, chunk.d2);
      words = table.words;
      groups = size;
      first_slot = most(own.first_slot, chunk.first_slot);
      end_slot = end;
      round_slot = first_round_slot;
      if (HOT) table_place = chunk.table, d2 = chunk.d2;
    }
    __syncwarp();
  }

  __device__ __forceinline__ int slot_of(int index) const { return index < TILE ? group[index].first_slot : end_slot; }
};
