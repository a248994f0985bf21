// Copies a batch into the buffers that a CUDA graph reads, and fills each key up with empty bags to the graph's size.
//
// A thread owns one id and one offset. There is no shared memory.
#include "lookups.cuh"

struct Restage {
  Call source;
  i64* ids;
  int* offsets;
  float* weights;
  int num_keys, batch_size;
};

extern "C" __global__ void restage(const __grid_constant__ Restage to) {
  const Call& from = to.source;
  check_offsets(from);
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < from.num_lookups) {
    to.ids[i] = load_index(from.ids, from.wide_ids, i);
    if (from.weights) to.weights[i] = __ldg(from.weights + i);
  }
  if (i <= i64(to.num_keys) * to.batch_size) {
    const i64 bag = i / to.batch_size * from.batch_size + least<int>(i % to.batch_size, from.batch_size);
    to.offsets[i] = clamped<i64>(load_index(from.offsets, from.wide_offsets, bag), 0, from.num_lookups);
  }
}

// For a batch without ids, which no other kernel sees.
extern "C" __global__ void check_batch(const __grid_constant__ Call call) { check_offsets(call); }
