// The records from which a block works through a tile without searching. group/describe.cu writes them.
//
// Each of a block's warps takes some whole groups of the tile, item by item. An item is ITEM_ROWS rows of one group:
// as many as fill the eight columns of a tensor-core product.
#pragma once

#include "common/grouping.cuh"

constexpr int TILE_WARPS = 4;

// The fields are words, so that a warp can hold a record with one word in each lane.
struct alignas(16) Tile {
  enum Field {
    B_LOW,  // the address of the slice's matrix B
    B_HIGH,
    FIRST_A,  // from the Table
    FIRST_D,
    FIRST_GROUP,
    GROUPS,
    TABLE,  // in the wave
    D2,
    SHARED_PLACE,  // from the slice's Counts
    ENDS_SLICE,
    RUN_START,  // the first tile from this one on at which a block of the backward pass may start
    // The next three fields come once for each warp.
    FIRST_SLOT,
    FIRST_WORD,  // in Tiles::row_words
    WORDS,
    END
  };
  static constexpr int WARP_FIELDS = END - FIRST_SLOT;

  u32 words[FIRST_SLOT + TILE_WARPS * WARP_FIELDS];

  DEVICE static int place_of(int field, int warp) { return field < FIRST_SLOT ? field : field + warp * WARP_FIELDS; }
};

// An item has a word for each of its ITEM_ROWS. If it lacks a second row, the first one's word comes twice.
struct RowWord {
  // The flags are those of the item.
  static constexpr u32 HAS_TWO_ROWS = 1u << 29, OPENS_GROUP = 1u << 30, CLOSES_GROUP = 1u << 31;
  static constexpr int GROUP_SHIFT = 16;

  u32 bits;

  DEVICE u32 d3() const { return bits & 0xffff; }
  DEVICE u32 group() const { return bits >> GROUP_SHIFT & (WARP - 1); }  // within the tile
  DEVICE bool opens_group() const { return bits & OPENS_GROUP; }
  DEVICE bool closes_group() const { return bits & CLOSES_GROUP; }
  DEVICE u32 item_rows() const { return ITEM_ROWS == 2 && bits & HAS_TWO_ROWS ? 2 : 1; }
};

// `described_rounds` are described at a time. The row words and the rows are those of the last ones.
struct Tiles {
  Tile* records;    // numbered as Schedule::tiles_of says
  u32* row_words;   // with room to read a warp's worth beyond the end
  int* run_starts;  // see runs.cuh
  void* rows;       // for each slot its row within its table; null without hot rows
  int wide_rows;    // whether those have 64 bits
  int described_rounds;
  int wanted_runs;  // enough to keep the GPU busy
  int unused;

  DEVICE int first_described_slot(const Schedule& schedule, int round) const {
    return schedule.round_starts[round - round % described_rounds];
  }

  // `place` counts from the first described slot.
  DEVICE i64 row_at(int place) const { return load_index(rows, wide_rows, place); }

  DEVICE void set_row(int place, i64 row) const {
    if (wide_rows) {
      static_cast<i64*>(rows)[place] = row;
    } else {
      static_cast<int*>(rows)[place] = row;
    }
  }
};
