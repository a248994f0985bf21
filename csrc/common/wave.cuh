// The records that describe tables and their features. ops/cuda/structs.py mirrors them.
//
// A wave is a set of tables of one shape that go through the kernels together. A row of a table has the digits
// (d1, d2, d3), which pick the matrices A, B and D from its three cores. A slice is a pair (table, d2), and so names
// one matrix B.
#pragma once

#include "common/cores.cuh"
#include "common/scan.cuh"

struct alignas(16) Table {
  const Core* core[3];
  i64 gradient[3];  // where each core's gradient starts in the flat gradient
  Divisor p2, p3;   // the number of values of d2 and of d3
  ExactDivisor by_p2, by_p3;
  u32 p1;
  u32 prefix_cells;  // the cells of each prefix (d1, d2)
  int index;         // in the layout
  // The remaining fields count what the wave's earlier tables have.
  int first_feature, first_slice;
  u32 first_cell;         // in a bitmap of all rows
  u32 first_coarse_cell;  // in a bitmap of the cells
  u32 first_a, first_d;   // matrices A and D
  int unused[3];
};

struct alignas(16) Feature {
  i64 first_row, rows;  // id i is valid below `rows`, and names row first_row + i
  const void* order;    // if not null, it names row order[first_row + i] instead,
  u32 last_row;         // but none beyond this one
  int padding;          // the id that names no row and is not bad either, or -1
  int table;
  int key;    // the place of its bags in the batch
  int layer;  // how many earlier features of the wave read the same key
  short mean;
  bool hashed;
  bool short_order;  // whether the entries of `order` have 16 bits, and not 32
  int first_column, width;
  int output;  // its first column in the output
  int report;  // its entry in Reports::entries
};

// 32 neighbouring bits of a bitmap, and the number of set bits before them.
struct alignas(8) Cell {
  u32 bits;
  int before;

  // The number of set bits before the one that `mask` has.
  DEVICE int rank_of(u32 mask) const { return before + __popc(bits & (mask - 1)); }
};

// Uncompressed rows of one table, for inference; cache.cuh reads the index.
struct alignas(16) Cache {
  const Cell* index;  // null if the table has no cache
  const float* rows;
};

// The hot rows of one table; hot.cuh reads the index, or hot/packed.cuh if they have `codes`.
struct alignas(16) Hot {
  float* weight;
  i64* index;
  i64 gradient;  // where the weight's gradient starts in the flat gradient
  int slots;     // 0 if the table has no hot rows
  int buckets, width;
  int rate;          // its place among the layout's tables with hot rows
  i64 first_ballot;  // for upkeep.cu
  u64 reciprocal;    // (2^64 - 1) / buckets
  int ways, spare;   // slots / buckets, and the remainder, which is below 16
  u32* codes;        // null for fp32 rows
  i64 unused;
};

struct Wave {
  const Table* tables;  // one more than there are, to mark the ends
  const Feature* features;
  const Cache* caches;  // one for each table
  const Hot* hots;      // one for each table
  int num_tables, num_features, num_slices;
  int unused;

  DEVICE int table_of_slice(int slice) const {
    return last_where(num_tables, [&](int table) { return tables[table].first_slice <= slice; });
  }
};

struct RowDigits {
  u32 d1, d2, d3;
};

// The mixed-radix conversion.
DEVICE RowDigits digits_of(const Table& table, u32 row) {
  const auto [prefix, d3] = divide(row, table.p3);
  const auto [d1, d2] = divide(prefix, table.p2);
  return {d1, d2, d3};
}

DEVICE RowDigits digits_of(const Table& table, i64 row) {
  if (!(row >> 32)) return digits_of(table, u32(row));
  const u32 prefix = row / table.p3.value;
  const auto [d1, d2] = divide(prefix, table.p2);
  return {d1, d2, u32(row) - prefix * table.p3.value};
}
