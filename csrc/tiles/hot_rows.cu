// Visits the fp32 hot rows among a round's unique rows. Forward adds their addends to the rows that have just been
// rebuilt, and backward takes their gradients.
//
// The lanes of a warp share the vectors of the rows that it has found. VECTOR divides the width of every table.
#include "backward/step.cuh"
#include "common/hot.cuh"
#include "tiles/hot_lists.cuh"

// Independent loads per lane, to cover the latency of device memory.
constexpr int VECTORS_IN_FLIGHT = 4;

struct FindHot {
  DEVICE static bool takes(const Hot& hot) { return hot.slots && !hot.codes; }
  DEVICE static Found find(const Hot& hot, i64 row) { return {HotIndex(hot).find(row), 0, 0}; }
};

// For each vector of the listed rows, calls apply(at, row, column, load(at, row, column)), where `at` counts within the
// hot weights.
template <typename Load, typename Apply>
DEVICE void share_vectors(const Hot& hot, const Found* list, int count, Load load, Apply apply) {
  for (int base = lane_id(); base < count * ROW_VECTORS; base += VECTORS_IN_FLIGHT * WARP) {
    const auto for_each_own = [&](auto visit) {
      UNROLL for (int i = 0; i < VECTORS_IN_FLIGHT; ++i) {
        const u32 index = base + i * WARP;
        const int column = index % ROW_VECTORS * VECTOR;
        if (index >= u32(count * ROW_VECTORS) || column >= hot.width) continue;
        const Found found = list[index / ROW_VECTORS];
        visit(i, i64(found.hot_slot) * hot.width + column, found.row, column);
      }
    };
    decltype(load(0, 0, 0)) loaded[VECTORS_IN_FLIGHT] = {};
    for_each_own([&](int i, i64 at, int row, int column) { loaded[i] = load(at, row, column); });
    for_each_own([&](int i, i64 at, int row, int column) { apply(at, row, column, loaded[i]); });
  }
}

// Calls visit(table, hot, list, count) on whole warps, for all hot rows of `rounds`.
template <typename Visit>
DEVICE void for_each_list(const Wave& wave, const Schedule& schedule, const Tiles& tiles, Range rounds,
                          const int* homes, Visit visit) {
  __shared__ Found lists[HOT_WARPS][WARP];
  SharedSlots(wave, schedule, tiles, rounds, gridDim.x).for_each_list<FindHot>(homes, lists[warp_id()], visit);
}

// `rows` is as for rebuild_rows.
KERNEL(HOT_THREADS)
add_hot_rows(Wave wave, UniqueRows unique, Schedule schedule, Tiles tiles, Output rows, Range rounds) {
  if (!await_round(schedule, rounds)) return;
  const auto visit = [&](int, const Hot& hot, const Found* list, int count) {
    const auto load = [&](i64 at, int, int) { return load_once<VECTOR>(hot.weight + at); };
    const auto add = [&](i64, int row, int column, const Floats<VECTOR>& addend) {
      add_atomically(rows.row(row) + column, addend);
    };
    share_vectors(hot, list, count, load, add);
  };
  for_each_list(wave, schedule, tiles, rounds, SEQUENCES ? unique.homes : nullptr, visit);
}

// Steps the hot rows by the gradients in the row buffer, or adds those to the flat gradient.
KERNEL(HOT_THREADS)
update_hot_rows(Wave wave, UniqueRows, Schedule schedule, Tiles tiles, Output rows, const Target* targets,
                Range rounds) {
  if (!await_round(schedule, rounds)) return;
  struct Operands {
    Floats<VECTOR> gradient, weights, sums;
  };
  const auto visit = [&](int table, const Hot& hot, const Found* list, int count) {
    const Rate rate = targets[table].hot_rate;
    float* const flat_gradient = targets[table].hot_gradient;
    if (!flat_gradient && !rate.steps()) return;
    const auto load = [&](i64 at, int row, int column) {
      return Operands{load_through_l2<VECTOR>(rows.row(row) + column),
                      load_once<VECTOR>(hot.weight + at, !flat_gradient), load_once<VECTOR>(rate.sum + at, rate.sum)};
    };
    const auto update = [&](i64 at, int, int, Operands own) {
      if (flat_gradient) return add_atomically(flat_gradient + at, own.gradient);
      rate.sum ? rate.apply<true>(own.weights, own.sums, own.gradient)
               : rate.apply<false>(own.weights, own.sums, own.gradient);
      store_streaming(hot.weight + at, own.weights);
      if (rate.sum) store_streaming(rate.sum + at, own.sums);
    };
    share_vectors(hot, list, count, load, update);
  };
  for_each_list(wave, schedule, tiles, rounds, nullptr, visit);
}
