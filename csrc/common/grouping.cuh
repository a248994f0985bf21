// What grouping finds out about a batch: its unique rows, and how the other stages share them out.
// ops/cuda/structs.py mirrors UniqueRows and Schedule, and has the sizes of the other records.
//
// The unique rows of a wave are numbered in the order (table, d2, d1, d3); a row's number is its slot. A group is a
// run of rows with one prefix, and a tile a run of groups in one slice. A round is a run of slots that fits the row
// buffer.
#pragma once

#include "common/cache.cuh"

// Whether the output has a row for each id.
#ifndef SEQUENCES
#define SEQUENCES 0
#endif

// What the slices before one have.
struct alignas(16) Counts {
  int rows, groups, tiles;
  int shared_place;  // where the slice's own gradient is summed if several blocks share it; else -1
};

// It ends where the next group starts. A prefix with many rows has several groups, so that warps can share it.
struct alignas(8) Group {
  u16 d1;
  u16 first_cell;  // among those of its prefix, when grouping by bitmap
  int first_slot;
};

struct UniqueRows {
  Cell* cells;     // a bitmap of all rows in the order of the slots. Null for the other groupings, which list
  u16* digits;     // the d3 of each slot,
  int* slots;      // and the slot of each lookup, or -1. With a bitmap it is null, or pooling fills it for backward
  int* homes;      // for a sequence, the position of one lookup of each slot
  Counts* counts;  // for each slice, and for the end
  Group* groups;
};

// Consecutive lookups of one feature, and the bags that they lie in. In a sequence each lookup counts as a bag.
struct alignas(16) Task {
  Range bags, positions;
  int feature, table;
  int unused[2];
};

// The tasks before some place. Pooling takes small tasks of whole bags, and the backward pass larger ones.
struct alignas(8) TaskCounts {
  int forward, backward;
};

// What the tables before one have.
struct alignas(8) TableStart {
  int slot, backward_task;
};

// The place at which a round starts. Its tile belongs to the round before too.
struct alignas(16) Boundary {
  int tile;
  int continued_table;  // one that the round before has begun, or -1
  TaskCounts first_tasks, end_of_earlier_tasks;
  int unused[2];
};

struct alignas(16) Totals {
  int rows, rounds;
  int offsets_fall;  // such a batch counts as empty
  u32 tickets;       // see tickets.cuh
  int shared_slices, sharing_requests;
  int most_table_rows;  // the unique rows of the table that has the most
  float lookups;
};

struct alignas(8) Slice {
  int index, table;  // in the wave
};

struct Schedule {
  Totals* totals;
  int* round_starts;           // the first slot of each round, and the end
  Boundary* boundaries;        // for each round, and for the end
  TableStart* table_starts;    // for each table, and for the end
  TaskCounts* feature_starts;  // for each feature, and for the end
  Task* forward_tasks;
  Task* backward_tasks;
  Slice* tile_owners;
  Slice* shared_slices;  // the slice at each Counts::shared_place
  i64* notice;           // in host memory, or null. It gets `serial` above the number of rounds
  int buffer_rows;
  u32 serial;

  DEVICE Range slots_of(int round) const { return {round_starts[round], round_starts[round + 1]}; }

  DEVICE Range slots_of(Range rounds) const {
    return {round_starts[rounds.begin], round_starts[least(rounds.end, totals->rounds)]};
  }

  // A tile that two rounds share is listed once for each, so tile i of round k has the number i + k.
  DEVICE Range tiles_of(Range rounds) const {
    const int end = least(rounds.end, totals->rounds);
    if (rounds.begin >= end) return {};
    return {boundaries[rounds.begin].tile + rounds.begin, boundaries[end].tile + end};
  }

  DEVICE Range forward_tasks_of(int round) const {
    return {boundaries[round].first_tasks.forward, boundaries[round + 1].end_of_earlier_tasks.forward};
  }

  DEVICE Range backward_tasks_of(int round) const {
    return {boundaries[round].first_tasks.backward, boundaries[round + 1].end_of_earlier_tasks.backward};
  }
};

// Starts a kernel in place of await_previous_kernel, and returns whether the batch has the first of `rounds`. Most that
// the host launches do not exist, so their kernels must end quickly. The count can be read before the wait, since the
// previous kernel has already waited for the one that wrote it.
DEVICE bool await_round(const Schedule& schedule, Range rounds) {
  const int count = *static_cast<volatile int*>(&schedule.totals->rounds);
  await_previous_kernel();
  return rounds.begin < count;
}

// A row's place in a bitmap.
struct Bit {
  u32 cell, mask;
};

DEVICE u32 first_cell_of(const Table& table, u32 d1, u32 d2) {
  return table.first_cell + (d2 * table.p1 + d1) * table.prefix_cells;
}

// Tables that have a bitmap have fewer than 2^31 rows.
DEVICE Bit bit_of(const Table& table, u32 row) {
  const u32 prefix = table.by_p3.quotient_of(row), d1 = table.by_p2.quotient_of(prefix);
  const u32 d2 = prefix - d1 * table.p2.value, d3 = row - prefix * table.p3.value;
  return {first_cell_of(table, d1, d2) + d3 / 32, 1u << d3 % 32};
}

// A lookup's place in UniqueRows::slots, which has a layer of positions for each feature that reads the same key.
DEVICE int lookup_index(const Batch& batch, const Feature& feature, int position) {
  return feature.layer * batch.span.size() + position - batch.span.begin;
}

// Marks a slot as a place in the cache. Neither the cache nor a wave has as many rows.
constexpr int IN_CACHE = 1 << 30;

// The slots of a feature's lookups at `first`, `first + step`, ..., or -1 for bad ids. The lookup at `last` stands in
// for those beyond it.
template <int N>
DEVICE Vector<int, N> find_slots(const Wave& wave, const Batch& batch, const UniqueRows& unique, const Feature& feature,
                                 const Table& table, int first, int step, int last) {
  Vector<int, N> slots, cached;
  i64 ids[N];
  if (CACHED || unique.cells) {
    load_ids(batch, feature, first, step, last, ids);
    cached = take_cached(wave, feature, ids);
  }
  if (unique.cells) {
    const auto rows = rows_of<int>(feature, ids);
    Cell cells[N];
    u32 masks[N];
    UNROLL for (int i = 0; i < N; ++i) {
      const bool valid = rows.at[i] >= 0;
      const Bit bit = bit_of(table, most(rows.at[i], 0));
      cells[i] = unique.cells[bit.cell];
      masks[i] = valid ? bit.mask : 0;
    }
    UNROLL for (int i = 0; i < N; ++i) slots.at[i] = cells[i].bits & masks[i] ? cells[i].rank_of(masks[i]) : -1;
  } else {
    const int* listed = unique.slots + lookup_index(batch, feature, first);
    UNROLL for (int i = 0; i < N; ++i) slots.at[i] = load_once(listed + least(i * step, last - first));
  }
  if (CACHED) {
    UNROLL for (int i = 0; i < N; ++i) slots.at[i] = cached.at[i] < 0 ? slots.at[i] : IN_CACHE | cached.at[i];
  }
  return slots;
}
