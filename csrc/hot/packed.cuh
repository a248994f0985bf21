// Finds and reads hot rows of 8 bits. ops/packed.py describes their format.
#pragma once

#include "common/batch.cuh"
#include "hot/addends.cuh"

constexpr int WAYS = 16;
constexpr int ROW_WORDS = PACKED_WIDTH / 4;
constexpr int MAX_CODE = 127, MAX_SCALE = 255, MAX_COUNT = 32767;

// One access to device memory gives a row's slot and its scale.
struct alignas(16) Bucket {
  u16 tags[WAYS];
  u8 scales[WAYS], low_counts[WAYS];
};

// A hot row. The slot is -1 for a row that is not hot.
struct Hit {
  int slot;
  u32 scale;
};

// Where a row may sit.
struct Place {
  u32 bucket, tag;
};

// The value of code 1.
DEVICE float unit_of(u32 scale) { return scale ? __uint_as_float(UNIT_BITS + (scale << SCALE_SHIFT)) : 0.f; }

DEVICE Floats<4> unpacked(u32 codes, float unit) {
  Floats<4> values;
  UNROLL for (int v = 0; v < 4; ++v) values.at[v] = unit * code_at(codes, v);
  return values;
}

struct PackedRows {
  // The vector of a Bucket that has the scales.
  static constexpr int SCALES = 2;

  Bucket* records;
  u32* codes;  // four to a word
  u32 buckets;
  int vectors;  // the words of a row
  u64 reciprocal;

  DEVICE explicit PackedRows(const Hot& hot)
      : records(reinterpret_cast<Bucket*>(hot.index)),
        codes(hot.codes),
        buckets(hot.buckets),
        vectors(hot.width / 4),
        reciprocal(hot.reciprocal) {}

  // Without a division of 64 bits: the first quotient is at most one too small.
  template <typename Row>
  DEVICE Place place_of(Row row) const {
    u32 quotient = sizeof(Row) == 4 ? u32(row) * (reciprocal >> 32) >> 32 : __umul64hi(row, reciprocal);
    u32 remainder = u32(row) - quotient * buckets;
    if (remainder >= buckets) {
      remainder -= buckets;
      ++quotient;
    }
    const u32 tag = quotient + 1;
    u32 hash = tag * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x2c1b3c6du;
    const u32 bucket = remainder + u32(u64(hash) * buckets >> 32);
    return {least(bucket, bucket - buckets), tag};
  }

  DEVICE Hit find(Place place) const {
    const Words* own = vectors_of(place.bucket);
    return match(place, {own[0], own[1]}, own[SCALES]);
  }

  // As `find`, for a whole warp. Each lane loads its neighbour's scales, so that a bucket takes one request to L2.
  DEVICE Hit find_in_warp(i64 row) const {
    const Place place = place_of(row);
    const Words* own = vectors_of(place.bucket);
    const Words* others = vectors_of(__shfl_xor_sync(ALL_LANES, place.bucket, 1)) + SCALES;
    const bool is_odd = lane_id() % 2;
    const Words of_even = *(is_odd ? others : own), of_odd = *(is_odd ? own : others);
    const Words later_tags = own[1];
    Words scales = is_odd ? of_even : of_odd;
    UNROLL for (u32& word : scales.at) word = __shfl_xor_sync(ALL_LANES, word, 1);
    return match(place, {is_odd ? of_odd : of_even, later_tags}, scales);
  }

  DEVICE const Words* vectors_of(u32 bucket) const { return reinterpret_cast<const Words*>(records + bucket); }

  DEVICE static Hit match(Place place, const Words (&tags)[2], const Words& scales) {
    int found = -1;
    u32 four_scales = 0;
    UNROLL for (int way = 0; way < WAYS; ++way) {
      const bool matches = (tags[way / 8].at[way / 2 % 4] >> way % 2 * 16 & 0xffff) == place.tag;
      found = matches ? way : found;
      four_scales = matches ? scales.at[way / 4] : four_scales;
    }
    return {found < 0 ? -1 : int(place.bucket * WAYS) + found, four_scales >> (found & 3) * 8 & 0xff};
  }

  DEVICE Hit find(i64 row) const { return find(place_of(row)); }

  DEVICE u16& tag(u32 slot) const { return records[slot / WAYS].tags[slot % WAYS]; }
  DEVICE u8& scale(u32 slot) const { return records[slot / WAYS].scales[slot % WAYS]; }
  DEVICE u8* high_counts() const { return reinterpret_cast<u8*>(records + buckets); }
  DEVICE i64& clock() const { return *reinterpret_cast<i64*>(high_counts() + i64(buckets) * WAYS); }

  DEVICE u32 count(u32 slot) const { return high_counts()[slot] << 8 | records[slot / WAYS].low_counts[slot % WAYS]; }

  DEVICE void set_count(u32 slot, u32 count) const {
    records[slot / WAYS].low_counts[slot % WAYS] = count;
    high_counts()[slot] = count >> 8;
  }

  DEVICE u32& word(int slot, int vector) const { return codes[i64(slot) * vectors + vector]; }
};
