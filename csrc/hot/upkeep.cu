// Counts a batch for hot rows of 8 bits, and admits frequent rows. ops/packed_upkeep.py does the same.
//
// Three launches share two hash tables, which start cleared: the tallies count each row of the window, and the ballots
// have each bucket's highest nomination. Neither result depends on the order in which threads arrive.
#include "hot/packed.cuh"

// Independent loads per thread, to cover the latency of device memory.
constexpr int IDS_IN_FLIGHT = 4;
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
    for (i64 tried = 0; tried < count; ++tried) {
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
  u32 first, size;  // of the window of buckets

  // `skipped` is null, or nonzero for the tables of the layout that count nothing in this step.
  DEVICE Turn(const Wave& wave, const Batch& batch, const int* skipped, int table, const PackedRows& rows) {
    i64 lookups = 0;
    for (int at = wave.tables[table].first_feature; at < wave.tables[table + 1].first_feature; ++at) {
      const Feature& feature = wave.features[at];
      if (!feature.first_column)
        lookups += most(bag_start(batch, feature, batch.size) - bag_start(batch, feature, 0), 0);
    }
    if (skipped && skipped[wave.tables[table].index]) lookups = 0;
    clock = rows.header[0];
    size = lookups <= SAMPLE ? rows.buckets : most<i64>(i64(rows.buckets) * SAMPLE / lookups, 1);
    first = size < rows.buckets ? hashed_id(clock, rows.buckets) : 0;
    later = clock + least<i64>(least<i64>(lookups, SAMPLE), i64(HALF_LIFE) * size);
  }
};

// The grid has the same number of blocks for each feature. The first block of a table also halves the counts that are
// due.
KERNEL(THREADS) tally_rows(Wave wave, Batch batch, const int* skipped, Cells tallies) {
  await_previous_kernel();
  __shared__ u32 window[3];
  const FeatureBlock block(wave);
  const Feature& feature = block.feature;
  const PackedRows rows(wave.hots[feature.table]);
  const Range positions = positions_of(batch, feature);
  const bool ages = blockIdx.x == wave.tables[feature.table].first_feature * block.count;
  const i64 begin = positions.begin + i64(block.index) * THREADS * IDS_IN_FLIGHT;
  if (!ages && begin >= positions.end) return;
  if (warp_id() == 0) {
    const Turn turn(wave, batch, skipped, feature.table, rows);
    window[0] = turn.first;
    window[1] = turn.later == turn.clock || feature.first_column ? 0 : turn.size;
    for (i64 due = turn.clock / HALF_LIFE + lane_id(); ages && due < turn.later / HALF_LIFE; due += WARP) {
      UNROLL for (u32& pair : rows.counts[due % rows.buckets].words) pair = pair >> 1 & 0x7fff7fff;
    }
  }
  __syncthreads();
  const u32 first = window[0], size = window[1];
  if (!size) return;
  for (i64 at = begin + threadIdx.x; at < positions.end; at += i64(block.count) * THREADS * IDS_IN_FLIGHT) {
    i64 ids[IDS_IN_FLIGHT];
    load_ids(batch, feature, at, THREADS, positions.end - 1, ids);
    const auto own = rows_of(feature, ids);
    UNROLL for (int i = 0; i < IDS_IN_FLIGHT; ++i) {
      if (own.at[i] < 0 || at + i * THREADS >= positions.end) continue;
      const u32 distance = rows.place_of(own.at[i]).bucket - first;
      if (least(distance, distance + rows.buckets) >= size) continue;
      if (u64* votes = tallies.value_of(feature.table, own.at[i])) atomicAdd(votes, u64(1));
    }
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
  if (const int slot = rows.find(place); slot >= 0) {
    u16& count = reinterpret_cast<u16*>(rows.counts)[slot];
    count = least<u32>(count + votes, MAX_COUNT);
    return;
  }
  constexpr u32 TOP = (1 << PRIORITY_BITS) - 1;
  const u64 hash = hash_of(tally.number() + hash_of(rows.header[0]) % (u64(1) << 62));
  const u64 priority = TOP - (u32(hash >> DRAW_BITS) & TOP) / votes;
  const u64 nomination = ((priority << FIELD_BITS | place.tag) << FIELD_BITS | votes) << DRAW_BITS | (hash & DRAW_MASK);
  if (u64* highest = ballots.value_of(tally.table(), place.bucket)) atomicMax(highest, nomination);
}

// A thread owns a ballot. The first threads also advance the clock of one table each.
KERNEL(THREADS) admit_winners(Wave wave, Batch batch, const int* skipped, Cells ballots) {
  await_previous_kernel();
  if (thread_index() < wave.num_tables) {
    const PackedRows rows(wave.hots[thread_index()]);
    rows.header[0] = Turn(wave, batch, skipped, thread_index(), rows).later;
  }
  if (thread_index() >= ballots.count) return;
  const KeyedCell ballot = ballots.cells[thread_index()];
  if (!ballot.key) return;
  const PackedRows rows(wave.hots[ballot.table()]);
  const Line tags = rows.tags[ballot.number()], counts = rows.counts[ballot.number()];
  u32 fewest = ~0u;
  UNROLL for (int way = 0; way < WAYS; ++way) fewest =
      least(fewest, (tags.at(way) ? counts.at(way) + 1 : 0) * WAYS + way);
  const i64 theirs = fewest / WAYS, votes = ballot.value >> DRAW_BITS & FIELD_MASK, draw = ballot.value & DRAW_MASK;
  if ((2 * draw + 1) * theirs * theirs >= (votes * votes << (DRAW_BITS + 1))) return;
  const int slot = ballot.number() * WAYS + fewest % WAYS;
  reinterpret_cast<u16*>(rows.tags)[slot] = ballot.value >> (DRAW_BITS + FIELD_BITS) & FIELD_MASK;
  reinterpret_cast<u16*>(rows.counts)[slot] = votes;
  rows.scales[slot] = 0;
}
