// Takes a block through a run of tiles, and each warp through its items, with every load a step ahead of its use.
#pragma once

#include "tiles/pack.cuh"
#include "tiles/runs.cuh"

// A step of the walk is one pass over i of one tile.
class TileWalk {
 public:
  // The same in all lanes, and the compiler knows.
  const int warp = __shfl_sync(ALL_LANES, warp_id(), 0);

  DEVICE TileWalk(const Tiles& tiles, const Group* groups, Range run)
      : tiles_(tiles), groups_(groups), step_(run.begin * I_PASSES), end_(run.end * I_PASSES) {
    fields_ = load_fields(step_);
    row_words_ = load_row_words(field(Tile::FIRST_WORD));
    d1_ = load_d1(0);
  }

  DEVICE u32 step() const { return step_; }
  DEVICE bool is_done() const { return step_ >= end_; }
  DEVICE bool is_last() const { return step_ + 1 >= end_; }
  DEVICE int i_pass() const { return step_ % I_PASSES; }
  DEVICE bool ends_slice() const { return field(Tile::ENDS_SLICE) && i_pass() == I_PASSES - 1; }
  DEVICE int lines() const { return field(Tile::GROUPS) * PASS_I; }

  // Of this step's tile, or with `ahead` of the next step's. After the last step, that is the same tile.
  DEVICE u32 field(Tile::Field name, int ahead = 0) const {
    return __shfl_sync(ALL_LANES, fields_, FIELD_LANES * ahead + name);
  }

  DEVICE const Core* middle_matrix(int ahead = 0) const {
    return reinterpret_cast<const Core*>(u64(field(Tile::B_HIGH, ahead)) << 32 | field(Tile::B_LOW, ahead));
  }

  // Lane n has the d1 of the n-th group within this warp's strip of lines, or -1.
  DEVICE int d1_of_lanes() const { return d1_; }

  // One for each lane, from the warp's first.
  DEVICE u32 first_row_words() const { return row_words_; }

  DEVICE u32 load_row_words(u32 first) const { return __ldg(advanced(tiles_.row_words, first + lane_id())); }

  DEVICE void request_next_step() {
    next_row_words_ = load_row_words(field(Tile::FIRST_WORD, 1));
    next_fields_ = load_fields(step_ + 1);
    next_d1_ = load_d1(1);
  }

  // Goes on to the requested step. Returns 0, once its loads have arrived.
  DEVICE u32 advance() {
    fields_ = next_fields_;
    row_words_ = next_row_words_;
    d1_ = next_d1_;
    ++step_;
    return __shfl_sync(ALL_LANES, zero_after(fields_ | row_words_ | d1_), 0);
  }

  // Starts the copy of this warp's strip of A into shared memory. Lines without a group become zero.
  DEVICE void request_a(u32 a_start, const Words* packed, const Pass& pass) const {
    const int chunk = lane_id() % LINE_CHUNKS;
    const u32 first_a = field(Tile::FIRST_A);
    packed += (pass.r * A_LINES + i_pass() * PASS_I) * LINE_CHUNKS + chunk;
    UNROLL for (int first = 0; first < 4; first += PASS_I) {
      const u32 line = lane_id() / LINE_CHUNKS * 4 + first;
      const int d1 = __shfl_sync(ALL_LANES, d1_, line / PASS_I);
      const Words* from = advanced<A_VECTORS>(packed, first_a + most(d1, 0));
      UNROLL for (int i = 0; i < PASS_I; ++i) {
        const u32 to = a_start + (STRIP * warp + line + i) * LINE + (chunk ^ (line + i)) % LINE_CHUNKS * CHUNK;
        copy_async(to, from + i * LINE_CHUNKS, d1 >= 0);
      }
    }
  }

 private:
  // Half of the lanes hold one tile's fields, and the other half the next one's.
  static constexpr int FIELD_LANES = WARP / 2;
  static_assert(Tile::END <= FIELD_LANES, "a tile's fields fit half a warp");

  DEVICE u32 load_fields(u32 step) const {
    const u32 tile = least<u32>(step + lane_id() / FIELD_LANES, end_ - 1) / I_PASSES;
    const int place = Tile::place_of(least<int>(lane_id() % FIELD_LANES, Tile::END - 1), warp);
    return __ldg(advanced(tiles_.records, tile)->words + place);
  }

  DEVICE int load_d1(int ahead) const {
    constexpr int STRIP_GROUPS = STRIP / PASS_I;
    const u32 group = warp * STRIP_GROUPS + lane_id() % STRIP_GROUPS;
    const Group* own = advanced(groups_, field(Tile::FIRST_GROUP, ahead) + group);
    return group < field(Tile::GROUPS, ahead) ? __ldg(&own->d1) : -1;
  }

  const Tiles& tiles_;
  const Group* const groups_;
  u32 step_;
  const u32 end_;
  u32 fields_, row_words_, next_fields_, next_row_words_;
  int d1_, next_d1_;
};

// A warp's items of one step, in two batches that take turns: one is loading while the other is used.
//
// An Item has its RowWord as `word`, and `any_loaded()`, which depends on each of its loads. load(item, exists) starts
// those loads, and use(item, exists) does its work. Both are also called for a few items beyond the last.
template <typename Item>
class ItemStream {
 public:
  // `row` says whose word this lane gets, among an item's rows.
  DEVICE ItemStream(const TileWalk& walk, int row)
      : row_words_(walk.first_row_words()),
        first_word_(walk.field(Tile::FIRST_WORD)),
        left_(walk.field(Tile::WORDS) / ITEM_ROWS),
        row_(row) {}

  template <typename Load>
  DEVICE void start(Load load) {
    request(even_, left_, load);
  }

  template <typename Load, typename Use>
  DEVICE void finish(const TileWalk& walk, Load load, Use use) {
    if (left_ <= 0) return;
    NO_UNROLL do {
      request(odd_, left_ - BATCH, load);
      if (next_lane_ == WARP) {
        next_lane_ = 0;
        first_word_ += WARP;
        row_words_ = walk.load_row_words(first_word_);
      }
      if (!use_batch(even_, odd_, use)) return;
      request(even_, left_ - BATCH, load);
    }
    while (use_batch(odd_, even_, use));
  }

 private:
  static constexpr int BATCH = 2 / K_BLOCKS;

  template <typename Load>
  DEVICE void request(Item (&batch)[BATCH], int count, Load load) {
    UNROLL for (int i = 0; i < BATCH; ++i) batch[i].word = {
        __shfl_sync(ALL_LANES, row_words_, next_lane_ + i * ITEM_ROWS + row_)};
    UNROLL for (int i = 0; i < BATCH; ++i) load(batch[i], i < count);
    next_lane_ += BATCH * ITEM_ROWS;
  }

  // Returns whether there are more items. If so, the loads of `next` arrive before any further one is issued.
  template <typename Use>
  DEVICE bool use_batch(Item (&batch)[BATCH], Item (&next)[BATCH], Use use) {
    UNROLL for (int i = 0; i < BATCH; ++i) use(batch[i], i == 0 || i < left_);
    left_ -= BATCH;
    if (left_ <= 0) return false;
    u32 loaded = 0;
    UNROLL for (const Item& item : next) loaded |= item.any_loaded();
    next_lane_ |= zero_after(loaded);
    return true;
  }

  Item even_[BATCH] = {}, odd_[BATCH] = {};
  u32 row_words_, first_word_;
  int left_, next_lane_ = 0;
  const int row_;
};

// An item's operands of D, for one pass.
struct LastOperands {
  Words at[K_BLOCKS][BANDS];

  DEVICE static int offset(int block, int band) { return (block * BANDS + band) * OPERAND_VECTORS; }

  DEVICE void load(const Words* packed) {
    UNROLL for (int block = 0; block < K_BLOCKS; ++block) {
      UNROLL for (int band = 0; band < BANDS; ++band) at[block][band] = load_constant(packed + offset(block, band));
    }
  }

  DEVICE u32 any_loaded() const {
    u32 bits = 0;
    UNROLL for (const auto& block : at) { UNROLL for (const Words& operand : block) bits |= operand.at[0]; }
    return bits;
  }
};
