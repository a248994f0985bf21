// How the backward pass steps the middle cores and the hot rows, so that they need no gradient of their own size.
//
// SGD and Adagrad leave an element without a gradient as it is, so stepping only the used ones equals a whole step.
#pragma once

#include "common/hardware.cuh"

// A step by SGD, or with a `sum` by Adagrad. All 0 for a parameter that is to stay as it is.
struct alignas(16) Rate {
  float* sum;
  float lr, eps;

  DEVICE bool steps() const { return lr != 0 || sum; }

  // Steps `weights`, and for Adagrad `sums`. An element stays as it is if its step has overflowed.
  template <bool ADAGRAD, int N>
  DEVICE void apply(Floats<N>& weights, Floats<N>& sums, const Floats<N>& gradient) const {
    UNROLL for (int i = 0; i < N; ++i) {
      const float g = gradient.at[i];
      const float total = sums.at[i] + g * g;
      const float stepped = weights.at[i] - lr * (ADAGRAD ? quick_quotient(g, quick_root(total) + eps) : g);
      if (is_finite(stepped)) weights.at[i] = stepped;
      if (ADAGRAD && is_finite(stepped)) sums.at[i] = total;
    }
  }

  // Steps the N floats from `at` on of the parameter `weights`.
  template <int N>
  DEVICE void step(float* weights, i64 at, const Floats<N>& gradient) const {
    Floats<N> own = floats<N>(weights + at);
    Floats<N> sums = sum ? floats<N>(sum + at) : Floats<N>{};
    sum ? apply<true>(own, sums, gradient) : apply<false>(own, sums, gradient);
    floats<N>(weights + at) = own;
    if (sum) floats<N>(sum + at) = sums;
  }
};

struct RowRule;

// What a backward pass is to do. ops/cuda/structs.py mirrors it.
struct Update {
  float* gradient;           // the flat gradient; with `rates` only its start, which has the outer cores
  const Rate* rates;         // of each table's middle core in the layout; null if nothing is to be stepped
  const Rate* hot_rates;     // of the fp32 hot rows; null if all are to stay
  const RowRule* row_rules;  // of the 8-bit hot rows; likewise
  int* skipped;              // nonzero for the tables of the layout that are not to be stepped
};

// What becomes of one table's gradients. A parameter has either a gradient to add to, or a rate.
struct alignas(16) Target {
  float* first_gradient;
  float* middle_gradient;
  Rate middle_rate;
  Rate hot_rate;
  float* hot_gradient;
  float* last_gradient;
};
