// Rebuilds the unique rows of a run of tiles. For each tile:
//   1. the block forms C = A B, split into halves, in shared memory;
//   2. each warp takes its groups item by item, and writes E = C D, plus the addend of an 8-bit hot row.
#pragma once

#include "hot/addends.cuh"
#include "tiles/middle.cuh"
#include "tiles/walk.cuh"

struct RebuildMemory {
  union {
    char c[C_BYTES];
    int mailbox;
  };
  char a[A_BYTES];
};
static_assert(sizeof(RebuildMemory) <= REBUILD_SHARED_BYTES, "ops/cuda/tiling.py must give enough");

// Where rows go: the row buffer, which starts at `first_slot`, or for a sequence each row's home in the output.
struct Destination {
  Output rows;
  const int* homes;
  int first_slot;
  Addends addends;
};

// A lane's share of the addend of one row.
struct AddendShare {
  u32 pairs[K_BLOCKS][OCTETS];  // of codes, for the floats of ItemColumns
  float unit;

  // `column` is the lane's first.
  DEVICE void load(const Addends& addends, u32 row, int column, bool exists) {
    unit = exists ? __ldg(advanced(addends.units, row)) : 0.f;
    const u8* codes = advanced<PACKED_WIDTH>(addends.codes + column, row);
    UNROLL for (int block = 0; block < K_BLOCKS; ++block) {
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        const int offset = ItemColumns::offset(block, octet);
        const auto has = [&](int index) {
          return offset < PACKED_WIDTH && exists && column + offset + index < PACKED_WIDTH;
        };
        u32& pair = pairs[block][octet];
        if constexpr (Q3 % 2 == 0) {
          pair = has(0) ? __ldg(reinterpret_cast<const u16*>(codes + offset)) : 0;
        } else {
          pair = (has(0) ? __ldg(codes + offset) : 0) | (has(1) ? __ldg(codes + offset + 1) << 8 : 0);
        }
      }
    }
  }

  DEVICE u32 any_loaded() const { return pairs[0][0] | __float_as_uint(unit); }

  DEVICE void add_to(Floats<2>& values, int block, int octet) const {
    if (ItemColumns::offset(block, octet) >= PACKED_WIDTH) return;
    UNROLL for (int i = 0; i < 2; ++i) values.at[i] += unit * code_at(pairs[block][octet], i);
  }
};

// Writes a warp's rows of one step.
class RowWriter {
 public:
  struct Item {
    RowWord word;
    LastOperands d;
    int home;
    AddendShare addend;

    DEVICE u32 any_loaded() const {
      return d.any_loaded() | (SEQUENCES ? home : 0) | (PACKED_WIDTH ? addend.any_loaded() : 0);
    }
  };

  // D is a right factor, so a lane loads column g, and gets the sums of the columns 2 t and 2 t + 1.
  DEVICE static int loaded_row() { return lane_id() / 4 / ITEM_K; }

  DEVICE RowWriter(const TileWalk& walk, const Pass& pass, const Words* packed_d, const Destination& destination)
      : columns_(pass, walk.i_pass()),
        stride_(destination.rows.stride),
        adds_(pass.r || pass.s),
        addends_(destination.addends) {
    const int own_vector = pass.s * D_PASS_VECTORS + lane_id() % OPERAND_VECTORS;
    packed_d_ = advanced<D_VECTORS>(packed_d + own_vector, walk.field(Tile::FIRST_D));
    const u32 slot = walk.field(Tile::FIRST_SLOT) + ItemColumns::row();
    loaded_row_ = slot - destination.first_slot;
    to_ = destination.rows.values + columns_.first_column();
    if (SEQUENCES) {
      home_ = advanced(destination.homes, slot);
    } else {
      to_ = advanced<ROW_STRIDE>(to_, slot - destination.first_slot);
    }
  }

  DEVICE void load(Item& item, bool exists) {
    if (exists) item.d.load(advanced<D_VECTORS>(packed_d_, item.word.d3()));
    if constexpr (PACKED_WIDTH > 0) {
      item.addend.load(addends_, loaded_row_, columns_.first_column(), exists && has_row(item) && !adds_);
      loaded_row_ += item.word.item_rows();
    }
    if (!SEQUENCES) return;
    if (exists && has_row(item)) item.home = __ldg(home_);
    home_ += item.word.item_rows();
  }

  DEVICE void write(const GroupMatrix& c, const Item& item, bool exists) {
    float* to = SEQUENCES ? to_ + i64(item.home) * stride_ : to_;
    UNROLL for (int block = 0; block < K_BLOCKS; ++block) {
      float e[4] = {};
      multiply(e, c, item.d.at[block]);
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
        const auto part = columns_.part(block, octet, exists && has_row(item));
        Floats<2> values = {e[2 * octet], e[2 * octet + 1]};
        item.addend.add_to(values, block, octet);
        float* own = to + ItemColumns::offset(block, octet);
        // The same lane writes these floats in every pass, so the order of the additions is fixed.
        adds_ ? part.add(own, values) : part.store(own, values);
      }
    }
    if (!SEQUENCES) to_ = advanced<ROW_STRIDE>(to_, item.word.item_rows());
  }

 private:
  DEVICE static bool has_row(const Item& item) { return ItemColumns::row() < item.word.item_rows(); }

  // The small products come first, so that rounding loses less of them.
  DEVICE static void multiply(float (&e)[4], const GroupMatrix& c, const Words (&d)[BANDS]) {
    UNROLL for (int half = ALL_FOUR_PRODUCTS ? OCTETS - 1 : 0; half >= 0; --half) {
      UNROLL for (int band = 0; band < BANDS; ++band)
          multiply_16_deep(e, c.at[band][half], d[band].at[2], d[band].at[3]);
    }
    UNROLL for (int half = OCTETS - 1; half >= 0; --half) {
      UNROLL for (int band = 0; band < BANDS; ++band)
          multiply_16_deep(e, c.at[band][half], d[band].at[0], d[band].at[1]);
    }
    if (OCTETS == 2) return;
    // With one octet, the lower rows of the product are those of the low half of C.
    e[0] += e[2];
    e[1] += e[3];
  }

  const ItemColumns columns_;
  const int stride_;
  const bool adds_;
  const Addends addends_;
  u32 loaded_row_;  // of the row buffer, for the next item that is loaded
  const Words* packed_d_;
  const int* home_;
  float* to_;
};

// `form` is called as form_c is, with the walk as its first argument.
template <typename Form>
DEVICE void rebuild_run(TileWalk walk, const Pass& pass, const PackedCores& packed, const Destination& destination,
                        Form form) {
  RebuildMemory& memory = shared_memory<RebuildMemory>();
  const u32 c_start = shared_address(memory.c), a_start = shared_address(memory.a);
  const GroupAddress group_address(c_start, lane_id() / 8 % 2, lane_id() / 16);
  const MiddlePlaces places(pass, walk.warp);
  MiddleShare b;
  b.load<true>(walk.middle_matrix(), places);
  walk.request_a(a_start, packed.a, pass);

  for (bool starts_slice = true; !walk.is_done();) {
    if (starts_slice) b.split();
    starts_slice = walk.ends_slice() && !walk.is_last();
    const Core* next_b = walk.middle_matrix(1);
    if (starts_slice) prefetch_middle(next_b);
    RowWriter writer(walk, pass, packed.d, destination);
    ItemStream<RowWriter::Item> items(walk, RowWriter::loaded_row());
    const auto load = [&](RowWriter::Item& item, bool exists) { writer.load(item, exists); };
    const int lines = walk.lines();
    await_copies();
    sync_for_wide_products();

    items.start(load);
    walk.request_next_step();
    form(walk, c_start, a_start, b, lines);
    __syncthreads();

    next_b += walk.advance();
    if (!walk.is_done()) walk.request_a(a_start, packed.a, pass);
    if (starts_slice) b.load<true>(next_b, places);
    GroupMatrix c;
    items.finish(walk, load, [&](const RowWriter::Item& item, bool exists) {
      if (exists && item.word.opens_group()) c.load<false>(group_address.of(item.word));
      writer.write(c, item, exists);
    });
  }
}

// Takes one pass over j of a run. The passes over the ranks add to the same floats, so one block takes them in turn.
template <typename Form>
DEVICE void rebuild_columns(const UniqueRows& unique, const Tiles& tiles, const PackedCores& packed,
                            const Destination& destination, Range run, int j_pass, Form form) {
  constexpr int RANK_PASSES = R_PASSES * S_PASSES;
  NO_UNROLL for (int pass = 0; pass < RANK_PASSES; ++pass) {
    const TileWalk walk(tiles, unique.groups, run);
    rebuild_run(walk, Pass(j_pass * RANK_PASSES + pass), packed, destination, form);
  }
}

struct FormEveryC {
  DEVICE void operator()(const TileWalk& walk, u32 c_start, u32 a_start, const MiddleShare& b, int lines) const {
    form_c(c_start, a_start, b, lines, walk.warp);
  }
};
