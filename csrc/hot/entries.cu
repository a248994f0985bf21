// Steps hot rows of 8 bits from a list of lookups, where the backward kernel cannot. ops/entries.py describes the list.
//
// list_entries writes the list, which the host joins with others and sorts. Each row's gradient is then summed in a
// fixed order, without atomics, so that all replicas come to the same bits. sum_runs first adds up the aligned runs of
// FAN entries that belong to one row, then those of FAN such runs, and so on.
#include "hot/step.cuh"

// ops/cuda/hot_kernels.py mirrors it.
struct Entries {
  i64* keys;
  int* sources;  // null if only the keys are wanted
  float* scales;
  float* gradient;      // rows of PACKED_WIDTH
  float* sums[LEVELS];  // likewise, for each run of that level
  i64 count;
};

// The grid has the same number of blocks for each feature. The keys start as padding.
KERNEL(THREADS) list_entries(Wave wave, Batch batch, Output gradient, Entries entries) {
  await_previous_kernel();
  const FeatureBlock block(wave);
  const Feature& feature = block.feature;
  const Hot hot = wave.hots[feature.table];
  const bool is_listed = entries.sources ? hot.codes && feature.first_column < hot.width : !feature.first_column;
  if (!is_listed) return;
  const Range positions = positions_of(batch, feature);
  const i64 own = block.index * THREADS + threadIdx.x, threads = block.count * THREADS;
  const int first_source = SEQUENCES ? 0 : blockIdx.x / block.count * batch.size;
  for (i64 position = positions.begin + own; position < positions.end; position += threads) {
    i64 id[1];
    load_ids(batch, feature, position, 0, position, id);
    if (!is_valid(feature, id[0])) continue;
    const i64 at = i64(feature.layer) * batch.num_lookups + position;
    entries.keys[at] = i64(hot.rate) << ID_BITS | (feature.first_row + id[0]);
    if (!entries.sources) continue;
    const auto starts_before = [&](int bag) { return bag_start(batch, feature, bag) <= position; };
    const int bag = SEQUENCES ? position : last_where(batch.size, starts_before);
    entries.sources[at] = first_source + bag;
    entries.scales[at] = SEQUENCES ? 1.f : lookup_scale(batch, feature, bag, position);
  }
  if (!entries.sources) return;
  const Range bags = SEQUENCES ? positions : Range{0, batch.size};
  for (i64 at = i64(bags.begin) * PACKED_WIDTH + own; at < i64(bags.end) * PACKED_WIDTH; at += threads) {
    const int column = at % PACKED_WIDTH - feature.first_column;
    const bool exists = column >= 0 && column < feature.width;
    const float value = exists ? gradient.row(at / PACKED_WIDTH)[feature.output + column] : 0.f;
    entries.gradient[i64(first_source) * PACKED_WIDTH + at] = value;
  }
}

// Adds one vector of the runs of a level, from `begin` to `end`. Level -1 has the entries themselves.
DEVICE void add_runs(const Entries& entries, int level, i64 begin, i64 end, int vector, Floats<4>& sum) {
  if (level < 0) {
#pragma unroll 4
    for (i64 at = begin; at < end; ++at) {
      const float* row = entries.gradient + i64(entries.sources[at]) * PACKED_WIDTH;
      add_scaled(sum, entries.scales[at], load_vector<4>(row + 4 * vector));
    }
    return;
  }
#pragma unroll 4
  for (i64 at = begin; at < end; ++at)
    add_scaled(sum, 1.f, load_vector<4>(entries.sums[level] + at * PACKED_WIDTH + 4 * vector));
}

// A thread owns one vector of one run.
KERNEL(THREADS) sum_runs(Entries entries, int level) {
  await_previous_kernel();
  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x, run = thread / ROW_WORDS;
  i64 size = FAN;
  for (int below = 0; below < level; ++below) size *= FAN;
  if (run >= entries.count / size) return;
  const i64 key = entries.keys[run * size];
  if (key >> 62 || key != entries.keys[(run + 1) * size - 1]) return;
  Floats<4> sum = {};
  add_runs(entries, level - 1, run * FAN, (run + 1) * FAN, thread % ROW_WORDS, sum);
  floats<4>(entries.sums[level] + 4 * thread) = sum;
}

// The entries of one hot row.
struct Listed {
  i64 begin, end;
  int table;
  Hit hit;

  // Takes the unaligned ends from each level, and leaves the rest to the next.
  DEVICE Floats<4> gradient(const Entries& entries, int vector) const {
    Floats<4> sum = {};
    i64 low = begin, high = end;
    UNROLL for (int level = -1; level < LEVELS; ++level) {
      const i64 next_low = (low + FAN - 1) / FAN, next_high = high / FAN;
      if (level + 1 == LEVELS || next_low >= next_high) {
        add_runs(entries, level, low, high, vector, sum);
        break;
      }
      add_runs(entries, level, low, next_low * FAN, vector, sum);
      add_runs(entries, level, next_high * FAN, high, vector, sum);
      low = next_low, high = next_high;
    }
    return sum;
  }
};

// The end of the entries that have the key of entry `first`. Most rows have few, so the search starts near.
DEVICE i64 end_of_key(const Entries& entries, i64 first) {
  const auto has_key = [&](i64 at) { return at < entries.count && entries.keys[at] == entries.keys[first]; };
  i64 last = first, step = 1;
  for (; has_key(last + step); step *= 2) last += step;
  for (step /= 2; step; step /= 2) last += has_key(last + step) ? step : 0;
  return last + 1;
}

// A thread owns an entry. Calls visit(row) on whole warps, with one row for each team, until all hot rows that start at
// the warp's entries have had their turn. The wave has a feature for each table.
template <typename Visit>
DEVICE void for_each_hot_row(const Wave& wave, const Entries& entries, Visit visit) {
  __shared__ Listed lists[THREADS / WARP][WARP];
  const i64 at = i64(blockIdx.x) * THREADS + threadIdx.x;
  Listed own = {at, at, 0, {-1, 0}};
  const i64 key = at < entries.count ? entries.keys[at] : -1;
  if (u64(key >> ID_BITS) < u64(wave.num_tables) && (at == 0 || entries.keys[at - 1] != key)) {
    own.table = key >> ID_BITS;
    const i64 id[1] = {key & ((i64(1) << ID_BITS) - 1)};
    own.hit = PackedRows(wave.hots[own.table]).find(rows_of(wave.features[own.table], id).at[0]);
    if (own.hit.slot >= 0) own.end = end_of_key(entries, at);
  }
  const u32 hot_lanes = __ballot_sync(ALL_LANES, own.hit.slot >= 0);
  Listed* list = lists[warp_id()];
  if (own.hit.slot >= 0) list[__popc(hot_lanes & ((1u << lane_id()) - 1))] = own;
  __syncwarp();
  for (int first = 0; first < __popc(hot_lanes); first += TEAMS) {
    const int place = first + lane_id() / TEAM;
    visit(place < __popc(hot_lanes) ? list[place] : Listed{0, 0, list[0].table, {-1, 0}});
  }
}

// `rules` has one for each table of the wave.
KERNEL(THREADS) step_entries(Wave wave, Entries entries, const RowRule* rules, const int* skipped) {
  await_previous_kernel();
  for_each_hot_row(wave, entries, [&](const Listed& row) {
    const PackedRows rows(wave.hots[row.table]);
    const RowStep step = RowStep::of(rules[row.table], skipped);
    RowShare share;
    share.load(rows, step, row.hit);
    UNROLL for (int part = 0; part < PARTS; ++part) {
      if (share.has(rows, part)) share.gradient[part] = row.gradient(entries, vector_at(part));
    }
    share.step_and_store(rows, step);
  });
}

// `targets` has each table's dense gradient, which starts cleared, or null.
KERNEL(THREADS) write_gradients(Wave wave, Entries entries, float* const* targets) {
  await_previous_kernel();
  for_each_hot_row(wave, entries, [&](const Listed& row) {
    const int width = wave.hots[row.table].width;
    if (row.hit.slot < 0 || !targets[row.table]) return;
    for (int vector = team_lane(); vector < width / 4; vector += TEAM)
      floats<4>(targets[row.table] + i64(row.hit.slot) * width + 4 * vector) = row.gradient(entries, vector);
  });
}

// Ends a step, whichever kernel has made it. A thread owns a table.
KERNEL(THREADS) count_steps(const RowRule* rules, int count, const int* skipped) {
  await_previous_kernel();
  if (thread_index() >= count) return;
  const RowRule& own = rules[thread_index()];
  if (own.rule == NONE || skipped[own.table]) return;
  *own.roundings += 1;
  if (own.steps) *own.steps += 1.f;
}
