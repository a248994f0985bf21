// Finds and reads hot rows of 8 bits. ops/packed.py describes their format.
#pragma once

#include "common/batch.cuh"

constexpr int WAYS = 16, HEADER_WORDS = 4;
constexpr int MAX_CODE = 127, MAX_SCALE = 255, MAX_COUNT = 32767;

using u8 = unsigned char;

// The tags or the counts of one bucket, two to a word.
struct alignas(16) Line {
  u32 words[WAYS / 2];

  DEVICE u32 at(int way) const { return words[way / 2] >> way % 2 * 16 & 0xffff; }
};

// Where a row may sit.
struct Place {
  u32 bucket, tag;
};

// The value of code 1.
DEVICE float unit_of(u32 scale) { return scale ? __uint_as_float(UNIT_BITS + (scale << SCALE_SHIFT)) : 0.f; }

DEVICE Floats<4> unpacked(u32 codes, float unit) {
  Floats<4> values;
  UNROLL for (int v = 0; v < 4; ++v) values.at[v] = unit * float(static_cast<signed char>(codes >> 8 * v));
  return values;
}

struct PackedRows {
  i64* header;  // the clock, and the number of roundings
  Line *tags, *counts;
  u8* scales;
  u32* codes;  // four to a word
  u32 buckets;
  int vectors;  // the words of a row
  u64 reciprocal;

  DEVICE explicit PackedRows(const Hot& hot)
      : header(hot.index),
        tags(reinterpret_cast<Line*>(hot.index + HEADER_WORDS)),
        counts(tags + hot.buckets),
        scales(reinterpret_cast<u8*>(counts + hot.buckets)),
        codes(hot.codes),
        buckets(hot.buckets),
        vectors(hot.width / 4),
        reciprocal(hot.reciprocal) {}

  // Without a division of 64 bits: the first quotient is at most one too small.
  DEVICE Place place_of(i64 row) const {
    u32 quotient = __umul64hi(row, reciprocal);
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

  // The slot with this tag in this bucket, or -1.
  DEVICE int find(Place place) const {
    const Line line = tags[place.bucket];
    int slot = -1;
    UNROLL for (int way = 0; way < WAYS; ++way) slot = line.at(way) == place.tag ? place.bucket * WAYS + way : slot;
    return slot;
  }

  DEVICE int find(i64 row) const { return find(place_of(row)); }

  DEVICE u32& word(int slot, int vector) const { return codes[i64(slot) * vectors + vector]; }
};
