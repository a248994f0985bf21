// Forms the cores' gradients from the unique rows' dE, for a run of tiles. For each tile:
//   1. the block forms C = A B again, in shared memory;
//   2. each warp takes its groups item by item. It adds dD = C^T dE to the last core's gradient, and sums
//      dC = dE D^T, which then takes the place of the group's C;
//   3. the block adds A^T dC to dB, which stays in registers until the slice ends, and dA = dC B^T to the first
//      core's gradient.
#pragma once

#include "backward/step.cuh"
#include "tiles/middle.cuh"
#include "tiles/walk.cuh"

struct GradientMemory {
  union {
    char c[C_BYTES];
    int mailbox;
  };
  char b[B_BYTES];
  char a[2][A_BYTES];  // the next step's arrives while this one's is still needed
};
static_assert(sizeof(GradientMemory) <= GRADIENT_SHARED_BYTES, "ops/cuda/tiling.py must give enough");

// Tensor cores round their sums towards zero. So where dB goes to memory anyway, it does after this many steps.
constexpr int MAX_SUMMED_STEPS = 8;

// Memory that one backward pass works in. ops/cuda/structs.py mirrors it.
struct GradientBuffers {
  Target* targets;       // for each table
  float* last_cores;     // the gradient of PackedCores::d, in its order
  float* shared_slices;  // a dB for each Counts::shared_place
  float* rows;           // the row buffer, with a round's dE
};

// A warp's items of one step.
class ItemGradients {
 public:
  struct Item {
    RowWord word;
    LastOperands d;
    Floats<2> e[K_BLOCKS][OCTETS];

    DEVICE u32 any_loaded() const {
      return d.at[K_BLOCKS - 1][BANDS - 1].at[0] | __float_as_uint(e[K_BLOCKS - 1][OCTETS - 1].at[0]);
    }
  };

  DEVICE ItemGradients(const TileWalk& walk, const Pass& pass, const Words* packed_d, const GradientBuffers& buffers,
                       int first_slot)
      : columns_(pass, walk.i_pass()), packed_d_(packed_d), d_gradient_(buffers.last_cores) {
    const int own_vector = lane_id() / 4 * (ITEM_K / 2) + lane_id() % (ITEM_K / 2);
    first_vector_ = walk.field(Tile::FIRST_D) * D_VECTORS + pass.s * D_PASS_VECTORS + own_vector;
    const u32 row = walk.field(Tile::FIRST_SLOT) + ItemColumns::row() - first_slot;
    from_ = advanced<ROW_STRIDE>(buffers.rows + columns_.first_column(), row);
  }

  DEVICE void load(Item& item, bool exists) {
    if (exists) item.d.load(advanced(packed_d_, vector_of(item)));
    UNROLL for (int block = 0; block < K_BLOCKS; ++block) {
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        const auto part = columns_.part(block, octet, exists & has_row(item));
        item.e[block][octet] = part.load(from_ + ItemColumns::offset(block, octet));
      }
    }
    from_ = advanced<ROW_STRIDE>(from_, item.word.item_rows());
  }

  // `group` is the address of the item's C.
  DEVICE void add(const Item& item, u32 group) {
    if (item.word.opens_group()) c_.load<true>(group);
    UNROLL for (int block = 0; block < K_BLOCKS; ++block) add_block(item, block);
    if (item.word.closes_group()) store_c_gradient(group);
  }

 private:
  DEVICE static bool has_row(const Item& item) { return ItemColumns::row() < item.word.item_rows(); }

  DEVICE u32 vector_of(const Item& item) const { return first_vector_ + item.word.d3() * D_VECTORS; }

  // A product of depth 8 leaves room for both halves of its left factor in one instruction.
  DEVICE static void multiply_shallow(float* sums, const Words& left, SplitPair right) {
    multiply_16_deep(sums, left, right.high, right.high);
    multiply_16_deep(sums, left, right.low, right.low);
  }

  DEVICE void add_block(const Item& item, int block) {
    SplitPair e[OCTETS], e_transposed[OCTETS];
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      e[octet] = split(item.e[block][octet].at[0], item.e[block][octet].at[1]);
      e_transposed[octet] = {transposed(e[octet].high), transposed(e[octet].low)};
    }
    Floats<4> d_gradient[BANDS] = {};
    UNROLL for (int band = 0; band < BANDS; ++band) {
      UNROLL for (int octet = 0; octet < OCTETS; ++octet)
          multiply_shallow(c_gradient_[band] + 4 * octet, item.d.at[block][band], e[octet]);
      float* sums = d_gradient[band].at;
      if constexpr (OCTETS == 1) {
        multiply_shallow(sums, c_.at[band][0], e_transposed[0]);
      } else {
        const SplitPair upper = e_transposed[0], lower = e_transposed[OCTETS - 1];
        if (ALL_FOUR_PRODUCTS) multiply_16_deep(sums, c_.at[band][OCTETS - 1], upper.low, lower.low);
        multiply_16_deep(sums, c_.at[band][OCTETS - 1], upper.high, lower.high);
        multiply_16_deep(sums, c_.at[band][0], upper.low, lower.low);
        multiply_16_deep(sums, c_.at[band][0], upper.high, lower.high);
      }
    }
    if (!has_row(item)) return;
    float* to = advanced<4>(d_gradient_, vector_of(item));
    UNROLL for (int band = 0; band < BANDS; ++band)
        add_atomically(to + 4 * LastOperands::offset(block, band), d_gradient[band]);
  }

  DEVICE void store_c_gradient(u32 group) {
    UNROLL for (int band = 0; band < BANDS; ++band) {
      if constexpr (OCTETS == 1) {
        store_transposed(group + band * C_BAND, split_four(c_gradient_[band]));
      } else {
        store_halves_transposed(group + band * C_BAND, C_HALF, split_eight(c_gradient_[band]));
      }
      UNROLL for (float& sum : c_gradient_[band]) sum = 0;
    }
  }

  const ItemColumns columns_;
  const Words* const packed_d_;
  float* const d_gradient_;
  u32 first_vector_;
  const float* from_;
  GroupMatrix c_;
  float c_gradient_[BANDS][4 * OCTETS] = {};
};

// The start of a table's Target, one word to a lane, so that it takes a single register.
class TargetWords {
 public:
  DEVICE explicit TargetWords(const Target* target)
      : word_(__ldg(reinterpret_cast<const u32*>(target) + lane_id() % 8)) {}

  DEVICE float* first_gradient() const { return pointer(0); }
  DEVICE float* middle_gradient() const { return pointer(2); }
  DEVICE float* middle_sum() const { return pointer(4); }
  DEVICE Rate middle_rate() const { return {middle_sum(), __uint_as_float(word(6)), __uint_as_float(word(7))}; }

 private:
  DEVICE u32 word(int index) const { return __shfl_sync(ALL_LANES, word_, index); }
  DEVICE float* pointer(int index) const { return reinterpret_cast<float*>(u64(word(index + 1)) << 32 | word(index)); }

  const u32 word_;
};

// A lane's share of dB.
class MiddleGradient {
 public:
  using Share = Floats<MiddlePlaces::WIDTH>[MiddlePlaces::VECTORS];

  // dB += A^T dC, 32 lines at a time.
  DEVICE void add_tile(u32 c_start, u32 a_start, int lines, int warp) {
    Halves c_gradient[2][BANDS] = {};
    UNROLL for (int first = 0; first < TILE_LINES; first += 2 * STRIP) {
      if (first && first >= lines) break;
      const bool has_two_strips = first + STRIP < lines;
      UNROLL for (int strip = 0; strip < 2; ++strip) {
        if (strip && !has_two_strips) break;
        const u32 from = c_start + (first + strip * STRIP) * LINE + address_of_columns(warp);
        UNROLL for (int band = 0; band < BANDS; ++band) c_gradient[strip][band] =
            load_halves<true>(from + band * C_BAND, C_HALF);
      }
      const u32 a = a_start + first * LINE;
      has_two_strips ? multiply<2>(c_gradient, a) : multiply<1>(c_gradient, a);
    }
  }

  // Adds the sums to a matrix in memory.
  DEVICE void add_to(float* matrix, const MiddlePlaces& places) const {
    UNROLL for (int i = 0; i < MiddlePlaces::VECTORS; ++i) places.part(i).add(places.address(matrix, i), vector(i));
  }

  // Steps `matrix`, which has the values `weights`. `sums` is its state under Adagrad.
  template <bool ADAGRAD>
  DEVICE void step(float* matrix, float* sums, Share& weights, const Rate& rate, const MiddlePlaces& places) const {
    Share own_sums = {};
    if (ADAGRAD) load(own_sums, sums, places);
    UNROLL for (int i = 0; i < MiddlePlaces::VECTORS; ++i) {
      rate.apply<ADAGRAD>(weights[i], own_sums[i], vector(i));
      places.part(i).store(places.address(matrix, i), weights[i]);
      if (ADAGRAD) places.part(i).store(places.address(sums, i), own_sums[i]);
    }
  }

  DEVICE static void load(Share& share, const float* matrix, const MiddlePlaces& places) {
    UNROLL for (int i = 0; i < MiddlePlaces::VECTORS; ++i) share[i] = places.part(i).load(places.address(matrix, i));
  }

 private:
  template <int STRIPS>
  DEVICE void multiply(const Halves (&c_gradient)[2][BANDS], u32 a) {
    run_wide_products(sums_, [&] {
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        UNROLL for (int band = 0; band < BANDS; ++band)
            multiply_wide<true>(sums_[band], c_gradient[strip][band], a + strip * STRIP * LINE, A_HALF);
      }
    });
  }

  // The sums for one of MiddlePlaces' vectors.
  DEVICE Floats<MiddlePlaces::WIDTH> vector(int index) const {
    Floats<MiddlePlaces::WIDTH> values;
    UNROLL for (int s = 0; s < MiddlePlaces::WIDTH; ++s) values.at[s] =
        MiddlePlaces::to_memory(sums_[s / 2][index / 2 * 4 + s % 2 * 2 + index % 2]);
    return values;
  }

  float sums_[BANDS][16] = {};
};

// Adds dA = dC B^T to the first core's `gradient`. Each warp has a strip of the lines.
DEVICE void add_to_first_core(float* gradient, u32 c_start, u32 b_start, const Pass& pass, int i_pass, int lines,
                              int d1_of_lanes, int warp) {
  constexpr int USED_J = least(Q2, PASS_J);
  const bool has_lines = STRIP * warp < lines;
  if (!WGMMA && !has_lines) return;
  Halves c_gradient[USED_J] = {};
  float sums[1][16] = {};
  UNROLL for (int band = 0; band < BANDS; ++band) {
    if (has_lines) {
      UNROLL for (int j = 0; j < USED_J; ++j) {
        const u32 own = swizzled(0, STRIP * warp + lane_id() % 16, 2 * j + lane_id() / 16);
        c_gradient[j] = load_halves<false>(c_start + band * C_BAND + own, C_HALF);
      }
    }
    run_wide_products(sums, [&] {
      UNROLL for (int j = 0; j < USED_J; ++j)
          multiply_wide<false>(sums[0], c_gradient[j], b_start + band * B_BAND + 2 * j * CHUNK, B_HALF);
    });
  }
  UNROLL for (int lower = 0; lower < 2; ++lower) {
    const int line = lane_id() / 4 + 8 * lower;
    const int d1 = __shfl_sync(ALL_LANES, d1_of_lanes, line / PASS_I);
    const int i = i_pass * PASS_I + line % PASS_I;
    const int first_r = pass.r * PASS_R + lane_id() % 4 * 4;
    const bool exists = d1 >= 0 && is_below<Q1, PASS_I>(i);
    float* to = advanced(gradient, (d1 * Q1 + i) * R1 + first_r);
    UNROLL for (int strip = 0; strip < R_STRIPS; ++strip) {
      const float* own = sums[0] + 8 * strip + 2 * lower;
      const int count = R1 % PASS_R ? R1 - first_r - STRIP * strip : 4;
      Edge<4, R1>{exists ? count : 0}.add(to + STRIP * strip, {own[0], own[1], own[4], own[5]});
    }
  }
}

DEVICE void differentiate_run(TileWalk walk, const Pass& pass, const PackedCores& packed,
                              const GradientBuffers& buffers, bool steps, int first_slot) {
  GradientMemory& memory = shared_memory<GradientMemory>();
  const int warp = walk.warp;
  const u32 c_start = shared_address(memory.c), b_start = shared_address(memory.b);
  const auto a_of = [&](u32 step) { return shared_address(memory.a) + step % 2 * A_BYTES; };
  const auto for_each_factor_of_b = [&](auto visit) {
    UNROLL for (int i = 0; i < 2 * BANDS; ++i)
        visit(i / BANDS, i % BANDS, b_start + i % BANDS * B_BAND + i / BANDS * STRIP * LINE + address_of_columns(warp));
  };
  const GroupAddress group_address(c_start, lane_id() / 16, lane_id() / 8 % 2);
  const MiddlePlaces places(pass, warp);
  MiddleShare b;
  MiddleGradient b_gradient;
  b.load<false>(walk.middle_matrix(), places);
  walk.request_a(a_of(walk.step()), packed.a, pass);

  for (bool has_new_b = true; !walk.is_done();) {
    if (has_new_b) {
      b.split();
      __syncthreads();  // The other warps are done with the last B.
      for_each_factor_of_b(
          [&](int strip, int band, u32 to) { store_halves_transposed(to, B_HALF, b.factor(strip, band)); });
    }
    const int shared_place = walk.field(Tile::SHARED_PLACE);
    const bool steps_in_place = steps && shared_place < 0;
    const bool has_summed_enough = !steps_in_place && (walk.step() + 1) % MAX_SUMMED_STEPS == 0;
    const bool hands_over_b_gradient = walk.ends_slice() || walk.is_last() || has_summed_enough;
    float* const this_b = const_cast<float*>(walk.middle_matrix());
    const float* const next_b = walk.middle_matrix(1);
    if (next_b != this_b) prefetch_middle(next_b);
    const u32 a_start = a_of(walk.step()), d2 = walk.field(Tile::D2);
    const int lines = walk.lines(), i_pass = walk.i_pass(), d1_of_lanes = walk.d1_of_lanes();
    ItemGradients gradients(walk, pass, packed.d, buffers, first_slot);
    ItemStream<ItemGradients::Item> items(walk, ItemColumns::row());
    const auto load = [&](ItemGradients::Item& item, bool exists) { gradients.load(item, exists); };
    await_copies();
    sync_for_wide_products();

    items.start(load);
    const TargetWords target(buffers.targets + walk.field(Tile::TABLE));
    walk.request_next_step();
    form_c(c_start, a_start, b, lines, warp);
    __syncthreads();

    const u32 zero = walk.advance();
    if (!walk.is_done()) walk.request_a(a_of(walk.step() + zero), packed.a, pass);
    if (hands_over_b_gradient && steps_in_place) {
      const float* sums = target.middle_sum();
      if (sums) prefetch_middle(advanced<B_FLOATS>(sums, d2));
    }
    items.finish(walk, load, [&](const ItemGradients::Item& item, bool exists) {
      if (exists) gradients.add(item, group_address.of(item.word));
    });
    MiddleGradient::Share weights = {};
    if (hands_over_b_gradient && steps_in_place) MiddleGradient::load(weights, this_b, places);
    __syncthreads();

    b_gradient.add_tile(c_start, a_start, lines, warp);
    has_new_b = hands_over_b_gradient;
    if (hands_over_b_gradient) {
      const Rate rate = target.middle_rate();
      if (!steps_in_place) {
        float* start = steps ? buffers.shared_slices : target.middle_gradient();
        b_gradient.add_to(advanced<B_FLOATS>(start, steps ? shared_place : d2), places);
      } else if (rate.sum) {
        b_gradient.step<true>(this_b, advanced<B_FLOATS>(rate.sum, d2), weights, rate, places);
      } else if (rate.steps()) {
        b_gradient.step<false>(this_b, nullptr, weights, rate, places);
      }
      b_gradient = {};
      b.load<false>(next_b, places);
    } else {
      // Reloading B frees its registers for the items.
      for_each_factor_of_b(
          [&](int strip, int band, u32 from) { b.set_factor(strip, band, load_halves<true>(from, B_HALF)); });
    }
    add_to_first_core(target.first_gradient(), c_start, b_start, pass, i_pass, lines, d1_of_lanes, warp);
  }
}
