// Counts a sample of a batch, and admits frequent rows to the hot rows. `upkeep` in ops/hot.py is the twin.
//
// Three launches share Call::ballots, which starts cleared. In the first two a thread owns one sampled id, and the grid
// has the same number of blocks for each feature. In the last a thread owns a bucket, with as many for each table.
#include "hot.cuh"

// One for each bucket. One more for each table has its clock, and the number of ids counted.
struct alignas(16) Ballot {
  i64 nominee;
  int votes, unused;
};

__device__ __forceinline__ Ballot* ballots_of(const Call& call, const Hot& hot) {
  return static_cast<Ballot*>(call.ballots) + hot.first_ballot;
}

__device__ __forceinline__ i64 row_in(i64 nominee) { return nominee & ((i64(1) << ROW_BITS) - 1); }

struct Sampled {
  Hot hot;
  i64 draw, row = -1;  // the row stays -1 beyond the sample, and for a bad id

  __device__ __forceinline__ explicit Sampled(const Call& call) {
    const int blocks = gridDim.x / call.num_features;
    const Feature feature = call.features[blockIdx.x / blocks];
    hot = call.hots[feature.table];
    draw = blockIdx.x % blocks * blockDim.x + threadIdx.x;
    const int begin = bag_start(call, feature, 0), count = bag_start(call, feature, call.batch_size) - begin;
    const int size = least(count, SAMPLE);
    if (draw >= size || (call.skipped && call.skipped[call.tables[feature.table].index])) return;
    const int position = begin + (draw * count + hashed_id(draw + *hot.index, count)) / size;
    i64 id[1];
    load_ids(call, feature, position, 0, position, id);
    row = rows_of(feature, id).at[0];
  }
};

extern "C" __global__ void count_hits(const __grid_constant__ Call call) {
  const Sampled own(call);
  const HotIndex index(own.hot);
  Ballot* ballots = ballots_of(call, own.hot);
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

extern "C" __global__ void count_votes(const __grid_constant__ Call call) {
  const Sampled own(call);
  const HotIndex index(own.hot);
  Ballot* ballots = ballots_of(call, own.hot);
  // The next launch writes the clock, so it reads this copy.
  if (own.draw == 0) atomicMax(&ballots[index.buckets].nominee, *index.clock);
  if (own.row < 0) return;
  Ballot& ballot = ballots[index.bucket_of(own.row)];
  if (ballot.nominee && row_in(ballot.nominee) == own.row) atomicAdd(&ballot.votes, 1);
}

__device__ __forceinline__ void admit(const Hot& hot, const HotIndex& index, Ways ways, Ballot ballot, i64 clock) {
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

extern "C" __global__ void admit_rows(const __grid_constant__ Call call) {
  const int blocks = gridDim.x / call.num_tables, first = blockIdx.x % blocks * blockDim.x + threadIdx.x;
  const Hot hot = call.hots[blockIdx.x / blocks];
  const HotIndex index(hot);
  const Ballot* ballots = ballots_of(call, hot);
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
