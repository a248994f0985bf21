// Updates cores and hot rows from the flat gradient, as torch.optim does. ops/cuda/optimizer.py mirrors the records.
//
// A segment is one parameter. In the kernels that go over a gradient, a block owns BLOCK_FLOATS of one segment.
#include "backward/step.cuh"

// A FOREIGN segment is stepped by its optimizer's own code, so here its gradient is only checked.
enum Rule { SGD, ADAGRAD, ADAM, FOREIGN };

// The hyperparameters of one parameter group.
struct Setting {
  double lr, weight_decay, eps;
  double beta1, beta2;  // beta1 is also SGD's momentum and Adagrad's lr_decay
  int rule, maximize, nesterov, decoupled;
  float first_start;  // the value at which Segment::first starts
  int unused;
};

struct Segment {
  float* weights;
  float* first;          // SGD's momentum, Adagrad's sum or Adam's mean; null for plain SGD
  float* second;         // Adam's mean square
  float* steps;          // the steps taken so far; null for SGD
  unsigned char* flags;  // for hot rows, those of their slots; else null
  i64 gradient, size;
  int first_block, setting, table;
  int rate;   // for a middle core or hot rows, the entry in Step::rates; else -1
  int width;  // of a hot row
  int unused;
};

// What follows for the coming step of a segment from the number of its steps.
struct Schedule {
  float lr, root_correction;
};

struct Step {
  const Segment* segments;
  const Setting* settings;
  const int* segment_of_block;
  Schedule* schedules;
  Rate* rates;
  int* skipped;  // for each table, nonzero if its gradient is not finite
  const float* gradient;
  int num_segments;
  int first_hot_segment;
  int gradient_blocks;  // the blocks that cover `gradient`, which may end after the outer cores
  int unused;
};

// A thread owns a segment.
KERNEL(THREADS) prepare_step(Step step) {
  await_previous_kernel();
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= step.num_segments) return;
  const Segment& segment = step.segments[index];
  const Setting& setting = step.settings[segment.setting];
  Schedule schedule = {float(setting.lr), 1.f};
  if (setting.rule == ADAGRAD) schedule.lr /= 1 + *segment.steps * float(setting.beta1);
  if (setting.rule == ADAM) {
    // 1 - beta^step, without the cancellation that a beta near 1 would cause.
    const float count = *segment.steps + 1;
    schedule.lr /= -expm1f(count * log1pf(-float(1 - setting.beta1)));
    schedule.root_correction = sqrtf(-expm1f(count * log1pf(-float(1 - setting.beta2))));
  }
  step.schedules[index] = schedule;
  if (segment.rate < 0) return;
  step.rates[segment.rate] = {segment.first, setting.maximize ? -schedule.lr : schedule.lr, float(setting.eps)};
}

// The floats of its segment that this block owns.
struct BlockFloats {
  i64 begin, end;

  DEVICE explicit BlockFloats(const Segment& segment)
      : begin(i64(blockIdx.x - segment.first_block) * BLOCK_FLOATS), end(least(begin + BLOCK_FLOATS, segment.size)) {}
};

// Step::skipped starts cleared.
KERNEL(THREADS) find_not_finite(Step step) {
  await_previous_kernel();
  constexpr u32 EXPONENT = 0x7f800000u;
  const Segment segment = step.segments[step.segment_of_block[blockIdx.x]];
  const u32* bits = reinterpret_cast<const u32*>(step.gradient + segment.gradient);
  const BlockFloats range(segment);
  bool found = false;
  // The flat gradient pads each segment to whole vectors, with zeros.
  for (i64 i = range.begin + 4 * threadIdx.x; i < range.end; i += 4 * blockDim.x) {
    const Vector<u32, 4> values = load_vector<4>(bits + i);
    UNROLL for (int v = 0; v < 4; ++v) found |= (values.at[v] & EXPONENT) == EXPONENT;
  }
  if (found) step.skipped[segment.table] = 1;
}

// Applies rule(weight, gradient, first, second) to this block's floats, N at a time.
template <int N, typename Apply>
DEVICE void sweep(const Segment& segment, const Setting& setting, const float* gradient, Apply rule) {
  const BlockFloats range(segment);
  const float sign = setting.maximize ? -1.f : 1.f;
  const float decay = setting.decoupled ? 0.f : float(setting.weight_decay);
  for (i64 i = range.begin + N * threadIdx.x; i < range.end; i += N * blockDim.x) {
    const Floats<N> grad = load_constant<N>(gradient + i);
    Floats<N> weight = floats<N>(segment.weights + i);
    Floats<N> first = segment.first ? floats<N>(segment.first + i) : Floats<N>{};
    Floats<N> second = segment.second ? floats<N>(segment.second + i) : Floats<N>{};
    UNROLL for (int v = 0; v < N; ++v)
        rule(weight.at[v], sign * grad.at[v] + decay * weight.at[v], first.at[v], second.at[v]);
    floats<N>(segment.weights + i) = weight;
    if (segment.first) floats<N>(segment.first + i) = first;
    if (segment.second) floats<N>(segment.second + i) = second;
  }
}

DEVICE void count_step(const Step& step, int index) {
  if (index >= step.num_segments) return;
  const Segment& segment = step.segments[index];
  if (segment.steps && !step.skipped[segment.table]) *segment.steps += 1;
}

// In the blocks after Step::gradient_blocks, a thread counts the step of one segment.
KERNEL(THREADS) update_weights(Step step) {
  await_previous_kernel();
  if (int(blockIdx.x) >= step.gradient_blocks) {
    count_step(step, (blockIdx.x - step.gradient_blocks) * blockDim.x + threadIdx.x);
    return;
  }
  const int index = step.segment_of_block[blockIdx.x];
  const Segment segment = step.segments[index];
  const Setting setting = step.settings[segment.setting];
  const Schedule schedule = step.schedules[index];
  if (step.skipped[segment.table]) return;
  const auto apply = [&](auto rule) {
    const float* gradient = step.gradient + segment.gradient;
    if (segment.size % 4 == 0) {
      sweep<4>(segment, setting, gradient, rule);
    } else {
      sweep<1>(segment, setting, gradient, rule);
    }
  };
  const float lr = schedule.lr;
  const float eps = float(setting.eps);
  const float kept = setting.decoupled ? float(1 - setting.lr * setting.weight_decay) : 1.f;
  if (setting.rule == SGD) {
    const float momentum = float(setting.beta1);
    apply([&](float& weight, float grad, float& velocity, float&) {
      velocity = momentum * velocity + grad;
      weight -= lr * (setting.nesterov ? grad + momentum * velocity : velocity);
    });
  } else if (setting.rule == ADAGRAD) {
    apply([&](float& weight, float grad, float& sum, float&) {
      sum += grad * grad;
      weight = kept * weight - lr * (grad / (sqrtf(sum) + eps));
    });
  } else if (setting.rule == ADAM) {
    const float rest1 = float(1 - setting.beta1);
    const float beta2 = float(setting.beta2);
    const float rest2 = float(1 - setting.beta2);
    apply([&](float& weight, float grad, float& mean, float& square) {
      mean += rest1 * (grad - mean);
      square = beta2 * square + rest2 * grad * grad;
      weight = kept * weight - lr * (mean / (sqrtf(square) / schedule.root_correction + eps));
    });
  }
}

// Starts the state of each hot row afresh that has taken another's slot, which its flags say. The grid has the same
// number of blocks for each segment of hot rows.
KERNEL(THREADS) restart_state(Step step) {
  await_previous_kernel();
  const int blocks = gridDim.x / (step.num_segments - step.first_hot_segment);
  const Segment segment = step.segments[step.first_hot_segment + blockIdx.x / blocks];
  const float first_start = step.settings[segment.setting].first_start;
  const i64 slots = segment.flags ? segment.size / segment.width : 0;
  for (i64 slot = blockIdx.x % blocks * blockDim.x + threadIdx.x; slot < slots; slot += blocks * blockDim.x) {
    const int flags = segment.flags[slot];
    if (!flags) continue;
    segment.flags[slot] = 0;
    if (!(flags & STALE)) continue;
    for (i64 at = slot * segment.width; at < (slot + 1) * segment.width; ++at) {
      if (segment.first) segment.first[at] = first_start;
      if (segment.second) segment.second[at] = 0.f;
    }
  }
}
