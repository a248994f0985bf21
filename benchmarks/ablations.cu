// Alternatives to the default kernels, built from the same pieces. ablations.py times them.
#include "forward/rebuild.cu"
#include "group/sort.cu"

// In place of flag_heads: every lookup is a row of its own, or every unique row a group of its own.
template <bool DEDUPLICATES>
DEVICE void flag_without_prefixes(const Wave& wave, const Counters& counters, const Sorted& sorted) {
  const int i = thread_index();
  if (i >= sorted.size) return;
  const i64 key = sorted.keys[i];
  const bool is_head = names_row(wave, counters, key) && (!DEDUPLICATES || i == 0 || key != sorted.keys[i - 1]);
  sorted.counts[i] = pack_counts(is_head, is_head);
}

KERNEL(256) flag_lookups(Wave wave, Counters counters, Sorted sorted) {
  await_previous_kernel();
  flag_without_prefixes<false>(wave, counters, sorted);
}

KERNEL(256) flag_rows(Wave wave, Counters counters, Sorted sorted) {
  await_previous_kernel();
  flag_without_prefixes<true>(wave, counters, sorted);
}

static_assert(Pass::COUNT == 1 && I_PASSES == 1, "the alternatives to rebuild_rows take one pass");

// No stealing: each block has an equal run of the tiles.
KERNEL(TILE_THREADS, 4)
rebuild_statically(UniqueRows unique, Schedule schedule, Tiles tiles, PackedCores packed, Output rows, Addends addends,
                   Range rounds) {
  await_previous_kernel();
  const Range all = schedule.tiles_of(rounds);
  const auto start_of = [&](i64 block) { return int(all.begin + all.size() * block / gridDim.x); };
  const Range run = {start_of(blockIdx.x), start_of(blockIdx.x + 1)};
  if (run.size() > 0)
    rebuild_columns(unique, tiles, packed, {rows, unique.homes, schedule.slots_of(rounds.begin).begin, addends}, run, 0,
                    FormEveryC{});
}

// A checkpoint is one group's C. With 2 KB each at most, they stay in L2.
constexpr int CHECKPOINTS = 4096, CHECKPOINT_CHUNKS = 2 * BANDS * PASS_I * LINE_CHUNKS;
__device__ Words checkpoints[CHECKPOINTS][CHECKPOINT_CHUNKS];
// 0 for a free one. Else the group with which its prefix goes on, negated while the checkpoint is being written.
__device__ int checkpoint_groups[CHECKPOINTS];

// Stealing with checkpoints. A tile that ends within a prefix saves its last C. One that has nothing but the rest of
// that prefix loads C if it is ready, instead of multiplying.
struct FormOrLoadC {
  const Group* groups;

  DEVICE void operator()(const TileWalk& walk, u32 c_start, u32 a_start, const MiddleShare& b, int lines) const {
    const int first = walk.field(Tile::FIRST_GROUP), count = walk.field(Tile::GROUPS), next = first + count;
    const bool ends_slice = walk.ends_slice();
    if (!count) return;
    const bool has_one_prefix = first > 0 && groups[first].d1 == groups[next - 1].d1;
    if (has_one_prefix && asks_first_thread([&] { return is_ready(first); })) {
      for (int i = threadIdx.x; i < count * CHECKPOINT_CHUNKS; i += TILE_THREADS)
        chunk_of(i / CHECKPOINT_CHUNKS, i % CHECKPOINT_CHUNKS) =
            checkpoints[first % CHECKPOINTS][i % CHECKPOINT_CHUNKS];
    } else {
      form_c(c_start, a_start, b, lines, walk.warp);
    }
    if (ends_slice || groups[next].d1 != groups[next - 1].d1) return;
    int* const state = checkpoint_groups + next % CHECKPOINTS;
    if (!asks_first_thread([&] { return atomicCAS(state, 0, -next) == 0; })) return;
    if (threadIdx.x < CHECKPOINT_CHUNKS)
      checkpoints[next % CHECKPOINTS][threadIdx.x] = chunk_of(count - 1, threadIdx.x);
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) atomicExch(state, next);
  }

 private:
  DEVICE static bool is_ready(int group) {
    const bool ready = *static_cast<volatile int*>(checkpoint_groups + group % CHECKPOINTS) == group;
    __threadfence();
    return ready;
  }

  // Gives the whole block the first thread's answer.
  template <typename Question>
  DEVICE static bool asks_first_thread(Question question) {
    __shared__ bool answer;
    __syncthreads();
    if (threadIdx.x == 0) answer = question();
    __syncthreads();
    return answer;
  }

  DEVICE static Words& chunk_of(int group, int index) {
    const int line = group * PASS_I + index / LINE_CHUNKS % PASS_I;
    const u32 offset = index / (LINE_CHUNKS * PASS_I) * C_BAND + line * LINE + (index ^ line) % LINE_CHUNKS * CHUNK;
    return *reinterpret_cast<Words*>(shared_memory<RebuildMemory>().c + offset);
  }
};

// In place of pack_for_forward, which starts each call.
KERNEL(PACK_THREADS) pack_and_free_checkpoints(Wave wave, PackedCores packed, float* zero_row) {
  await_previous_kernel();
  for (int i = thread_index(); i < CHECKPOINTS; i += gridDim.x * blockDim.x) checkpoint_groups[i] = 0;
  prepare_forward(wave, packed, zero_row);
}

KERNEL(TILE_THREADS, 4)
rebuild_with_checkpoints(UniqueRows unique, Schedule schedule, Tiles tiles, PackedCores packed, Output rows,
                         Addends addends, Range rounds) {
  await_previous_kernel();
  rebuild_by_ticket(unique, schedule, tiles, packed, rows, addends, rounds, FormOrLoadC{unique.groups});
}
