// The 8-bit hot rows of a round, copied into the order of its slots. Rebuilding adds them as it writes the rows, which
// spares a pass over the row buffer. PACKED_WIDTH is the width of the widest hot rows, or 0 without any.
#pragma once

#include "common/hardware.cuh"

#ifndef PACKED_WIDTH
#define PACKED_WIDTH 0
#endif

// ops/cuda/structs.py mirrors it. A row that is not hot has zeros.
struct Addends {
  u8* codes;     // PACKED_WIDTH for each row of the row buffer
  float* units;  // for each row, the value of code 1
};

// Code `index` of those that `codes` has, a byte each.
DEVICE float code_at(u32 codes, int index) { return static_cast<signed char>(codes >> 8 * index); }
