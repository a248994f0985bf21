// The instructions of tensor_cores.cuh that a warp carries out together.
#include "common/tensor_cores.cuh"

namespace {

typedef double FourDoubles __attribute__((vector_size(32)));

// A warp's latest product, and the meeting of its lanes at which they posted the factors.
struct Product {
  unsigned meeting;
  double rows[16][8];
};

u32 half_of(u32 pair, int index) { return pair >> 16 * index & 0xffff; }

float float_of(u32 pair, int index) { return __uint_as_float(half_of(pair, index) << 16); }

u16* matrix_row(u32 address) {
  emulation::check_alignment<4>(emulation::shared + address);
  return reinterpret_cast<u16*>(emulation::shared + address);
}

// A lane posts four words of the left factor and two of the right. Each word is a pair of bf16 values.
constexpr int LEFT_WORDS = 4, LANE_WORDS = 6;

// Lanes 4 g to 4 g + 3 hold rows g and g + 8 of the left factor, and column g of the right.
int first_word_of_lane(int g, int depth) {
  const int lane = 4 * g + depth / 2 % 4;
  return LANE_WORDS * lane;
}

void multiply(Product& product, const emulation::Mailbox* boxes) {
  const u32* words = reinterpret_cast<const u32*>(boxes);
  double halves[2][WARP * LANE_WORDS];
  for (int word = 0; word < WARP * LANE_WORDS; ++word)
    for (int half = 0; half < 2; ++half) halves[half][word] = float_of(words[word], half);
  const auto left = [&](int row, int depth) {
    const int word = depth / 8 * 2 + row / 8;
    return halves[depth % 2][first_word_of_lane(row % 8, depth) + word];
  };
  const auto right = [&](int column, int depth) {
    const int word = LEFT_WORDS + depth / 8;
    return halves[depth % 2][first_word_of_lane(column, depth) + word];
  };
  for (int g = 0; g < 8; g += 4) {
    FourDoubles columns[16];
    for (int k = 0; k < 16; ++k)
      columns[k] = FourDoubles{right(g, k), right(g + 1, k), right(g + 2, k), right(g + 3, k)};
    for (int row = 0; row < 16; ++row) {
      FourDoubles totals = {};
      for (int k = 0; k < 16; ++k) totals += left(row, k) * columns[k];
      memcpy(&product.rows[row][g], &totals, sizeof(totals));
    }
  }
}

}  // namespace

u32 transposed(u32 matrix) {
  const auto boxes = emulation::exchange(ALL_LANES, matrix);
  const int g = lane_id() / 4, t = lane_id() % 4;
  const auto element = [&](int row) { return half_of(boxes[4 * row + g / 2][0], g % 2); };
  return element(2 * t + 1) << 16 | element(2 * t);
}

template <bool TRANSPOSE>
Words load_matrices(u32 address) {
  const auto boxes = emulation::exchange(ALL_LANES, address);
  const int g = lane_id() / 4, t = lane_id() % 4;
  Words words;
  for (int i = 0; i < 4; ++i) {
    const auto element = [&](int row, int column) -> u32 { return matrix_row(boxes[8 * i + row][0])[column]; };
    words.at[i] =
        TRANSPOSE ? element(2 * t + 1, g) << 16 | element(2 * t, g) : element(g, 2 * t + 1) << 16 | element(g, 2 * t);
  }
  return words;
}

template Words load_matrices<false>(u32);
template Words load_matrices<true>(u32);

void store_transposed(u32 address, const Words& words) {
  const auto boxes = emulation::exchange(ALL_LANES, address);
  const int g = lane_id() / 4, t = lane_id() % 4;
  for (int i = 0; i < 8; ++i) matrix_row(boxes[8 * (i / 2) + 2 * t + i % 2][0])[g] = half_of(words.at[i / 2], i % 2);
}

// The first lane to go on forms the whole product. No lane gets to the next before all have taken their share.
void multiply_16_deep(float* sums, const Words& left, u32 right0, u32 right1) {
  static Product products[emulation::MAX_THREADS / WARP];
  const emulation::Mailbox own = {left.at[0], left.at[1], left.at[2], left.at[3], right0, right1};
  const unsigned meeting = emulation::meetings_of_warp() + 1;
  const auto boxes = emulation::exchange(ALL_LANES, own);
  Product& product = products[warp_id()];
  if (product.meeting != meeting) {
    product.meeting = meeting;
    multiply(product, boxes);
  }
  const int g = lane_id() / 4, t = lane_id() % 4;
  for (int i = 0; i < 4; ++i) sums[i] = float(sums[i] + product.rows[g + 8 * (i / 2)][2 * t + i % 2]);
}
