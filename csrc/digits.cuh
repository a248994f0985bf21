// Lists the last digit d3 of a run of rows in shared memory, from the bitmap or from the sort's list.
#pragma once

#include "call.cuh"

// READERS threads share up to GROUPS groups, and each loads CELLS cells at once. The constructor starts the loads.
template <int READERS, int GROUPS, int CELLS>
class DigitReader {
 public:
  static constexpr int PER_GROUP = READERS / GROUPS;

  __device__ __forceinline__ static int own_group() { return reader() / PER_GROUP; }

  // `first_cell` and `words` are those of this thread's group; `words` is 0 if it has none.
  __device__ __forceinline__ DigitReader(const Call& call, u32 first_cell, u32 words, int first_slot, int rows)
      : call_(call), first_cell_(first_cell), words_(words), first_slot_(first_slot), rows_(rows) {
    if (call.cells) {
      load_cells(reader() % PER_GROUP);
    } else if (reader() < rows) {
      loaded_[0].bits = call.digits[first_slot + reader()];
    }
  }

  __device__ __forceinline__ void write(u16* d3) {
    if (!call_.cells) {
      if (reader() < rows_) d3[reader()] = loaded_[0].bits;
      for (int row = READERS + reader(); row < rows_; row += READERS) d3[row] = call_.digits[first_slot_ + row];
      return;
    }
    for (u32 word = reader() % PER_GROUP;; load_cells(word)) {
#pragma unroll
      for (int i = 0; i < CELLS; ++i, word += PER_GROUP) {
        int row = loaded_[i].first_slot - first_slot_;
        for (u32 left = loaded_[i].bits; left; left &= left - 1, ++row) {
          if (u32(row) < u32(rows_)) d3[row] = word * 32 + __ffs(left) - 1;
        }
      }
      if (word >= words_) return;
    }
  }

 private:
  __device__ __forceinline__ static int reader() { return thread_id() % READERS; }

  __device__ __forceinline__ void load_cells(u32 first_word) {
#pragma unroll
    for (int i = 0; i < CELLS; ++i) {
      const u32 word = first_word + i * PER_GROUP;
      loaded_[i] = word < words_ ? call_.cells[first_cell_ + word] : Cell{};
    }
  }

  const Call& call_;
  u32 first_cell_, words_;
  int first_slot_, rows_;
  Cell loaded_[CELLS] = {};
};
