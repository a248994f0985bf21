// Sums gathered rows over runs of equal keys. Pooling has bags as keys and gathers unique rows. The sum of the row
// gradients has it the other way round.
//
// A block has THREADS, and up to THREAD_ENTRIES entries for each. A team of TEAM_LANES takes an equal run of the
// entries, whatever the segments' lengths, and each of its lanes VECTOR neighbouring columns. The row buffer has
// ROW_FLOATS from one row to the next.
#pragma once

#include "common/grouping.cuh"

constexpr int MAX_ENTRIES = THREADS * THREAD_ENTRIES;
constexpr int TEAMS = THREADS / TEAM_LANES;
// The columns that a team covers at once; wider rows take several sweeps.
constexpr int TEAM_COLUMNS = TEAM_LANES * VECTOR;
// Independent loads per lane, to cover the latency of L2.
constexpr int ROWS_IN_FLIGHT = 8;
constexpr u16 NO_KEY = 0xffff;

DEVICE int team_id() { return threadIdx.x / TEAM_LANES; }

DEVICE int team_column() { return threadIdx.x % TEAM_LANES * VECTOR; }

// The place among the entries of this thread's i-th.
DEVICE int own_entry(int i) { return i * THREADS + threadIdx.x; }

// Entries in shared memory, sorted by key.
struct alignas(16) Segments {
  u32 sources[MAX_ENTRIES + ROWS_IN_FLIGHT];
  u16 keys[MAX_ENTRIES + ROWS_IN_FLIGHT];
  Floats<VECTOR> leading[THREADS];  // each team's sum for a segment that an earlier team starts

  // Fills up the last team's last loads, with entries whose sum goes nowhere.
  DEVICE void close(int count) {
    if (threadIdx.x >= ROWS_IN_FLIGHT) return;
    sources[count + threadIdx.x] = 0;
    keys[count + threadIdx.x] = NO_KEY;
  }

  // For each key, sums scale(entry) * load(entry, source) over its entries, and stores that at destination(key), or with
  // ADDS adds it there. The team in which a segment starts writes it, and adds the later teams' parts in order, so timing
  // changes no bit. The whole block calls this after a barrier. Lanes whose columns do not exist are not `active`.
  template <bool ADDS, typename Load, typename Scale, typename Destination>
  DEVICE void sum(int count, bool active, Load load, Scale scale, Destination destination) {
    const int run = round_up(ceil_div(count, TEAMS), ROWS_IN_FLIGHT);
    const int begin = team_id() * run, end = least(begin + run, count);
    float* const own_leading = leading[threadIdx.x].at;
    const auto write = [&](float* to, const Floats<VECTOR>& values) {
      ADDS && to != own_leading ? add_atomically(to, values) : store_anywhere(to, values);
    };
    Floats<VECTOR> total = {};
    u32 key = NO_KEY;
    float* to = nullptr;
    if (active && begin < end) {
      key = keys[begin];
      to = begin && keys[begin - 1] == key ? own_leading : destination(key);
      NO_UNROLL for (int first = begin; first < end; first += ROWS_IN_FLIGHT) {
        const auto own_sources = load_vector<ROWS_IN_FLIGHT>(sources + first);
        Floats<VECTOR> rows[ROWS_IN_FLIGHT];
        UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i) rows[i] = load(first + i, own_sources.at[i]);
        // Without this dependence the compiler may issue the loads one by one, each just before its use.
        u32 loaded = 0;
        UNROLL for (const auto& row : rows) loaded |= __float_as_uint(row.at[0]);
        key |= zero_after(loaded);
        const auto key_pairs = load_vector<ROWS_IN_FLIGHT / 2>(reinterpret_cast<const u32*>(keys + first));
        UNROLL for (int i = 0; i < ROWS_IN_FLIGHT; ++i) {
          const u32 next_key = i % 2 ? key_pairs.at[i / 2] >> 16 : key_pairs.at[i / 2] & 0xffff;
          const float factor = scale(first + i);
          UNROLL for (float& value : rows[i].at) value *= factor;
          if (next_key == key) {
            add_scaled(rows[i], 1.f, total);
          } else {
            write(to, total);
            to = destination(next_key);
          }
          total = rows[i];
          key = next_key;
        }
      }
      if (to == own_leading) write(to, total);
    }
    __syncthreads();
    if (key == NO_KEY || to == own_leading) return;
    for (int later = team_id() + 1; later * run < count && keys[later * run] == key; ++later)
      add_scaled(total, 1.f, leading[later * TEAM_LANES + threadIdx.x % TEAM_LANES]);
    write(to, total);
  }
};

// The positions of `range` that lie in `window`, counted from the window's start.
DEVICE Range within(Range range, Range window) {
  return {clamped(range.begin, window.begin, window.end) - window.begin,
          clamped(range.end, window.begin, window.end) - window.begin};
}

// Gives each position of `window` its bag, counted from the first of `bags`. `labels` has MAX_ENTRIES of shared memory,
// which no thread may still be reading. A barrier must follow.
//
// Each warp also calls visit_empty(first_bag, mask) for every 32 bags, with a bit for those that have no position here.
template <typename VisitEmpty>
DEVICE void label_with_bags(u16* labels, const Batch& batch, const Feature& feature, Range bags, Range window,
                            VisitEmpty visit_empty) {
  reinterpret_cast<Vector<u16, THREAD_ENTRIES>*>(labels)[threadIdx.x] = {};
  __syncthreads();
  for (int first = bags.begin + warp_id() * WARP; first < bags.end; first += THREADS) {
    const int bag = least(first + lane_id(), bags.end - 1);
    const Range own = within({bag_start(batch, feature, bag), bag_start(batch, feature, bag + 1)}, window);
    const bool exists = first + lane_id() < bags.end;
    if (exists && own.size() > 0) labels[own.begin] = bag - bags.begin;
    visit_empty(first, __ballot_sync(ALL_LANES, exists && own.size() <= 0));
  }
  __syncthreads();
  spread_maximum<THREAD_ENTRIES>(labels);
}
