// Steps hot rows of 8 bits, and rounds them stochastically. ops/row_rules.py does the same, and explains the rules.
//
// A team of lanes shares a row, and each of its lanes has PARTS vectors of four columns.
#pragma once

#include "hot/packed.cuh"

__device__ constexpr int power_of_two_from(int count) {
  return count <= 1 ? 1 : 2 * power_of_two_from((count + 1) / 2);
}

// Each request to L2 costs the same, so a team covers a line of floats at once. Wider rows give a lane two vectors.
constexpr int LINE_VECTORS = 8;
constexpr int TEAM = power_of_two_from(clamped(ceil_div(ROW_WORDS, 2), least(ROW_WORDS, LINE_VECTORS), WARP));
constexpr int TEAMS = WARP / TEAM, PARTS = ceil_div(ROW_WORDS, TEAM);

enum Rule { NONE, SGD, ADAGRAD, ADAM, RMSPROP, ADAMAX };

// How one table's rows are stepped. ops/cuda/hot_kernels.py mirrors it.
struct alignas(16) RowRule {
  float* state;            // a float for each slot; null for SGD
  float* steps;            // the steps taken so far; null for SGD
  const float* device_lr;  // if not null, it has the learning rate
  i64* roundings;          // in the table's index
  float lr, gain, eps, fading, l2, shrink, start, sign;
  int rule;
  int table;  // in the layout
  int unused[2];
};

// What follows from a rule for the running step.
struct RowStep {
  float* state;
  u64 seed;
  float rate, kept, correction, eps, fading, l2, start, sign;
  int rule;

  // `skipped` is nonzero for the tables of the layout that are not to be stepped.
  DEVICE static RowStep of(const RowRule& own, const int* skipped) {
    if (own.rule == NONE || skipped[own.table]) return {};
    const float lr = own.device_lr ? *own.device_lr : own.lr;
    if (lr == 0.f) return {};
    float rate = lr * own.gain, correction = 1.f;
    if (own.rule == ADAGRAD) rate = quick_quotient(rate, 1.f + *own.steps * own.fading);
    // One over 1 - beta^step, without the cancellation that a beta near 1 would cause.
    if (own.rule == ADAM) correction = quick_quotient(-1.f, expm1f((*own.steps + 1.f) * log1pf(-own.fading)));
    const u64 seed = hash_of(*own.roundings) % (u64(1) << 62);
    const float kept = 1.f - lr * own.shrink;
    return {own.state, seed, rate, kept, correction, own.eps, own.fading, own.l2, own.start, own.sign, own.rule};
  }

  // Advances a row's `value` of the state by its mean square gradient, and returns what divides that gradient.
  DEVICE float adapt(float& value, float square) const {
    if (rule == SGD) return 1.f;
    if (rule == ADAMAX) return value = most(value * (1.f - fading), quick_root(square) + eps);
    value += rule == ADAGRAD ? square : (square - value) * fading;
    return quick_root(value * correction) + eps;
  }
};

DEVICE int team_lane() { return lane_id() % TEAM; }

// The number within its row of this lane's vector `part`.
DEVICE int vector_at(int part) { return part * TEAM + team_lane(); }

DEVICE float team_sum(float value) {
  UNROLL for (int distance = TEAM / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
  return value;
}

DEVICE u32 team_max(u32 value) {
  UNROLL for (int distance = TEAM / 2; distance; distance /= 2) value =
      most(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// These bits rise with the magnitude, and are largest for a NaN.
DEVICE u32 magnitude_bits(float value) { return __float_as_uint(value) & 0x7fffffffu; }

// One lane's share of a row that is to be stepped. With a slot of -1 it has none, and only joins the warp's shuffles.
struct RowShare {
  int slot;
  u32 scale, codes[PARTS];
  float state;
  Floats<4> gradient[PARTS];

  // Starts all loads but those of the gradient, which the caller sets.
  DEVICE void load(const PackedRows& rows, const RowStep& step, Hit hit) {
    slot = step.rule == NONE ? -1 : hit.slot;
    scale = hit.scale;
    state = slot < 0 || !step.state ? 0.f : step.state[slot];
    UNROLL for (int part = 0; part < PARTS; ++part) {
      codes[part] = has(rows, part) ? rows.word(slot, vector_at(part)) : 0;
      gradient[part] = {};
    }
  }

  DEVICE bool has(const PackedRows& rows, int part) const { return slot >= 0 && vector_at(part) < rows.vectors; }

  // All lanes of the warp must call it. A row stays as it is if its gradient is 0, or its step is not finite.
  DEVICE void step_and_store(const PackedRows& rows, const RowStep& step) {
    Floats<4> values[PARTS];
    const float old_unit = unit_of(scale);
    u32 largest_gradient = 0;
    float squares = 0.f;
    UNROLL for (int part = 0; part < PARTS; ++part) {
      values[part] = unpacked(codes[part], old_unit);
      UNROLL for (int v = 0; v < 4; ++v) {
        float& own = gradient[part].at[v];
        largest_gradient = most(largest_gradient, magnitude_bits(own));
        own = step.sign * own + step.l2 * values[part].at[v];
        squares += own * own;
      }
    }
    const bool has_gradient = team_max(largest_gradient);
    if (!scale) state = step.start;
    const float square = quick_quotient(team_sum(squares), 4 * rows.vectors);
    const float rate = quick_quotient(step.rate, step.adapt(state, square));
    u32 largest = 0;
    UNROLL for (int part = 0; part < PARTS; ++part) {
      UNROLL for (int v = 0; v < 4; ++v) {
        float& own = values[part].at[v];
        own = step.kept * own - rate * gradient[part].at[v];
        largest = most(largest, magnitude_bits(own));
      }
    }
    const float top = __uint_as_float(team_max(largest));
    if (slot < 0 || !has_gradient || !is_finite(top) || !is_finite(state)) return;

    // The least scale under which the largest value has a code.
    const int above = int(__float_as_uint(top * float(1. / MAX_CODE))) - UNIT_BITS + (1 << SCALE_SHIFT) - 1;
    const int new_scale = clamped(above >> SCALE_SHIFT, 1, MAX_SCALE);
    const float inverse = quick_quotient(1.f, unit_of(new_scale));
    UNROLL for (int part = 0; part < PARTS; ++part) {
      if (!has(rows, part)) continue;
      const u64 hash = hash_of(u64(slot) * rows.vectors + vector_at(part) + step.seed);
      u32 word = 0;
      UNROLL for (int v = 0; v < 4; ++v) {
        // (draw + 0.5) / 2^NOISE_BITS, made as the fraction of a float from 1 to 2, which spares a conversion.
        constexpr int SPARE_BITS = 23 - NOISE_BITS;
        const u32 draw = u32(hash >> NOISE_BITS * v) % (1 << NOISE_BITS);
        const float noise = __uint_as_float(0x3f800000u | (2 * draw + 1) << (SPARE_BITS - 1)) - 1.f;
        const int code = floorf(clamped<float>(values[part].at[v] * inverse + noise, -MAX_CODE, MAX_CODE));
        word |= (u32(code) & 0xff) << 8 * v;
      }
      rows.word(slot, vector_at(part)) = word;
    }
    if (team_lane()) return;
    // Most steps leave the scale as it is, and then its bucket need not be written back to device memory.
    if (u32(new_scale) != scale) rows.scale(slot) = new_scale;
    if (step.state) step.state[slot] = state;
  }
};
