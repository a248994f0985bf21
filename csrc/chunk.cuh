// The persistent loop over chunks, and the prefetch that keeps it fed: the part that forward and backward share.
//
// A block owns one pass of one chunk. Bringing a chunk on chip takes four dependent reads: its ticket, its record,
// its groups, and its slices and digits. Each is issued half an iteration before it is needed, so three chunks are
// under way at a time. Shared memory holds their Headers, one Slices or a ping-pong pair, and one Prefixes.
#pragma once

#include "phase.cuh"
#include "prefixes.cuh"

static_assert(CHUNK_GROUPS <= WARP, "a lane stands for a group");

struct alignas(16) Header {
  Chunk chunk;
  Table table;
  Group groups[WARP];
  int ticket, first_row;  // the latter in the row buffer
  u16 d3[CHUNK_ROWS];

  __device__ __forceinline__ int pass() const { return ticket % PASSES; }

  // Counted from the chunk's first row.
  __device__ __forceinline__ int group_start(int group) const {
    return group < chunk.groups ? most(groups[group].first_slot - chunk.first_slot, 0) : chunk.rows;
  }
};

// The tickets of one round: a pass of a chunk each.
struct ChunkRange {
  int first_chunk, size, first_slot;

  __device__ ChunkRange(const Call& call, int round)
      : first_chunk(call.rounds[round].first_chunk),
        size((call.rounds[round + 1].first_chunk - first_chunk) * PASSES),
        first_slot(round * call.round_rows) {}
};

template <typename T>
__device__ __forceinline__ void clear_shared(T& memory) {
  for (int i = 4 * threadIdx.x; i < int(sizeof(T) / 4); i += 4 * THREADS) floats<4>(reinterpret_cast<float*>(&memory) + i) = {};
}

template <int BYTES>
__device__ __forceinline__ void copy_record(void* to, const void* from, u32 copier) {
  if (copier < BYTES / 16) copy_async<4>(static_cast<char*>(to) + 16 * copier, static_cast<const char*>(from) + 16 * copier);
}

// Called by the thread that holds the ticket. Beyond the range, the chunk is empty.
__device__ __forceinline__ void request_chunk(const Call& call, const ChunkRange& range, int ticket, Header& header) {
  header.ticket = ticket;
  if (ticket < range.size) {
#pragma unroll
    for (int part = 0; part < 2; ++part) copy_record<sizeof(Chunk)>(&header.chunk, call.chunks + range.first_chunk + ticket / PASSES, part);
  } else {
    header.chunk = {};
  }
}

__device__ __forceinline__ void request_groups(const Call& call, const ChunkRange& range, Header& header) {
  // The first warp is busy with tickets.
  if (warp_id() != 1) return;
  const Chunk& chunk = header.chunk;
  if (lane_id() < chunk.groups) copy_async<2>(header.groups + lane_id(), call.groups + chunk.first_group + lane_id());
  copy_record<sizeof(Table)>(&header.table, call.tables + chunk.table, lane_id());
  if (lane_id() == 0) header.first_row = chunk.first_slot - range.first_slot;
}

__device__ __forceinline__ void request_slices(const Header& header, Slices& slices) {
  constexpr int A_VECTOR = vector_for(R1), B_VECTOR = vector_for(R2), B_COLUMNS = PASS_Q2 * R2;
  const u32 a_floats = header.chunk.groups * A_FLOATS;
  if (a_floats == 0) return;
  const float* b = header.table.core[1] + i64(header.chunk.d2) * B_FLOATS + header.pass() * B_COLUMNS;
#pragma unroll 4
  for (u32 base = 0; base < R1 * B_COLUMNS; base += THREADS * B_VECTOR) {
    const u32 i = base + threadIdx.x * B_VECTOR, r = i / B_COLUMNS, column = i % B_COLUMNS;
    float* to = slices.b + r * B_STRIDE + column / R2 * R2_PADDED + column % R2;
    if (R1 * B_COLUMNS % (THREADS * B_VECTOR) == 0 || r < R1) copy_async<B_VECTOR>(to, b + r * Q2 * R2 + column);
  }
  const float* a = header.table.core[0];
#pragma unroll 2
  for (u32 base = 0; base < CHUNK_GROUPS * A_FLOATS; base += THREADS * A_VECTOR) {
    const u32 i = base + threadIdx.x * A_VECTOR;
    if (i >= a_floats) break;
    copy_async<A_VECTOR>(slices.a + i / R1 * A_STRIDE + i % R1, a + header.groups[i / A_FLOATS].d1 * A_FLOATS + i % A_FLOATS);
  }
}

// Lists the last digit of each row. The constructor starts the first loads, and `finish` uses them.
class DigitReader {
 public:
  __device__ __forceinline__ DigitReader(const Call& call, Header& header) : call_(call), header_(header) {
    if (call.cells) {
      load_cells(threadIdx.x % READERS);
    } else if (int(threadIdx.x) < header.chunk.rows) {
      loaded_[0].bits = call.digits[header.chunk.first_slot + threadIdx.x];
    }
  }

  __device__ __forceinline__ void finish() {
    const int first_slot = header_.chunk.first_slot, rows = header_.chunk.rows;
    if (!call_.cells) {
      if (int(threadIdx.x) < rows) header_.d3[threadIdx.x] = loaded_[0].bits;
      for (int row = THREADS + threadIdx.x; row < rows; row += THREADS) header_.d3[row] = call_.digits[first_slot + row];
      return;
    }
    for (u32 word = threadIdx.x % READERS;; load_cells(word)) {
#pragma unroll
      for (int i = 0; i < CELLS; ++i, word += READERS) {
        int row = loaded_[i].first_slot - first_slot;
        for (u32 left = loaded_[i].bits; left; left &= left - 1, ++row) {
          if (u32(row) < u32(rows)) header_.d3[row] = word * 32 + __ffs(left) - 1;
        }
      }
      if (word >= header_.table.words) return;
    }
  }

 private:
  // Eight threads share a group. With two cells each they cover a table of 134 million rows at once.
  static constexpr int READERS = THREADS / WARP, CELLS = 2;

  __device__ __forceinline__ void load_cells(u32 first_word) {
    const int group = threadIdx.x / READERS;
    const u32 words = group < header_.chunk.groups ? header_.table.words : 0;
    const u32 first = first_cell_of(header_.table, header_.groups[group].d1, header_.chunk.d2);
#pragma unroll
    for (int i = 0; i < CELLS; ++i) {
      const u32 word = first_word + i * READERS;
      loaded_[i] = word < words ? call_.cells[first + word] : Cell{};
    }
  }

  const Call& call_;
  Header& header_;
  Cell loaded_[CELLS] = {};
};

// Works through the chunks whose tickets thread 0 draws from take_ticket(), and returns how many there were.
//
// Work supplies `headers[3]`, `slices[]` and `prefixes`, and a class Rows: its constructor starts the loads for a
// chunk's rows, and its `run` uses them once C is ready. Where SLICES_OUTLIVE_ROWS, `cores` runs after that.
template <typename Work, typename TakeTicket>
__device__ __forceinline__ int run_chunks(const Call& call, const ChunkRange& range, Work& work, TakeTicket take_ticket) {
  constexpr int BUFFERS = sizeof(work.slices) / sizeof(Slices);
  constexpr bool BUFFER_IS_FREE = BUFFERS == 2 || !Work::SLICES_OUTLIVE_ROWS;
  // The loop starts with two empty chunks, during which the first real one arrives.
  constexpr int EMPTY_CHUNKS = 2;
  clear_shared(work.headers);
  clear_shared(work.slices);
  Header *current = work.headers, *next = current + 1, *after = current + 2;
  for (int step = 0;; ++step) {
    await_copies();
    __syncthreads();
    if (step >= EMPTY_CHUNKS && current->ticket >= range.size) return step - EMPTY_CHUNKS;
    const int ticket = threadIdx.x == 0 ? take_ticket() : 0;
    request_groups(call, range, *next);
    typename Work::Rows rows(call, *current);
    Slices &slices = work.slices[step % BUFFERS], &next_slices = work.slices[(step + 1) % BUFFERS];
    work.multiply(call, *current, slices);
    await_copies();
    __syncthreads();

    if (threadIdx.x == 0) request_chunk(call, range, ticket, *after);
    if constexpr (BUFFER_IS_FREE) request_slices(*next, next_slices);
    DigitReader digits(call, *next);
    rows.run(work.prefixes);
    digits.finish();
    if constexpr (Work::SLICES_OUTLIVE_ROWS) {
      __syncthreads();
      work.cores(call, *current, *next, slices);
    }
    if constexpr (!BUFFER_IS_FREE) {
      __syncthreads();
      request_slices(*next, next_slices);
    }
    Header* const done = current;
    current = next;
    next = after;
    after = done;
  }
}

// The phase in which `work` goes over the chunks of `round`.
template <typename Work>
__device__ __forceinline__ void run_chunk_phase(const Call& call, int round, Phases& phases, bool last, Work& work) {
  const ChunkRange range(call, round);
  phases.finish(run_chunks(call, range, work, [&] { return phases.take_ticket(); }), range.size, last);
}
