// What the three ways of grouping share: visiting the lookups, and counting rows and groups.
#pragma once

#include "common/grouping.cuh"

// Independent loads per thread, to cover the latency of device memory.
constexpr int IDS_IN_FLIGHT = 4;
constexpr int LOOKUP_THREADS = 256;
// A batch is shared among about this many blocks, as long as that gives none more than MAX_BLOCK_IDS.
constexpr int BUSY_BLOCKS = 1024, MAX_BLOCK_IDS = 8192;

// Cleared memory, which lasts only while a batch is grouped.
struct Counters {
  int* offsets_fall;
  int* finished_blocks;  // of `schedule`
  i64* block_sums;       // for grid_exclusive_sum
};

// Reports bad offsets to the host, and notes falling ones for the later kernels.
DEVICE void inspect_offsets(const Batch& batch, const Reports& reports, const Counters& counters) {
  if (check_offsets(batch, reports)) *counters.offsets_fall = 1;
}

DEVICE int exchange(int* place, int value) { return atomicExch(place, value); }

DEVICE i64 exchange(i64* place, i64 value) { return atomicExch(reinterpret_cast<u64*>(place), u64(value)); }

// Remembers some of the rows that a block has met. Most lookups repeat a popular row, and atomics on one address of
// global memory would wait for each other.
template <typename Row>
class SeenRows {
 public:
  // The whole block calls this.
  DEVICE SeenRows() {
    __shared__ Row rows[SIZE];
    rows_ = rows;
    for (int i = threadIdx.x; i < SIZE; i += LOOKUP_THREADS) rows[i] = -1;
    __syncthreads();
  }

  // True for the block's first lookup of each row, and for some later ones. A negative row is none.
  DEVICE bool may_be_new(Row row) const {
    const Row earlier = exchange(rows_ + (u32(row) * 0x9e3779b1u >> (32 - SIZE_BITS)), row);
    return row >= 0 && earlier != row;
  }

 private:
  static constexpr int SIZE_BITS = 10, SIZE = 1 << SIZE_BITS;

  Row* rows_;
};

template <typename Row>
using FewRows = Vector<Row, IDS_IN_FLIGHT>;

// A block's share of the lookups of one feature.
class BlockLookups : public FeatureBlock {
 public:
  const Table table;

  DEVICE BlockLookups(const Wave& wave, const Batch& batch)
      : FeatureBlock(wave), table(wave.tables[feature.table]), wave_(wave), batch_(batch) {
    positions_ = positions_of(batch, feature);
    // A short feature leaves some of its blocks idle, so that the others see more of its repeats.
    leave_idle(positions_.size(), clamped(batch.num_lookups / BUSY_BLOCKS, IDS_AT_ONCE, MAX_BLOCK_IDS));
  }

  // Calls visit(first, rows) for the lookups at `first`, `first + LOOKUP_THREADS`, ..., and reports the bad ids. A row
  // is -1 for an id that is bad, cached or absent.
  template <typename Row, typename Visit>
  DEVICE void for_each_few(const Reports& reports, Visit visit) const {
    const auto [begin, end] = positions_;
    bool found_bad = false;
    i64 bad_id = 0;
    const u32 step = count * IDS_AT_ONCE;
    NO_UNROLL for (u32 first = begin + index * IDS_AT_ONCE + threadIdx.x; first < u32(end); first += step) {
      i64 ids[IDS_IN_FLIGHT];
      load_ids(batch_, feature, first, LOOKUP_THREADS, end - 1, ids);
      UNROLL for (const i64 id : ids) {
        if (!is_bad(feature, id)) continue;
        found_bad = true;
        bad_id = id;
      }
      take_cached(wave_, feature, ids);
      FewRows<Row> rows = rows_of<Row>(feature, ids);
      UNROLL for (int i = 1; i < IDS_IN_FLIGHT; ++i) {
        if (i * LOOKUP_THREADS >= end - int(first)) rows.at[i] = -1;
      }
      visit(int(first), rows);
    }
    // A write to the host is slow, so a warp sends one.
    if (lane_id() + 1 == __ffs(__ballot_sync(ALL_LANES, found_bad))) reports.add_bad_id(feature, bad_id);
  }

 private:
  static constexpr int IDS_AT_ONCE = LOOKUP_THREADS * IDS_IN_FLIGHT;

  const Wave& wave_;
  const Batch& batch_;
  Range positions_;
};

// Sets the bit bit_of(row) in word(cell) for every row of the batch. `Row` is as for rows_of.
template <typename Row, typename BitOf, typename Word>
DEVICE void mark_bits(const Wave& wave, const Batch& batch, const Reports& reports, BitOf bit_of, Word word) {
  const BlockLookups lookups(wave, batch);
  if (lookups.is_idle()) return;
  const SeenRows<Row> seen;
  lookups.for_each_few<Row>(reports, [&](int, const FewRows<Row>& rows) {
    bool may_be_new[IDS_IN_FLIGHT];
    UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) may_be_new[i] = seen.may_be_new(rows.at[i]);
    // A load is cheaper than an atomic, and all loads are in flight together.
    u32* words[IDS_IN_FLIGHT];
    u32 masks[IDS_IN_FLIGHT], marked[IDS_IN_FLIGHT];
    UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) {
      const Bit bit = bit_of(lookups.table, most<Row>(rows.at[i], 0));
      words[i] = word(bit.cell);
      masks[i] = bit.mask;
      marked[i] = may_be_new[i] ? *words[i] : ~0u;
    }
    UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) {
      if (!(marked[i] & masks[i])) set_bits(words[i], masks[i]);
    }
  });
}

// Rows and groups in one integer, so that one sum counts both.
DEVICE i64 pack_counts(int rows, int groups) { return i64(groups) << 32 | rows; }

DEVICE int rows_in(i64 packed) { return int(packed); }

DEVICE int groups_in(i64 packed) { return int(packed >> 32); }

constexpr int DIGIT_BITS = 16;

// Orders rows as their slots are ordered.
DEVICE i64 key_of(int slice, u32 d1 = 0, u32 d3 = 0) { return i64(slice) << 2 * DIGIT_BITS | d1 << DIGIT_BITS | d3; }

DEVICE bool have_one_prefix(i64 key, i64 other) { return key >> DIGIT_BITS == other >> DIGIT_BITS; }

DEVICE Group group_at(i64 key, int slot) { return {u16(key >> DIGIT_BITS), 0, slot}; }
