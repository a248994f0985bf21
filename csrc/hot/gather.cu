// Gathers the hot rows of 8 bits among a round's unique rows, for the rows that are about to be rebuilt.
#include "hot/packed.cuh"
#include "tiles/hot_lists.cuh"

// Words for each lane at once: they cover the latency of device memory.
constexpr int WORDS_IN_FLIGHT = least(ROW_WORDS, 8);

KERNEL(HOT_THREADS)
gather_packed_rows(Wave wave, UniqueRows, Schedule schedule, Tiles tiles, Addends addends, Range rounds) {
  if (!await_round(schedule, rounds)) return;
  const SharedSlots slots(wave, schedule, tiles, rounds, gridDim.x);
  slots.for_each_piece([&](int table, Range piece) {
    const PackedRows rows(wave.hots[table]);
    Hit own = {-1, 0};
    if (rows.codes) own = rows.find_in_warp(slots.row_of_lane(piece));
    const int first_row = slots.buffer_row(piece.begin);
    if (lane_id() < piece.size()) addends.units[first_row + lane_id()] = unit_of(own.scale);
    // A row without a scale is 0.
    const int own_source = own.scale ? own.slot : -1;
    u32* to = reinterpret_cast<u32*>(addends.codes) + i64(first_row) * ROW_WORDS;
    const u32 count = piece.size() * ROW_WORDS;
    for (u32 first = 0; first < count; first += WORDS_IN_FLIGHT * WARP) {
      const auto own_word = [&](int i) { return first + i * WARP + lane_id(); };
      u32 words[WORDS_IN_FLIGHT];
      UNROLL for (int i = 0; i < WORDS_IN_FLIGHT; ++i) {
        const int source = __shfl_sync(ALL_LANES, own_source, least(own_word(i), count - 1) / ROW_WORDS);
        const int vector = own_word(i) % ROW_WORDS;
        words[i] = source >= 0 && vector < rows.vectors ? rows.word(source, vector) : 0;
      }
      UNROLL for (int i = 0; i < WORDS_IN_FLIGHT; ++i) {
        if (own_word(i) < count) to[own_word(i)] = words[i];
      }
    }
  });
}
