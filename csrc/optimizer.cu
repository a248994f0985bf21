// Updates every core from the flat gradient in one launch, as torch.optim does.
//
// A block owns BLOCK_FLOATS of one core. There is no shared memory. ops/cuda/structs.py mirrors the records.
#include "hot.cuh"

enum Rule { SGD, ADAGRAD, ADAM };

struct Segment {
  float* core;
  float* first;   // SGD's momentum, Adagrad's sum or Adam's mean; null for plain SGD
  float* second;  // Adam's mean square
  float* step;    // null for SGD
  i64 gradient, size;
  double lr, weight_decay, eps;
  double beta1, beta2;  // beta1 is also SGD's momentum and Adagrad's lr_decay
  int first_block, rule, maximize, nesterov, decoupled;
  int table;             // for a middle core or hot rows, the entry in Update::rates; else -1
  unsigned char* flags;  // for hot rows, those of their slots; else null
  int width;
  float first_start;  // the value at which `first` starts
};

struct Update {
  const Segment* segments;
  const int* segment_of_block;
  const float* gradient;
  Rate* rates;
  int num_segments, unused;
};

__device__ __forceinline__ float adagrad_rate(const Segment& segment) {
  return float(segment.lr) / (1 + (*segment.step - 1) * float(segment.beta1));
}

// Also says how the backward kernel is to step each middle core, should that be left to it.
extern "C" __global__ void count_steps(const __grid_constant__ Update update) {
  if (thread_index() >= update.num_segments) return;
  const Segment& segment = update.segments[thread_index()];
  if (segment.step) *segment.step += 1;
  if (segment.table < 0) return;
  const float lr = segment.rule == ADAGRAD ? adagrad_rate(segment) : float(segment.lr);
  update.rates[segment.table] = {segment.first, segment.maximize ? -lr : lr, float(segment.eps)};
}

// Starts the state of each hot row afresh that has taken another's slot. The grid has as many blocks for each segment.
extern "C" __global__ void restart_state(const __grid_constant__ Update update) {
  const int blocks = gridDim.x / update.num_segments;
  const Segment segment = update.segments[blockIdx.x / blocks];
  const i64 slots = segment.flags ? segment.size / segment.width : 0;
  for (i64 slot = blockIdx.x % blocks * blockDim.x + threadIdx.x; slot < slots; slot += blocks * blockDim.x) {
    if (!(segment.flags[slot] & STALE)) continue;
    segment.flags[slot] &= NEW;
    for (i64 at = slot * segment.width; at < (slot + 1) * segment.width; ++at) {
      if (segment.first) segment.first[at] = segment.first_start;
      if (segment.second) segment.second[at] = 0.f;
    }
  }
}

// Applies rule(weight, gradient, first, second) to this block's floats, N at a time.
template <int N, typename Apply>
__device__ __forceinline__ void sweep(const Segment& segment, const float* gradient, Apply rule) {
  const i64 begin = i64(blockIdx.x - segment.first_block) * BLOCK_FLOATS,
            end = least(begin + BLOCK_FLOATS, segment.size);
  const float sign = segment.maximize ? -1.f : 1.f;
  const float decay = segment.decoupled ? 0.f : float(segment.weight_decay);
  for (i64 i = begin + N * threadIdx.x; i < end; i += N * blockDim.x) {
    const Floats<N> grad = load_constant<N>(gradient + i);
    Floats<N> weight = floats<N>(segment.core + i);
    Floats<N> first = segment.first ? floats<N>(segment.first + i) : Floats<N>{};
    Floats<N> second = segment.second ? floats<N>(segment.second + i) : Floats<N>{};
#pragma unroll
    for (int v = 0; v < N; ++v) rule(weight.at[v], sign * grad.at[v] + decay * weight.at[v], first.at[v], second.at[v]);
    floats<N>(segment.core + i) = weight;
    if (segment.first) floats<N>(segment.first + i) = first;
    if (segment.second) floats<N>(segment.second + i) = second;
  }
}

extern "C" __global__ void update_cores(const __grid_constant__ Update update) {
  const Segment segment = update.segments[update.segment_of_block[blockIdx.x]];
  const auto apply = [&](auto rule) {
    const float* gradient = update.gradient + segment.gradient;
    segment.size % 4 == 0 ? sweep<4>(segment, gradient, rule) : sweep<1>(segment, gradient, rule);
  };
  const float eps = float(segment.eps);
  if (segment.rule == SGD) {
    const float lr = float(segment.lr), momentum = float(segment.beta1);
    apply([&](float& weight, float grad, float& velocity, float&) {
      velocity = momentum * velocity + grad;
      weight -= lr * (segment.nesterov ? grad + momentum * velocity : velocity);
    });
  } else if (segment.rule == ADAGRAD) {
    const float lr = adagrad_rate(segment);
    apply([&](float& weight, float grad, float& sum, float&) {
      sum += grad * grad;
      weight -= lr * (grad / (sqrtf(sum) + eps));
    });
  } else {
    // 1 - beta^step, without the cancellation that a beta near 1 would cause.
    const float rest1 = float(1 - segment.beta1), rest2 = float(1 - segment.beta2), step = *segment.step;
    const float lr = float(segment.lr) / -expm1f(step * log1pf(-rest1));
    const float root = sqrtf(-expm1f(step * log1pf(-rest2)));
    const float kept = segment.decoupled ? float(1 - segment.lr * segment.weight_decay) : 1.f;
    apply([&](float& weight, float grad, float& mean, float& square) {
      mean += rest1 * (grad - mean);
      square += rest2 * (grad * grad - square);
      weight = kept * weight - lr * (mean / (sqrtf(square) / root + eps));
    });
  }
}
