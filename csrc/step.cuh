// Steps the middle core inside the backward kernel, a slice at a time, so that it needs no gradient of its own size.
//
// SGD and Adagrad leave a slice without a gradient as it is, so this equals torch.optim's step of the whole core. A
// block steps a short slice after the last chunk of its run. Long slices are stepped in a last phase, a block to each.
#pragma once

#include "chunk.cuh"

// Adagrad's: adds to the `sums` of the N floats at `at`, and returns their scaled gradient.
template <int N>
__device__ __forceinline__ Floats<N> adapt(const Rate& rate, i64 at, Floats<N> sums, Floats<N> gradient) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sums.at[i] += gradient.at[i] * gradient.at[i];
    gradient.at[i] = quick_quotient(gradient.at[i], quick_root(sums.at[i]) + rate.eps);
  }
  floats<N>(rate.sum + at) = sums;
  return gradient;
}

// Steps the N floats at `address`, whose values are `weights`.
template <int N>
__device__ __forceinline__ void descend(const float* address, const Rate& rate, Floats<N> weights, Floats<N> gradient) {
  add_scaled(weights, -rate.lr, gradient);
  if (rate.lr != 0) floats<N>(const_cast<float*>(address)) = weights;
}

__device__ __forceinline__ float* long_slice_gradients(const Call& call) {
  return call.slice_gradients + (call.run_chunks > 1 ? i64(round_up(gridDim.x, 4)) * B_FLOATS : 0);
}

// Takes a chunk's part of dB. Each float comes from the same thread in every chunk of a run, so runs need no barrier.
class SliceGradient {
 public:
  __device__ __forceinline__ SliceGradient(const Call& call, const Header& header)
      : header_(header), flags_(call.rates && header.chunk.long_slot < 0 ? header.chunk.flags : SHARED) {
    const int pass = header.pass() * PASS_Q2 * R2;
    const int slot = header.chunk.long_slot;
    sums_ = !call.rates ? call.gradient + header.table.gradient[1] + slice_start(header)
            : slot >= 0 ? long_slice_gradients(call) + i64(slot) * B_FLOATS + pass
                        : call.slice_gradients + i64(blockIdx.x) * B_FLOATS;
  }

  // N neighbouring floats. `at` counts from the start of the pass, and `staged` has the present values there.
  template <int N>
  struct Piece {
    bool exists;
    int at;
    const float* staged;
    Floats<N> gradient;
  };

  // Each loop takes all pieces, so that their loads are in flight together.
  template <int N, int COUNT>
  __device__ __forceinline__ void take(Piece<N> (&pieces)[COUNT]) const {
    const auto each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        if (pieces[i].exists) visit(pieces[i], i);
      }
    };
    if (flags_ == SHARED) return each([&](auto& own, int) { add_atomically(sums_ + own.at, own.gradient); });
    if (flags_ == Chunk::CONTINUES) return each([&](auto& own, int) { floats<N>(sums_ + own.at) = own.gradient; });
    Floats<N> loaded[COUNT] = {};
    if (flags_ == Chunk::FOLLOWS) {
      each([&](auto& own, int i) { loaded[i] = load_coherent<N>(sums_ + own.at); });
      each([&](auto& own, int i) { add_scaled(own.gradient, 1.f, loaded[i]); });
    }
    const Rate rate = header_.rate;
    const i64 start = slice_start(header_);
    if (rate.sum) {
      each([&](auto& own, int i) { loaded[i] = floats<N>(rate.sum + start + own.at); });
      each([&](auto& own, int i) { own.gradient = adapt(rate, start + own.at, loaded[i], own.gradient); });
    }
    const float* slice = header_.table.core[1] + start;
    each([&](auto& own, int i) { loaded[i] = floats<N>(own.staged); });
    each([&](auto& own, int i) { descend(slice + own.at, rate, loaded[i], own.gradient); });
  }

 private:
  // The middle of a run adds to its sums as blocks that share a slice do.
  static constexpr int SHARED = Chunk::FOLLOWS | Chunk::CONTINUES;

  const Header& header_;
  const int flags_;
  float* sums_;
};

__device__ __forceinline__ int long_slices(const Call& call) { return call.rates ? call.counters[0] : 0; }

__device__ __forceinline__ void step_long_slices(const Call& call, Phases& phases) {
  constexpr int N = B_FLOATS % 4 ? 1 : 4;
  phases.run_by_block(long_slices(call), true, [&](int slot) {
    const int slice = call.long_slices[slot];
    const Table& table = call.tables[call.table_of_slice[slice]];
    const Rate rate = call.rates[table.index];
    const i64 start = i64(slice - table.first_slice) * B_FLOATS;
    const float* gradient = long_slice_gradients(call) + i64(slot) * B_FLOATS;
    constexpr int IN_FLIGHT = 4;
    for (int base = thread_id() * N; base < B_FLOATS; base += IN_FLIGHT * THREADS * N) {
      Floats<N> weights[IN_FLIGHT], gradients[IN_FLIGHT], sums[IN_FLIGHT] = {};
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const int at = least(base + i * THREADS * N, B_FLOATS - N);
        weights[i] = floats<N>(table.core[1] + start + at);
        gradients[i] = floats<N>(gradient + at);
        if (rate.sum) sums[i] = floats<N>(rate.sum + start + at);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const int at = base + i * THREADS * N;
        if (at >= B_FLOATS) continue;
        if (rate.sum) gradients[i] = adapt(rate, start + at, sums[i], gradients[i]);
        descend(table.core[1] + start + at, rate, weights[i], gradients[i]);
      }
    }
  });
}
