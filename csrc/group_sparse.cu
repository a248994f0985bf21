// Groups ids through a bitmap of two levels, whose time follows the ids and hardly the tables' sizes.
//
// The coarse level has a bit for each cell that group_bitmap.cu would have. Only the cells whose bit is set exist at
// the fine level, numbered in order. The launches are mark_cells, number_cells, mark_digits, number_digits, schedule
// and finish_slots. The two that number are prefix sums, in which a thread owns SCAN_ITEMS neighbouring entries.
#include "homes.cuh"
#include "lookups.cuh"
#include "schedule.cuh"

struct Place {
  RowDigits digits;
  Bit coarse;
};

__device__ __forceinline__ Place place_of(const Feature& feature, const Table& table, i64 row) {
  const RowDigits digits = feature.last_row >> 32 ? digits_of(table, row) : digits_of(table, u32(row));
  const u32 cell = digits.d1 * table.words + digits.d3 / 32;
  return {digits, {first_word_of(table, digits.d2) + cell / 32, 1u << cell % 32}};
}

extern "C" __global__ void mark_cells(const __grid_constant__ Call call) {
  for (int i = thread_index(); i < call.num_keys; i += gridDim.x * blockDim.x) call.slots[i] = -1;
  for_each_lookup(call, [&](const Feature& feature, const Table& table, int, i64 row) {
    const Bit bit = place_of(feature, table, row).coarse;
    set_bit(call.coarse[bit.cell].bits, bit.mask);
  });
}

extern "C" __global__ void __launch_bounds__(SCAN_THREADS) number_cells(const __grid_constant__ Call call) {
  auto& own = reinterpret_cast<Vector<Cell, SCAN_ITEMS>*>(call.coarse)[thread_index()];
  auto words = own;
  i64 sum = 0;
#pragma unroll
  for (const Cell& word : words.at) sum += __popc(word.bits);
  int number = grid_exclusive_sum(sum, call.block_sums);
#pragma unroll
  for (Cell& word : words.at) {
    word.first_slot = number;
    number += __popc(word.bits);
  }
  own = words;
}

// Leaves each lookup's fine cell and bit where its slot will be.
extern "C" __global__ void mark_digits(const __grid_constant__ Call call) {
  for_each_lookup(call, [&](const Feature& feature, const Table& table, int position, i64 row) {
    const auto [digits, bit] = place_of(feature, table, row);
    const Cell word = call.coarse[bit.cell];
    const int cell = word.first_slot + __popc(word.bits & (bit.mask - 1));
    if (set_bit(call.fine[cell], 1u << digits.d3 % 32))
      call.keys[cell] = key_of(table.first_slice + digits.d2, digits.d1, digits.d3 / 32 * 32);
    call.slots[key_index(call, feature, position)] = cell * 32 + digits.d3 % 32;
  });
}

// Gives Call::heads the rows and groups before each fine cell, and before the end.
extern "C" __global__ void __launch_bounds__(SCAN_THREADS) number_digits(const __grid_constant__ Call call) {
  const int cells = call.coarse[call.tables[call.num_tables].first_word].first_slot;
  if (int(blockIdx.x) * SCAN_THREADS * SCAN_ITEMS > cells) return;
  const int first = thread_index() * SCAN_ITEMS;
  const auto bits = load_vector<SCAN_ITEMS>(call.fine + first);
  const auto keys = load_vector<SCAN_ITEMS>(call.keys + first);
  i64 counts[SCAN_ITEMS], sum = 0, before = first && first < cells ? call.keys[first - 1] : -1;
#pragma unroll
  for (int i = 0; i < SCAN_ITEMS; ++i) {
    const bool starts_group = bits.at[i] && keys.at[i] >> DIGIT_BITS != before >> DIGIT_BITS;
    sum += counts[i] = pack_counts(__popc(bits.at[i]), starts_group);
    before = keys.at[i];
  }
  sum = grid_exclusive_sum(sum, call.block_sums);
  Vector<i64, SCAN_ITEMS> heads;
#pragma unroll
  for (int i = 0; i < SCAN_ITEMS; ++i) {
    heads.at[i] = sum;
    int slot = rows_in(sum);
    if (groups_in(counts[i])) call.groups[groups_in(sum)] = {u16(keys.at[i] >> DIGIT_BITS), slot};
    for (u32 left = bits.at[i]; left; left &= left - 1) call.digits[slot++] = u16(keys.at[i]) + __ffs(left) - 1;
    sum += counts[i];
  }
  reinterpret_cast<Vector<i64, SCAN_ITEMS>*>(call.heads)[thread_index()] = heads;
}

// A thread owns one lookup and one slice.
extern "C" __global__ void finish_slots(const __grid_constant__ Call call) {
  cut_bags_and_slices(call);
  if (thread_index() >= call.num_keys) return;
  int& slot = call.slots[thread_index()];
  if (slot < 0) return;
  slot = rows_in(call.heads[slot / 32]) + __popc(call.fine[slot / 32] & ((1u << slot % 32) - 1));
  claim_home(call, slot, thread_index());
}
