// Counts a sample of a batch, and admits frequent rows to the hot rows. `upkeep` in ops/hot.py does the same.
//
// Three launches share the ballots, which start cleared. In the first two a thread owns one sampled id, and the grid
// has the same number of blocks for each feature. In the last a thread owns a bucket, with as many for each table.
#include "common/hot.cuh"

// One for each bucket. One more for each table has its clock, and the number of ids counted.
struct alignas(16) Ballot {
  i64 nominee;
  int votes, unused;
};

// `skipped` is null, or nonzero for the tables of the layout that count nothing in this step.
DEVICE bool is_skipped(const Wave& wave, const int* skipped, int table) {
  return skipped && skipped[wave.tables[table].index];
}

DEVICE i64 row_in(i64 nominee) { return nominee & ((i64(1) << ROW_BITS) - 1); }

struct Sampled {
  Hot hot;
  i64 draw, row = -1;  // the row stays -1 beyond the sample, for a bad id, and for a skipped table

  DEVICE Sampled(const Wave& wave, const Batch& batch, const int* skipped) {
    const FeatureBlock block(wave);
    const Feature& feature = block.feature;
    hot = wave.hots[feature.table];
    draw = block.index * blockDim.x + threadIdx.x;
    const int begin = bag_start(batch, feature, 0), count = bag_start(batch, feature, batch.size) - begin;
    const int size = least(count, SAMPLE);
    if (draw >= size || is_skipped(wave, skipped, feature.table)) return;
    const int position = begin + (draw * count + hashed_id(draw + *hot.index, count)) / size;
    i64 id[1];
    load_ids(batch, feature, position, 0, position, id);
    row = rows_of(feature, id).at[0];
  }
};

KERNEL(THREADS) count_hits(Wave wave, Batch batch, const int* skipped, Ballot* all_ballots) {
  await_previous_kernel();
  const Sampled own(wave, batch, skipped);
  const HotIndex index(own.hot);
  Ballot* ballots = all_ballots + own.hot.first_ballot;
  const int counted = __popc(__ballot_sync(ALL_LANES, own.row >= 0));
  if (counted && lane_id() == 0) atomicAdd(&ballots[index.buckets].votes, counted);
  if (own.row < 0) return;
  if (const int slot = index.find(own.row); slot >= 0) {
    atomicAdd(index.counts + slot, 1);
  } else {
    const i64 priority = hashed_id(u64(own.draw + *index.clock) * SAMPLE + own.row, DRAWS - 1) + 1;
    atomicMax(&ballots[index.bucket_of(own.row)].nominee, priority << ROW_BITS | own.row);
  }
}

KERNEL(THREADS) count_votes(Wave wave, Batch batch, const int* skipped, Ballot* all_ballots) {
  await_previous_kernel();
  const Sampled own(wave, batch, skipped);
  const HotIndex index(own.hot);
  Ballot* ballots = all_ballots + own.hot.first_ballot;
  // The next launch writes the clock, so it reads this copy.
  if (own.draw == 0) atomicMax(&ballots[index.buckets].nominee, *index.clock);
  if (own.row < 0) return;
  Ballot& ballot = ballots[index.bucket_of(own.row)];
  if (ballot.nominee && row_in(ballot.nominee) == own.row) atomicAdd(&ballot.votes, 1);
}

DEVICE void admit(const Hot& hot, const HotIndex& index, Ways ways, Ballot ballot, i64 clock) {
  i64 fewest = 0;
  int taken = -1;
  for (int slot = ways.first; slot < ways.end; ++slot) {
    const i64 count = index.keys[slot] > 0 ? index.counts[slot] + 1 : 0;
    if (taken < 0 || count < fewest) fewest = count, taken = slot;
  }
  const i64 row = row_in(ballot.nominee);
  const i64 ours = least(ballot.votes, MAX_COMPARED), theirs = least<i64>(fewest, MAX_COMPARED);
  if (taken < 0 || hashed_id(row + clock, DRAWS) * theirs * theirs >= DRAWS * ours * ours) return;
  index.keys[taken] = row + 1;
  index.counts[taken] = ballot.votes;
  index.flags[taken] = STALE | NEW;
  for (int column = 0; column < hot.width; ++column) hot.weight[i64(taken) * hot.width + column] = 0.f;
}

KERNEL(THREADS) admit_rows(Wave wave, const int* skipped, Ballot* all_ballots) {
  await_previous_kernel();
  const int blocks = gridDim.x / wave.num_tables, first = blockIdx.x % blocks * blockDim.x + threadIdx.x;
  if (is_skipped(wave, skipped, blockIdx.x / blocks)) return;
  const Hot hot = wave.hots[blockIdx.x / blocks];
  const HotIndex index(hot);
  const Ballot* ballots = all_ballots + hot.first_ballot;
  const i64 clock = ballots[index.buckets].nominee, later = clock + ballots[index.buckets].votes;
  const i64 half_life = least<i64>(i64(HALF_LIFE) * index.slots, MAX_HALF_LIFE);
  const bool halves = later / half_life > clock / half_life;
  if (first == 0) *index.clock = later;
  for (int bucket = first; bucket < index.buckets; bucket += blocks * blockDim.x) {
    const Ways ways = index.ways_of(bucket);
    for (int slot = ways.first; slot < ways.end; ++slot) {
      if (index.flags[slot] & NEW) index.flags[slot] &= STALE;
    }
    if (ballots[bucket].nominee) admit(hot, index, ways, ballots[bucket], clock);
    for (int slot = ways.first; halves && slot < ways.end; ++slot) index.counts[slot] >>= 1;
  }
}
