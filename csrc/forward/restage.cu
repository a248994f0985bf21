// Copies a batch into the buffers that a CUDA graph reads, and fills each key up with empty bags to the graph's size.
//
// A thread owns one id and one offset. There is no shared memory.
#include "common/batch.cuh"

// ops/cuda/structs.py mirrors it.
struct GraphInput {
  i64* ids;
  int* offsets;
  float* weights;
  int num_keys, batch_size;
};

KERNEL(THREADS) restage(Batch from, Reports reports, GraphInput to) {
  await_previous_kernel();
  check_offsets(from, reports);
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < from.num_lookups) {
    to.ids[i] = load_index(from.ids, from.wide_ids, i);
    if (from.weights) to.weights[i] = __ldg(from.weights + i);
  }
  if (i <= i64(to.num_keys) * to.batch_size) {
    const i64 bag = i / to.batch_size * from.size + least<int>(i % to.batch_size, from.size);
    to.offsets[i] = clamped<i64>(load_index(from.offsets, from.wide_offsets, bag), 0, from.num_lookups);
  }
}

// For a batch without ids, which no other kernel sees.
KERNEL(THREADS) check_batch(Batch batch, Reports reports) {
  await_previous_kernel();
  check_offsets(batch, reports);
}
