// The kernels that rebuild unique rows from the cores.
#include "common/tickets.cuh"
#include "forward/rebuild.cuh"

// Also clears the `zero_row` that follows the row buffer, if there is one.
DEVICE void prepare_forward(const Wave& wave, const PackedCores& packed, float* zero_row) {
  for (int i = thread_index(); zero_row && i < ROW_STRIDE; i += gridDim.x * blockDim.x) zero_row[i] = 0.f;
  pack_first_cores(wave, packed.a);
  pack_last_cores<true>(wave, packed.d);
}

KERNEL(PACK_THREADS) pack_for_forward(Wave wave, PackedCores packed, float* zero_row) {
  await_previous_kernel();
  prepare_forward(wave, packed, zero_row);
}

// Starts bringing the addends of a run into L2. Items load them too late to cover the latency of device memory.
DEVICE void prefetch_addends(const Schedule& schedule, const Tiles& tiles, const Addends& addends, int round,
                             Range run) {
  const Range slots = schedule.slots_of(round);
  const auto row_at = [&](int tile) -> u32 {
    if (tile == schedule.tiles_of({round, round + 1}).end) return slots.size();
    return tiles.records[tile].words[Tile::FIRST_SLOT] - slots.begin;
  };
  // Four rows make whole multiples of 16 bytes.
  const u32 first = row_at(run.begin) / 4 * 4, count = round_up(row_at(run.end), 4) - first;
  if (!count) return;
  prefetch(addends.codes + u64(first) * PACKED_WIDTH, count * PACKED_WIDTH);
  prefetch(addends.units + first, count * sizeof(float));
}

template <typename Form>
DEVICE void rebuild_by_ticket(const UniqueRows& unique, const Schedule& schedule, const Tiles& tiles,
                              const PackedCores& packed, const Output& rows, const Addends& addends, Range rounds,
                              Form form) {
  const Runs first_runs(schedule, tiles, rounds.begin);
  // Only a sequence has several rounds at once.
  const int end = SEQUENCES ? least(rounds.end, schedule.totals->rounds) : rounds.begin + 1;
  int count = first_runs.count();
  for (int round = rounds.begin + 1; round < end; ++round) count += Runs(schedule, tiles, round).count();
  const auto run_at = [&](int index) {
    if (!SEQUENCES) return first_runs[index];
    for (int round = rounds.begin;; ++round) {
      const Runs runs(schedule, tiles, round);
      if (index < runs.count()) return runs[index];
      index -= runs.count();
    }
  };
  if (!count) return;
  int& mailbox = shared_memory<RebuildMemory>().mailbox;
  for_each_ticket(&schedule.totals->tickets, count * J_PASSES, mailbox, [&](int ticket) {
    const Destination destination = {rows, unique.homes, schedule.slots_of(rounds.begin).begin, addends};
    const Range run = run_at(ticket / J_PASSES);
    if (run.size() <= 0) return;
    if (PACKED_WIDTH && threadIdx.x == 0) prefetch_addends(schedule, tiles, addends, rounds.begin, run);
    rebuild_columns(unique, tiles, packed, destination, run, ticket % J_PASSES, form);
  });
}

// `rows` is the row buffer, or for a sequence the output. With a row buffer or addends, `rounds` is one round.
KERNEL(TILE_THREADS, 4)
rebuild_rows(UniqueRows unique, Schedule schedule, Tiles tiles, PackedCores packed, Output rows, Addends addends,
             Range rounds) {
  if (!await_round(schedule, rounds)) return;
  rebuild_by_ticket(unique, schedule, tiles, packed, rows, addends, rounds, FormEveryC{});
}
