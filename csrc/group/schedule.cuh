// Shares out the work of the later stages, once the rows and groups of each slice have been counted.
//
// `add_up_slices` turns the counts into running totals, and cuts the slots into rounds. `cut_work` then cuts the bags
// into tasks, and chooses the slices that several blocks share in the backward pass. A tile has up to TILE_GROUPS
// groups.
#pragma once

#include "group/lookups.cuh"

constexpr int SCHEDULE_THREADS = 1024;
// A task's size is its lookups plus its bags, so that many empty bags also fill it. In the backward pass, where an
// empty bag costs little, this many bags count as one lookup.
constexpr int BACKWARD_BAGS_PER_LOOKUP = 4;
// Sharing a slice among blocks costs about as much as this many tiles.
constexpr int MAX_TILES_NEVER_SHARED = 2;

struct WorkSizes {
  int forward_task, backward_task;
  int backward_blocks;    // that run at once
  int max_shared_slices;  // besides those that two rounds share
};

// A feature's bags along a scale on which each lookup takes one step, and `bags_per_step` bags take another.
class TaskScale {
 public:
  DEVICE TaskScale(const Batch& batch, const Feature& feature, bool is_empty, int bags_per_step)
      : batch_(batch), feature_(feature), is_empty_(is_empty), bags_per_step_(bags_per_step), first_(start_of(0)) {}

  DEVICE int start_of(int bag) const { return is_empty_ ? 0 : bag_start_in_span(batch_, feature_, bag); }

  DEVICE i64 step_of(int bag) const { return i64(start_of(bag) - first_) + steps_of_bags(bag); }

  DEVICE i64 length() const { return step_of(batch_.size); }

  DEVICE int tasks(int task_size) const { return (length() + task_size - 1) / task_size; }

  // The last bag that starts at `step` or before; -1 before the first. For a whole warp.
  DEVICE int bag_at(i64 step) const {
    if (step < 0) return -1;
    return warp_last_where(batch_.size + 1, [&](int bag) { return step_of(bag) <= step; });
  }

  DEVICE int position_at(i64 step, int bag) const { return first_ + step - steps_of_bags(bag); }

 private:
  DEVICE int steps_of_bags(int bags) const { return SEQUENCES ? 0 : bags / bags_per_step_; }

  const Batch& batch_;
  const Feature& feature_;
  const bool is_empty_;
  const int bags_per_step_, first_;
};

DEVICE void count_tasks(const Wave& wave, const Batch& batch, const Schedule& schedule, const WorkSizes& sizes,
                        bool is_empty) {
  i64 total = 0;
  for (int base = 0; base <= wave.num_features; base += blockDim.x) {
    const int index = base + threadIdx.x;
    i64 both = 0;
    if (index < wave.num_features) {
      const Feature& feature = wave.features[index];
      const i64 backward = TaskScale(batch, feature, is_empty, BACKWARD_BAGS_PER_LOOKUP).tasks(sizes.backward_task);
      const i64 forward = SEQUENCES ? 0 : TaskScale(batch, feature, is_empty, 1).tasks(sizes.forward_task);
      both = backward << 32 | forward;
    }
    const i64 before = block_exclusive_sum(both, total);
    if (index <= wave.num_features) schedule.feature_starts[index] = {int(before), int(before >> 32)};
  }
}

DEVICE int first_slot_of(const Wave& wave, const UniqueRows& unique, int table) {
  return unique.counts[wave.tables[table].first_slice].rows;
}

// For a whole warp. The lookups of a table that lies in two rounds are read in both. So a round ends where a table
// does, as long as that takes no further round.
DEVICE void cut_rounds(const Wave& wave, const UniqueRows& unique, const Schedule& schedule) {
  const int rows = schedule.totals->rows, rounds = schedule.totals->rounds;
  int start = 0;
  for (int round = 0; round <= rounds; ++round) {
    if (lane_id() == 0) schedule.round_starts[round] = start;
    if (round + 1 >= rounds) {
      start = rows;
      continue;
    }
    const int latest = start + schedule.buffer_rows;
    const int earliest = rows - (rounds - round - 1) * schedule.buffer_rows;
    const auto starts_in_time = [&](int table) { return first_slot_of(wave, unique, table) <= latest; };
    const int edge = first_slot_of(wave, unique, warp_last_where(wave.num_tables, starts_in_time));
    start = edge >= earliest ? edge : latest;
  }
}

// The body of a grouping's `schedule` kernel. `counts_of(slice)` gives that slice's packed counts.
// A thread owns a slice, and one more the end. The grid has one block beyond those, which counts the tasks.
template <typename CountsOf>
DEVICE void add_up_slices(const Wave& wave, const Batch& batch, const UniqueRows& unique, const Schedule& schedule,
                          const WorkSizes& sizes, const Counters& counters, CountsOf counts_of) {
  const bool is_empty = *counters.offsets_fall;
  if (blockIdx.x + 1 == gridDim.x) return count_tasks(wave, batch, schedule, sizes, is_empty);
  const int slice = thread_index();
  const i64 own = slice < wave.num_slices && !is_empty ? counts_of(slice) : 0;
  const i64 before = grid_exclusive_sum(own, counters.block_sums);
  const int tiles = grid_exclusive_sum(ceil_div(groups_in(own), TILE_GROUPS), counters.block_sums + gridDim.x);
  const int rows = rows_in(before);
  if (slice <= wave.num_slices) unique.counts[slice] = {rows, groups_in(before), tiles, -1};
  if (slice == wave.num_slices) {
    const int rounds = most(rows - 1, 0) / schedule.buffer_rows + 1;
    *schedule.totals = {rows, rounds, is_empty};
    if (schedule.notice) *static_cast<volatile i64*>(schedule.notice) = i64(schedule.serial) << 32 | rounds;
  }

  // The block that ends last sees the counts of all.
  __syncthreads();
  if (warp_id() > 0) return;
  __threadfence();
  const int earlier_blocks = __shfl_sync(ALL_LANES, lane_id() ? 0 : atomicAdd(counters.finished_blocks, 1), 0);
  if (earlier_blocks + 2 < int(gridDim.x)) return;
  __threadfence();
  cut_rounds(wave, unique, schedule);
}

// Whether the backward pass is to cut a slice among blocks. One block alone can step a slice in place, which is
// cheaper, but near the end of a round a long slice would keep all other blocks waiting.
DEVICE bool shares_slice(const Schedule& schedule, const WorkSizes& sizes, const Counts& before, const Counts& after) {
  const auto starts_by_slice = [&](int round) { return schedule.round_starts[round] <= before.rows; };
  const int round_end = schedule.slots_of(last_where(schedule.totals->rounds, starts_by_slice)).end;
  if (after.rows > round_end) return true;
  if (after.tiles - before.tiles <= MAX_TILES_NEVER_SHARED) return false;
  if (i64(after.rows - before.rows) * sizes.backward_blocks <= round_end - before.rows) return false;
  return atomicAdd(&schedule.totals->sharing_requests, 1) < sizes.max_shared_slices;
}

DEVICE void list_tiles(const Wave& wave, const UniqueRows& unique, const Schedule& schedule, const WorkSizes& sizes,
                       int slice) {
  const Counts before = unique.counts[slice], after = unique.counts[slice + 1];
  if (after.rows == before.rows) return;
  const Slice own = {slice, wave.table_of_slice(slice)};
  for (int tile = before.tiles; tile < after.tiles; ++tile) schedule.tile_owners[tile] = own;
  if (!shares_slice(schedule, sizes, before, after)) return;
  const int place = atomicAdd(&schedule.totals->shared_slices, 1);
  unique.counts[slice].shared_place = place;
  schedule.shared_slices[place] = own;
}

// For a whole warp. The first round starts at the first table and the last ends at the last, with rows or without.
DEVICE Boundary find_boundary(const Wave& wave, const UniqueRows& unique, const Schedule& schedule, int round) {
  const auto tasks_before = [&](int table) { return schedule.feature_starts[wave.tables[table].first_feature]; };
  if (round == 0) return {0, -1, tasks_before(0), tasks_before(0)};
  if (round == schedule.totals->rounds) {
    const TaskCounts all = tasks_before(wave.num_tables);
    return {unique.counts[wave.num_slices].tiles - 1, -1, all, all};
  }
  const int slot = schedule.round_starts[round];
  const int slice = warp_last_where(wave.num_slices, [&](int each) { return unique.counts[each].rows <= slot; });
  const Counts before = unique.counts[slice], after = unique.counts[slice + 1];
  const auto starts_by_slot = [&](int tile) {
    return unique.groups[before.groups + tile * TILE_GROUPS].first_slot <= slot;
  };
  const int tile = before.tiles + warp_last_where(after.tiles - before.tiles, starts_by_slot);
  const int table = wave.table_of_slice(slice);
  if (slot == first_slot_of(wave, unique, table)) return {tile, -1, tasks_before(table), tasks_before(table)};
  return {tile, table, tasks_before(table), tasks_before(table + 1)};
}

// For a whole warp. The task has the bags that start within its share of the scale, so one block writes each bag.
DEVICE Task cut_forward_task(const Wave& wave, const Batch& batch, const Schedule& schedule, int size, int task) {
  const TaskCounts* starts = schedule.feature_starts;
  const int index = warp_last_where(wave.num_features, [&](int each) { return starts[each].forward <= task; });
  const Feature feature = wave.features[index];
  const TaskScale scale(batch, feature, schedule.totals->offsets_fall, 1);
  const i64 begin = i64(task - starts[index].forward) * size;
  const i64 end = least(begin + size, scale.length());
  const Range bags = {scale.bag_at(begin - 1) + 1, scale.bag_at(end - 1) + 1};
  return {bags, {scale.start_of(bags.begin), scale.start_of(bags.end)}, index, feature.table};
}

// For a whole warp. The task may start and end within a bag, so it never has more than `size` lookups.
DEVICE Task cut_backward_task(const Wave& wave, const Batch& batch, const Schedule& schedule, int size, int task) {
  const TaskCounts* starts = schedule.feature_starts;
  const int index = warp_last_where(wave.num_features, [&](int each) { return starts[each].backward <= task; });
  const Feature feature = wave.features[index];
  const TaskScale scale(batch, feature, false, BACKWARD_BAGS_PER_LOOKUP);
  if (schedule.totals->offsets_fall) return {{}, {}, index, feature.table};
  const i64 begin = i64(task - starts[index].backward) * size;
  const i64 end = least(begin + size, scale.length());
  if (SEQUENCES) {
    const Range positions = {scale.position_at(begin, 0), scale.position_at(end, 0)};
    return {positions, positions, index, feature.table};
  }
  const int first_bag = scale.bag_at(begin), last_bag = scale.bag_at(end);
  const Range bags = {first_bag, least(last_bag + 1, batch.size)};
  return {bags, {scale.position_at(begin, first_bag), scale.position_at(end, last_bag)}, index, feature.table};
}

// `table` may also be the end of the wave's tables.
DEVICE void describe_table(const Wave& wave, const Batch& batch, const UniqueRows& unique, const Schedule& schedule,
                           int table) {
  const int first_feature = wave.tables[table].first_feature, first_slot = first_slot_of(wave, unique, table);
  schedule.table_starts[table] = {first_slot, schedule.feature_starts[first_feature].backward};
  if (table == wave.num_tables) return;
  atomicMax(&schedule.totals->most_table_rows, first_slot_of(wave, unique, table + 1) - first_slot);
  for (int feature = first_feature; feature < wave.tables[table + 1].first_feature; ++feature)
    add_atomically<1>(&schedule.totals->lookups, {float(positions_of(batch, wave.features[feature]).size())});
}

// Each warp takes one job: 32 slices, 32 tables, a boundary or a task. The grid may have warps to spare.
KERNEL(256) cut_work(Wave wave, Batch batch, UniqueRows unique, Schedule schedule, WorkSizes sizes) {
  await_previous_kernel();
  int job = blockIdx.x * (blockDim.x / WARP) + warp_id();
  // Whether the job is among the next `count`. If not, it is counted from after those.
  const auto is_among = [&](int count) {
    if (job < count) return true;
    job -= count;
    return false;
  };
  const TaskCounts tasks = schedule.feature_starts[wave.num_features];
  if (is_among(ceil_div(wave.num_slices, WARP))) {
    const int slice = job * WARP + lane_id();
    if (slice < wave.num_slices) list_tiles(wave, unique, schedule, sizes, slice);
  } else if (is_among(wave.num_tables / WARP + 1)) {
    const int table = job * WARP + lane_id();
    if (table <= wave.num_tables) describe_table(wave, batch, unique, schedule, table);
  } else if (is_among(schedule.totals->rounds + 1)) {
    const Boundary boundary = find_boundary(wave, unique, schedule, job);
    if (lane_id() == 0) schedule.boundaries[job] = boundary;
  } else if (is_among(tasks.forward)) {
    const Task task = cut_forward_task(wave, batch, schedule, sizes.forward_task, job);
    if (lane_id() == 0) schedule.forward_tasks[job] = task;
  } else if (is_among(tasks.backward)) {
    const Task task = cut_backward_task(wave, batch, schedule, sizes.backward_task, job);
    if (lane_id() == 0) schedule.backward_tasks[job] = task;
  }
}
