// Counts a batch for hot rows of 8 bits, and admits frequent rows. ops/packed_upkeep.py does the same.
//
// Three launches share two hash tables, which start cleared: the tallies count each row of the window, and the ballots
// have each bucket's highest nomination. Neither result depends on the order in which threads arrive.
#include "hot/packed.cuh"

// Independent loads per thread, to cover the latency of device memory.
constexpr int IDS_IN_FLIGHT = 8;
// A thread gets about one id of the window, as long as that gives no block more ids than this to look at.
constexpr int MAX_BLOCK_IDS = 8192;
// A hash table that is half empty has no run nearly as long.
constexpr i64 MAX_PROBES = 4096;
constexpr u32 FIELD_MASK = (1 << FIELD_BITS) - 1, DRAW_MASK = (1 << DRAW_BITS) - 1;

// The key is a table of the wave above ID_BITS of a row or a bucket, plus 1. It is 0 in an empty cell.
struct alignas(16) KeyedCell {
  u64 key, value;

  DEVICE int table() const { return (key - 1) >> ID_BITS; }
  DEVICE i64 number() const { return (key - 1) & ((u64(1) << ID_BITS) - 1); }
};

// A hash table with linear probing. The host makes it twice as large as the keys that it expects.
struct Cells {
  KeyedCell* cells;
  i64 count;

  // The value of a key, which is added if it is new. Null if the table is full.
  DEVICE u64* value_of(int table, i64 number) const {
    const u64 key = (u64(table) << ID_BITS | number) + 1;
    i64 at = __umul64hi(hash_of(key) << 1, count);
    for (i64 tried = 0; tried < least(count, MAX_PROBES); ++tried) {
      u64 found = *static_cast<volatile u64*>(&cells[at].key);
      if (!found) found = atomicCAS(&cells[at].key, u64(0), key);
      if (!found || found == key) return &cells[at].value;
      at = at + 1 == count ? 0 : at + 1;
    }
    return nullptr;
  }
};

// What a batch means for one table. Where a table is split by columns, only the first part's ids count.
struct Turn {
  i64 clock, later;
  u32 shift, last;  // the window has the buckets for which bucket * SPREAD + shift is at most `last`

  // `skipped` is null, or nonzero for the tables of the layout that count nothing in this step.
  DEVICE static Turn of(const Wave& wave, const Batch& batch, const int* skipped, int table, const PackedRows& rows) {
    i64 lookups = 0;
    for (int at = wave.tables[table].first_feature; at < wave.tables[table + 1].first_feature; ++at) {
      const Feature& feature = wave.features[at];
      if (!feature.first_column)
        lookups += most(bag_start(batch, feature, batch.size) - bag_start(batch, feature, 0), 0);
    }
    if (skipped && skipped[wave.tables[table].index]) lookups = 0;
    const i64 clock = rows.clock();
    const u32 size = lookups <= SAMPLE ? rows.buckets : most<i64>(i64(rows.buckets) * SAMPLE / lookups, 1);
    const u32 last = (u64(size) << 32) / rows.buckets - 1;
    return {clock, clock + least<i64>(least<i64>(lookups, SAMPLE), i64(HALF_LIFE) * size), u32(hash_of(clock)), last};
  }
};

// Halves the counts of the buckets whose turn has come.
DEVICE void age(const PackedRows& rows, const Turn& turn) {
  const i64 first = turn.clock / HALF_LIFE;
  const u32 start = first % rows.buckets, due = turn.later / HALF_LIFE - first;
  for (u32 i = threadIdx.x; i < due * WAYS; i += THREADS) {
    const u32 bucket = start + i / WAYS, slot = least(bucket, bucket - rows.buckets) * WAYS + i % WAYS;
    rows.set_count(slot, rows.count(slot) / 2);
  }
}

// Calls visit(row, lookups) for those of a block's lookups that are in the window of `turn`. `Row` is as for rows_of.
//
// Few are, and a visit takes long. So a warp queues them, until it has one for each lane.
template <typename Row, typename Visit>
DEVICE void for_each_in_window(const Batch& batch, const FeatureBlock& block, Range positions, const PackedRows& rows,
                               const Turn& turn, Visit visit) {
  __shared__ Row queues[THREADS / WARP][2 * WARP];
  Row* queue = queues[warp_id()];
  int queued = 0;
  // Atomics on one tally wait for each other, so one lane speaks for all that have its row. A negative row is none.
  const auto visit_together = [&](Row row) {
    const u32 lanes = __match_any_sync(ALL_LANES, row);
    if (row >= 0 && lane_id() + 1 == __ffs(lanes)) visit(row, __popc(lanes));
  };
  const u32 shift = turn.shift, last = turn.last;
  const u32 begin = positions.begin + block.index * THREADS + warp_id() * WARP;
  const int stride = block.count * THREADS;
  for (u32 base = begin; base < u32(positions.end); base += stride * IDS_IN_FLIGHT) {
    i64 ids[IDS_IN_FLIGHT];
    const int first = base + lane_id();
    load_ids(batch, block.feature, first, stride, positions.end - 1, ids);
    const auto own = rows_of<Row>(block.feature, ids);
    UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) {
      const u32 place = rows.place_of(own.at[i]).bucket * u32(SPREAD) + shift;
      const bool counts = own.at[i] >= 0 && i * stride < positions.end - first && place <= last;
      const u32 lanes = __ballot_sync(ALL_LANES, counts);
      if (!lanes) continue;
      if (counts) queue[queued + __popc(lanes & ((1u << lane_id()) - 1))] = own.at[i];
      queued += __popc(lanes);
      if (queued < WARP) continue;
      __syncwarp();
      queued -= WARP;
      visit_together(queue[queued + lane_id()]);
      __syncwarp();
    }
  }
  __syncwarp();
  visit_together(lane_id() < queued ? queue[lane_id()] : -1);
}

// The grid has the same number of blocks for each feature. The first block of a table also ages its counts.
KERNEL(THREADS) tally_rows(Wave wave, Batch batch, const int* skipped, Cells tallies) {
  await_previous_kernel();
  __shared__ Turn turn;
  FeatureBlock block(wave);
  const Feature& feature = block.feature;
  const PackedRows rows(wave.hots[feature.table]);
  const Range positions = positions_of(batch, feature);
  const bool ages = blockIdx.x == wave.tables[feature.table].first_feature * block.count;
  block.leave_idle(positions.size(), clamped(positions.size() / (SAMPLE / THREADS), THREADS, MAX_BLOCK_IDS));
  if (!ages && block.is_idle()) return;
  if (threadIdx.x == 0) turn = Turn::of(wave, batch, skipped, feature.table, rows);
  __syncthreads();
  if (ages) age(rows, turn);
  if (turn.later == turn.clock || feature.first_column || block.is_idle()) return;

  const auto tally = [&](i64 row, int lookups) {
    if (u64* votes = tallies.value_of(feature.table, row)) atomicAdd(votes, u64(lookups));
  };
  // Rows of 32 bits take half the instructions.
  if (feature.first_row + feature.rows <= 0x7fffffff) {
    for_each_in_window<int>(batch, block, positions, rows, turn, tally);
  } else {
    for_each_in_window<i64>(batch, block, positions, rows, turn, tally);
  }
}

// A thread owns a tally. It adds a hot row's to the row's count, and nominates any other row.
KERNEL(THREADS) nominate(Wave wave, Cells tallies, Cells ballots) {
  await_previous_kernel();
  if (thread_index() >= tallies.count) return;
  const KeyedCell tally = tallies.cells[thread_index()];
  if (!tally.key) return;
  const PackedRows rows(wave.hots[tally.table()]);
  const u32 votes = least<u64>(tally.value, MAX_COUNT);
  const Place place = rows.place_of(tally.number());
  if (const int slot = rows.find(place).slot; slot >= 0) {
    rows.set_count(slot, least<u32>(rows.count(slot) + votes, MAX_COUNT));
    return;
  }
  constexpr u32 TOP = (1 << PRIORITY_BITS) - 1;
  const u64 hash = hash_of(tally.number() + hash_of(rows.clock()) % (u64(1) << 62));
  const u64 priority = TOP - (u32(hash >> DRAW_BITS) & TOP) / votes;
  const u64 nomination = ((priority << FIELD_BITS | place.tag) << FIELD_BITS | votes) << DRAW_BITS | (hash & DRAW_MASK);
  if (u64* highest = ballots.value_of(tally.table(), place.bucket)) atomicMax(highest, nomination);
}

// A thread owns a ballot. The first threads also advance the clock of one table each.
KERNEL(THREADS) admit_winners(Wave wave, Batch batch, const int* skipped, Cells ballots) {
  await_previous_kernel();
  if (thread_index() < wave.num_tables) {
    const PackedRows rows(wave.hots[thread_index()]);
    rows.clock() = Turn::of(wave, batch, skipped, thread_index(), rows).later;
  }
  if (thread_index() >= ballots.count) return;
  const KeyedCell ballot = ballots.cells[thread_index()];
  if (!ballot.key) return;
  const PackedRows rows(wave.hots[ballot.table()]);
  const u32 first_slot = ballot.number() * WAYS;
  u32 fewest = ~0u;
  UNROLL for (int way = 0; way < WAYS; ++way) {
    const u32 count = rows.count(first_slot + way);
    fewest = least(fewest, (rows.tag(first_slot + way) ? count + 1 : 0) * WAYS + way);
  }
  const i64 theirs = fewest / WAYS, votes = ballot.value >> DRAW_BITS & FIELD_MASK, draw = ballot.value & DRAW_MASK;
  if ((2 * draw + 1) * theirs * theirs >= (votes * votes << (DRAW_BITS + 1))) return;
  const u32 slot = first_slot + fewest % WAYS;
  rows.tag(slot) = ballot.value >> (DRAW_BITS + FIELD_BITS) & FIELD_MASK;
  rows.scale(slot) = 0;
  rows.set_count(slot, votes);
}
