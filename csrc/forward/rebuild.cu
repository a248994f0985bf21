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

template <typename Form>
DEVICE void rebuild_by_ticket(const UniqueRows& unique, const Schedule& schedule, const Tiles& tiles,
                              const PackedCores& packed, const Output& rows, int wanted_runs, Range rounds, Form form) {
  const Runs runs(schedule.tiles_of(rounds), wanted_runs);
  if (!runs.count()) return;
  int& mailbox = shared_memory<RebuildMemory>().mailbox;
  for_each_ticket(&schedule.totals->tickets, runs.count() * J_PASSES, mailbox, [&](int ticket) {
    const int first_slot = schedule.slots_of(rounds.begin).begin;
    rebuild_columns(unique, tiles, packed, rows, first_slot, runs[ticket / J_PASSES], ticket % J_PASSES, form);
  });
}

// For bags, `rounds` is one round, and `rows` the row buffer. For a sequence, `rows` is the output.
KERNEL(TILE_THREADS, 4)
rebuild_rows(UniqueRows unique, Schedule schedule, Tiles tiles, PackedCores packed, Output rows, int wanted_runs,
             Range rounds) {
  if (!await_round(schedule, rounds)) return;
  rebuild_by_ticket(unique, schedule, tiles, packed, rows, wanted_runs, rounds, FormEveryC{});
}
