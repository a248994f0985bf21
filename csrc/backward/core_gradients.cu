// The kernels that turn the unique rows' gradients into the cores' gradients, or into their step.
//
// The launches are pack_for_backward, core_gradients for each round, and finish_cores.
#include "backward/core_gradients.cuh"
#include "common/tickets.cuh"
#ifdef PACKED_WIDTH
#include "hot/step_round.cuh"
#endif

constexpr int SLICE_VECTOR = vector_for(B_FLOATS);

// Calls visit(place, at) for each vector of the shared slices' gradients, where `at` counts within the slice.
template <typename Visit>
DEVICE void for_each_shared_vector(const Schedule& schedule, Visit visit) {
  constexpr int VECTORS = B_FLOATS / SLICE_VECTOR;
  const i64 count = i64(schedule.totals->shared_slices) * VECTORS;
  for (i64 i = thread_index(); i < count; i += gridDim.x * blockDim.x)
    visit(int(i / VECTORS), int(i % VECTORS) * SLICE_VECTOR);
}

DEVICE Target target_of(const Wave& wave, const Update& update, int place) {
  const Table& table = wave.tables[place];
  const Hot hot = wave.hots ? wave.hots[place] : Hot{};
  Target target = {};
  target.first_gradient = update.gradient + table.gradient[0];
  target.last_gradient = update.gradient + table.gradient[2];
  if (!update.rates) {
    target.middle_gradient = update.gradient + table.gradient[1];
    target.hot_gradient = update.gradient + hot.gradient;
  } else if (!update.skipped[table.index]) {
    target.middle_rate = update.rates[table.index];
    if (hot.slots && update.hot_rates) target.hot_rate = update.hot_rates[hot.rate];
  }
  return target;
}

// Also fills in the targets, and clears the shared slices' gradients.
KERNEL(PACK_THREADS)
pack_for_backward(Wave wave, Schedule schedule, PackedCores packed, Update update, GradientBuffers buffers) {
  await_previous_kernel();
  if (thread_index() < wave.num_tables) buffers.targets[thread_index()] = target_of(wave, update, thread_index());
  pack_first_cores(wave, packed.a);
  pack_last_cores<false>(wave, packed.d);
  if (!update.rates) return;
  for_each_shared_vector(schedule, [&](int place, int at) {
    floats<SLICE_VECTOR>(buffers.shared_slices + i64(place) * B_FLOATS + at) = {};
  });
}

// The step of 8-bit hot rows waits for device memory, and the tiles' products mostly do not. So half of the blocks
// take the step before they draw tiles, and the two overlap.
DEVICE void step_packed_rows_first(const Wave& wave, const Schedule& schedule, const Tiles& tiles, const Update& update,
                                   const Output& buffer, Range rounds) {
#ifdef PACKED_WIDTH
  static_assert(HOT_THREADS == TILE_THREADS && sizeof(RowStepMemory) <= sizeof(GradientMemory), "one block does both");
  const int blocks = ceil_div(int(gridDim.x), 2);
  if (!update.row_rules || int(blockIdx.x) >= blocks) return;
  step_packed_rows(SharedSlots(wave, schedule, tiles, rounds, blocks), buffer, update, shared_memory<RowStepMemory>());
#endif
}

// A ticket is one pass of a run. Where the kernel `steps`, no run starts within a slice that is not shared.
KERNEL(TILE_THREADS, 3)
core_gradients(UniqueRows unique, Schedule schedule, Tiles tiles, PackedCores packed, GradientBuffers buffers,
               Wave wave, Update update, int steps, Range rounds) {
  if (!await_round(schedule, rounds)) return;
  step_packed_rows_first(wave, schedule, tiles, update, {buffers.rows, ROW_STRIDE}, rounds);
  const Range numbers = schedule.tiles_of(rounds);
  const Runs runs(schedule, tiles, rounds.begin);
  if (!runs.count()) return;
  const auto next_start = [&](int tile) -> int {
    if (!steps || tile == numbers.end) return tile;
    return least<int>(tiles.records[tile].words[Tile::RUN_START], numbers.end);
  };
  int& mailbox = shared_memory<GradientMemory>().mailbox;
  for_each_ticket(&schedule.totals->tickets, runs.count() * Pass::COUNT, mailbox, [&](int ticket) {
    const Range planned = runs[ticket / Pass::COUNT];
    const Range run = {next_start(planned.begin), next_start(planned.end)};
    if (run.size() <= 0) return;
    const TileWalk walk(tiles, unique.groups, run);
    differentiate_run(walk, Pass(ticket), packed, buffers, steps, schedule.slots_of(rounds.begin).begin);
  });
}

// Adds the last cores' gradients in their own order, and steps the shared slices.
KERNEL(PACK_THREADS) finish_cores(Wave wave, Schedule schedule, GradientBuffers buffers, int steps) {
  await_previous_kernel();
  const auto count = [](const Table& table) { return packed_last_vectors(table); };
  float* gradient = buffers.targets[blockIdx.x / (gridDim.x / wave.num_tables)].last_gradient;
  for_each_index_of_tables(wave, count, [&](const Table& table, u32 index) {
    const LastCoreVector<false> own(index);
    const Floats<4> values = load_once<4>(buffers.last_cores + 4 * (u64(table.first_d) * D_VECTORS + index));
    UNROLL for (int place = 0; place < 4; place += 2) {
      const Edge<2, Q3> part = {own.exists(place) + own.exists(place + 1)};
      part.add(gradient + own.offset(place), {values.at[place], values.at[place + 1]});
    }
  });
  if (!steps) return;
  for_each_shared_vector(schedule, [&](int place, int at) {
    const auto values = load_once<SLICE_VECTOR>(buffers.shared_slices + i64(place) * B_FLOATS + at);
    const auto [slice, table] = schedule.shared_slices[place];
    const int d2 = slice - wave.tables[table].first_slice;
    const Rate rate = buffers.targets[table].middle_rate;
    if (rate.steps()) rate.step(const_cast<float*>(wave.tables[table].core[1]), i64(d2) * B_FLOATS + at, values);
  });
}
